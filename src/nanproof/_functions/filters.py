"""Top-k, top-p and min-p filters."""

import math

from nanproof._calls import late_shapes
from nanproof._calls.arguments import (
    Arguments,
    check_axis,
    plain_operands,
)
from nanproof._calls.dispatch import public
from nanproof._calls.filter_options import checked_number, checked_options
from nanproof._core.backend import Backend, is_python_number
from nanproof._core.draws import HAS_NAN, filters_in_range
from nanproof._core.dtypes import FLOATS, SMALLEST_NORMAL, working
from nanproof._core.op import Task, op
from nanproof._core.typing import Array, ArrayLike, ArrayT, Input, Tensor
from nanproof._formulas.categorical import Categorical
from nanproof._formulas.guards import stop_at_infinity
from nanproof._kernels.cpu.sampling_plan import plan_last_kept


@public
def filter_logits(
    logits: Input[ArrayT],
    axis: int = -1,
    *,
    where: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = None,
    top_p: ArrayLike = None,
    min_p: ArrayLike = None,
) -> ArrayT:
    """Set the logits that the filters remove to `-inf`, and leave the others as they are.

    The filters apply in the order below, each to the survivors of the last, renormalised. None
    turns one off. Ties go to the lower index. `temperature` and the three filters may differ by
    row: an array has the rank of `logits` and size 1 along `axis`, and a bad entry gives a NaN row.

    Parameters
    ----------
    logits : array_like
    axis : int
    where : array_like of bool, optional
        Broadcasts to `logits`. A class where it is false is removed, and may hold anything.
    temperature : number or array_like
        That of the probabilities which `top_p` and `min_p` see. At 0 only the largest logits stay.
        The result is not divided by it, so pass it on to `softmax` or `sample`.
    top_k : int or array_like, optional
        Keep at most this many classes; 0 keeps all.
    top_p : float or array_like, optional
        Keep the smallest set whose probability reaches this, and at least one class.
    min_p : float or array_like, optional
        Keep the classes with at least this share of the largest probability.

    Returns
    -------
    array
        Of the shape and dtype of `logits`. A row that holds a NaN is NaN wherever `where` is true.

    References
    ----------
    Holtzman, Buys, Du, Forbes and Choi, "The curious case of neural text degeneration", 2020, for
    `top_p`.

    Examples
    --------
    >>> nf.filter_logits([1.0, 3.0, 1.0, 0.0], top_k=2)
    array([  1.,   3., -inf, -inf])
    """
    x: Tensor = logits
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    # The commonest call needs few checks, and on small arrays they are most of its cost.
    simple = where is None and type(temperature) is float and temperature == 1
    simple = simple and all(value is None or is_python_number(value) for value in filters.values())
    if simple and (plain := plain_operands([x])):
        (backend, dtype), axis = plain, check_axis(axis, plain[0].shape(x))
        options = [None, None, *[checked_number(*pair) for pair in filters.items()]]
    else:
        given = Arguments({"logits": logits}, where=where, temperature=temperature, **filters)
        backend, dtype, x = given.backend, given.dtype, given.floats("logits")
        axis = check_axis(axis, given.shape(x))
        x = given.checked_when_run(x, late_shapes.of_rows, (axis,))
        options = checked_options(given, x, axis, filters)
    result: ArrayT = backend.finish(filtered(backend, x, axis, options, dtype))
    return result


def filtered(backend: Backend, x: Array, axis: int, options: list[ArrayLike], dtype: str) -> Array:
    """`filter_logits`, given what `checked_options` returns."""
    is_scalar = backend.shape(x) == ()
    rows = backend.flatten(x) if is_scalar else x
    arrays = [constant(backend, array) for array in (rows, *options)]
    task = Task(_last_kept, working(dtype), axis, index_dtype=backend.index_dtype())
    kept = backend.run(
        Task(_filter_logits, dtype, axis), [rows, options[0], backend.run(task, arrays)]
    )
    return backend.reshape_like(kept, x) if is_scalar else kept


def constant(backend: Backend, value: ArrayLike) -> ArrayLike:
    if value is None or is_python_number(value) or backend.dtype_of(value) not in FLOATS:
        return value
    return backend.stop_gradient(value)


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
    kept = position >= 0 if top_k is None else (position < top_k) | xp.equal(top_k, 0)
    if tail is not None:
        ranked = xp.where(kept, backend.take(weights, order), 0.0)
        total = backend.sum(ranked)
        kept = kept & ((_sums_to_end(backend, ranked, total) > tail * total) | (tail <= 0))
    kept = backend.broadcast_pair(kept, logits)[0]
    count = xp.sum(backend.cast(kept, backend.index_dtype()), axis=-1, keepdims=True)
    at_last = backend.one_at(xp.where(count > 0, count - 1, 0), logits)
    last = xp.sum(xp.where(at_last, order, 0), axis=-1, keepdims=True)
    return keep & _ranks_up_to(backend, logits, last)


def is_spoilt(rows: Categorical, *filters: Array | None) -> Array:
    """True in a row that holds a NaN, or has a bad option."""
    sound = filters_in_range(*filters)
    return rows.has_nan() if sound is None else rows.has_nan() | ~sound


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


@op("reduction", planner=plan_last_kept, plain_form="logits.last_kept")
def _last_kept(
    backend: Backend,
    logits: Array,
    mask: Array | None,
    temperature: Array | None,
    *filters: Array | None,
) -> Array:
    """The lowest-ranked class that stays, or `HAS_NAN`. Any will do in a row with no live class."""
    xp = backend.xp
    logits = logits if mask is None else xp.where(mask, logits, -math.inf)
    rows = Categorical(backend, logits, None, temperature)
    keep = survivors(backend, logits, rows.weights(), *filters)
    if temperature is not None:
        keep = keep & ~(rows.dead & (temperature < SMALLEST_NORMAL[backend.dtype_of(logits)]))
    cutoff = -backend.max(xp.where(keep, -logits, -math.inf))
    position = backend.arange(backend.length(logits), logits)
    tied = xp.where(keep & xp.equal(logits, cutoff), position, 0)
    return xp.where(is_spoilt(rows, *filters), HAS_NAN, backend.max(tied))


@op("row", plain_form="logits.filter_logits")
def _filter_logits(backend: Backend, logits: Array, mask: Array | None, last: Array) -> Array:
    xp = backend.xp
    logits = logits if mask is None else xp.where(mask, logits, -math.inf)
    keep = _ranks_up_to(backend, backend.stop_gradient(logits), xp.where(last < 0, 0, last))
    kept = xp.where(keep, stop_at_infinity(backend, logits), -math.inf)
    spoilt = xp.equal(last, HAS_NAN)
    return xp.where(spoilt if mask is None else spoilt & mask, math.nan, kept)
