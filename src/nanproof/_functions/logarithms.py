"""Elementwise logarithms that are accurate in both tails."""

import math

from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend
from nanproof._core.typing import Array, ArrayLike
from nanproof._formulas.guards import elementwise, hold_infinite, is_zero, log, product


@public
def xlogx(x: ArrayLike) -> Array:
    """Compute ``x * log(x)``: 0, with gradient 0, at 0, and NaN below it."""
    return elementwise(x_log_x, x=x)


@public
def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """Compute ``x * log(y)``, and 0 where `x` is 0, unless `y` is NaN."""
    return elementwise(_xlogy, x=x, y=y)


@public
def log1mexp(x: ArrayLike) -> Array:
    """Compute ``log(1 - exp(x))`` for ``x <= 0``: `-inf` at 0, and 0 at `-inf`."""
    return elementwise(_log1mexp, x=x)


@public
def softplus(x: ArrayLike) -> Array:
    """Compute ``log(1 + exp(x))``, which tends to ``exp(x)`` on the left and `x` on the right."""
    return elementwise(_softplus, x=x)


@public
def log_sigmoid(x: ArrayLike) -> Array:
    """Compute ``-log(1 + exp(-x))``, the logarithm of the logistic function."""
    return elementwise(_log_sigmoid, x=x)


@public
def logaddexp(x: ArrayLike, y: ArrayLike) -> Array:
    """Compute ``log(exp(x) + exp(y))``; `-inf`, with gradient 0, where both are `-inf`."""
    return elementwise(_logaddexp, x=x, y=y)


@public
def logsubexp(x: ArrayLike, y: ArrayLike) -> Array:
    """Compute ``log(exp(x) - exp(y))`` for ``x >= y``; `-inf`, with gradient 0, where equal."""
    return elementwise(_logsubexp, x=x, y=y)


def x_log_x(b: Backend, x: Array) -> Array:
    xp = b.xp
    infinite = xp.equal(x, math.inf)
    safe = xp.where(is_zero(b, x) | infinite, 1.0, x)
    return hold_infinite(b, xp.where(infinite, math.inf, safe * log(b, safe)))


def _xlogy(b: Backend, x: Array, y: Array) -> Array:
    xp = b.xp
    y = xp.where(is_zero(b, x) & (is_zero(b, y) | (y < 0) | xp.isinf(y)), 1.0, y)
    fixed = is_zero(b, y) | xp.isinf(y)
    return product(b, x, xp.where(fixed, xp.log(b.constant(y)), log(b, xp.where(fixed, 1.0, y))))


def _log1mexp(b: Backend, x: Array) -> Array:
    xp, at = b.xp, b.constant(x)
    mass, rest = xp.exp(at), -b.expm1(at)
    # The usual switch is at -log(2), but XLA's float64 log1p is 128 ULP off near -0.414.
    value = xp.where(at < -1.5, xp.log1p(-mass), xp.log(rest))
    # The derivatives come from the relative change of `rest`. Taken through `expm1`, one that
    # overflows would turn NaN.
    fixed = is_zero(b, rest) | ~xp.isfinite(at)
    moving = xp.where(fixed, 0.0, x)
    change = (1.0 - xp.exp(moving - b.constant(moving))) * mass
    return value + xp.log1p(b.divide(change, xp.where(fixed, 1.0, rest)))


def softplus_excess(b: Backend, x: Array) -> Array:
    """`softplus(x) - where(x > 0, x, 0)`. Both parts take one side at 0, so their slopes add up."""
    xp = b.xp
    return xp.log1p(xp.exp(xp.where(x > 0, -x, x)))


def _softplus(b: Backend, x: Array) -> Array:
    return hold_infinite(b, b.xp.where(x > 0, x, 0.0) + softplus_excess(b, x))


def _log_sigmoid(b: Backend, x: Array) -> Array:
    return 0.0 - _softplus(b, -x)


def _logaddexp(b: Backend, x: Array, y: Array) -> Array:
    xp = b.xp
    high, low = xp.where(x > y, x, y), xp.where(x > y, y, x)
    gap = low - xp.where(xp.isinf(high), 0.0, high)
    gap = xp.where(xp.isinf(high) & ~xp.isnan(low), -math.inf, gap)
    return hold_infinite(b, high + xp.log1p(xp.exp(gap)))


def _logsubexp(b: Backend, x: Array, y: Array) -> Array:
    xp = b.xp
    nothing = xp.equal(x, -math.inf) & xp.equal(y, -math.inf)
    return hold_infinite(b, x + _log1mexp(b, y - xp.where(nothing, 0.0, x)))
