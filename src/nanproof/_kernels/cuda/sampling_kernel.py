"""The Triton kernel that filters one row and draws from it, as `docs/sampling.md` defines.

It sorts nothing. A filter finds the lowest logit that stays, one bit at a time, and gives the
classes that it drops a negative weight.
"""

# Triton reads annotations as types of its own, and no others may stand here.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl

from nanproof._core import draws, threefry
from nanproof._core.graph import NO_POSITION

WARPS = 16
_BLOCK, _DRAWS = tl.constexpr(4096), tl.constexpr(32)
_FAN_OUT, _WORD_PAIRS = tl.constexpr(draws.FAN_OUT), tl.constexpr(draws.WORD_PAIRS)
_FAN_OUT_BITS = tl.constexpr(draws.FAN_OUT.bit_length() - 1)
_OPEN, _PARITY = tl.constexpr(NO_POSITION), tl.constexpr(threefry.PARITY)
# The eight distances, a byte each.
_ROTATIONS = tl.constexpr(int.from_bytes(bytes(sum(threefry.ROTATIONS, ())), "little"))


@triton.jit
def _threefry(key0, key1, x0, x1):
    key2 = key0 ^ key1 ^ _PARITY
    x0, x1 = x0 + key0, x1 + key1
    for block in tl.static_range(5):
        for step in tl.static_range(block % 2 * 4, block % 2 * 4 + 4):
            distance = tl.full((), _ROTATIONS >> 8 * step & 255, tl.uint32)
            x0 += x1
            x1 = (x1 << distance | x1 >> 32 - distance) ^ x0
        key0, key1, key2 = key1, key2, key0
        x0, x1 = x0 + key0, x1 + key1 + (block + 1)
    return x0, x1


@triton.jit
def _read(logits, weights, length, first):
    """A block's classes, integers in the order of their logits, and their weights."""
    at = first + tl.arange(0, _BLOCK)
    x = tl.load(logits + at, at < length, 0.0)
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    keys = (bits ^ (bits >> 31 | -(2**31))).to(tl.uint32, bitcast=True)
    return at, keys, tl.load(weights + at, at < length, -1.0)


@triton.jit
def _shares(weights, by_weight):
    return tl.where(weights < 0, 0.0, tl.where(by_weight, weights, 1.0))


@triton.jit
def _below(logits, weights, length, key, by_weight):
    """The weight or the number of the remaining classes under a key."""
    total = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, length, _BLOCK):
        _at, keys, own = _read(logits, weights, length, first)
        total += tl.where(keys < key, _shares(own, by_weight), 0.0)
    return tl.sum(total)


@triton.jit
def _trim(logits, weights, length, amount, by_weight):
    """Keep `amount` classes, or drop that share of the weight. The highest class always stays."""
    highest = tl.zeros((), tl.uint32)
    for first in range(0, length, _BLOCK):
        _at, keys, own = _read(logits, weights, length, first)
        highest = tl.maximum(highest, tl.max(tl.where(own >= 0, keys, 0)))
    total = _below(logits, weights, length, highest + 1, by_weight)
    goal = tl.where(by_weight, amount * total, total - amount)
    cutoff, dropped = tl.zeros((), tl.uint32), tl.zeros((), tl.float32)
    for bit in range(31, -1, -1):
        key = cutoff | tl.full((), 1, tl.uint32) << tl.cast(bit, tl.uint32)
        if key <= highest:
            below = _below(logits, weights, length, key, by_weight)
            cutoff, dropped = (
                tl.where(below <= goal, key, cutoff),
                tl.where(below <= goal, below, dropped),
            )

    # Classes that tie at the cutoff go from the last to the first, as long as the goal allows.
    later = tl.zeros((), tl.int32)
    leader = tl.full((), _OPEN, tl.int32)
    for back in range(0, length, _BLOCK):
        at, keys, own = _read(logits, weights, length, (length - 1) // _BLOCK * _BLOCK - back)
        ties = ((keys == cutoff) & (own >= 0)).to(tl.int32)
        count = tl.sum(ties)
        to_the_end = (later + count - tl.cumsum(ties, 0) + 1).to(tl.float32)
        goes = (ties > 0) & (tl.fma(to_the_end, _shares(own, by_weight), dropped) <= goal)
        tl.store(weights + at, -1.0, (at < length) & (goes | (keys < cutoff)))
        later += count
        leader = tl.minimum(leader, tl.min(tl.where((ties > 0) & (keys == highest), at, _OPEN)))
    tl.debug_barrier()
    tl.store(weights + leader, 1.0, leader < length)
    tl.debug_barrier()


@triton.jit
def _last_kept(logits, weights, length, min_p):
    lowest, last = tl.full((), 2**32 - 1, tl.uint32), tl.zeros((), tl.int32)
    for first in range(0, length, _BLOCK):
        at, keys, own = _read(logits, weights, length, first)
        lowest = tl.minimum(lowest, tl.min(tl.where(own >= min_p, keys, lowest)))
        last = tl.maximum(last, tl.max(tl.where((own >= min_p) & (keys == lowest), at, 0)))
    return last


@triton.jit
def _children(tree, size, nodes, least):
    at = nodes[:, None] * _FAN_OUT + tl.arange(0, _FAN_OUT)[None, :]
    weights = tl.load(tree + at, at < size, 0.0)
    return tl.where(weights >= least, weights, 0.0)


@triton.jit
def _build_tree(tree, length, min_p):
    """Returns the depth of the last level, and where it starts."""
    depth, start, size = tl.zeros((), tl.int32), tl.zeros((), tl.int32), length
    while size > _FAN_OUT:
        parents = tl.cdiv(size, _FAN_OUT)
        for first in range(0, parents, _BLOCK // _FAN_OUT):
            nodes = first + tl.arange(0, _BLOCK // _FAN_OUT)
            sums = tl.sum(_children(tree + start, size, nodes, min_p), 1)
            tl.store(tree + start + parents * _FAN_OUT + nodes, sums, nodes < parents)
        tl.debug_barrier()
        depth, start, size = depth + 1, start + parents * _FAN_OUT, parents
    return depth, start


@triton.jit
def _descend(tree, length, min_p, depth, start, key0, key1, counter, draw):
    node, child = tl.zeros_like(draw), tl.arange(0, _FAN_OUT)[None, :]
    while depth >= 0:
        size = (length - 1 >> depth * _FAN_OUT_BITS) + 1
        shares = _children(tree + start, size, node, min_p)
        position = (draw * _WORD_PAIRS + depth // 2).to(tl.uint32)
        even, odd = _threefry(key0, key1, counter + tl.zeros_like(position), position)
        bits = (tl.where(depth % 2 == 0, even, odd) >> 9).to(tl.float32)
        goal = (bits + 0.5) * 2.0**-23 * tl.sum(shares, 1)
        # A running sum need not be monotone, so a child must also have weight to be chosen.
        passed = (tl.cumsum(shares, 1) > goal[:, None]) & (shares > 0)
        last = tl.max(tl.where(shares > 0, child, 0), 1)
        node = node * _FAN_OUT + tl.min(tl.where(passed, child, last[:, None]), 1)
        depth, start = depth - 1, start - size * _FAN_OUT
    return node


@triton.jit
def _array(workspace, offset, dtype: tl.constexpr):
    return (workspace + offset // 64 * 64).to(tl.pointer_type(dtype))


@triton.jit
def _option(workspace, offset, dtype: tl.constexpr):
    return tl.load(_array(workspace, offset, dtype) + tl.program_id(0))


@triton.jit(do_not_specialize=range(2, 15))
def draw_rows(
    result,
    workspace,
    length: tl.int32,
    room: tl.int64,
    count: tl.int32,
    is_ranked: tl.int32,
    at_foregone: tl.int64,
    at_tail: tl.int64,
    at_min_p: tl.int64,
    at_top_k: tl.int64,
    at_key0: tl.int64,
    at_key1: tl.int64,
    at_counter: tl.int64,
    at_weights: tl.int64,
    at_logits: tl.int64,
):
    """With a `count` of 0 it writes the last class that the filters keep."""
    row = tl.program_id(0).to(tl.int64)
    weights = _array(workspace, at_weights, tl.float32) + row * (room // _FAN_OUT * _FAN_OUT)
    logits = _array(workspace, at_logits, tl.float32) + row * (room // _FAN_OUT * _FAN_OUT)
    foregone = _option(workspace, at_foregone, tl.int32)
    top_k, tail = _option(workspace, at_top_k, tl.int64), _option(workspace, at_tail, tl.float32)
    min_p = _option(workspace, at_min_p, tl.float32)
    for stage in range(2):
        is_set = tl.where(stage == 0, (top_k > 0) & (top_k < length), tail > 0)
        if is_set & (is_ranked != 0) & (foregone == _OPEN):
            _trim(
                logits, weights, length, tl.where(stage == 0, top_k.to(tl.float32), tail), stage > 0
            )

    if count == 0:
        last = _last_kept(logits, weights, length, min_p)
        tl.store(result + row, tl.where(foregone == _OPEN, last, foregone))
    else:
        # A sum of weights that each reach `min_p` reaches it too, so one test serves every level.
        depth, start = _build_tree(weights, length, min_p)
        key0 = _option(workspace, at_key0, tl.int64).to(tl.uint32)
        key1 = _option(workspace, at_key1, tl.int64).to(tl.uint32)
        counter = _option(workspace, at_counter, tl.int64)
        own = tl.where(counter < 0, row, counter).to(tl.uint32)
        for first in range(0, count, _DRAWS):
            draw = first + tl.arange(0, _DRAWS)
            found = _descend(weights, length, min_p, depth, start, key0, key1, own, draw)
            found = tl.where(foregone == _OPEN, found, foregone)
            tl.store(result + row * count + draw, found, draw < count)
