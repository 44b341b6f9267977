"""The way from a function of segments to its op."""

from typing import Any

from nanproof._backends.numpy.backend import NUMPY
from nanproof._calls.arguments import Arguments, check_axis, check_real, check_static, same_shape
from nanproof._calls.checks import Fault, checked
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS, INTEGERS, working
from nanproof._core.host import host_array
from nanproof._core.op import Op, Task
from nanproof._core.typing import Array, ArrayLike, ArrayT, Input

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
    backend, scores = given.backend, given.floats("x")
    shape = backend.shape(scores)
    if shape == ():
        raise ValueError("`x` is 0-d; it needs an axis for `segment_ids` to divide.")
    axis = check_axis(axis, shape)
    own, dtype = given.form("segment_ids")
    check_real("segment_ids", dtype)
    wanted = (None if shape is None else shape[axis],)
    if own is not None and not same_shape(own, wanted):
        raise ValueError(
            f"`segment_ids` has shape {own}; it needs one id for each entry of `x`, of shape "
            f"{shape}, along `axis`: shape {wanted}."
        )

    # Ids on the host are read there, which needs no float64 on the device, nor a wait for it.
    reader = NUMPY if given.is_on_host("segment_ids") else backend
    shown = (
        host_array("segment_ids", segment_ids) if reader is NUMPY else given.array("segment_ids")
    )
    ids = _as_ids(reader, shown)
    count = _inferred(reader, ids) if num_segments is None else _count(given, num_segments)
    placed = ids if reader is backend else backend.from_host("segment_ids", ids, None, scores)
    placed = backend.xp.reshape(placed, (-1, *[1] * (-axis - 1)))
    task = Task(op, given.dtype, axis, options=(count,), width=count)
    result = backend.run(task, [scores, given.mask(shape), placed])

    def faults() -> list[Fault]:
        below = f" below num_segments ({count})" if isinstance(count, int) else ""
        cause = f"an id must be a whole number{below}, or negative for padding"
        return [Fault("segment_ids", cause, backend.flatten(placed) >= count, shown)]

    def symptom() -> bool | None:
        return backend.truth(backend.xp.any(placed >= count))

    finished: ArrayT = backend.finish(checked(backend, result, symptom, faults))
    return finished


def _as_ids(backend: Backend, ids: Array) -> Array:
    xp, dtype, wide = backend.xp, backend.dtype_of(ids), backend.index_dtype()
    if dtype in FLOATS:
        ids = backend.cast(backend.stop_gradient(ids), working(dtype))
        whole = xp.equal(xp.floor(ids), ids) & (ids < 2.0**31)
        index = backend.cast(xp.where(whole & (ids >= 0), ids, -1.0), wide)
        return xp.where(whole, index, _PAST)
    index = backend.cast(ids, wide)
    # A huge unsigned one wraps around in the cast.
    return xp.where(index < 0, _PAST, index) if dtype.startswith("uint") else index


def _inferred(backend: Backend, ids: Array) -> int:
    xp = backend.xp
    if backend.truth(xp.any(ids >= 0)) is None:
        raise ValueError(
            "`num_segments` is None, but compiled code cannot look at the ids; pass their number."
        )
    return int(xp.max(xp.where((ids >= 0) & (ids < _PAST), ids, -1))) + 1 if ids.shape[0] else 0


def _count(given: Arguments, num_segments: ArrayLike) -> Any:
    """An int; or a scalar array, in a graph whose sizes need not be known before it runs."""
    backend, array = given.backend, given.native("num_segments")
    if array is None or backend.shape(array) or backend.dtype_of(array) not in INTEGERS:
        return check_static("num_segments", num_segments, 0, _PAST - 1)
    if backend.truth(array >= 0) is not None:
        return check_static("num_segments", int(array), 0, _PAST - 1)
    if backend.name != "tensorflow":
        raise TypeError("`num_segments` is traced, but it sets a size; pass a Python integer.")
    return backend.cast(array, backend.index_dtype())
