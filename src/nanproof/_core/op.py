"""A formula with its options: what a backend is asked to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nanproof._core.dtypes import FLOATS, HALF_OVERFLOW, working
from nanproof._core.typing import Array

if TYPE_CHECKING:
    from nanproof._core.backend import Backend


class Task(NamedTuple):
    """Everything about a computation but its arrays. Hashable, so that it can key a compilation.

    A backend may run a task by any route whose results obey the rules. `evaluate` is the route
    that always works, and the one that the others are held to.
    """

    # formula(backend, *arrays, *options). One with an axis works along the last, and keeps it.
    formula: Callable[..., Any]
    dtype: str  # of the result; a half is computed in float32
    axis: int | None = None  # negative; None for an elementwise formula
    squeeze: bool = False  # drop the axis, which the formula reduced to size 1
    options: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        """What the kernels know this task by."""
        return self.formula.__name__.lstrip("_")

    def evaluate(self, b: Backend, *arrays: Array | None) -> Array:
        """Run the formula as plain array operations."""
        wide = working(self.dtype)
        operands = [
            b.cast(a, wide) if a is not None and b.dtype_of(a) in FLOATS else a for a in arrays
        ]
        if self.axis is not None:
            operands = [None if a is None else to_last(b, a, self.axis) for a in operands]
        result = self.formula(b, *operands, *self.options)
        if self.squeeze:
            result = b.xp.squeeze(result, axis=-1)
        elif self.axis is not None and self.axis != -1:
            result = b.contiguous(b.move_axis(result, -1, self.axis))
        if isinstance(result, tuple):
            return tuple(_narrow(b, part, self.dtype) for part in result)
        return _narrow(b, result, self.dtype)


def to_last(b: Backend, array: Array, axis: int) -> Array:
    """A view of `array` with `axis`, counted from the end, moved there."""
    return array if axis == -1 else b.move_axis(with_rank(b, array, -axis), axis, -1)


def with_rank(b: Backend, array: Array, rank: int) -> Array:
    """`array` with leading axes of size 1, as broadcasting would give it, up to `rank`."""
    shape = b.shape(array)
    for _ in range(0 if shape is None else rank - len(shape)):
        array = b.xp.expand_dims(array, axis=0)
    return array


def _narrow(b: Backend, result: Array, dtype: str) -> Array:
    if dtype not in HALF_OVERFLOW or b.dtype_of(result) not in FLOATS:
        return result
    # What overflows in the cast is an infinite result, which passes no gradient back.
    value = b.constant(result)
    return b.cast(b.xp.where(b.xp.abs(value) >= HALF_OVERFLOW[dtype], value, result), dtype)


def map_rows(
    b: Backend,
    formula: Callable[..., Array],
    dtype: str,
    arrays: Sequence[Array | None],
    axes: tuple[int, ...] | None,
    keepdims: bool | None = None,
) -> Array:
    """Run a row formula along `axes` of the first array, to which the others broadcast.

    `keepdims` is None for a formula that gives a value for each entry.
    """
    if axes is not None and len(axes) == 1:
        return b.finish(b.run(Task(formula, dtype, axes[0], keepdims is False), arrays))
    xp, lead = b.xp, arrays[0]
    task = Task(formula, dtype, -1, keepdims is not None)
    if axes is None:
        result = b.run(task, [None if a is None else _flatten(b, a, lead) for a in arrays])
        if keepdims is None:
            return b.reshape_like(result, lead)
        return b.reshape_like(result, xp.sum(lead, keepdims=True)) if keepdims else result

    sizes = b.sizes(lead)
    rank = len(sizes)
    kept = [i for i in range(rank) if i - rank not in axes]
    order = (*kept, *[axis + rank for axis in axes])
    merged = [None if a is None else _merge(b, a, sizes, order, len(kept)) for a in arrays]
    result = b.run(task, merged)
    if keepdims is None:
        result = xp.reshape(result, tuple(sizes[i] for i in order))
        result = b.contiguous(xp.permute_dims(result, tuple(order.index(i) for i in range(rank))))
    elif keepdims:
        result = xp.reshape(result, tuple(sizes[i] if i in kept else 1 for i in range(rank)))
    return b.finish(result)


def _flatten(b: Backend, array: Array, lead: Array) -> Array:
    if b.shape(array) == ():
        return array
    return b.xp.reshape(b.broadcast_pair(array, lead)[0], (-1,))


def _merge(
    b: Backend, array: Array, sizes: Sequence[Any], order: tuple[int, ...], batch: int
) -> Array:
    """Move the axes after the first `batch` of `order` to the end, and make one of them."""
    xp = b.xp
    array = xp.permute_dims(with_rank(b, array, len(order)), order)
    front = tuple(b.sizes(array)[:batch])
    if all(n == 1 for n in (b.shape(array) or ())[batch:]):
        return xp.reshape(array, (*front, 1))
    row, length = tuple(sizes[i] for i in order[batch:]), 1
    for n in row:
        length = length * n
    return xp.reshape(xp.broadcast_to(array, (*front, *row)), (*front, length))
