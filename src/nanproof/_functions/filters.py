"""Top-k, top-p and min-p filters."""

import math

from nanproof._calls.arguments import (
    Arguments,
    check_axis,
    check_integer,
    check_number,
    plain_operands,
)
from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend
from nanproof._core.draws import HAS_NAN
from nanproof._core.dtypes import working
from nanproof._core.op import Task, op
from nanproof._core.typing import Array, ArrayT, Input
from nanproof._formulas.categorical import Categorical
from nanproof._formulas.guards import stop_at_infinity
from nanproof._kernels.cpu.sampling import plan_last_kept


@public
def filter_logits(
    logits: Input[ArrayT],
    axis: int = -1,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> ArrayT:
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

    Returns
    -------
    array
        Of the shape and dtype of `logits`. A row that holds a NaN is NaN throughout.

    References
    ----------
    Holtzman, Buys, Du, Forbes and Choi, "The curious case of neural text degeneration", 2020, for
    `top_p`.

    Examples
    --------
    >>> nf.filter_logits([1.0, 3.0, 1.0, 0.0], top_k=2)
    array([  1.,   3., -inf, -inf])
    """
    x: Array = logits
    if plain := plain_operands([x]):
        backend, dtype = plain
    else:
        given = Arguments({"logits": logits})
        backend, dtype, x = given.backend, given.dtype, given.floats("logits")
    shape = backend.shape(x)
    axis, rows = check_axis(axis, shape), backend.flatten(x) if shape == () else x
    task = Task(_last_kept, working(dtype), axis, index_dtype=backend.index_dtype())
    last = backend.run(task, [backend.stop_gradient(rows), *checked_filters(top_k, top_p, min_p)])
    kept = backend.run(Task(_filter_logits, dtype, axis), [rows, last])
    result: ArrayT = backend.finish(backend.reshape_like(kept, x) if shape == () else kept)
    return result


def checked_filters(
    top_k: int | None, top_p: float | None, min_p: float | None
) -> list[float | None]:
    """`top_k`, the share that `top_p` may drop, and `min_p`; None for one that removes nothing."""
    count = None if top_k is None else min(check_integer("top_k", top_k, 1), 2**31 - 1)
    tail = 0.0 if top_p is None else 1 - check_number("top_p", top_p, 0, 1)
    floor = 0.0 if min_p is None else check_number("min_p", min_p, 0, 1)
    return [count, tail if tail else None, floor if floor else None]


def survivors(
    backend: Backend,
    logits: Array,
    weights: Array,
    top_k: Array | None,
    tail: Array | None,
    min_p: Array | None,
) -> Array:
    """True at the classes that the filters keep. The largest of a row's `weights` is 1."""
    xp = backend.xp
    keep = weights >= (0.0 if min_p is None else min_p)
    if top_k is None and tail is None:
        return keep
    logits = xp.where(xp.isnan(logits), -math.inf, logits)
    order = xp.argsort(logits, axis=-1, descending=True, stable=True)
    position = backend.arange(backend.length(logits), logits)
    kept = position >= 0 if top_k is None else position < top_k
    if tail is not None:
        ranked = xp.where(kept, backend.take(weights, order), 0.0)
        total = backend.sum(ranked)
        kept = kept & (_sums_to_end(backend, ranked, total) > tail * total)
    count = xp.sum(backend.cast(kept, backend.index_dtype()), axis=-1, keepdims=True)
    at_last = backend.one_at(xp.where(count > 0, count - 1, 0), logits)
    last = xp.sum(xp.where(at_last, order, 0), axis=-1, keepdims=True)
    return keep & _ranks_up_to(backend, logits, last)


def _ranks_up_to(backend: Backend, logits: Array, last: Array) -> Array:
    """True at the class `last`, and those that rank before it."""
    cutoff = backend.pick(logits, last)
    return (logits > cutoff) | (backend.xp.equal(logits, cutoff) & backend.up_to(last, logits))


def _sums_to_end(backend: Backend, weights: Array, total: Array) -> Array:
    """The sum from each entry to the row's end, rounded alike by every framework."""
    xp = backend.xp
    weights = xp.flip(weights, axis=-1)
    # These parts are whole multiples of one unit, so they add up exactly in any order.
    coarse = (weights + 2.0 * total) - 2.0 * total
    sums = backend.running_sum(coarse) + backend.running_sum(weights - coarse)
    return xp.flip(sums, axis=-1)


@op("reduction", planner=plan_last_kept)
def _last_kept(
    backend: Backend, logits: Array, top_k: Array | None, tail: Array | None, min_p: Array | None
) -> Array:
    """The lowest-ranked class that stays, or `HAS_NAN`. Any will do in a row with no live class."""
    xp, rows = backend.xp, Categorical(backend, logits, None)
    keep = survivors(backend, logits, rows.weights(), top_k, tail, min_p)
    cutoff = -backend.max(xp.where(keep, -logits, -math.inf))
    position = backend.arange(backend.length(logits), logits)
    tied = xp.where(keep & xp.equal(logits, cutoff), position, 0)
    return xp.where(rows.has_nan(), HAS_NAN, backend.max(tied))


@op("row")
def _filter_logits(backend: Backend, logits: Array, last: Array) -> Array:
    xp = backend.xp
    keep = _ranks_up_to(backend, backend.stop_gradient(logits), xp.where(last < 0, 0, last))
    kept = xp.where(keep, stop_at_infinity(backend, logits), -math.inf)
    return xp.where(xp.equal(last, HAS_NAN), math.nan, kept)
