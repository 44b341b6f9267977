"""Plans for functions of segments, whose entries lie anywhere along an axis.

One launch sorts the entries by their ids. The other copies each segment's entries side by side,
runs the kernel of an ordinary row op on those, and copies the results back. Where an entry is
a single number, short segments are padded and run together as the rows of one tile, and the
gradient reuses the sorted entries.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from nanproof._core.dtypes import ITEM_SIZES, working
from nanproof._core.graph import Level, Node, Program
from nanproof._core.op import Op, Task
from nanproof._core.routes import Refusal
from nanproof._kernels.cpu import tiling
from nanproof._kernels.plan import Frame, Plan
from nanproof._kernels.recorder import Signature, kind_of, record
from nanproof._kernels.request import Layout, Operand, Request, dense
from nanproof._kernels.schedule import Launches

# The row kernel is compiled for any length, as it is for this one.
_ANY_LENGTH = 64
# Entries are fetched so far ahead in the order, whose table is that much longer.
LOOKAHEAD = 32
_WIDEST_TILE = 128


class Role(IntEnum):
    """How the row kernel comes by an operand's part for a segment."""

    GATHERED = 0
    SCATTERED = 1
    SORTED = 2  # it is in the order of the segments already
    ONE_EACH = 3  # it has one entry a segment
    KEPT = 4  # gathered into the order of the segments, where it stays


class Sorting(NamedTuple):
    """Writes where each segment `starts` in the sorted `order`, and each sorted entry's `place`.

    That is the entry's id if its segment were the only one: -1 for padding, 0, or 1 if too large.
    """

    ids: Operand
    starts: Operand
    order: Operand
    places: Operand
    length: int
    segments: int
    batch: tuple[int, ...] = ()


class EachSegment(NamedTuple):
    """Runs `row` for each segment, on copies of parts of the `wholes`."""

    sorting: Sorting
    row: Request
    wholes: tuple[Operand, ...]
    roles: tuple[Role, ...]
    tile_width: int  # the longest segment that shares a tile, or 0

    @property
    def batch(self) -> tuple[int, ...]:
        return self.row.batch


def plan_segments(
    of_one: Op,
    task: Task,
    layouts: Sequence[Layout | None],
    incoming: Layout | None = None,
    forward: Plan | None = None,
) -> Plan | Refusal:
    """The arrays are the entries, the mask and the ids. `of_one` takes the same, of one segment."""
    if task.width == 0:
        return Refusal("an array is empty")
    arrays = tuple(filter(None, layouts))
    inputs = (*arrays, *filter(None, [incoming, forward and dense("uint8", (forward.workspace,))]))
    frame, workspace = Frame(task, arrays), len(inputs) + 1
    room = Launches(working(task.dtype), tiling.stretch, workspace)

    def table(dtype: str, count: int) -> Operand:
        size = ITEM_SIZES[dtype]
        return Operand(workspace, room.reserve(count * size), dtype, (0,) * len(frame.batch), size)

    *wholes, ids = (frame.operand(i, layout) for i, layout in enumerate(arrays))
    # Whole vectors, which most segments fit in.
    width = tiling.LANES * math.ceil(1.5 * frame.length / task.width / tiling.LANES)
    width = min(width, _WIDEST_TILE) if math.prod(frame.batch) == 1 else 0
    if forward is None:
        sizes = (
            ("int32", task.width + 2),
            ("int32", frame.length + LOOKAHEAD),
            ("int8", frame.length),
        )
        tables = [table(*size) for size in sizes]
        tables += [table(wholes[0].dtype, frame.length)] if width else []
    else:
        tables = [kept._replace(buffer=len(inputs) - 1) for kept in forward.kept.values()]
    starts, order, places, *in_order = tables
    sorting = Sorting(
        ids._replace(batch_strides=()), starts, order, places, frame.length, task.width
    )
    roles = [*[Role.GATHERED] * len(wholes), Role.SORTED]
    wholes.append(sorting.places)

    signatures = tuple(a and Signature(kind_of(a.dtype), Level.ENTRY) for a in layouts)
    recording = record(of_one, task.dtype, (), signatures)
    nodes = tuple(node for node in recording.inputs if node is not None)
    by_segment = frame.result_level == Level.ROW
    if incoming is None:
        result, program = frame.result(), Program(nodes, (recording.value,))
        roles.append(Role.ONE_EACH if by_segment else Role.SCATTERED)
    else:
        seed, gradients = recording.gradients(frame.result_level)
        result, program = (
            dense(task.dtype, frame.shape),
            Program((*nodes, seed), (gradients[nodes[0]],)),
        )
        wholes.append(frame.operand(len(arrays), incoming))
        roles += [Role.ONE_EACH if by_segment else Role.GATHERED, Role.SCATTERED]
    wholes.append(frame.operand(len(inputs), result))

    whole = Request(
        program, room.working, frame.batch, _ANY_LENGTH, _ANY_LENGTH, tuple(wholes)
    ).merged()
    if width:
        roles[0] = Role.KEPT if forward is None else Role.SORTED
    parts = [
        _room_for_copies(room, workspace, operand, whole.batch, frame.length)
        if role in (Role.GATHERED, Role.SCATTERED)
        else operand
        for operand, role in zip(whole.operands, roles, strict=True)
    ]
    row = whole._replace(operands=(*in_order, *parts[len(in_order) :]))
    row = _as_tile(row, roles, width) if width else row
    each = EachSegment(sorting, row, whole.operands, tuple(roles), width)
    kept = {Node("input", "int", Level.ENTRY): t for t in tables if width}
    launches = (each,) if forward else (sorting, each)
    return Plan(launches, inputs, (result,), room.workspace, kept)


def _as_tile(row: Request, roles: Sequence[Role], width: int) -> Request:
    """The same kernel, on a row for each of several segments."""
    operands = tuple(
        part._replace(batch_strides=(part.entry_stride * (1 if role == Role.ONE_EACH else width),))
        for part, role in zip(row.operands, roles, strict=True)
    )
    return row._replace(batch=(tiling.LANES,), operands=operands)


def _room_for_copies(
    room: Launches, buffer: int, of: Operand, batch: Sequence[int], length: int
) -> Operand:
    """Room for every entry, though a thread uses the same part of it again and again."""
    sizes = [n if stride else 1 for n, stride in zip(batch, of.batch_strides, strict=True)]
    if batch[-1] >= tiling.LANES:  # then a vector runs across the rows
        step, *strides = dense(of.dtype, (length, *sizes)).strides
    else:
        *strides, step = dense(of.dtype, (*sizes, length)).strides
    offset = room.reserve(math.prod(sizes) * length * ITEM_SIZES[of.dtype])
    own = tuple(stride if n > 1 else 0 for n, stride in zip(sizes, strides, strict=True))
    return Operand(buffer, offset, of.dtype, own, step)
