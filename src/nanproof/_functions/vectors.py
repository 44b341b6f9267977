"""Lengths, directions and spreads, with no overflow or underflow on the way."""

import math

from nanproof._calls.arguments import check_flag, check_number
from nanproof._calls.dispatch import public
from nanproof._calls.rows import elementwise, over_rows
from nanproof._core.backend import Backend
from nanproof._core.dtypes import LARGEST, SMALLEST_NORMAL
from nanproof._core.op import op
from nanproof._core.typing import Array, ArrayT, Axis, Input, MixedInput
from nanproof._formulas import closed_forms
from nanproof._formulas.guards import is_zero, stop_at_infinity, with_value, zero_unless_nan
from nanproof._formulas.lengths import MAGNIFICATION, Scaled, largest_magnitude


@public
def sqrt(x: Input[ArrayT]) -> ArrayT:
    """Compute the square root.

    It has gradient 0 at 0 and at `+inf`, and is NaN below 0.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    Examples
    --------
    >>> nf.sqrt([0.0, 4.0])
    array([0., 2.])
    """
    return elementwise(_sqrt, x=x)


@op("elementwise")
def _sqrt(backend: Backend, x: Array) -> Array:
    xp = backend.xp
    fixed = is_zero(backend, x) | xp.equal(x, math.inf)
    return xp.where(fixed, xp.sqrt(backend.stop_gradient(x)), xp.sqrt(xp.where(fixed, 1.0, x)))


@public
def norm(x: Input[ArrayT], axis: Axis = -1, *, keepdims: bool = False) -> ArrayT:
    """Compute ``sqrt(sum(x * x))`` along `axis`, with no square that overflows or underflows.

    A zero vector, and one of infinite length, get gradient 0.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    keepdims : bool
        Keep the reduced axes, with size 1.

    Returns
    -------
    array
        Of the dtype of `x`, and its shape less `axis`.

    Examples
    --------
    >>> nf.norm([[3e200, 4e200], [3e-200, 4e-200]])
    array([5.e+200, 5.e-200])
    """
    return over_rows(_norm, {"x": x}, axis, keepdims=check_flag("keepdims", keepdims))


@op("reduction", closed_form=closed_forms.norm)
def _norm(backend: Backend, x: Array) -> Array:
    xp, scaled = backend.xp, Scaled(backend, x)
    value = scaled.peak * backend.stop_gradient(scaled.length)
    # |x| - |x0| = (x - x0) . (x + x0) / (|x| + |x0|). Differentiating `peak * length` instead
    # would multiply the incoming gradient by `peak`, which can overflow.
    moving = xp.where(scaled.fixed, 0.0, x)
    slope = (scaled.rows + backend.stop_gradient(scaled.rows)) / (
        scaled.length + backend.stop_gradient(scaled.length)
    )
    return stop_at_infinity(backend, value + backend.sum(backend.change(moving) * slope))


@public
def normalize(x: Input[ArrayT], axis: Axis = -1) -> ArrayT:
    """Compute ``x / norm(x)`` along `axis`, with no epsilon.

    A zero vector stays zero. A vector with k infinities is ``±1 / sqrt(k)`` there and 0 elsewhere.
    Both get gradient 0.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    Examples
    --------
    >>> nf.normalize([[3e-200, 4e-200], [0.0, 0.0], [-np.inf, 7.0]])
    array([[ 0.6,  0.8],
           [ 0. ,  0. ],
           [-1. ,  0. ]])
    """
    return over_rows(_normalize, {"x": x}, axis)


@op("row")
def _normalize(backend: Backend, x: Array) -> Array:
    return Scaled(backend, x).direction()


@public
def std(
    x: Input[ArrayT], axis: Axis = -1, *, correction: float = 0, keepdims: bool = False
) -> ArrayT:
    """Compute ``sqrt(sum((x - mean(x)) ** 2) / (n - correction))`` along `axis`.

    An empty or constant row gives 0, with gradient 0. Any other row gives NaN if ``n`` is at most
    `correction`, and else `+inf` if it holds an infinity.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    correction : number
        What is taken from the row's length ``n``: 1 for Bessel's correction.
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
    numbers = [check_number("correction", correction, 0, LARGEST["float64"])]
    keepdims = check_flag("keepdims", keepdims)
    return over_rows(_std, {"x": x}, axis, keepdims=keepdims, numbers=numbers)


@op("reduction")
def _std(backend: Backend, x: Array, correction: Array) -> Array:
    xp, value = backend.xp, backend.stop_gradient(x)
    count = backend.sum(xp.ones_like(value))
    flat = ~(backend.max(value) > -backend.max(-value)) | xp.equal(count, 0.0)
    peak = largest_magnitude(backend, x)
    # An exact rescaling, so that neither sums nor differences leave the range.
    scale = xp.where(
        peak > 2.0**60, 2.0**-40, xp.where(peak < 2.0**-60, 2.0**40, xp.ones_like(peak))
    )
    rows = xp.where(flat | xp.isinf(peak), zero_unless_nan(backend, value), x) * scale
    divisor = xp.where(flat, 1.0, count)
    # The second mean removes the rounding error of the first.
    rows = rows - backend.stop_gradient(backend.sum(rows) / divisor)
    rows = rows - backend.sum(rows) / divisor
    freedom = xp.where(flat, 1.0, xp.where(count > correction, count - correction, math.nan))
    spread = backend.apply(_norm, rows) / xp.sqrt(freedom)
    spread = xp.where(xp.isinf(peak) & ~flat, backend.stop_gradient(spread) + math.inf, spread)
    return stop_at_infinity(backend, spread * (1.0 / scale))


@public
def cosine_similarity(a: MixedInput[ArrayT], b: MixedInput[ArrayT], axis: Axis = -1) -> ArrayT:
    """Compute ``sum(normalize(a) * normalize(b))`` along `axis`.

    It never leaves [-1, 1], and is 0, with gradient 0, if either vector is zero.

    Returns
    -------
    array
        Of the wider dtype of `a` and `b`, and the shape that they broadcast to, less `axis`.

    Examples
    --------
    >>> nf.cosine_similarity([[1e-200, 0.0], [0.0, 0.0]], [3.0, 4.0])
    array([0.6, 0. ])
    """
    return over_rows(_cosine_similarity, {"a": a, "b": b}, axis)


@op("reduction")
def _cosine_similarity(backend: Backend, u: Array, v: Array) -> Array:
    xp = backend.xp
    cosine = backend.sum(backend.apply(_normalize, u) * backend.apply(_normalize, v))
    # Rounding can carry the sum past 1, where arccos would be NaN.
    value = backend.stop_gradient(cosine)
    return with_value(backend, xp.where(xp.abs(value) > 1, backend.sign(value), value), cosine)


@public
def angle(a: MixedInput[ArrayT], b: MixedInput[ArrayT], axis: Axis = -1) -> ArrayT:
    """Compute the angle between `a` and `b`: ``2 * atan2(|u - v|, |u + v|)`` of their directions.

    Unlike ``arccos(cosine)``, it is accurate near 0 and pi, and has gradient 0 at them. It is
    pi / 2 if either vector is zero.

    Returns
    -------
    array
        In [0, pi]; of the wider dtype of `a` and `b`, and the shape that they broadcast to, less
        `axis`.

    References
    ----------
    Kahan, "How futile are mindless assessments of roundoff in floating-point computation?", 2006,
    section 12.

    Examples
    --------
    >>> nf.angle([[1.0, 1e-10], [-1.0, 0.0]], [1.0, 0.0])
    array([1.00000000e-10, 3.14159265e+00])
    """
    return over_rows(_angle, {"a": a, "b": b}, axis)


@op("reduction")
def _angle(backend: Backend, u: Array, v: Array) -> Array:
    """Kahan's form: twice the angle whose tangent is `|u - v| / |u + v|`, for unit vectors."""
    xp, first, second = backend.xp, Scaled(backend, u), Scaled(backend, v)
    u, v = first.direction(), second.direction()
    # A fused multiply-add rounds only one side of `u - v`, so equal rows need not give 0.
    same = ~backend.any(~xp.equal(first.rows, second.rows))
    opposite = ~backend.any(~xp.equal(first.rows, -second.rows))
    gap, middle = xp.where(same, 0.0, u - v), xp.where(opposite, 0.0, u + v)
    # The two are at right angles, so whatever `gap` has along `middle` is rounding error.
    apart, along = (
        backend.apply(_norm, gap - middle * (0.25 * backend.sum(gap * middle))),
        backend.apply(_norm, middle),
    )
    zero = first.zero | second.zero
    between = 2.0 * xp.atan2(apart, xp.where(zero, 1.0, along))
    sliver = backend.apply(_norm, first.magnified() - second.magnified()) / backend.stop_gradient(
        first.length
    )
    tiny = sliver < SMALLEST_NORMAL[backend.dtype_of(sliver)] * MAGNIFICATION**2
    value = xp.where(tiny, sliver * (1 / MAGNIFICATION), backend.stop_gradient(between))
    return xp.where(
        zero, zero_unless_nan(backend, apart) + math.pi / 2, with_value(backend, value, between)
    )
