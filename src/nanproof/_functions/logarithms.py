"""Elementwise logarithms that are accurate in both tails."""

import math

from nanproof._calls.repeats import repeatable
from nanproof._calls.rows import elementwise
from nanproof._core.backend import Backend
from nanproof._core.op import op
from nanproof._core.typing import Array, ArrayT, Input, MixedInput
from nanproof._formulas import closed_forms
from nanproof._formulas.guards import is_zero, log, product, stop_at_infinity, stop_where


@repeatable
def xlogx(x: Input[ArrayT]) -> ArrayT:
    """Compute ``x * log(x)``.

    It is 0, with gradient 0, at 0, and NaN below it.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    Examples
    --------
    >>> nf.xlogx([0.0, 0.5, 1.0]).round(4)
    array([ 0.    , -0.3466,  0.    ])
    """
    return elementwise(_xlogx, x=x)


@op("elementwise", closed_form=closed_forms.xlogx, plain_form="elementwise.xlogx")
def _xlogx(backend: Backend, x: Array) -> Array:
    xp = backend.xp
    infinite = xp.equal(x, math.inf)
    safe = xp.where(is_zero(backend, x) | infinite, 1.0, x)
    return stop_at_infinity(backend, xp.where(infinite, math.inf, safe * log(backend, safe)))


@repeatable
def xlogy(x: MixedInput[ArrayT], y: MixedInput[ArrayT]) -> ArrayT:
    """Compute ``x * log(y)``.

    It is 0 where `x` is 0, unless `y` is NaN. The slope in `x` is then ``log(y)`` if that is
    finite, and else 0.

    Returns
    -------
    array
        Of the shape that `x` and `y` broadcast to, and their wider dtype.

    Examples
    --------
    >>> nf.xlogy([0.0, 2.0, 1.0], [0.0, 0.5, 0.0]).round(4)
    array([ 0.    , -1.3863,    -inf])
    """
    return elementwise(_xlogy, x=x, y=y)


@op("elementwise", plain_form="elementwise.xlogy")
def _xlogy(backend: Backend, x: Array, y: Array) -> Array:
    xp = backend.xp
    y = xp.where(is_zero(backend, x) & (is_zero(backend, y) | (y < 0) | xp.isinf(y)), 1.0, y)
    fixed = is_zero(backend, y) | xp.isinf(y)
    limit = xp.where(
        xp.equal(y, -math.inf), math.nan, xp.where(y > 1, backend.stop_gradient(y), -math.inf)
    )
    return product(backend, x, xp.where(fixed, limit, log(backend, xp.where(fixed, 1.0, y))))


@repeatable
def log1mexp(x: Input[ArrayT]) -> ArrayT:
    """Compute ``log(1 - exp(x))`` for ``x <= 0``.

    It is `-inf` at 0 and -0.0 at `-inf`, with gradient 0 at both, and NaN above 0.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    References
    ----------
    Mächler, "Accurately computing ``log(1 - exp(-|a|))``", vignette of the R package Rmpfr, 2012.

    Examples
    --------
    >>> nf.log1mexp([0.0, -1e-20, -50.0])
    array([           -inf, -4.60517019e+01, -1.92874985e-22])
    """
    return elementwise(_log1mexp, x=x)


@op("elementwise", plain_form="elementwise.log1mexp")
def _log1mexp(backend: Backend, x: Array) -> Array:
    xp, at = backend.xp, backend.stop_gradient(x)
    mass, rest = xp.exp(at), -backend.expm1(at)
    # The usual switch is at -log(2), but XLA's float64 log1p is 128 ULP off near -0.414.
    value = xp.where(at < -1.5, xp.log1p(-mass), xp.log(rest))
    # The derivatives come from the relative change of `rest`. Taken through `expm1`, one that
    # overflows would turn NaN.
    fixed = is_zero(backend, rest) | ~xp.isfinite(at)
    change = (1.0 - xp.exp(backend.change(xp.where(fixed, 0.0, x)))) * mass
    result = value + xp.log1p(backend.divide(change, xp.where(fixed, 1.0, rest)))
    return xp.where(xp.equal(mass, 0.0), -mass, result)  # adding 0 would lose the sign


@repeatable
def logaddexp(x: MixedInput[ArrayT], y: MixedInput[ArrayT]) -> ArrayT:
    """Compute ``log(exp(x) + exp(y))``.

    It is `-inf` where both are, and `+inf` where either is, with gradient 0.

    Returns
    -------
    array
        Of the shape that `x` and `y` broadcast to, and their wider dtype.

    Examples
    --------
    >>> nf.logaddexp([1000.0, -np.inf], [1000.0, -np.inf]).round(4)
    array([1000.6931,      -inf])
    """
    return elementwise(_logaddexp, x=x, y=y)


@op("elementwise", closed_form=closed_forms.log1p_exp)
def _log1p_exp(backend: Backend, x: Array) -> Array:
    """For `x <= 0`."""
    return backend.xp.log1p(backend.xp.exp(x))


@op("elementwise", plain_form="elementwise.logaddexp")
def _logaddexp(backend: Backend, x: Array, y: Array) -> Array:
    xp = backend.xp
    high, low = xp.where(x > y, x, y), xp.where(x > y, y, x)
    infinite = xp.isinf(high)
    gap = xp.where(infinite & ~xp.isnan(low), -math.inf, low - xp.where(infinite, 0.0, high))
    return stop_where(backend, infinite, high + backend.apply(_log1p_exp, gap))


@repeatable
def logsubexp(x: MixedInput[ArrayT], y: MixedInput[ArrayT]) -> ArrayT:
    """Compute ``log(exp(x) - exp(y))`` for ``x >= y``.

    It is `-inf`, with gradient 0, where they are equal, and NaN where ``x < y`` or both are `+inf`.

    Returns
    -------
    array
        Of the shape that `x` and `y` broadcast to, and their wider dtype.

    Examples
    --------
    >>> nf.logsubexp([1000.0, 3.0], [999.0, 3.0]).round(4)
    array([999.5413,     -inf])
    """
    return elementwise(_logsubexp, x=x, y=y)


@op("elementwise", plain_form="elementwise.logsubexp")
def _logsubexp(backend: Backend, x: Array, y: Array) -> Array:
    xp = backend.xp
    nothing = xp.equal(x, -math.inf) & xp.equal(y, -math.inf)
    return stop_at_infinity(backend, x + backend.apply(_log1mexp, y - xp.where(nothing, 0.0, x)))
