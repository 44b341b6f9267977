"""Draws from categorical distributions, by the algorithms of `docs/sampling.md`."""

import math
from collections.abc import Callable
from typing import Literal

from nanproof._calls.arguments import Call, check_axis, check_flag, check_integer
from nanproof._calls.checks import Fault, checked
from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend
from nanproof._core.draws import (
    EXHAUSTED,
    FAN_OUT,
    HAS_NAN,
    MAX_DRAWS,
    NEGATIVE,
    NO_CLASS,
    WORD_PAIRS,
)
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.op import Task, to_last, with_rank
from nanproof._core.typing import Array, ArrayLike
from nanproof._formulas.categorical import Categorical
from nanproof._functions.filters import checked_filters, survivors
from nanproof._functions.stream import random_words, seed_key, top_bits

_CAUSES = {
    HAS_NAN: "it holds a NaN",
    NEGATIVE: "it holds a negative probability",
    NO_CLASS: "there is no class left, since every one has probability 0",
    EXHAUSTED: "there is no class left to draw without replacement",
}


@public
def sample(
    logits: ArrayLike,
    axis: int = -1,
    *,
    seed: ArrayLike = None,
    num_samples: int | None = None,
    replacement: bool = True,
    where: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    on_invalid: Literal["raise"] | int = "raise",
) -> Array:
    """Draw class indices from ``softmax(logits)``. A class of probability 0 is never drawn.

    Parameters
    ----------
    logits : array_like
    axis : int
    seed : int, 0-d integer array or JAX key, optional
        An integer in [0, 2**31) gives the same draws on every backend. None uses the
        framework's global generator, which JAX does not have.
    num_samples : int, optional
        Draws a row, along a new last axis. None gives one draw, and no such axis.
    replacement : bool
        Whether a row may draw a class more than once.
    where, temperature
        As in `softmax`. At temperature 0 the draw is the first largest logit.
    top_k, top_p, min_p
        As in `filter_logits`; they apply after `where` and `temperature`.
    on_invalid : "raise" or int
        What to do with a draw from a row that holds a NaN or has no class left: raise, or
        give this integer. Compiled code cannot raise and gives -1; see `checks`.
    """
    call = Call({"logits": logits}, where=where, temperature=temperature, seed=seed)
    b, x = call.backend, call.floats("logits")
    shape = b.shape(x)
    index = check_axis(axis, shape)
    rows = [x, call.mask(shape), call.temperature(shape, (index,))]
    arrays = [None if a is None else to_last(b, with_rank(b, a, 1), index) for a in rows]
    arrays += [*checked_filters(call, top_k, top_p, min_p), seed_key(call, seed, x)]
    return _draw(call, "logits", _sample, arrays, num_samples, replacement, on_invalid)


@public
def sample_probs(
    probs: ArrayLike,
    axis: int = -1,
    *,
    seed: ArrayLike = None,
    num_samples: int | None = None,
    replacement: bool = True,
    on_invalid: Literal["raise"] | int = "raise",
) -> Array:
    """Draw class indices in proportion to `probs`. A class of weight 0 is never drawn.

    Parameters
    ----------
    probs : array_like
        Weights of any total. Those that are `+inf` share the mass; a negative one makes its row
        invalid.
    axis, seed, num_samples, replacement, on_invalid
        As in `sample`.
    """
    call = Call({"probs": probs}, seed=seed)
    b, p = call.backend, call.floats("probs")
    arrays = [to_last(b, with_rank(b, p, 1), check_axis(axis, b.shape(p))), seed_key(call, seed, p)]
    return _draw(call, "probs", _sample_probs, arrays, num_samples, replacement, on_invalid)


def _draw(
    call: Call,
    name: str,
    formula: Callable[..., Array],
    arrays: list[Array | None],
    num_samples: int | None,
    replacement: bool,
    on_invalid: str | int,
) -> Array:
    b, xp = call.backend, call.backend.xp
    count = 1 if num_samples is None else check_integer("num_samples", num_samples, 0, MAX_DRAWS)
    if isinstance(on_invalid, str) and on_invalid != "raise":
        raise ValueError(f'`on_invalid` must be "raise" or an integer, got {on_invalid!r}.')
    raises = isinstance(on_invalid, str)
    fill = -1 if raises else check_integer("on_invalid", on_invalid, -(2**31), 2**31 - 1)
    options = (count, check_flag("replacement", replacement))
    draws = b.run(Task(formula, call.working, -1, False, options), arrays)
    invalid = draws < 0

    def faults() -> list[Fault]:
        # Only the first bad row's cause is true, so that the error names that row.
        code = xp.min(draws, axis=-1)
        flat = xp.reshape(code, (-1,))
        first = b.reshape_like(b.one_at(b.argmax(b.cast(flat < 0, "float32")), flat), code)
        return [Fault(name, text, first & xp.equal(code, key)) for key, text in _CAUSES.items()]

    if raises and count:
        draws = checked(b, draws, lambda: invalid, faults)
    result = xp.where(invalid, fill, draws)
    return b.finish(xp.squeeze(result, axis=-1) if num_samples is None else result)


def _sample_probs(b: Backend, probs: Array, key: Array, count: int, replacement: bool) -> Array:
    xp, negative = b.xp, probs < 0
    logits = xp.log(xp.where(negative, 0.0, b.constant(probs)))
    task = Task(_sample, b.dtype_of(probs), -1, False, (count, replacement))
    draws = b.run(task, [logits, None, None, None, None, None, key])
    return xp.where(xp.any(negative, axis=-1, keepdims=True), NEGATIVE, draws)


def _sample(
    b: Backend,
    logits: Array,
    mask: Array | None,
    temperature: Array | None,
    top_k: Array | None,
    tail: Array | None,
    min_p: Array | None,
    key: Array,
    count: int,
    replacement: bool,
) -> Array:
    """`count` draws a row, with a negative code for each that is invalid."""
    xp, x = b.xp, b.constant(logits)
    if mask is not None:
        x = xp.where(mask, x, -math.inf)
    if b.may_be_empty(x):
        x = xp.concat([x, xp.full_like(b.sum(x), -math.inf)], axis=-1)
    if temperature is not None:
        temperature = b.constant(temperature)
    rows = Categorical(b, x, None, temperature)
    weights = rows.weights()
    live = ~rows.dead & survivors(b, x, weights, top_k, tail, min_p)
    cold = None if temperature is None else temperature < SMALLEST_NORMAL[b.dtype_of(x)]

    flat = xp.reshape(rows.peak, (-1,))
    row = b.reshape_like(b.arange(b.length(flat), flat), rows.peak)
    draw = b.arange(count, x)
    if replacement:
        draws = _descend(b, xp.where(live, weights, 0.0), key, row, draw)
        if cold is not None:
            draws = xp.where(cold, rows.top_index, draws)
    else:
        noise = _gumbel(b, key, row, x)
        scores = xp.where(xp.isinf(x), 0.0, x)
        if temperature is not None:
            # Scaling down whichever is the smaller part cannot overflow.
            scores = scores / xp.where(temperature > 1, temperature, 1.0)
            noise = noise * xp.where(cold, 0.0, xp.where(temperature > 1, 1.0, temperature))
        draws = _race(b, scores, noise, live, draw)
    return xp.where(rows.has_nan(), HAS_NAN, xp.where(rows.empty, NO_CLASS, draws))


def _descend(b: Backend, weights: Array, key: Array, row: Array, draw: Array) -> Array:
    """Walk down a tree of sums, choosing a child by its weight at each level."""
    xp, dtype = b.xp, b.dtype_of(weights)
    like = b.broadcast_pair(row, draw)[0]
    row = xp.reshape(row, (-1,))
    rows, count = b.length(row), b.length(draw)
    levels = _tree(b, xp.reshape(weights, (rows, b.length(weights))), rows)

    position = draw[:, None] * WORD_PAIRS + b.arange((len(levels) + 1) // 2, draw)
    words = random_words(b, key, row[:, None, None], position)
    child = b.arange(FAN_OUT, draw)
    node = xp.zeros_like(xp.reshape(like, (rows, count, 1)))
    for depth in range(len(levels) - 1, -1, -1):
        index = xp.reshape(node * FAN_OUT + child, (rows, count * FAN_OUT))
        shares = b.take(levels[depth], index)
        shares = xp.reshape(shares, (rows, count, FAN_OUT))
        word = words[depth % 2][..., depth // 2 : depth // 2 + 1]
        goal = (top_bits(b, word, dtype) + 0.5) * 2.0**-23 * b.sum(shares)
        # A running sum need not be monotone, so a child must also have weight to be chosen.
        passed = (b.running_sum(shares) > goal) & (shares > 0)
        last = xp.max(xp.where(shares > 0, child, 0), axis=-1, keepdims=True)
        node = node * FAN_OUT + xp.min(xp.where(passed, child, last), axis=-1, keepdims=True)
    return b.reshape_like(node, like)


def _tree(b: Backend, level: Array, rows: int) -> list[Array]:
    """The weights, then their sums by `FAN_OUT`, and so on, each padded to whole nodes."""
    xp, levels = b.xp, []
    for _ in range(2 * WORD_PAIRS):
        length = b.length(level)
        nodes = (length + FAN_OUT - 1) // FAN_OUT
        zeros = xp.broadcast_to(xp.zeros_like(level[:, :1]), (rows, nodes * FAN_OUT - length))
        levels.append(xp.concat([level, zeros], axis=1))
        # If the length is unknown, spare levels have one child each, and change no draw.
        if not b.may_be_empty(level) and nodes == 1:
            break
        level = xp.sum(xp.reshape(levels[-1], (rows, nodes, FAN_OUT)), axis=-1)
    return levels


def _gumbel(b: Backend, key: Array, row: Array, like: Array) -> Array:
    xp, dtype = b.xp, b.dtype_of(like)
    high, low = random_words(b, key, row, b.arange(b.length(like), like))
    # The winners are the smallest numbers, and a second word keeps those from tying.
    uniform = (top_bits(b, high, dtype) + (top_bits(b, low, dtype) + 0.5) * 2.0**-23) * 2.0**-23
    return -xp.log(-xp.log1p(-xp.where(uniform < 1 - 2.0**-24, uniform, 1 - 2.0**-24)))


def _race(b: Backend, scores: Array, noise: Array, live: Array, draw: Array) -> Array:
    """The live classes in falling order of `scores + noise`."""
    xp = b.xp
    total = scores + noise
    # A large score rounds its noise away, so what was lost breaks the ties.
    order = xp.argsort(noise - (total - scores), axis=-1, descending=True, stable=True)
    ranked = b.take(xp.where(live, total, -math.inf), order)
    winners = xp.argsort(ranked, axis=-1, descending=True, stable=True)
    alive = xp.sum(b.cast(live, b.index_dtype()), axis=-1, keepdims=True)
    winners = b.take(winners, xp.where(draw < alive, draw, 0))
    return xp.where(draw < alive, b.take(order, winners), EXHAUSTED)
