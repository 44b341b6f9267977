"""The random stream, and the draws that are made from it: the same for a seed on every backend.

It is part of the released API, as `docs/sampling.md` defines it.
"""

import math
from typing import TypeAlias

from nanproof._core.backend import Backend
from nanproof._core.draws import EXHAUSTED, FAN_OUT, WORD_PAIRS
from nanproof._core.threefry import threefry
from nanproof._core.typing import Array, ArrayLike

Key: TypeAlias = tuple[Array, Array]


def random_words(backend: Backend, key: Key, row: Array, position: Array) -> tuple[Array, Array]:
    """The two words at each counter (row, position)."""
    xp = backend.xp

    def wrap(word: Array) -> Array:
        return word if backend.word_dtype == "uint32" else word & 0xFFFFFFFF

    def rotate(word: Array, distance: int) -> Array:
        left = wrap(xp.bitwise_left_shift(word, distance))
        return left | xp.bitwise_right_shift(word, 32 - distance)

    counter = backend.cast(row, backend.word_dtype), backend.cast(position, backend.word_dtype)
    # With an axis, NumPy does not warn that a sum wraps around.
    key_0, key_1 = (backend.with_leading_axes(backend.cast(w, backend.word_dtype), 1) for w in key)
    return threefry(key_0, key_1, *counter, wrap, rotate)


def top_bits(backend: Backend, word: Array, dtype: str) -> Array:
    """A word's top 23 bits as a float. With 24, a uniform number could round to 1."""
    return backend.cast(backend.cast(backend.xp.bitwise_right_shift(word, 9), "int32"), dtype)


def descend(backend: Backend, weights: Array, key: Key, row: Array, draw: Array) -> Array:
    """Walk down a tree of sums, choosing a child by its weight at each level."""
    xp, dtype = backend.xp, backend.dtype_of(weights)
    like = backend.broadcast_pair(row, draw)[0]
    key_0, key_1 = (
        word
        if backend.shape(word) == ()
        else xp.reshape(backend.broadcast_pair(word, row)[0], (-1, 1, 1))
        for word in key
    )
    row = xp.reshape(row, (-1,))
    rows, count = backend.length(row), backend.length(draw)
    levels = _tree(backend, xp.reshape(weights, (rows, backend.length(weights))), rows)

    position = draw[:, None] * WORD_PAIRS + backend.arange((len(levels) + 1) // 2, draw)
    words = random_words(backend, (key_0, key_1), row[:, None, None], position)
    child = backend.arange(FAN_OUT, draw)
    node = xp.zeros_like(xp.reshape(like, (rows, count, 1)))
    for depth in range(len(levels) - 1, -1, -1):
        index = xp.reshape(node * FAN_OUT + child, (rows, count * FAN_OUT))
        shares = backend.take(levels[depth], index)
        shares = xp.reshape(shares, (rows, count, FAN_OUT))
        word = words[depth % 2][..., depth // 2 : depth // 2 + 1]
        goal = (top_bits(backend, word, dtype) + 0.5) * 2.0**-23 * backend.sum(shares)
        # A running sum need not be monotone, so a child must also have weight to be chosen.
        passed = (backend.running_sum(shares) > goal) & (shares > 0)
        last = xp.max(xp.where(shares > 0, child, 0), axis=-1, keepdims=True)
        node = node * FAN_OUT + xp.min(xp.where(passed, child, last), axis=-1, keepdims=True)
    return backend.reshape_like(node, like)


def _tree(backend: Backend, level: Array, rows: int) -> list[Array]:
    """The weights, then their sums by `FAN_OUT`, and so on, each padded to whole nodes."""
    xp, levels = backend.xp, []
    for _ in range(2 * WORD_PAIRS):
        length = backend.length(level)
        nodes = (length + FAN_OUT - 1) // FAN_OUT
        zeros = xp.broadcast_to(xp.zeros_like(level[:, :1]), (rows, nodes * FAN_OUT - length))
        levels.append(xp.concat([level, zeros], axis=1))
        # If the length is unknown, spare levels have one child each, and change no draw.
        if not backend.may_be_empty(level) and nodes == 1:
            break
        level = xp.sum(xp.reshape(levels[-1], (rows, nodes, FAN_OUT)), axis=-1)
    return levels


def gumbel(backend: Backend, key: Key, row: Array, like: Array) -> Array:
    xp, dtype = backend.xp, backend.dtype_of(like)
    high, low = random_words(backend, key, row, backend.arange(backend.length(like), like))
    # The winners are the smallest numbers, and a second word keeps those from tying.
    uniform = (
        top_bits(backend, high, dtype) + (top_bits(backend, low, dtype) + 0.5) * 2.0**-23
    ) * 2.0**-23
    return -xp.log(-xp.log1p(-xp.where(uniform < 1 - 2.0**-24, uniform, 1 - 2.0**-24)))


def race(backend: Backend, scores: Array, noise: Array, live: Array, draw: Array) -> Array:
    """The live classes in falling order of `scores + noise`."""
    xp = backend.xp
    # A fixed seed makes the noise a constant, around which TensorFlow would regroup the sums below.
    noise = xp.where(live, noise, 0.0)
    total = scores + noise
    # A large score rounds its noise away, so what was lost breaks the ties.
    order = xp.argsort(noise - (total - scores), axis=-1, descending=True, stable=True)
    ranked = backend.take(xp.where(live, total, -math.inf), order)
    winners = xp.argsort(ranked, axis=-1, descending=True, stable=True)
    alive = xp.sum(backend.cast(live, backend.index_dtype()), axis=-1, keepdims=True)
    winners = backend.take(winners, xp.where(draw < alive, draw, 0))
    return xp.where(draw < alive, backend.take(order, winners), EXHAUSTED)


def dropout_numbers(backend: Backend, rate: float, like: Array) -> tuple[ArrayLike, float]:
    """The least 16 bits that keep an entry, and what a kept entry is multiplied by."""
    return backend.nearest_integer(rate * 2**16, like), 1 / (1 - rate) if rate < 1 else 0.0


def kept_by_dropout(backend: Backend, key: Key, least: Array, like: Array) -> Array:
    """True for each entry of `like` that stays. A counter serves four, with 16 bits each."""
    xp, length = backend.xp, backend.length(like)
    totals = backend.sum(backend.stop_gradient(like))
    flat = backend.flatten(totals)
    rows, counters = backend.length(flat), (length + 3) // 4
    words = random_words(
        backend, key, backend.arange(rows, like)[:, None], backend.arange(counters, like)
    )
    halves = [half for word in words for half in (word & 0xFFFF, xp.bitwise_right_shift(word, 16))]
    kept = [backend.cast(half, "int32") >= backend.cast(least, "int32") for half in halves]
    return backend.reshape_like(
        xp.reshape(xp.stack(kept, axis=-1), (rows, 4 * counters))[:, :length], like
    )
