"""Check a call's arguments and turn them into arrays of one backend."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nanproof._backends.numpy.backend import NUMPY
from nanproof._calls.axis_labels import check_labels, labelled_types
from nanproof._calls.dispatch import backend_of, common_backend
from nanproof._calls.late_shapes import Findings, LateShape
from nanproof._core.backend import Backend, is_python_number
from nanproof._core.dtypes import FLOATS, INTEGERS, LARGEST, promote, working
from nanproof._core.host import host_array, refuse
from nanproof._core.typing import Array, ArrayLike, Axis, Shape, Tensor

_NUMBERS = (float, int, np.floating, np.integer)
# The options that are numbers, each with the value at which it does nothing.
_NEUTRAL = {"temperature": 1.0, "eps": 0.0, "focal_gamma": 0.0, "label_smoothing": 0.0}


class Arguments:
    """The array arguments of one call.

    `operands` decide the result's dtype; `options` (masks, weights, ...) only share its backend.
    """

    def __init__(self, operands: Mapping[str, ArrayLike], **options: ArrayLike) -> None:
        self._given = {**operands, **options}
        check_labels(self._given)
        self.backend, self._native = common_backend(self._given)
        self._like: Tensor = None
        for name, value in self._native.items():
            self._native[name] = array = self.backend.dense(name, value)
            # A 0-d array may lie on the host while the others do not.
            if self._like is None or self.shape(self._like) == () != self.shape(array):
                self._like = array
        if self.backend is NUMPY:
            self._adopt_numpy_arrays(operands)
        floats = []
        for name in operands:
            if name in self._native and not self.backend.is_number(self._native[name]):
                dtype = self.backend.dtype_of(self._native[name])
                if dtype in FLOATS:
                    floats.append(dtype)
        self.dtype = promote(floats) if floats else self.backend.default_float()
        self.working = working(self.dtype)

    def _adopt_numpy_arrays(self, operands: Mapping[str, ArrayLike]) -> None:
        """With no framework in the call, its arrays set the dtype, or else NumPy's scalars do."""
        for kind in ((np.ndarray, *labelled_types()), np.generic):
            for name, value in operands.items():
                if isinstance(value, kind):
                    self._native[name] = self.backend.dense(name, host_array(name, value))
            if self._native:
                return

    def checked_when_run(self, lead: Array, rules: Callable[..., Findings], *more: Any) -> Array:
        """`lead`, in a graph that fails when it runs unless the shapes obey the `rules`.

        The arguments that are read after this call wait for those checks too.
        """
        backend = self.backend
        if not backend.has_late_sizes or all(
            backend.same_shape(array, array) for array in self._native.values()
        ):
            return lead
        shapes = functools.cache(self._late_shape)
        for name, holds, must in list(rules(shapes, LateShape(*backend.late_shape(lead)), *more)):
            if holds is not True:
                message = f"`{name}` has the wrong shape: it must {must}."
                arrays = [lead, *self._native.values()]
                lead, *guarded = backend.assert_shape(holds, message, self.array(name), arrays)
                self._native = dict(zip(self._native, guarded, strict=True))
        return lead

    def _late_shape(self, name: str) -> LateShape | None:
        if name in self._native:
            return LateShape(*self.backend.late_shape(self._native[name]))
        value = self._given.get(name)
        is_list = isinstance(value, list | tuple) and not any(map(backend_of, value))
        is_host_array = is_list or hasattr(value, "ndim")
        return LateShape(host_array(name, value).shape) if is_host_array else None

    def native(self, name: str) -> Array | None:
        """An argument as it was given, if it is one of the backend's own arrays."""
        return self._native.get(name)

    def array(self, name: str, host_dtype: str | None = None) -> Array:
        """An argument in its own dtype; host data takes `host_dtype`, if that is given."""
        if name in self._native:
            array = self.backend.beside(self._native[name], self._like)
        elif self._given[name] is None:
            refuse(name, "None")
        else:
            array = self.backend.from_host(name, self._given[name], host_dtype, self._like)
        check_real(name, self.backend.dtype_of(array))
        return array

    def is_on_host(self, name: str) -> bool:
        """Whether an argument is numbers, a list or a NumPy array, that can be looked at."""
        return name not in self._native and not self.backend.is_tracing_host_data()

    def on_host(self, name: str) -> Tensor:
        """An argument that `is_on_host`, as a NumPy array."""
        return host_array(name, self._given[name])

    def form(self, name: str) -> tuple[Shape | None, str]:
        """An argument's shape and dtype, without putting host data on the device."""
        if not self.is_on_host(name):
            array = self.array(name)
            return self.backend.shape(array), self.backend.dtype_of(array)
        host = self.on_host(name)
        return host.shape, NUMPY.dtype_of(host)

    def floats(self, name: str) -> Array:
        """An argument as a float array."""
        array = self.array(name, self.working)
        if self.backend.dtype_of(array) in FLOATS:
            return array
        return self.backend.cast(array, self.working)

    def optional_floats(self, name: str) -> Array | None:
        return None if self._given[name] is None else self.floats(name)

    def number_or_floats(self, name: str) -> ArrayLike:
        """An argument as a Python float if it is a number, and else as a float array."""
        value = self._given[name]
        return float(value) if is_python_number(value) else self.floats(name)

    def shape(self, value: ArrayLike) -> Shape | None:
        return () if is_python_number(value) else self.backend.shape(value)

    def elementwise(self, first: str, *others: str) -> list[ArrayLike]:
        """Float arguments that must broadcast against each other."""
        values = [self.floats(first), *map(self.number_or_floats, others)]
        if others:
            broadcast_shape(dict(zip((first, *others), map(self.shape, values), strict=True)))
        return values

    def broadcast(self, *names: str) -> list[Array]:
        """One or two float arguments, broadcast to one shape."""
        arrays = [self.floats(name) for name in names]
        if len(arrays) == 1:
            return arrays
        broadcast_shape(dict(zip(names, map(self.shape, arrays), strict=True)))
        return list(self.backend.broadcast_pair(*arrays))

    def spread_over(self, x: Array, name: str) -> Array:
        """`x`, at the shape to which it broadcasts with another argument."""
        if is_python_number(self._given[name]):
            return x
        own, other = self.shape(x), self.form(name)[0]
        pairs = zip(reversed(own or ()), reversed(other or ()), strict=False)
        if not all(1 in pair or same_size(*pair) for pair in pairs):
            raise ValueError(
                f"`{name}` has shape {other}, which does not broadcast with {own}; their sizes "
                "must be 1 or match, counting from the last."
            )
        is_known = own is not None and None not in own
        if other == () or (is_known and broadcast_shape({"x": own, name: other}) == own):
            return x
        return self.backend.broadcast_pair(x, self.floats(name))[0]

    def condition(self, name: str) -> Array:
        """An argument as a bool array."""
        mask = self.array(name, "mask")
        dtype = self.backend.dtype_of(mask)
        if dtype in FLOATS:
            raise TypeError(
                f"`{name}` has dtype {dtype}, but a float mask may be additive. Pass a bool or "
                f"integer mask that is true where entries are kept, such as {name}=(mask != 0)."
            )
        return mask if dtype == "bool" else self.backend.cast(mask, "bool")

    def mask(self, shape: Shape | None) -> Array | None:
        """The `where` option, checked against the input's shape."""
        if self._given["where"] is None:
            return None
        mask = self.condition("where")
        check_broadcasts_to("where", self.backend.shape(mask), shape)
        return mask

    def option(self, name: str, shape: Shape | None, axes: tuple[int, ...] | None) -> ArrayLike:
        """An option of a function of rows, as its op takes it; None where it does nothing."""
        if name == "where":
            return self.mask(shape)
        if name == "temperature":
            return self.temperature(shape, axes)
        return self.scalar(name) if name in _NEUTRAL else self.weights(name, shape)

    def weights(self, name: str, shape: Shape | None) -> Array | None:
        """An optional float array that broadcasts to the input."""
        weights = self.optional_floats(name)
        if weights is not None:
            check_broadcasts_to(name, self.backend.shape(weights), shape)
        return weights

    def scalar(self, name: str) -> ArrayLike:
        """An option that is a number of at least 0, or a 0-d array; None for the number 0."""
        given = self._given[name]
        if name not in self._native and not isinstance(given, np.ndarray):
            return check_number(name, given, 0, _highest(name, self.working)) or None
        array = self.floats(name)
        if shape := self.backend.shape(array):
            raise ValueError(f"`{name}` has shape {shape}; it must be a number or a 0-d array.")
        return array

    def temperature(self, shape: Shape | None, axes: tuple[int, ...] | None) -> ArrayLike:
        """The `temperature` option; None where it is the number 1."""
        given = self._given["temperature"]
        if is_number(given):
            if given == 1:
                return None
            return check_number("temperature", given, 0, LARGEST[self.working])
        temperature = self.floats("temperature")
        check_one_a_row("temperature", self.backend.shape(temperature), shape, axes)
        return temperature


def check_one_a_row(
    name: str, own: Shape | None, shape: Shape | None, axes: tuple[int, ...] | None
) -> None:
    """An option must be a scalar, or broadcast to the rows of an input of `shape`."""
    if not own or shape is None:
        return
    rank = len(shape)
    wanted = tuple(1 if i - rank in (axes or ()) else n for i, n in enumerate(shape))
    if len(own) != rank or not _broadcasts_to(own, wanted):
        raise ValueError(
            f"`{name}` has shape {own}; it must be a scalar, or have the input's rank and size 1 "
            f"along `axis`, such as {wanted}."
        )


def plain_operands(
    values: Sequence[ArrayLike], *, numbers: bool = False
) -> tuple[Backend, str] | None:
    """The backend and dtype of operands that need no checks, if they are such.

    They are dense float arrays of one type, dtype and shape; or after the first, with `numbers`,
    Python floats.
    """
    first = values[0]
    backend = backend_of(first) or NUMPY
    dtype = backend.plain_float(first)
    for other in values[1:] if dtype else ():
        if numbers and type(other) is float:
            continue
        alike = type(other) is type(first) and backend.plain_float(other) == dtype
        if not (alike and backend.same_shape(first, other)):
            return None
    return (backend, dtype) if dtype else None


def _highest(option: str, dtype: str) -> float:
    return 1 if option == "label_smoothing" else LARGEST[dtype]


def plain_options(options: Mapping[str, ArrayLike]) -> list[float | None] | None:
    """Options as `Arguments.option` gives them, if they need no checks."""
    found: list[float | None] = []
    for name, value in options.items():
        if type(value) is float and name in _NEUTRAL and 0 <= value <= _highest(name, "float32"):
            found.append(None if value == _NEUTRAL[name] else value)
        elif value is None and name not in _NEUTRAL:
            found.append(None)
        else:
            return None
    return found


def is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS) and not isinstance(value, bool)


def check_real(name: str, dtype: str) -> None:
    if dtype not in FLOATS and dtype not in INTEGERS and dtype != "bool":
        refuse(name, f"of dtype {dtype}", f"pass real numbers: {', '.join(FLOATS)} or integers")


def check_number(name: str, value: ArrayLike, low: float, high: float) -> float:
    """A real option in [low, high]."""
    if not is_number(value):
        raise TypeError(f"`{name}` must be a number, got {type(value).__name__}.")
    if not low <= float(value) <= high:
        allowed = f"in [{low}, {high}]" if high <= 1 else f"finite and at least {low}"
        raise ValueError(f"`{name}` must be {allowed}, got {value}.")
    return float(value)


def check_integer(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    """An integer option in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be an integer, got {value!r}.")
    if not low <= value <= high:
        allowed = f"at least {low}" if high == math.inf else f"in [{low}, {high}]"
        raise ValueError(f"`{name}` must be {allowed}, got {value}.")
    return value if isinstance(value, int) else int(value)


def check_static(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    """An integer option that a kernel is compiled for, and so torch.compile must not leave open."""
    return operator.index(check_integer(name, value, low, high))


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, got {value!r}.")
    return bool(value)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {tuple(choices)}, got {value!r}.")


def check_axis(axis: object, shape: Shape | None) -> int:
    """One axis, counted from the end, so that it holds for operands of lower or unknown rank."""
    index = check_static("axis", axis)
    if shape is None:
        if index >= 0:
            raise ValueError(
                f"`axis` is {index}, but the input's rank is unknown. Count from the end, as in "
                "axis=-1, or give the tensor a rank."
            )
        return index
    rank = max(len(shape), 1)
    if not -rank <= index < rank:
        raise ValueError(
            f"`axis` is {index}, out of range for an input of shape {shape}; "
            f"it must be in [{-rank}, {rank - 1}]."
        )
    return index - rank if index >= 0 else index


def check_axes(axis: Axis, shape: Shape | None) -> tuple[int, ...] | None:
    """Sorted axes, counted from the end; None for all the axes of an input of unknown rank."""
    if axis is None:
        return None if shape is None else tuple(range(-len(shape), 0))
    given = axis if isinstance(axis, tuple | list) else (axis,)
    axes = sorted([check_axis(one, shape) for one in given])
    if len(set(axes)) < len(axes):
        raise ValueError(f"`axis` is {axis}, which repeats an axis; name each once.")
    return () if shape == () else tuple(axes)


def same_size(a: int | None, b: int | None) -> bool:
    return a is None or b is None or a == b


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(same_size(m, n) for m, n in zip(a, b, strict=True))


def _broadcasts_to(own: Shape, shape: Shape) -> bool:
    return len(own) <= len(shape) and all(
        m == 1 or same_size(m, n) for m, n in zip(own[::-1], shape[::-1], strict=False)
    )


def check_broadcasts_to(name: str, own: Shape | None, shape: Shape | None) -> None:
    if own is not None and shape is not None and not _broadcasts_to(own, shape):
        raise ValueError(
            f"`{name}` has shape {own}, which does not broadcast to {shape}; each of its "
            "sizes must be 1 or match, counting from the last."
        )


def broadcast_shape(shapes: Mapping[str, Shape | None]) -> Shape | None:
    """The shape that the named shapes broadcast to, if their ranks are known."""
    result: list[int | None] = []
    for shape in shapes.values():
        if shape is None:
            return None
        result = [1] * (len(shape) - len(result)) + result
        for i in range(-len(shape), 0):
            if result[i] == 1 or (result[i] is None and shape[i] != 1):
                result[i] = shape[i]
            elif shape[i] != 1 and not same_size(result[i], shape[i]):
                given = " and ".join(f"`{name}` {own}" for name, own in shapes.items())
                raise ValueError(
                    f"The shapes of {given} do not broadcast; their sizes must be 1 or match, "
                    "counting from the last."
                )
    return tuple(result)
