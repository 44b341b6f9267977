"""Top-k, top-p and min-p filters."""

import math

from nanproof._calls.arguments import Call, check_axis, check_integer, check_number
from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend
from nanproof._core.op import map_rows
from nanproof._core.typing import Array, ArrayLike
from nanproof._formulas.categorical import Categorical
from nanproof._formulas.guards import hold_infinite


@public
def filter_logits(
    logits: ArrayLike,
    axis: int = -1,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> Array:
    """Set the logits that the filters remove to `-inf`, and leave the others as they are.

    The filters apply in the order below, each to the survivors of the last, renormalised. None
    turns one off. Ties go to the lower index.

    Parameters
    ----------
    logits : array_like
    axis : int
    top_k : int, optional
        Keep at most this many classes.
    top_p : float, optional
        Keep the smallest set whose probability reaches this, and at least one class.
    min_p : float, optional
        Keep the classes with at least this share of the largest probability.
    """
    call = Call({"logits": logits})
    x = call.floats("logits")
    shape = call.backend.shape(x)
    index = check_axis(axis, shape)
    arrays = [x, *checked_filters(call, top_k, top_p, min_p)]
    return map_rows(
        call.backend, _filter_logits, call.dtype, arrays, () if shape == () else (index,)
    )


def checked_filters(
    call: Call, top_k: int | None, top_p: float | None, min_p: float | None
) -> list[Array | None]:
    """`top_k`, the share that `top_p` may drop, and `min_p`; None for one that removes nothing."""
    count = None if top_k is None else min(check_integer("top_k", top_k, 1), 2**31 - 1)
    tail = 0.0 if top_p is None else 1 - check_number("top_p", top_p, 0, 1)
    floor = 0.0 if min_p is None else check_number("min_p", min_p, 0, 1)
    return [
        None if count is None else call.number(count, call.backend.index_dtype()),
        call.number(tail) if tail else None,
        call.number(floor) if floor else None,
    ]


def survivors(
    b: Backend,
    logits: Array,
    weights: Array,
    top_k: Array | None,
    tail: Array | None,
    min_p: Array | None,
) -> Array:
    """True at the classes that the filters keep. The largest of a row's `weights` is 1."""
    xp = b.xp
    keep = weights >= (0.0 if min_p is None else min_p)
    if top_k is None and tail is None:
        return keep
    logits = xp.where(xp.isnan(logits), -math.inf, logits)
    order = xp.argsort(logits, axis=-1, descending=True, stable=True)
    position = b.arange(b.length(logits), logits)
    kept = position >= 0 if top_k is None else position < top_k
    if tail is not None:
        ranked = xp.where(kept, b.take(weights, order), 0.0)
        total = b.sum(ranked)
        kept = kept & (_sums_to_end(b, ranked, total) > tail * total)
    count = xp.sum(b.cast(kept, b.index_dtype()), axis=-1, keepdims=True)
    at_last = b.one_at(xp.where(count > 0, count - 1, 0), logits)
    last = xp.sum(xp.where(at_last, order, 0), axis=-1, keepdims=True)
    cutoff = b.pick(logits, last)
    return keep & ((logits > cutoff) | (xp.equal(logits, cutoff) & (position <= last)))


def _sums_to_end(b: Backend, weights: Array, total: Array) -> Array:
    """The sum from each entry to the row's end, rounded alike by every framework."""
    xp = b.xp
    weights = xp.flip(weights, axis=-1)
    # These parts are whole multiples of one unit, so they add up exactly in any order.
    coarse = (weights + 2.0 * total) - 2.0 * total
    sums = b.running_sum(coarse) + b.running_sum(weights - coarse)
    return xp.flip(sums, axis=-1)


def _filter_logits(
    b: Backend, logits: Array, top_k: Array | None, tail: Array | None, min_p: Array | None
) -> Array:
    xp, values = b.xp, b.constant(logits)
    rows = Categorical(b, values, None)
    keep = survivors(b, values, rows.weights(), top_k, tail, min_p)
    return xp.where(rows.has_nan(), math.nan, xp.where(keep, hold_infinite(b, logits), -math.inf))
