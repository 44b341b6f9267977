"""Lengths, directions and spreads, with no overflow or underflow on the way."""

import math
from collections.abc import Callable

from nanproof._calls.arguments import Call, check_axes, check_flag, check_number
from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend
from nanproof._core.dtypes import LARGEST, SMALLEST_NORMAL
from nanproof._core.op import map_rows
from nanproof._core.typing import Array, ArrayLike, Axis
from nanproof._formulas.guards import (
    division_headroom,
    elementwise,
    hold_infinite,
    is_zero,
    with_value,
    zero_unless_nan,
)

# Brings what a tiny angle is made of out of the subnormal range, which XLA and TensorFlow flush.
_MAGNIFICATION = 2.0**40


@public
def sqrt(x: ArrayLike) -> Array:
    """Compute the square root, with gradient 0 at 0."""
    return elementwise(_sqrt, x=x)


@public
def norm(x: ArrayLike, axis: Axis = -1, *, keepdims: bool = False) -> Array:
    """Compute the Euclidean length along `axis`. A zero vector gets gradient 0."""
    return _over_vectors(_norm, x, axis, check_flag("keepdims", keepdims))


@public
def normalize(x: ArrayLike, axis: Axis = -1) -> Array:
    """Scale `x` to length 1 along `axis`. A zero vector stays zero, with gradient 0."""
    return _over_vectors(_normalize, x, axis, None)


@public
def std(x: ArrayLike, axis: Axis = -1, *, correction: float = 0, keepdims: bool = False) -> Array:
    """Compute the standard deviation along `axis`; 0, with gradient 0, for a constant row.

    Parameters
    ----------
    x : array_like
    axis, keepdims
        As in `logsumexp`.
    correction : number
        The squared deviations are divided by the row's length less this.
    """
    call = Call({"x": x})
    array = call.floats("x")
    axes = check_axes(axis, call.backend.shape(array))
    lost = call.number(check_number("correction", correction, 0, LARGEST[call.working]))
    keep = check_flag("keepdims", keepdims)
    return map_rows(call.backend, _std, call.dtype, [array, lost], axes, keep)


@public
def cosine_similarity(a: ArrayLike, b: ArrayLike, axis: Axis = -1) -> Array:
    """Compute the cosine of the angle between `a` and `b`, in [-1, 1]; 0 if either is zero."""
    return _over_pairs(_cosine_similarity, a, b, axis)


@public
def angle(a: ArrayLike, b: ArrayLike, axis: Axis = -1) -> Array:
    """Compute the angle between `a` and `b`, in [0, pi]; pi / 2 if either is zero.

    Unlike ``arccos(cosine)``, it is accurate near 0 and pi, and has gradient 0 at them.
    """
    return _over_pairs(_angle, a, b, axis)


def _over_vectors(
    formula: Callable[..., Array], x: ArrayLike, axis: Axis, keepdims: bool | None
) -> Array:
    call = Call({"x": x})
    array = call.floats("x")
    axes = check_axes(axis, call.backend.shape(array))
    return map_rows(call.backend, formula, call.dtype, [array], axes, keepdims)


def _over_pairs(formula: Callable[..., Array], a: ArrayLike, b: ArrayLike, axis: Axis) -> Array:
    call = Call({"a": a, "b": b})
    pair = call.pair("a", "b")
    axes = check_axes(axis, call.backend.shape(pair[0]))
    return map_rows(call.backend, formula, call.dtype, pair, axes, False)


def _largest_magnitude(b: Backend, x: Array) -> Array:
    return b.max(b.xp.where(b.xp.isnan(x), 0.0, b.xp.abs(b.constant(x))))


class _Scaled:
    """Rows divided by their largest magnitude, so that their squares stay in range."""

    def __init__(self, b: Backend, x: Array) -> None:
        xp, value = b.xp, b.constant(x)
        self._b, self._value = b, value
        self.peak = _largest_magnitude(b, x)
        self.zero = is_zero(b, self.peak)
        self.fixed = self.zero | xp.isinf(self.peak)
        limit = xp.where(xp.isinf(value), b.sign(value), zero_unless_nan(b, value))
        shrink = division_headroom(b, self.peak)
        divisor = xp.where(self.fixed, 1.0, self.peak * shrink)
        rows = xp.where(self.fixed, limit, b.divide(x * shrink, divisor))
        # A reciprocal also rounds, and the largest entry has to come out as exactly 1.
        largest = xp.equal(xp.abs(value), self.peak) & ~self.fixed
        self.rows = with_value(b, xp.where(largest, b.sign(value), b.constant(rows)), rows)
        squares = b.sum(self.rows * self.rows)
        self.length = xp.sqrt(xp.where(xp.equal(squares, 0.0), 1.0, squares))

    def direction(self) -> Array:
        return self.rows / self.length

    def magnified(self) -> Array:
        """A constant multiple of `rows`, with the small entries that they may have flushed to 0."""
        xp, rows = self._b.xp, self._b.constant(self.rows)
        small = (xp.abs(rows) < 1 / _MAGNIFICATION) & (self.peak > 1) & ~self.fixed
        divisor = xp.where(small, self.peak * (1 / _MAGNIFICATION), 1.0)
        return xp.where(small, self._value / divisor, rows * _MAGNIFICATION)


def _sqrt(b: Backend, x: Array) -> Array:
    xp = b.xp
    fixed = is_zero(b, x) | xp.equal(x, math.inf)
    return xp.where(fixed, xp.sqrt(b.constant(x)), xp.sqrt(xp.where(fixed, 1.0, x)))


def _norm(b: Backend, x: Array) -> Array:
    xp, scaled = b.xp, _Scaled(b, x)
    value = scaled.peak * b.constant(scaled.length)
    # |x| - |x0| = (x - x0) . (x + x0) / (|x| + |x0|). Differentiating `peak * length` instead
    # would multiply the incoming gradient by `peak`, which can overflow.
    moving = xp.where(scaled.fixed, 0.0, x)
    slope = (scaled.rows + b.constant(scaled.rows)) / (scaled.length + b.constant(scaled.length))
    return hold_infinite(b, value + b.sum((moving - b.constant(moving)) * slope))


def _normalize(b: Backend, x: Array) -> Array:
    return _Scaled(b, x).direction()


def _std(b: Backend, x: Array, correction: Array) -> Array:
    xp, value = b.xp, b.constant(x)
    count = b.sum(xp.ones_like(value))
    flat = ~(b.max(value) > -b.max(-value)) | xp.equal(count, 0.0)
    peak = _largest_magnitude(b, x)
    # An exact rescaling, so that neither sums nor differences leave the range.
    scale = xp.where(
        peak > 2.0**60, 2.0**-40, xp.where(peak < 2.0**-60, 2.0**40, xp.ones_like(peak))
    )
    rows = xp.where(flat | xp.isinf(peak), zero_unless_nan(b, value), x) * scale
    divisor = xp.where(flat, 1.0, count)
    # The second mean removes the rounding error of the first.
    rows = rows - b.constant(b.sum(rows) / divisor)
    rows = rows - b.sum(rows) / divisor
    freedom = xp.where(flat, 1.0, xp.where(count > correction, count - correction, math.nan))
    spread = _norm(b, rows) / xp.sqrt(freedom)
    spread = xp.where(xp.isinf(peak) & ~flat, b.constant(spread) + math.inf, spread)
    return hold_infinite(b, spread * (1.0 / scale))


def _cosine_similarity(b: Backend, u: Array, v: Array) -> Array:
    xp = b.xp
    cosine = b.sum(_normalize(b, u) * _normalize(b, v))
    # Rounding can carry the sum past 1, where arccos would be NaN.
    value = b.constant(cosine)
    return with_value(b, xp.where(xp.abs(value) > 1, b.sign(value), value), cosine)


def _angle(b: Backend, u: Array, v: Array) -> Array:
    """Kahan's form: twice the angle whose tangent is `|u - v| / |u + v|`, for unit vectors."""
    xp, first, second = b.xp, _Scaled(b, u), _Scaled(b, v)
    u, v = first.direction(), second.direction()
    # A fused multiply-add rounds only one side of `u - v`, so equal rows need not give 0.
    same = xp.all(xp.equal(first.rows, second.rows), axis=-1, keepdims=True)
    opposite = xp.all(xp.equal(first.rows, -second.rows), axis=-1, keepdims=True)
    gap, middle = xp.where(same, 0.0, u - v), xp.where(opposite, 0.0, u + v)
    # The two are at right angles, so whatever `gap` has along `middle` is rounding error.
    apart, along = _norm(b, gap - middle * (0.25 * b.sum(gap * middle))), _norm(b, middle)
    zero = first.zero | second.zero
    between = 2.0 * xp.atan2(apart, xp.where(zero, 1.0, along))
    sliver = _norm(b, first.magnified() - second.magnified()) / b.constant(first.length)
    tiny = sliver < SMALLEST_NORMAL[b.dtype_of(sliver)] * _MAGNIFICATION**2
    value = xp.where(tiny, sliver * (1 / _MAGNIFICATION), b.constant(between))
    return xp.where(zero, zero_unless_nan(b, apart) + math.pi / 2, with_value(b, value, between))
