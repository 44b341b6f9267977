"""Sums, means and spreads that leave padding out, with no overflow on the way."""

from nanproof._calls.arguments import check_flag, check_number
from nanproof._calls.repeats import repeatable
from nanproof._calls.rows import over_rows
from nanproof._core.backend import Backend
from nanproof._core.dtypes import LARGEST
from nanproof._core.op import op
from nanproof._core.typing import Array, ArrayLike, ArrayT, Axis, Input
from nanproof._formulas import closed_lengths
from nanproof._formulas.guards import (
    is_present,
    is_zero,
    masked,
    nan_if_bad,
    stop_at_infinity,
    with_value,
)
from nanproof._formulas.moments import (
    Deviations,
    Extent,
    at_least_one,
    constant_sum,
    count_kept,
)
from nanproof._formulas.weighted_moments import WeightedDeviations
from nanproof._functions.vectors import _length


@repeatable
def sum(
    x: Input[ArrayT], axis: Axis = -1, *, where: ArrayLike = None, keepdims: bool = False
) -> ArrayT:
    """Compute the sum along `axis`, which overflows only if the result does.

    An empty row gives 0. An infinite sum passes no gradient back, and ``inf - inf`` is NaN.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    keepdims : bool
        Keep the reduced axes, with size 1.

    Returns
    -------
    array
        Of the dtype of `x`, and its shape less `axis`.

    Examples
    --------
    >>> nf.sum([[1.0, np.nan, 3.0], [1e308, 1e308, -1e308]], where=[[1, 0, 1], [1, 1, 1]])
    array([4.e+000, 1.e+308])
    """
    return over_rows(_sum, {"x": x}, axis, keepdims=check_flag("keepdims", keepdims), where=where)


@op("reduction", plain_form="vectors.total")
def _sum(backend: Backend, x: Array, mask: Array | None) -> Array:
    kept = masked(backend, x, mask)
    value = constant_sum(backend, kept)
    return value + _change_of_sum(backend, kept, value)


def _change_of_sum(backend: Backend, x: Array, value: Array) -> Array:
    """0, with the derivatives of the sum of each row whose `value` is finite."""
    return backend.sum(backend.change(backend.xp.where(backend.xp.isfinite(value), x, 0.0)))


@repeatable
def mean(
    x: Input[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    weights: ArrayLike = None,
    keepdims: bool = False,
) -> ArrayT:
    """Compute ``sum(weights * x) / sum(weights)`` along `axis`, with no overflow on the way.

    An empty row gives 0, with gradient 0. An infinite mean passes no gradient back.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    weights : array_like, optional
        Broadcasts with `x`, and is differentiable. An entry of weight 0 is excluded. A negative or
        infinite weight makes its row NaN.
    keepdims : bool
        Keep the reduced axes, with size 1.

    Returns
    -------
    array
        Of the dtype of `x`, and its shape less `axis`.

    Examples
    --------
    >>> nf.mean([[1.0, np.nan, 4.0], [np.nan, np.nan, np.nan]], where=[[1, 0, 1], [0, 0, 0]])
    array([2.5, 0. ])
    """
    keepdims = check_flag("keepdims", keepdims)
    return over_rows(_mean, {"x": x}, axis, keepdims=keepdims, where=where, weights=weights)


@op("reduction", plain_form="vectors.mean")
def _mean(backend: Backend, x: Array, mask: Array | None, weights: Array | None) -> Array:
    if weights is not None:
        weights = masked(backend, nan_if_bad(backend, weights), mask)
        return _weighted_mean(backend, *backend.broadcast_pair(x, weights))
    kept, count = masked(backend, x, mask), at_least_one(backend, count_kept(backend, x, mask))
    value = constant_sum(backend, kept, count)
    return value + _change_of_sum(backend, kept, value) / count


def _weighted_mean(backend: Backend, x: Array, weights: Array) -> Array:
    xp, stop = backend.xp, backend.stop_gradient
    present = is_present(backend, weights)
    x, weights = xp.where(present, x, 0.0), xp.where(present, weights, 0.0)
    # The largest weight becomes 4, so that a difference of entries over the total is in range.
    peak = backend.max(stop(weights))
    divisor = xp.where(peak > 1, peak * 0.25, at_least_one(backend, peak))
    weights = weights * xp.where(peak > 1, 1.0, 4.0 * xp.ones_like(peak)) * (1.0 / divisor)
    total = backend.sum(weights)
    total = xp.where(xp.equal(total, 0.0), 1.0, total)
    terms = xp.where(xp.isinf(x), x, weights * 0.25 * x)
    value, share = constant_sum(backend, terms, stop(total) * 0.25), 1.0 / stop(total)
    finite = xp.isfinite(value)
    gaps = xp.where(finite, x, 0.0) * share - xp.where(finite, value, 0.0) * share
    return with_value(backend, value, backend.sum(weights * gaps) * (stop(total) / total))


def _correction(correction: float) -> list[float]:
    return [check_number("correction", correction, 0, LARGEST["float64"])]


@repeatable
def var(
    x: Input[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    weights: ArrayLike = None,
    correction: float = 0,
    keepdims: bool = False,
) -> ArrayT:
    """Compute ``sum((x - mean(x)) ** 2) / (n - correction)`` along `axis`.

    An empty or constant row gives 0, with gradient 0. Any other row gives NaN if ``n`` is at most
    `correction`, and else `+inf` if it holds an infinity. An infinity makes the gradient NaN.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    weights : array_like, optional
        Weigh the mean and the squared deviations, and ``n`` is their sum. As in `mean`, they
        broadcast with `x`, 0 excludes, and a negative or infinite one makes its row NaN.
    correction : number
        What is taken from ``n``: 1 for Bessel's correction, with weights that are counts.
    keepdims : bool
        Keep the reduced axes, with size 1.

    Returns
    -------
    array
        Of the dtype of `x`, and its shape less `axis`.

    References
    ----------
    Chan, Golub and LeVeque, "Algorithms for computing the sample variance: analysis and
    recommendations", The American Statistician 37, 1983: the corrected two-pass algorithm.

    Examples
    --------
    >>> print(nf.var([1e9 + 1, np.nan, 1e9 + 5], where=[True, False, True]))
    4.0
    """
    numbers, keepdims = _correction(correction), check_flag("keepdims", keepdims)
    return over_rows(
        _var, {"x": x}, axis, keepdims=keepdims, numbers=numbers, where=where, weights=weights
    )


def _weighted_std(backend: Backend, rows: WeightedDeviations) -> Array:
    spread = backend.apply(_length, rows.weighed) * backend.xp.sqrt(rows.inflation)
    return backend.stop_gradient(rows.unless_infinite(spread) * (1.0 / rows.scale))


@op("reduction", plain_form="vectors.var")
def _var(
    backend: Backend, x: Array, mask: Array | None, weights: Array | None, correction: Array
) -> Array:
    if weights is not None:
        weighted = WeightedDeviations(backend, x, mask, weights, correction)
        root = _weighted_std(backend, weighted)
        moving = backend.xp.isfinite(root * root) & ~weighted.infinite
        change = weighted.change(root, backend.xp.ones_like(root), moving)
        return root * root + change + weighted.alarm(root)
    xp, rows = backend.xp, Deviations(backend, x, mask, correction)
    centred, unit = backend.stop_gradient(rows.centred), 1.0 / rows.scale
    value = rows.unless_infinite(backend.sum(centred * centred) / rows.freedom * unit * unit)
    # Differentiating `value` would multiply the incoming gradient by `unit` twice, and overflow.
    moving = xp.isfinite(value) & ~rows.infinite
    step = backend.change(xp.where(moving, masked(backend, x, mask), 0.0))
    step = masked(backend, step - backend.sum(step) / at_least_one(backend, rows.count), mask)
    slope = centred * xp.where(moving, 2.0 * unit, 0.0)
    return value + backend.sum(step * (slope + step)) / rows.freedom + rows.alarm(value)


@repeatable
def std(
    x: Input[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    weights: ArrayLike = None,
    correction: float = 0,
    keepdims: bool = False,
) -> ArrayT:
    """Compute ``sqrt(var(x))`` along `axis`, with no square that overflows or underflows.

    An empty or constant row gives 0, with gradient 0. Any other row gives NaN if ``n`` is at most
    `correction`, and else `+inf` if it holds an infinity. An infinity makes the gradient NaN.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    weights : array_like, optional
        Weigh the mean and the squared deviations, and ``n`` is their sum. As in `mean`, they
        broadcast with `x`, 0 excludes, and a negative or infinite one makes its row NaN.
    correction : number
        What is taken from ``n``: 1 for Bessel's correction, with weights that are counts.
    keepdims : bool
        Keep the reduced axes, with size 1.

    Returns
    -------
    array
        Of the dtype of `x`, and its shape less `axis`.

    References
    ----------
    Chan, Golub and LeVeque, "Algorithms for computing the sample variance: analysis and
    recommendations", The American Statistician 37, 1983: the corrected two-pass algorithm.

    Examples
    --------
    >>> nf.std([[1e9 + 1, 1e9 + 3], [5.0, 5.0]])
    array([1., 0.])
    """
    numbers, keepdims = _correction(correction), check_flag("keepdims", keepdims)
    return over_rows(
        _std, {"x": x}, axis, keepdims=keepdims, numbers=numbers, where=where, weights=weights
    )


@op("reduction", plain_form="vectors.std")
def _std(
    backend: Backend, x: Array, mask: Array | None, weights: Array | None, correction: Array
) -> Array:
    if weights is not None:
        xp, weighted = backend.xp, WeightedDeviations(backend, x, mask, weights, correction)
        root = _weighted_std(backend, weighted)
        moving = xp.isfinite(root) & ~weighted.infinite & ~is_zero(backend, root)
        change = weighted.change(root, root, moving)
        shortfall = 0.125 * change * backend.divide(change, xp.where(moving, root, 1.0))
        return root + (0.5 * change - shortfall) + weighted.alarm(root)
    rows = Deviations(backend, x, mask, correction)
    spread = backend.apply(_length, rows.centred) / backend.xp.sqrt(rows.freedom)
    spread = stop_at_infinity(backend, rows.unless_infinite(spread) * (1.0 / rows.scale))
    return spread + rows.alarm(spread)


@repeatable
def standardize(
    x: Input[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    correction: float = 0,
    eps: ArrayLike = 0.0,
) -> ArrayT:
    """Compute ``(x - mean(x)) / sqrt(var(x) + eps)`` along `axis`.

    A constant row gives 0, and with no `eps` gets gradient 0. A row with infinities gives the
    limit, as if they were ±1 and the rest 0, with a NaN gradient.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to normalise over; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    correction : number
        What is taken from the number of entries ``n``: 1 for Bessel's correction.
    eps : number or 0-d array
        At least 0. Safety needs none. It is for a model whose definition has one, and to keep
        differences that are only rounding from being magnified.

    Returns
    -------
    array
        Of the shape and dtype of `x`, and 0 where an entry is excluded.

    References
    ----------
    Ba, Kiros and Hinton, "Layer normalization", 2016.

    Examples
    --------
    >>> rewards = [[1.0, 3.0], [0.1, 0.1], [0.3, 0.1 + 0.2]]
    >>> nf.standardize(rewards)
    array([[-1.,  1.],
           [ 0.,  0.],
           [-1.,  1.]])
    >>> print(abs(nf.standardize(rewards[2], eps=1e-12)).max() < 1e-10)
    True
    """
    numbers = _correction(correction)
    return over_rows(_standardize, {"x": x}, axis, numbers=numbers, where=where, eps=eps)


@op("row", closed_form=closed_lengths.standardize, plain_form="vectors.standardize")
def _standardize(
    backend: Backend, x: Array, mask: Array | None, eps: Array | None, correction: Array
) -> Array:
    return Deviations(backend, x, mask, correction, eps).standardized()


@repeatable
def rms_normalize(
    x: Input[ArrayT], axis: Axis = -1, *, where: ArrayLike = None, eps: ArrayLike = 0.0
) -> ArrayT:
    """Compute ``x / sqrt(mean(x * x) + eps)`` along `axis`, with no square that overflows.

    A zero vector stays zero, and with no `eps` gets gradient 0. A row with infinities gives the
    limit, as if they were ±1 and the rest 0, with a NaN gradient.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to normalise over; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    eps : number or 0-d array
        At least 0. Safety needs none; it is for a model whose definition has one.

    Returns
    -------
    array
        Of the shape and dtype of `x`, and 0 where an entry is excluded.

    References
    ----------
    Zhang and Sennrich, "Root mean square layer normalization", NeurIPS 2019.

    Examples
    --------
    >>> nf.rms_normalize(np.array([[300, -300], [0, 0]], np.float16))
    array([[ 1., -1.],
           [ 0.,  0.]], dtype=float16)
    """
    return over_rows(_rms_normalize, {"x": x}, axis, where=where, eps=eps)


@op("row", plain_form="vectors.rms_normalize")
def _rms_normalize(backend: Backend, x: Array, mask: Array | None, eps: Array | None) -> Array:
    extent = Extent(backend, x, mask, eps)
    count = at_least_one(backend, extent.count)
    return extent.over_root(extent.rows, extent.peak * extent.scale, count)
