"""Powers, the normal distribution's tails, and the rising factorial."""

import math

from nanproof._calls.repeats import repeatable
from nanproof._calls.rows import elementwise
from nanproof._core.backend import Backend
from nanproof._core.op import op
from nanproof._core.typing import Array, ArrayT, Input, MixedInput
from nanproof._formulas import normal, rising
from nanproof._formulas.guards import has_minus_sign, is_zero, magnitude, within_range


@repeatable
def power(x: MixedInput[ArrayT], p: MixedInput[ArrayT]) -> ArrayT:
    """Compute ``x ** p``.

    At ``x == 0`` the slope is 0 for ``0 < p < 1``, where there is none, and otherwise the true one.
    ``power(0, 0)`` is 1. The slope in `p` is 0 where ``x <= 0``. A negative `x` needs a whole `p`,
    and else gives NaN.

    Returns
    -------
    array
        Of the shape that `x` and `p` broadcast to, and their wider dtype.

    Examples
    --------
    >>> nf.power([0.0, 16.0, -2.0, -2.0], [0.25, 0.25, 3.0, 0.5]).round(4)
    array([ 0.,  2., -8., nan])
    """
    return elementwise(_power, x=x, p=p)


@op("elementwise", plain_form="elementwise.power")
def _power(backend: Backend, x: Array, p: Array) -> Array:
    xp, stop = backend.xp, backend.stop_gradient
    x, p = backend.broadcast_pair(x, p)
    zero, exponent = is_zero(backend, x), stop(p)
    is_whole = xp.equal(xp.floor(exponent), exponent) & xp.isfinite(exponent)
    is_odd = is_whole & (xp.floor(0.5 * exponent) < 0.5 * exponent) & (xp.abs(exponent) > 0.5)
    is_valid = ~xp.isnan(x) & ~xp.isnan(p) & (zero | (x > 0) | is_whole)

    at_limit = zero | ~xp.isfinite(x) | ~xp.isfinite(p)
    is_one = is_zero(backend, p) | xp.equal(xp.abs(stop(x)), 1.0)
    grows = xp.where(xp.abs(stop(x)) > 1, exponent, -exponent) > 0
    limit = xp.where(is_one, 1.0, xp.where(grows, math.inf, xp.zeros_like(exponent)))
    size, exponent = xp.where(at_limit, 1.0, xp.abs(stop(x))), xp.where(at_limit, 1.0, exponent)
    value = xp.where(at_limit, limit, xp.pow(size, exponent))

    # Each derivative is a product of two factors, which stay in range whenever it does.
    root = xp.pow(size, 0.5 * exponent)
    fixed = at_limit | xp.isinf(root * root)
    root, log = xp.where(fixed, 0.0, root), xp.log(size)
    over_x = xp.where(fixed, 0.0, within_range(backend, xp.pow(size, 0.5 * exponent - 1.0)))
    dx = backend.change(xp.where(fixed, 1.0, magnitude(backend, x))) * over_x
    dp = backend.change(xp.where(fixed | (x < 0), 1.0, p)) * root
    change = dx * (exponent * root) + dp * (log * root)
    bend = (dx * exponent) * (dx * (exponent - 1.0)) + (dp * log) * (dp * log)
    result = value + (change + 0.5 * bend + dx * dp + (dx * exponent) * (dp * log))

    result = xp.where(is_odd & has_minus_sign(stop(x)), -result, result)
    step = backend.change(xp.where(zero, x, 0.0))
    at_zero = xp.where(xp.equal(p, 1.0), step, xp.where(xp.equal(p, 2.0), step * step, 0.0))
    # Subtracting 0 keeps the sign of -0.0, as adding it would not.
    return xp.where(is_valid, result - (0.0 - at_zero), math.nan)


@repeatable
def log_ndtr(x: Input[ArrayT]) -> ArrayT:
    """Compute the logarithm of a standard normal distribution's mass below `x`.

    It is accurate in both tails, and so is its slope, which tends to ``-x`` on the left. An
    infinite `x` gets gradient 0.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    See Also
    --------
    log_ndtr_interval : The mass between two points.

    Examples
    --------
    >>> nf.log_ndtr([-300.0, 10.0])
    array([-4.50066227e+04, -7.61985302e-24])
    """
    return elementwise(_log_ndtr, x=x)


@op("elementwise", plain_form="elementwise.log_ndtr")
def _log_ndtr(backend: Backend, x: Array) -> Array:
    return normal.log_mass_below(backend, x)


@repeatable
def log_ndtr_interval(lo: MixedInput[ArrayT], hi: MixedInput[ArrayT]) -> ArrayT:
    """Compute the logarithm of a standard normal distribution's mass between `lo` and `hi`.

    It is accurate for a narrow interval, and for one far in a tail. The bounds may be infinite.
    An interval of no width gives `-inf`, with gradient 0, and ``lo > hi`` gives NaN.

    Returns
    -------
    array
        Of the shape that `lo` and `hi` broadcast to, and their wider dtype.

    Examples
    --------
    >>> nf.log_ndtr_interval([47.0, -np.inf, 1.0], [48.0, 0.0, 1.0]).round(2)
    array([-1.10927e+03, -6.90000e-01,         -inf])
    """
    return elementwise(_log_ndtr_interval, lo=lo, hi=hi)


@op("elementwise")
def _log_ndtr_interval(backend: Backend, lo: Array, hi: Array) -> Array:
    return normal.log_mass_between(backend, lo, hi)


@repeatable
def log_rising_factorial(x: MixedInput[ArrayT], n: MixedInput[ArrayT]) -> ArrayT:
    """Compute ``lgamma(x + n) - lgamma(x)``, for ``x >= 0`` and ``n >= 0``.

    For a whole `n` this is ``log(x * (x + 1) * ... * (x + n - 1))``. It stays accurate where `x` is
    so much larger than `n` that the two terms cancel. At ``x == 0`` it is ``-inf``, or 0 if `n` is
    0 too, with gradient 0. Outside its domain it is NaN.

    Returns
    -------
    array
        Of the shape that `x` and `n` broadcast to, and their wider dtype.

    Examples
    --------
    >>> np.exp(nf.log_rising_factorial([3.0, 1e20], [2.0, 1.0])).round(4)
    array([1.2e+01, 1.0e+20])
    """
    return elementwise(_log_rising_factorial, x=x, n=n)


@op("elementwise", plain_form="elementwise.log_rising_factorial")
def _log_rising_factorial(backend: Backend, x: Array, n: Array) -> Array:
    return rising.log_rising(backend, x, n)
