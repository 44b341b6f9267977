"""The way from a public function to its op, for elementwise and row functions."""

from collections.abc import Mapping, Sequence
from typing import Any

from nanproof._calls import late_shapes
from nanproof._calls.arguments import Arguments, check_axes, plain_operands, plain_options
from nanproof._core.backend import Backend, is_python_number
from nanproof._core.dtypes import working
from nanproof._core.op import Op, Task
from nanproof._core.typing import Array, ArrayLike, ArrayT, Axis, MixedInput, Tensor


def elementwise(op: Op, **operands: MixedInput[ArrayT]) -> ArrayT:
    """Check the operands of an elementwise function and run its op."""
    arrays = list(operands.values())
    if plain := plain_operands(arrays, numbers=True):
        backend, dtype = plain
    else:
        given = Arguments(operands)
        backend, dtype, arrays = given.backend, given.dtype, given.elementwise(*operands)
    result: ArrayT = backend.finish(backend.run(Task(op, dtype), arrays))
    return result


def over_rows(
    op: Op,
    operands: Mapping[str, MixedInput[ArrayT]],
    axis: Axis,
    *,
    keepdims: bool = False,
    widen: bool = False,
    numbers: Sequence[float | None] = (),
    **options: ArrayLike,
) -> ArrayT:
    """Check the arguments of a function of one or two arrays of rows, and run its op.

    The op takes the operands, then the `options` in their order, then `numbers`.
    With `widen`, halves give float32.
    """
    arrays: list[Any] = list(operands.values())
    # The commonest call needs few checks, and on small arrays they are most of its cost.
    if (
        type(axis) is int
        and axis == -1
        and (settings := plain_options(options)) is not None
        and (plain := plain_operands(arrays))
    ):
        (backend, dtype), axes = plain, (-1,)
        arrays += settings
    else:
        given = Arguments(operands, **options)
        backend, dtype, arrays = given.backend, given.dtype, given.broadcast(*operands)
        if options.get("weights") is not None:
            arrays[0] = given.spread_over(arrays[0], "weights")
        shape = backend.shape(arrays[0])
        axes = check_axes(axis, shape)  # type: ignore[assignment]
        arrays[0] = given.checked_when_run(arrays[0], late_shapes.of_rows, axes)
        arrays += [given.option(name, shape, axes) for name in options]
    dtype = working(dtype) if widen else dtype
    result: ArrayT = map_rows(backend, op, dtype, [*arrays, *numbers], axes, keepdims=keepdims)
    return result


def map_rows(
    backend: Backend,
    op: Op,
    dtype: str,
    arrays: Sequence[ArrayLike],
    axes: tuple[int, ...] | None,
    *,
    keepdims: bool = False,
) -> Tensor:
    """Run an op along `axes` of the first array, to which the others broadcast; None means all."""
    reduces = op.kind == "reduction"
    if axes is not None and len(axes) == 1:
        task = Task(op, dtype, axes[0], reduces and not keepdims)
        return backend.finish(backend.run(task, arrays))

    xp, lead, task = backend.xp, arrays[0], Task(op, dtype, -1, reduces)
    if axes is None or len(axes) == len(backend.shape(lead) or ()):
        flat = [
            a if a is None or is_python_number(a) else _flatten(backend, a, lead) for a in arrays
        ]
        result = backend.run(task, flat)
        if not reduces:
            result = backend.reshape_like(result, lead)
        elif keepdims and axes is None:
            result = backend.reshape_like(result, xp.sum(lead, keepdims=True))
        elif keepdims:
            result = xp.reshape(result, (1,) * len(axes or ()))
        return backend.finish(result)

    sizes = backend.sizes(lead)
    rank = len(sizes)
    kept = [i for i in range(rank) if i - rank not in axes]
    order = (*kept, *[axis + rank for axis in axes])
    merged = [
        a if a is None or is_python_number(a) else _merge(backend, a, sizes, order, len(kept))
        for a in arrays
    ]
    result = backend.run(task, merged)
    if not reduces:
        result = xp.reshape(result, tuple(sizes[i] for i in order))
        result = xp.permute_dims(result, tuple(order.index(i) for i in range(rank)))
        result = backend.contiguous(result)
    elif keepdims:
        result = xp.reshape(result, tuple(sizes[i] if i in kept else 1 for i in range(rank)))
    return backend.finish(result)


def _flatten(backend: Backend, array: Array, lead: Array) -> Array:
    if array is not lead and backend.shape(array) != ():
        array = backend.broadcast_pair(array, lead)[0]
    return backend.flatten(array)


def _merge(
    backend: Backend, array: Array, sizes: Sequence[Any], order: tuple[int, ...], batch: int
) -> Array:
    """Move the axes after the first `batch` of `order` to the end, and make one of them."""
    xp = backend.xp
    array = xp.permute_dims(backend.with_leading_axes(array, len(order)), order)
    front = tuple(backend.sizes(array)[:batch])
    if all(n == 1 for n in (backend.shape(array) or ())[batch:]):
        return xp.reshape(array, (*front, 1))
    row, length = tuple(sizes[i] for i in order[batch:]), 1
    for n in row:
        length = length * n
    return xp.reshape(xp.broadcast_to(array, (*front, *row)), (*front, length))
