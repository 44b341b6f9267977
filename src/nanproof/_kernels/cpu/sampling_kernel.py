"""The kernel of the samplers and filters. `sampling_plan.py` gives the outline."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nanproof._core.draws import EXHAUSTED, FAN_OUT, HAS_NAN, NO_CLASS, WORD_PAIRS
from nanproof._core.dtypes import ITEM_SIZES, SMALLEST_NORMAL
from nanproof._kernels.cpu import draws, job, ranking, sampling_plan
from nanproof._kernels.cpu.compiler import c_function
from nanproof._kernels.cpu.launch import write_job
from nanproof._kernels.cpu.pointers import (
    Pointer,
    call,
    copy_to_stack,
    fetch_and_add,
    inlined,
    native,
    on_stack,
    pointer,
    words,
)
from nanproof._kernels.cpu.sampling_plan import ENTRIES, OPTION_BYTES, Sampling
from nanproof._kernels.cpu.tiling import LANES
from nanproof._kernels.request import Layout

# The job is that of the reading kernel, with the result as one more operand. These fields follow,
# and then the job of the weighing kernel.
_READ, _COUNT, _THREAD_BYTES, _ARRAY_BYTES, _NEXT_THREAD, _WEIGH = range(6)
# The reading kernel's outputs, and the result.
_LAST_OPERANDS = ENTRIES + 2
_WEIGHED_LOGITS, _WEIGHED_TEMPERATURE, _WEIGHTS = (
    job.operand_field(i, job.ADDRESS) for i in range(3)
)
# Ranking a class costs about as much as reading this many.
_RANKING_COST = 4
# What each class counts for in `last_kept`. Numba would compile anew for a plain literal.
_ONES: Any = np.int64(0)
_WEIGHED: Any = np.int64(1)
_NAN_ROW: Any = np.int64(-1)
_NO_CUT: Any = np.int64(-1)


def write_sampler_job(request: Sampling, inputs: Sequence[Layout]) -> list[int]:
    fields = write_job(
        request.read, inputs, in_order=True, cost=_RANKING_COST if request.ranked else 1
    )
    own = [fields[job.KERNEL], request.draws, request.thread_bytes, request.array_bytes, 0]
    own += write_job(request.weigh, inputs, in_order=True) if request.ranked else []
    fields += [len(inputs), *[0] * (job.OPERAND - 1), *own]
    variant = request.read.working, request.result.dtype, request.ranked, request.replacement
    fields[job.KERNEL] = _kernel(*variant, request.draws > 0)
    fields[job.SIZE], fields[job.OPERANDS] = len(fields), fields[job.OPERANDS] + 1
    for field in (job.THREADS_TO_WAKE, job.THREADS_TO_START):
        fields[field] = min(fields[field], request.threads)
    return fields


class _Lists(NamedTuple):
    """A thread's lists of the classes that are left in a row."""

    classes: Pointer
    logits: Pointer
    weights: Pointer
    order: Pointer


@inlined
def _top_k(row: Pointer, length: int, top_k: int, lists: _Lists) -> int:
    """Fill the lists, in the order of the classes. Returns their length, or -1 for a NaN row."""
    classes, logits, weights, order = lists
    # The k-th largest of the maxima of some groups is a floor that k logits reach.
    groups, floor = (2 * top_k + 63) & -64, -math.inf
    if 4 * groups <= length:
        ranking.group_maxima(row, length, groups, logits, order)
        floor = logits[
            ranking.last_kept(order, groups, logits, logits, logits, float(groups - top_k), _ONES)
        ]
    count = ranking.candidates(row, length, np.float64(floor), classes, logits, order)
    if count > top_k:  # there are no weights yet, so none may count as too light
        last = ranking.last_kept(order, count, logits, logits, logits, float(count - top_k), _ONES)
        count = ranking.keep_through(last, np.float64(-math.inf), count, classes, logits, weights)
    return count


@inlined
def _weigh(weigh: int, logits: int, weights: int, count: int) -> None:
    """Run the weighing job from one address to another."""
    fields = words(weigh)
    fields[_WEIGHED_LOGITS], fields[_WEIGHTS] = logits, weights
    fields[job.NEXT_CLAIM], fields[job.LENGTH] = 0, count
    call(fields[job.KERNEL], weigh, 0, 0, 0)


@inlined
def _filter_in_place(
    logits: Pointer, weights: Pointer, length: int, tail: Any, min_p: Any, lists: _Lists
) -> None:
    """Zero the weights that `top_p` and `min_p` remove from a whole row."""
    last = _NO_CUT
    if tail > 0:
        lists.weights[0] = math.inf  # to have it in the row's own dtype
        allowance = tail * ranking.lighter_than(weights, length, lists.weights[0])[0]
        if allowance > 0:  # else the row is empty or NaN
            near, left = ranking.near_the_cut(
                weights, length, allowance, lists.weights, lists.order
            )
            last = ranking.last_kept(lists.order, near, logits, logits, weights, left, _WEIGHED)
    if tail > 0 or min_p > 0:
        ranking.clear_after(last, min_p, length, logits, weights)


@inlined
def _by_weight(count: int, tail: Any, min_p: Any, lists: _Lists) -> int:
    """Drop from the lists, which are weighed, the classes that `top_p` and `min_p` remove."""
    classes, logits, weights, order = lists
    if not (tail > 0 or min_p > 0):
        return count
    if tail > 0:
        heavy, allowance = ranking.without_the_lightest(weights, count, np.float64(tail), order)
        last = ranking.last_kept(order, heavy, logits, logits, weights, allowance, _WEIGHED)
    else:
        last = ranking.lowest(logits, count)
    return ranking.keep_through(last, np.float64(min_p), count, classes, logits, weights)


@native
def _read_tile(shared: Pointer, own_address: int, tile: int, shift: int) -> int:
    """Run the reading kernel on one tile, with its outputs `shift` bytes into the workspace.

    Returns the index in its line of the tile's first row.
    """
    own, end = words(own_address), job.HEADER + shared[job.OPERANDS] * job.OPERAND
    first = tile % shared[job.LINE_TILES] * shared[job.TILE_ROWS]
    for field in range(end - _LAST_OPERANDS * job.OPERAND, end - job.OPERAND, job.OPERAND):
        before = first * shared[field + job.ROW_STRIDE]
        own[field + job.ADDRESS] = shared[field + job.ADDRESS] + shift - before
    own[job.CHUNK] = own[job.REGIONS] = 1
    own[job.NEXT_CLAIM], own[job.TILES] = tile, tile + 1
    call(shared[end + _READ], own_address, 0, 0, 0)
    return first  # type: ignore[no-any-return]


@functools.cache
def _kernel(dtype: str, index_dtype: str, ranked: bool, replacement: bool, drawing: bool) -> int:
    """Numba drops the branches that these flags rule out, and compiles only what is left."""
    real, index = getattr(np, dtype), getattr(np, index_dtype)
    size, coldest = ITEM_SIZES[dtype], SMALLEST_NORMAL[dtype]

    def sample(address: int) -> int:
        shared = words(address)
        end = job.HEADER + shared[job.OPERANDS] * job.OPERAND
        count, length, step = shared[end + _COUNT], shared[job.LENGTH], shared[end + _ARRAY_BYTES]
        result = pointer(shared[end - job.OPERAND + job.ADDRESS], index(0))
        padded = (length + FAN_OUT - 1) & -FAN_OUT

        # This thread's copy of the jobs, and its part of the workspace.
        own = copy_to_stack(address, shared[job.SIZE])
        shift = fetch_and_add(address + 8 * (end + _NEXT_THREAD), 1) * shared[end + _THREAD_BYTES]
        options = shared[end - _LAST_OPERANDS * job.OPERAND + job.ADDRESS] + shift
        arrays, weigh = options + ENTRIES * OPTION_BYTES, own + 8 * (end + _WEIGH)
        if ranked:
            lists = _Lists(
                pointer(arrays + sampling_plan.CLASSES * step, np.int32(0)),
                pointer(arrays + sampling_plan.LOGITS * step, real(0)),
                pointer(arrays + sampling_plan.WEIGHTS * step, real(0)),
                pointer(arrays + sampling_plan.ORDER * step, np.int32(0)),
            )
        if replacement:
            tree, starts = pointer(arrays, real(0)), words(on_stack(2 * WORD_PAIRS + 1))
            starts[0] = sampling_plan.TREE * step // size
            root = draws.lay_out_sums(length, starts[0] + padded, starts)
            for i in range(starts[0] if ranked else starts[1], starts[root] + 1):
                tree[i] = 0

        tile = stop = 0
        is_whole = False  # whether the tree holds all of a row, and not some classes among zeros
        while True:
            if tile == stop:
                tile = fetch_and_add(address, shared[job.CHUNK])
                stop = tile + shared[job.CHUNK]
            if tile >= shared[job.TILES]:
                return 0
            first = _read_tile(shared, own, tile, shift)
            for i in range(min(shared[job.TILE_ROWS], shared[job.LINE_ROWS] - first)):
                row = tile // shared[job.LINE_TILES] * shared[job.LINE_ROWS] + first + i
                floats, whole = pointer(options + i * size, real(0)), words(options + i * 8)
                temperature = floats[0]
                key_0, key_1 = (
                    whole[sampling_plan.KEY_0 * LANES],
                    whole[sampling_plan.KEY_1 * LANES],
                )
                counter = (
                    whole[sampling_plan.ROW * LANES]
                    if whole[sampling_plan.ROW * LANES] >= 0
                    else row
                )
                entries, code = arrays + i * padded * size, HAS_NAN
                if ranked:
                    words(weigh)[_WEIGHED_TEMPERATURE] = options + i * size
                    tail = floats[sampling_plan.TAIL * OPTION_BYTES // size]
                    min_p = floats[sampling_plan.MIN_P * OPTION_BYTES // size]
                    logits, top_k = pointer(entries, real(0)), whole[sampling_plan.TOP_K * LANES]
                    top_k = top_k if 0 < top_k < length else length
                    is_sound, kept = 0 <= temperature < math.inf, _NAN_ROW
                    if replacement:
                        leaves = arrays + sampling_plan.TREE * step
                        was_whole, is_whole = is_whole, is_sound and top_k == length
                        if is_whole:
                            _weigh(weigh, entries, leaves, length)
                            weights = pointer(leaves, real(0))
                            _filter_in_place(logits, weights, length, tail, min_p, lists)
                        elif was_whole:
                            for n in range(starts[0], starts[root] + 1):
                                tree[n] = 0
                    if is_sound and not is_whole:
                        kept = _top_k(logits, length, top_k, lists)
                        if kept > 0 and (drawing or tail > 0 or min_p > 0):
                            listed = arrays + sampling_plan.LOGITS * step
                            _weigh(weigh, listed, arrays + sampling_plan.WEIGHTS * step, kept)
                            kept = _by_weight(kept, tail, min_p, lists)
                        code = HAS_NAN if kept < 0 else 0 if kept else NO_CLASS
                else:
                    is_whole, starts[0] = True, i * padded
                    for n in range(length, padded):
                        tree[starts[0] + n] = 0
                if replacement and is_whole:
                    draws.sum_all(tree, starts, root, length)
                    total = tree[starts[root]]
                    code = 0 if total > 0 else NO_CLASS if total == 0 else HAS_NAN

                if not drawing:
                    result[row] = code or lists.classes[ranking.lowest(lists.logits, kept)]
                elif not replacement:
                    temperature = real(0) if temperature < coldest else temperature
                    kept = _race(lists, kept, count, temperature, key_0, key_1, counter)
                    for n in range(count):
                        draw = lists.classes[lists.order[n]] if n < kept else code or EXHAUSTED
                        result[row * count + n] = draw
                else:
                    if ranked and not is_whole:
                        draws.set_weights(tree, starts, root, kept, lists.classes, lists.weights)
                    for n in range(count):
                        draw = -1 if temperature < coldest else n
                        draw = code or draws.descend(
                            tree, starts, root, key_0, key_1, counter, draw
                        )
                        result[row * count + n] = draw
                    if ranked and not is_whole:
                        for n in range(kept):
                            lists.weights[n] = 0
                        draws.set_weights(tree, starts, root, kept, lists.classes, lists.weights)
            tile += 1

    return c_function(sample, dtype, index_dtype, ranked, replacement, drawing)


@inlined
def _race(
    lists: _Lists, kept: int, count: int, temperature: Any, key_0: int, key_1: int, row: int
) -> int:
    """Put up to `count` winners first in `lists.order`, and return how many there are."""
    classes, scores, ties, order = lists
    live = draws.add_noise(kept, classes, scores, ties, temperature, key_0, key_1, row)
    for n in range(live):
        order[n] = n
    if live > count:
        ranking.last_kept(order, live, scores, ties, ties, float(live - count), _ONES)
    ranking.sort(order, min(live, count), scores, ties)
    return min(live, count)
