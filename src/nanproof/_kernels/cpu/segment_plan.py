"""Plans for functions of segments, whose entries lie anywhere along an axis.

One launch sorts the entries by their ids. The other copies each segment's entries side by side,
runs the kernel of an ordinary row op on those, and copies the results back.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from nanproof._core.dtypes import ITEM_SIZES, working
from nanproof._core.graph import Level, Program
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


class Role(IntEnum):
    """How the row kernel comes by an operand's part for a segment."""

    GATHERED = 0
    SCATTERED = 1
    SORTED = 2  # it is in the order of the segments already
    ONE_EACH = 3  # it has one entry a segment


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

    @property
    def batch(self) -> tuple[int, ...]:
        return self.row.batch


def plan_segments(
    of_one: Op, task: Task, layouts: Sequence[Layout | None], incoming: Layout | None = None
) -> Plan | Refusal:
    """The arrays are the entries, the mask and the ids. `of_one` takes the same, of one segment."""
    if task.width == 0:
        return Refusal("an array is empty")
    arrays = tuple(filter(None, layouts))
    inputs = (*arrays, *filter(None, [incoming]))
    frame, workspace = Frame(task, arrays), len(inputs) + 1
    room = Launches(working(task.dtype), tiling.stretch, workspace)

    def table(dtype: str, count: int) -> Operand:
        size = ITEM_SIZES[dtype]
        return Operand(workspace, room.reserve(count * size), dtype, (0,) * len(frame.batch), size)

    *wholes, ids = (frame.operand(i, layout) for i, layout in enumerate(arrays))
    tables = (
        table("int32", task.width + 2),
        table("int32", frame.length + LOOKAHEAD),
        table("int8", frame.length),
    )
    sorting = Sorting(ids._replace(batch_strides=()), *tables, frame.length, task.width)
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
    copies = tuple(
        _room_for_copies(room, workspace, operand, whole.batch, frame.length)
        if role in (Role.GATHERED, Role.SCATTERED)
        else operand
        for operand, role in zip(whole.operands, roles, strict=True)
    )
    each = EachSegment(sorting, whole._replace(operands=copies), whole.operands, tuple(roles))
    return Plan((sorting, each), inputs, (result,), room.workspace, {})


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
