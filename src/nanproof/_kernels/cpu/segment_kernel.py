"""The kernels of the functions of segments. `segment_plan.py` gives the outline."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from nanproof._core.dtypes import ITEM_SIZES
from nanproof._kernels.cpu import job
from nanproof._kernels.cpu.compiler import c_function
from nanproof._kernels.cpu.launch import operand_fields, own_job, share_out, write_job
from nanproof._kernels.cpu.pointers import (
    Pointer,
    call,
    copy_bytes,
    copy_to_stack,
    fetch_and_add,
    native,
    on_stack,
    pointer,
    prefetch,
    words,
)
from nanproof._kernels.cpu.segment_plan import LOOKAHEAD, EachSegment, Role, Sorting
from nanproof._kernels.cpu.tiling import LANES
from nanproof._kernels.request import Layout

_IDS, _STARTS, _ORDER, _PLACES = (job.operand_field(i, job.ADDRESS) for i in range(4))
# The job of `EachSegment` is the row kernel's, with more operands: the wholes, the starts and the
# order. These fields follow, and then each operand's role and item size.
_ROW_KERNEL, _TILE_KERNEL, _SEGMENTS, _CLAIMS, _WIDTH, _ROLES = range(6)
_GATHERED, _SCATTERED, _SORTED, _ONE_EACH, _KEPT = map(int, Role)
# An entry costs about as much as this many of an ordinary row.
_COST = 4
_CLAIMS_A_THREAD, _MOST_CLAIMS = 4, 64


def write_sorting_job(sorting: Sorting) -> list[int]:
    tables = [table._replace(batch_strides=()) for table in sorting[1:4]]
    kernel = _sorting_kernel(sorting.ids.dtype)
    return own_job(kernel, [sorting.ids, *tables], [sorting.length, sorting.segments], 0)


@functools.cache
def _sorting_kernel(dtype: str) -> int:
    index = getattr(np, dtype)

    def sort(address: int) -> int:
        fields = words(address)
        length, last = fields[fields[job.SIZE] - 2], fields[fields[job.SIZE] - 1] - 1
        stride = fields[_IDS - job.ADDRESS + job.ENTRY_STRIDE]
        starts, order = pointer(fields[_STARTS], np.int32(0)), pointer(fields[_ORDER], np.int32(0))
        places = pointer(fields[_PLACES], np.int8(0))
        # A counting sort. Each start stands one place on, until its segment's entries move it up.
        for segment in range(last + 3):
            starts[segment] = 0
        for i in range(length):
            own = pointer(fields[_IDS] + i * stride, index(0))[0]
            starts[(0 if own < 0 else last if own > last else own) + 2] += 1
            places[i] = 0
        for segment in range(2, last + 3):
            starts[segment] += starts[segment - 1]
        for i in range(length):
            own = pointer(fields[_IDS] + i * stride, index(0))[0]
            after = (0 if own < 0 else last if own > last else own) + 1
            place = starts[after]
            order[place], starts[after] = i, place + 1
            if own < 0 or own > last:
                places[place] = -1 if own < 0 else 1
        return 0

    return c_function(sort, dtype)


def write_segments_job(each: EachSegment, inputs: Sequence[Layout]) -> list[int]:
    fields, sorting = write_job(each.row, inputs), each.sorting
    share_out(fields, _COST * (1 if each.tile_width else math.prod(each.batch)) * sorting.length)
    tables = [table._replace(batch_strides=()) for table in (sorting.starts, sorting.order)]
    fields += [field for operand in (*each.wholes, *tables) for field in operand_fields(operand)]
    claims = min(sorting.segments, _CLAIMS_A_THREAD * fields[job.THREADS_TO_WAKE], _MOST_CLAIMS)
    length = each.tile_width or each.row.length
    of_tile = write_job(each.row._replace(length=length, stretch=length), inputs)[job.KERNEL]
    fields += [fields[job.KERNEL], of_tile, sorting.segments, claims, each.tile_width]
    for whole, role in zip(each.wholes, each.roles, strict=True):
        fields += [int(role), ITEM_SIZES[whole.dtype]]
    fields[job.KERNEL], fields[job.SIZE] = c_function(_each_segment), len(fields)
    fields[job.OPERANDS] = 2 * len(each.wholes) + len(tables)
    fields[job.CHUNK], fields[job.REGIONS] = fields[job.TILES], 1
    return fields


@native
def _copy(target: int, source: int, size: int) -> None:
    if size == 4:  # the usual sizes are spared a call
        pointer(target, np.int32(0))[0] = pointer(source, np.int32(0))[0]
    elif size == 1:
        pointer(target, np.int8(0))[0] = pointer(source, np.int8(0))[0]
    else:
        copy_bytes(target, source, size)


@native
def _move(own: Pointer, part: int, whole: int, order: Pointer, size: int, back: bool) -> None:
    """Copy a segment's entries from a whole to its part, or back. Both are operands' fields."""
    columns = own[job.LINE_ROWS] if own[part + job.ROW_STRIDE] else 1
    if own[part + job.ROW_STRIDE] == size == own[whole + job.ROW_STRIDE]:
        size, columns = size * columns, 1
    for line in range(own[job.TILES] // own[job.LINE_TILES]):
        near, far = own[part + job.ADDRESS], own[whole + job.ADDRESS]
        for axis in range(job.OUTER_AXES):
            if line:
                line, index = divmod(line, own[job.OUTER_SIZES + axis])
                near += index * own[part + job.OUTER_STRIDES + axis]
                far += index * own[whole + job.OUTER_STRIDES + axis]
        for i in range(own[job.LENGTH]):
            a = near + i * own[part + job.ENTRY_STRIDE]
            b = far + order[i] * own[whole + job.ENTRY_STRIDE]
            prefetch(far + order[i + LOOKAHEAD] * own[whole + job.ENTRY_STRIDE])
            for _ in range(columns):
                _copy(b if back else a, a if back else b, size)
                a, b = a + own[part + job.ROW_STRIDE], b + own[whole + job.ROW_STRIDE]


@native
def _lay_out(starts: Pointer, first: int, stop: int, width: int, slots: Pointer) -> int:
    """How many segments from `first` share a tile. `slots` gets their entries' places in it."""
    rows, origin = 0, starts[first]
    while rows < LANES and first + rows < stop:
        start = starts[first + rows]
        if starts[first + rows + 1] - start > width:
            break
        for i in range(width):  # a fixed count needs no branch, and the next row overwrites
            slots[start - origin + i] = rows * width + i
        rows += 1
    return rows


@native
def _move_numbers(
    near: int, whole: Pointer, order: Pointer, count: int, size: int, back: bool
) -> None:
    """As `_move`, for entries that are single numbers. `whole` is an operand's fields."""
    far, stride = whole[job.ADDRESS], whole[job.ENTRY_STRIDE]
    for i in range(count):
        a, b = near + i * size, far + order[i] * stride
        _copy(b if back else a, a if back else b, size)
        prefetch(far + order[i + LOOKAHEAD] * stride)


@native
def _pad(tile: int, near: int, slots: Pointer, count: int, size: int, back: bool) -> None:
    """Copy entries that lie side by side to their `slots` in a tile, or back."""
    for i in range(count):
        a, b = tile + slots[i] * size, near + i * size
        _copy(b if back else a, a if back else b, size)


def _each_segment(address: int) -> int:
    shared = words(address)
    count, end = shared[job.OPERANDS] // 2 - 1, job.HEADER + shared[job.OPERANDS] * job.OPERAND
    starts = pointer(shared[end - 2 * job.OPERAND + job.ADDRESS], np.int32(0))
    segments, claims = shared[end + _SEGMENTS], shared[end + _CLAIMS]
    own_address = copy_to_stack(address, shared[job.SIZE])
    own = words(own_address)
    width = shared[end + _WIDTH]
    area = LANES * width
    tiles, slots = on_stack(count * area), pointer(on_stack(area), np.int32(0))
    # The room of one claim's entries serves for each of its segments, and for any smaller claim.
    room = room_size = segment = stop = 0
    while True:
        if segment == stop:
            claim = fetch_and_add(address, 1)
            if claim >= claims:
                return 0
            segment, stop = claim * segments // claims, (claim + 1) * segments // claims
            if starts[stop] - starts[segment] > room_size:
                room, room_size = starts[segment], starts[stop] - starts[segment]
        rows = 0
        if width:
            rows = _lay_out(starts, segment, stop, width, slots)
            own[job.LINE_ROWS] = max(rows, 1)
        entries = starts[segment + max(rows, 1)] - starts[segment]
        own[job.LENGTH] = own[job.STRETCH] = width if rows else entries
        order = pointer(shared[end - job.OPERAND + job.ADDRESS] + 4 * starts[segment], np.int32(0))
        # Each operand in turn, with the kernel before the last, which is its result.
        for i in range(count):
            part, role = job.HEADER + i * job.OPERAND, shared[end + _ROLES + 2 * i]
            whole, size = part + count * job.OPERAND, shared[end + _ROLES + 2 * i + 1]
            shift = (
                room if role <= _SCATTERED else segment if role == _ONE_EACH else starts[segment]
            )
            near = shared[part + job.ADDRESS] + shift * own[part + job.ENTRY_STRIDE]
            tile, in_tile = tiles + 8 * area * i, rows > 0 and role != _ONE_EACH
            own[part + job.ADDRESS], back = tile if in_tile else near, role == _SCATTERED
            if i == count - 1:
                own[job.NEXT_CLAIM] = 0
                call(shared[end + (_TILE_KERNEL if rows else _ROW_KERNEL)], own_address, 0, 0, 0)
            if in_tile and back:
                _pad(tile, near, slots, entries, size, back)
            if role not in (_SORTED, _ONE_EACH):
                if width:
                    _move_numbers(near, words(own_address + 8 * whole), order, entries, size, back)
                else:
                    _move(own, part, whole, order, size, back)
            if in_tile and not back:
                for n in range(rows * width * size // 8):  # a place of -1 marks padding
                    words(tile)[n] = -1 if size == 1 and role == _SORTED else 0
                _pad(tile, near, slots, entries, size, back)
        segment += max(rows, 1)
