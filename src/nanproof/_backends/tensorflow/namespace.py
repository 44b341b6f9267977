"""The common part of the array API standard, over TensorFlow's own operations.

`tf.experimental.numpy` does not serve: it has no `astype`, and promotes by other rules. Everything
here works eagerly and in graphs. Python numbers take the dtype of the tensor beside them; two
tensors must have one dtype, as everywhere in TensorFlow.
"""

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from nanproof._core.typing import Array, ArrayLike, Axis

e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None

bool = tf.bool
float16, bfloat16, float32, float64 = tf.float16, tf.bfloat16, tf.float32, tf.float64
int8, int16, int32, int64 = tf.int8, tf.int16, tf.int32, tf.int64
uint8, uint16, uint32, uint64 = tf.uint8, tf.uint16, tf.uint32, tf.uint64

# Dtypes and creation


def finfo(type: Any, /) -> Any:
    return ml_dtypes.finfo(tf.as_dtype(getattr(type, "dtype", type)).as_numpy_dtype)


def iinfo(type: Any, /) -> Any:
    return np.iinfo(tf.as_dtype(getattr(type, "dtype", type)).as_numpy_dtype)


def astype(x: Array, dtype: Any, /, *, copy: builtins.bool = True) -> Array:
    return tf.cast(x, dtype)


def asarray(obj: ArrayLike, /, *, dtype: Any = None, device: Any = None) -> Array:
    if dtype is None or tf.is_tensor(obj):
        tensor = tf.convert_to_tensor(obj)
        return tensor if dtype is None else tf.cast(tensor, dtype)
    # tf.cast would round a Python number through float32.
    return tf.constant(np.asarray(obj).astype(tf.as_dtype(dtype).as_numpy_dtype))


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None
) -> Array:
    return tf.range(start, stop, step, dtype=dtype)


def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return tf.fill([shape] if isinstance(shape, int) else shape, asarray(fill_value, dtype=dtype))


def zeros(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return full(shape, 0.0, dtype=dtype)


def ones(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return full(shape, 1.0, dtype=dtype)


def full_like(x: Array, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return full(tf.shape(x), fill_value, dtype=dtype or x.dtype)


def zeros_like(x: Array, /, *, dtype: Any = None, device: Any = None) -> Array:
    return tf.zeros_like(x, dtype)


def ones_like(x: Array, /, *, dtype: Any = None, device: Any = None) -> Array:
    return tf.ones_like(x, dtype)


# Elementwise


def _match(x1: ArrayLike, x2: ArrayLike) -> tuple[Array, Array]:
    if not tf.is_tensor(x2) and tf.is_tensor(x1):
        return x1, tf.convert_to_tensor(x2, x1.dtype)
    if not tf.is_tensor(x1) and tf.is_tensor(x2):
        return tf.convert_to_tensor(x1, x2.dtype), x2
    return x1, x2


def _binary(operation: Callable[[Array, Array], Array]) -> Callable[[ArrayLike, ArrayLike], Array]:
    return lambda x1, x2, /: operation(*_match(x1, x2))


def _float_test(operation: Callable[[Array], Array], otherwise: builtins.bool) -> Any:
    return lambda x, /: operation(x) if x.dtype.is_floating else full_like(x, otherwise, dtype=bool)


abs, negative, sign, square, sqrt = tf.abs, tf.negative, tf.sign, tf.square, tf.sqrt
ceil, floor, round = tf.math.ceil, tf.floor, tf.round
exp, expm1, log, log1p = tf.exp, tf.math.expm1, tf.math.log, tf.math.log1p
sin, cos, tan, asin, acos, atan = tf.sin, tf.cos, tf.tan, tf.asin, tf.acos, tf.atan
sinh, cosh, tanh, asinh, acosh, atanh = tf.sinh, tf.cosh, tf.tanh, tf.asinh, tf.acosh, tf.atanh
isnan = _float_test(tf.math.is_nan, False)
isinf = _float_test(tf.math.is_inf, False)
isfinite = _float_test(tf.math.is_finite, True)
logical_not, bitwise_invert = tf.logical_not, tf.bitwise.invert

add, subtract, multiply = _binary(tf.add), _binary(tf.subtract), _binary(tf.multiply)
divide, pow, atan2 = _binary(tf.divide), _binary(tf.pow), _binary(tf.atan2)
floor_divide, remainder = _binary(tf.math.floordiv), _binary(tf.math.floormod)
maximum, minimum = _binary(tf.maximum), _binary(tf.minimum)
equal, not_equal = _binary(tf.equal), _binary(tf.not_equal)
less, less_equal = _binary(tf.less), _binary(tf.less_equal)
greater, greater_equal = _binary(tf.greater), _binary(tf.greater_equal)
logical_and, logical_or = _binary(tf.logical_and), _binary(tf.logical_or)
logical_xor = _binary(tf.math.logical_xor)
bitwise_and, bitwise_or = _binary(tf.bitwise.bitwise_and), _binary(tf.bitwise.bitwise_or)
bitwise_xor = _binary(tf.bitwise.bitwise_xor)
bitwise_left_shift = _binary(tf.bitwise.left_shift)
bitwise_right_shift = _binary(tf.bitwise.right_shift)


def where(condition: Array, x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return tf.where(condition, *_match(x1, x2))


def clip(x: Array, /, min: ArrayLike = None, max: ArrayLike = None) -> Array:
    x = x if min is None else where(less(x, min), min, x)
    return x if max is None else where(greater(x, max), max, x)


# Reductions, searching and sorting


def _reduction(operation: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(
        x: Array, /, *, axis: Axis = None, keepdims: builtins.bool = False, dtype: Any = None
    ) -> Array:
        return operation(x if dtype is None else tf.cast(x, dtype), axis, keepdims)

    return reduce


sum, prod, mean = _reduction(tf.reduce_sum), _reduction(tf.reduce_prod), _reduction(tf.reduce_mean)
max, min = _reduction(tf.reduce_max), _reduction(tf.reduce_min)
any = _reduction(lambda x, *options: tf.reduce_any(tf.cast(x, bool), *options))
all = _reduction(lambda x, *options: tf.reduce_all(tf.cast(x, bool), *options))


def _search(operation: Callable[..., Array], extreme: Callable[..., Array]) -> Callable[..., Array]:
    def search(x: Array, /, *, axis: int | None = None, keepdims: builtins.bool = False) -> Array:
        if x.dtype.is_floating:
            # TensorFlow starts from the finite extreme, and so never finds an entry equal to it.
            # Halving everywhere would flush the smallest numbers.
            x = where(abs(extreme(x, axis=axis, keepdims=True)) > 1, x * 0.5, x)
        if axis is None:
            index = operation(tf.reshape(x, [-1]))
            return tf.reshape(index, tf.ones_like(tf.shape(x))) if keepdims else index
        index = operation(x, axis)
        return tf.expand_dims(index, axis) if keepdims else index

    return search


argmax, argmin = _search(tf.argmax, max), _search(tf.argmin, min)


def cumulative_sum(x: Array, /, *, axis: int | None = None) -> Array:
    return tf.cumsum(x, 0 if axis is None else axis)


def argsort(
    x: Array, /, *, axis: int = -1, descending: builtins.bool = False, stable: builtins.bool = True
) -> Array:
    if x.dtype.is_floating:
        x = where(equal(x, 0.0), 0.0, x)  # XLA would sort -0.0 below 0.0
    direction = "DESCENDING" if descending else "ASCENDING"
    return tf.cast(tf.argsort(x, axis, direction, stable), int64)


def sort(
    x: Array, /, *, axis: int = -1, descending: builtins.bool = False, stable: builtins.bool = True
) -> Array:
    return tf.sort(x, axis, "DESCENDING" if descending else "ASCENDING")


def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    return tf.gather(x, indices, axis=0 if axis is None else axis)


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    """As the standard's, for `indices` that match `x` on the other axes."""
    x, indices = moveaxis(x, axis, -1), moveaxis(indices, axis, -1)
    taken = tf.gather(x, indices, axis=len(x.shape) - 1, batch_dims=len(x.shape) - 1)
    return moveaxis(taken, -1, axis)


# Shapes and linear algebra


def reshape(x: Array, /, shape: Sequence[Any], *, copy: builtins.bool | None = None) -> Array:
    return tf.reshape(x, shape)


def expand_dims(x: Array, /, axis: int) -> Array:
    return tf.expand_dims(x, axis)


def squeeze(x: Array, /, axis: int | tuple[int, ...]) -> Array:
    return tf.squeeze(x, axis)


def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
    return tf.transpose(x, [axis % len(axes) for axis in axes]) if axes else x


def moveaxis(x: Array, source: int, destination: int, /) -> Array:
    if source == destination:
        return x
    if x.shape.rank is None:
        raise ValueError(
            "Only the last `axis` works on a tensor of unknown rank; use axis=-1, or give the "
            "tensor a rank."
        )
    order = list(range(x.shape.rank))
    order.insert(destination % x.shape.rank, order.pop(source))
    return tf.transpose(x, order)


def broadcast_to(x: Array, /, shape: Sequence[Any]) -> Array:
    return tf.broadcast_to(x, shape if len(shape) else tf.zeros([0], int32))


def broadcast_arrays(*arrays: Array) -> list[Array]:
    shape = functools.reduce(tf.broadcast_dynamic_shape, map(tf.shape, arrays))
    known = functools.reduce(tf.broadcast_static_shape, (x.shape for x in arrays))
    return [tf.ensure_shape(tf.broadcast_to(x, shape), known) for x in arrays]


def concat(arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
    return tf.concat(list(arrays), axis)


def stack(arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
    return tf.stack(list(arrays), axis)


def flip(x: Array, /, *, axis: Axis = None) -> Array:
    axes = tf.range(tf.rank(x)) if axis is None else tf.reshape(axis, [-1])
    return tf.reverse(x, axes)


matrix_transpose = tf.linalg.matrix_transpose


def matmul(x1: Array, x2: Array, /) -> Array:
    if x2.shape.rank == 1:
        return matmul(x1, x2[:, None])[..., 0]
    if x1.shape.rank == 1:
        return tf.matmul(x1[None], x2)[..., 0, :]
    return tf.matmul(x1, x2)
