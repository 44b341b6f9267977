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
    pointer,
    prefetch,
    words,
)
from nanproof._kernels.cpu.segment_plan import LOOKAHEAD, EachSegment, Role, Sorting
from nanproof._kernels.request import Layout

_IDS, _STARTS, _ORDER, _PLACES = (job.operand_field(i, job.ADDRESS) for i in range(4))
# The job of `EachSegment` is the row kernel's, with more operands: the wholes, the starts and the
# order. These fields follow, and then each operand's role and item size.
_ROW_KERNEL, _SEGMENTS, _CLAIMS, _ROLES = range(4)
_GATHERED, _SCATTERED, _SORTED, _ONE_EACH = map(int, Role)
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
            order[starts[after]] = i
            if own < 0 or own > last:
                places[starts[after]] = -1 if own < 0 else 1
            starts[after] += 1
        return 0

    return c_function(sort, dtype)


def write_segments_job(each: EachSegment, inputs: Sequence[Layout]) -> list[int]:
    fields, sorting = write_job(each.row, inputs), each.sorting
    share_out(fields, _COST * math.prod(each.batch) * sorting.length)
    tables = [table._replace(batch_strides=()) for table in (sorting.starts, sorting.order)]
    fields += [field for operand in (*each.wholes, *tables) for field in operand_fields(operand)]
    claims = min(sorting.segments, _CLAIMS_A_THREAD * fields[job.THREADS_TO_WAKE], _MOST_CLAIMS)
    fields += [fields[job.KERNEL], sorting.segments, claims]
    for whole, role in zip(each.wholes, each.roles, strict=True):
        fields += [int(role), ITEM_SIZES[whole.dtype]]
    fields[job.KERNEL], fields[job.SIZE] = c_function(_each_segment), len(fields)
    fields[job.OPERANDS] = 2 * len(each.wholes) + len(tables)
    fields[job.CHUNK], fields[job.REGIONS] = fields[job.TILES], 1
    return fields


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
                target, source = (b, a) if back else (a, b)
                if size == 4:  # the usual size is spared a call
                    pointer(target, np.int32(0))[0] = pointer(source, np.int32(0))[0]
                else:
                    copy_bytes(target, source, size)
                a, b = a + own[part + job.ROW_STRIDE], b + own[whole + job.ROW_STRIDE]


def _each_segment(address: int) -> int:
    shared = words(address)
    count, end = shared[job.OPERANDS] // 2 - 1, job.HEADER + shared[job.OPERANDS] * job.OPERAND
    starts = pointer(shared[end - 2 * job.OPERAND + job.ADDRESS], np.int32(0))
    segments, claims = shared[end + _SEGMENTS], shared[end + _CLAIMS]
    own_address = copy_to_stack(address, shared[job.SIZE])
    own = words(own_address)
    # The room of one claim's entries serves for each of its segments, and for any smaller claim.
    room = room_size = 0
    while True:
        claim = fetch_and_add(address, 1)
        if claim >= claims:
            return 0
        first, stop = claim * segments // claims, (claim + 1) * segments // claims
        if starts[stop] - starts[first] > room_size:
            room, room_size = starts[first], starts[stop] - starts[first]
        for segment in range(first, stop):
            order = pointer(
                shared[end - job.OPERAND + job.ADDRESS] + 4 * starts[segment], np.int32(0)
            )
            own[job.LENGTH] = own[job.STRETCH] = starts[segment + 1] - starts[segment]
            # Each operand in turn, with the kernel before the last, which is its result.
            for i in range(count):
                part, role = job.HEADER + i * job.OPERAND, shared[end + _ROLES + 2 * i]
                shift = (
                    segment if role == _ONE_EACH else starts[segment] if role == _SORTED else room
                )
                own[part + job.ADDRESS] = (
                    shared[part + job.ADDRESS] + shift * own[part + job.ENTRY_STRIDE]
                )
                if i == count - 1:
                    own[job.NEXT_CLAIM] = 0
                    call(shared[end + _ROW_KERNEL], own_address, 0, 0, 0)
                if role <= _SCATTERED:
                    size = shared[end + _ROLES + 2 * i + 1]
                    _move(own, part, part + count * job.OPERAND, order, size, role == _SCATTERED)
