"""What a formula may do with an array, whichever framework's it is."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias


class Array(Protocol):
    """It has no `==`, which TensorFlow's graphs may not honour; `xp.equal` compares."""

    @property
    def shape(self) -> Any: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def device(self) -> object: ...
    def __int__(self) -> int: ...
    def __float__(self) -> float: ...
    def __getitem__(self, index: object, /) -> "Array": ...
    def __add__(self, other: "Array | float", /) -> "Array": ...
    def __sub__(self, other: "Array | float", /) -> "Array": ...
    def __mul__(self, other: "Array | float", /) -> "Array": ...
    def __truediv__(self, other: "Array | float", /) -> "Array": ...
    def __floordiv__(self, other: "Array | float", /) -> "Array": ...
    def __lt__(self, other: "Array | float", /) -> "Array": ...
    def __le__(self, other: "Array | float", /) -> "Array": ...
    def __gt__(self, other: "Array | float", /) -> "Array": ...
    def __ge__(self, other: "Array | float", /) -> "Array": ...
    def __and__(self, other: "Array | float", /) -> "Array": ...
    def __or__(self, other: "Array | float", /) -> "Array": ...
    def __xor__(self, other: "Array | float", /) -> "Array": ...
    def __radd__(self, other: float, /) -> "Array": ...
    def __rsub__(self, other: float, /) -> "Array": ...
    def __rmul__(self, other: float, /) -> "Array": ...
    def __rtruediv__(self, other: float, /) -> "Array": ...
    def __neg__(self) -> "Array": ...
    def __abs__(self) -> "Array": ...
    def __invert__(self) -> "Array": ...


_Unary: TypeAlias = Callable[[Array], Array]
_Binary: TypeAlias = Callable[[Array, Array | float], Array]


class Namespace(Protocol):
    """The part of the array API standard that the formulas use."""

    abs: _Unary
    add: _Binary
    any: Callable[..., Array]
    arange: Callable[..., Array]
    argmax: Callable[..., Array]
    argsort: Callable[..., Array]
    asarray: Callable[..., Array]
    astype: Callable[..., Array]
    atan: _Unary
    bitwise_left_shift: _Binary
    bitwise_right_shift: _Binary
    broadcast_arrays: Callable[..., Sequence[Array]]
    broadcast_to: Callable[..., Array]
    concat: Callable[..., Array]
    cos: _Unary
    cumulative_sum: Callable[..., Array]
    equal: _Binary
    exp: _Unary
    expand_dims: Callable[..., Array]
    expm1: _Unary
    flip: Callable[..., Array]
    floor: _Unary
    full_like: Callable[..., Array]
    isfinite: _Unary
    isinf: _Unary
    isnan: _Unary
    log: _Unary
    log1p: _Unary
    matmul: Callable[..., Array]
    matrix_transpose: _Unary
    max: Callable[..., Array]
    maximum: _Binary
    min: Callable[..., Array]
    moveaxis: Callable[..., Array]
    not_equal: _Binary
    ones_like: _Unary
    permute_dims: Callable[..., Array]
    pow: _Binary
    reshape: Callable[..., Array]
    searchsorted: Callable[..., Array]
    sign: _Unary
    sin: _Unary
    sort: Callable[..., Array]
    sqrt: _Unary
    squeeze: Callable[..., Array]
    stack: Callable[..., Array]
    sum: Callable[..., Array]
    take: Callable[..., Array]
    take_along_axis: Callable[..., Array]
    tanh: _Unary
    where: Callable[[Array, Array | float, Array | float], Array]
    zeros_like: _Unary
    linalg: Any
    int32: object
