"""The way from a function of segments to its op."""

import math
from typing import Any

from nanproof._calls import late_shapes
from nanproof._calls.arguments import Arguments, check_axis, check_integer, same_shape
from nanproof._calls.checks import Fault, checked
from nanproof._calls.indices import read_indices
from nanproof._core.backend import Backend
from nanproof._core.dtypes import INTEGERS
from nanproof._core.op import Op, Task
from nanproof._core.typing import Array, ArrayLike, ArrayT, Input, Tensor
from nanproof._formulas.segments import Renumbering, is_past

# Stands for an id that is fractional or huge, and so is past every segment.
_PAST = 2**31 - 1


def over_segments(
    op: Op,
    x: Input[ArrayT],
    segment_ids: ArrayLike,
    num_segments: ArrayLike,
    axis: int,
    where: ArrayLike,
) -> ArrayT:
    """The op takes `x`, the mask, ids that broadcast to `x`, and the number of segments."""
    given = Arguments({"x": x}, segment_ids=segment_ids, num_segments=num_segments, where=where)
    backend, xp, scores = given.backend, given.backend.xp, given.floats("x")
    shape = backend.shape(scores)
    if shape == ():
        raise ValueError("`x` is 0-d; it needs an axis for `segment_ids` to divide.")
    axis = check_axis(axis, shape)
    scores = given.checked_when_run(scores, late_shapes.of_segments, axis)
    own = given.form("segment_ids")[0]
    wanted = (None if shape is None else shape[axis],)
    if own is not None and not same_shape(own, wanted):
        raise ValueError(
            f"`segment_ids` has shape {own}; it needs one id for each entry of `x`, of shape "
            f"{shape}, along `axis`: shape {wanted}."
        )

    reader, shown, ids = read_indices(given, "segment_ids", _PAST)
    mask, by_entry = given.mask(shape), (-1, *[1] * (-axis - 1))

    def placed(ids: Array) -> Array:
        if reader is not backend:
            ids = backend.from_host("segment_ids", ids, None, scores)
        return xp.reshape(ids, by_entry)

    def run(ids: Array, count: Any) -> Tensor:
        task = Task(op, given.dtype, axis, options=(count,), width=count)
        return backend.run(task, [scores, mask, ids])

    # Ids of one width share their kernels.
    ids = reader.cast(ids, reader.index_dtype())
    index = placed(ids)
    if num_segments is not None:
        count = _count(given, num_segments)
    elif mask is None or op.kind == "row":  # spare segments change nothing
        count = _inferred(reader, ids)
    else:
        count = _inferred(backend, xp.where(mask, index, -1))
    if not _is_sparse(count, wanted[0] if own is None else own[0]):
        result = run(index, count)
    elif op.kind == "row":
        renumbered = Renumbering(reader, reader.flatten(ids), count)
        result = run(placed(renumbered.ids), renumbered.count)
    else:
        renumbered = Renumbering(backend, backend.flatten(index), count)
        totals = run(xp.reshape(renumbered.ids, by_entry), renumbered.count)
        totals = renumbered.spread(backend.to_last(totals, axis), -math.inf)
        result = backend.contiguous(backend.move_axis(totals, -1, axis))

    def faults() -> list[Fault]:
        past = backend.to_last(is_past(mask, index, count), axis)
        # To print the number would make torch.compile fix it.
        number = "" if symptom() is None else f" ({count})"
        cause = f"an id must be a whole number below num_segments{number}, or negative for padding"
        others = tuple(range(len(backend.shape(past) or ()) - 1))
        return [Fault("segment_ids", cause, xp.any(past, axis=others), shown)]

    def symptom() -> bool | None:
        seen = backend.truth(xp.any(index >= count))
        return seen and backend.truth(xp.any(is_past(mask, index, count)))

    finished: ArrayT = backend.finish(checked(backend, result, symptom, faults))
    return finished


def _is_sparse(count: Any, length: int | None) -> bool:
    """Whether so many segments may be empty that it pays to sort the ids, and leave those out."""
    if length is not None and not isinstance(length, int):  # an exporter's symbol has no order
        return False
    return length != 0 and (not isinstance(count, int) or count > 4 * (length or 0) + 1024)


def _inferred(backend: Backend, ids: Array) -> int:
    xp = backend.xp
    if backend.truth(xp.any(ids >= 0)) is None:
        raise ValueError(
            "`num_segments` is None, but compiled code cannot look at the ids or at `where`; "
            "pass the number."
        )
    return (
        int(xp.max(xp.where((ids >= 0) & (ids < _PAST), ids, -1))) + 1
        if math.prod(ids.shape)
        else 0
    )


def _count(given: Arguments, num_segments: ArrayLike) -> Any:
    """An int; or a scalar array, in a graph whose sizes need not be known before it runs."""
    backend, array = given.backend, given.native("num_segments")
    if array is None or backend.shape(array) or backend.dtype_of(array) not in INTEGERS:
        return check_integer("num_segments", num_segments, 0, _PAST - 1)
    if backend.truth(array >= 0) is not None:
        return check_integer("num_segments", int(array), 0, _PAST - 1)
    if backend.name != "tensorflow":
        raise TypeError("`num_segments` is traced, but it sets a size; pass a Python integer.")
    return backend.cast(array, backend.index_dtype())
