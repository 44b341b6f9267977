"""Lengths, directions and angles, with no overflow or underflow on the way."""

import math

from nanproof._calls.arguments import check_flag
from nanproof._calls.repeats import repeatable
from nanproof._calls.rows import elementwise, over_rows
from nanproof._core.backend import Backend
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.op import op
from nanproof._core.typing import Array, ArrayLike, ArrayT, Axis, Input, MixedInput
from nanproof._formulas import closed_lengths
from nanproof._formulas.guards import (
    division_headroom,
    has_minus_sign,
    is_zero,
    masked,
    stop_at_infinity,
    with_value,
    zero_unless_nan,
)
from nanproof._formulas.lengths import MAGNIFICATION, Scaled


@repeatable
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


@op("elementwise", plain_form="elementwise.sqrt")
def _sqrt(backend: Backend, x: Array) -> Array:
    xp = backend.xp
    fixed = is_zero(backend, x) | xp.equal(x, math.inf)
    return xp.where(fixed, xp.sqrt(backend.stop_gradient(x)), xp.sqrt(xp.where(fixed, 1.0, x)))


@repeatable
def norm(
    x: Input[ArrayT], axis: Axis = -1, *, where: ArrayLike = None, keepdims: bool = False
) -> ArrayT:
    """Compute ``sqrt(sum(x * x))`` along `axis`, with no square that overflows or underflows.

    A zero vector gets gradient 0. An infinite entry is an overflow, and makes the gradient NaN.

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
    >>> nf.norm([[3e200, 4e200], [3e-200, 4e-200]])
    array([5.e+200, 5.e-200])
    """
    return over_rows(_norm, {"x": x}, axis, keepdims=check_flag("keepdims", keepdims), where=where)


@op("reduction")
def _norm(backend: Backend, x: Array, mask: Array | None) -> Array:
    return backend.apply(_length, masked(backend, x, mask))


@op("reduction", closed_form=closed_lengths.norm, plain_form="vectors.norm")
def _length(backend: Backend, x: Array) -> Array:
    xp, scaled = backend.xp, Scaled(backend, x)
    value = scaled.peak * backend.stop_gradient(scaled.length)
    # |x| - |x0| = (x - x0) . (x + x0) / (|x| + |x0|). Differentiating `peak * length` instead
    # would multiply the incoming gradient by `peak`, which can overflow.
    moving = xp.where(scaled.fixed, 0.0, x)
    slope = (scaled.rows + backend.stop_gradient(scaled.rows)) / (
        scaled.length + backend.stop_gradient(scaled.length)
    )
    length = value + backend.sum(backend.change(moving) * slope)
    return stop_at_infinity(backend, length) + scaled.alarm()


@repeatable
def normalize(x: Input[ArrayT], axis: Axis = -1, *, where: ArrayLike = None) -> ArrayT:
    """Compute ``x / norm(x)`` along `axis`, with no epsilon.

    A zero vector stays zero, with gradient 0. A vector with k infinities is ``±1 / sqrt(k)`` there
    and 0 elsewhere, with a NaN gradient. An entry where `where` is false is excluded, and gives 0.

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
    return over_rows(_normalize, {"x": x}, axis, where=where)


@op("row", plain_form="vectors.normalize")
def _normalize(backend: Backend, x: Array, mask: Array | None) -> Array:
    scaled = Scaled(backend, masked(backend, x, mask))
    return masked(backend, scaled.rows / (scaled.length + scaled.alarm()), mask)


@repeatable
def cosine_similarity(
    a: MixedInput[ArrayT], b: MixedInput[ArrayT], axis: Axis = -1, *, where: ArrayLike = None
) -> ArrayT:
    """Compute ``sum(normalize(a) * normalize(b))`` along `axis`.

    It never leaves [-1, 1], and is 0, with gradient 0, if either vector is zero. An entry where
    `where` is false is excluded from both.

    Returns
    -------
    array
        Of the wider dtype of `a` and `b`, and the shape that they broadcast to, less `axis`.

    Examples
    --------
    >>> nf.cosine_similarity([[1e-200, 0.0], [0.0, 0.0]], [3.0, 4.0])
    array([0.6, 0. ])
    """
    return over_rows(_cosine_similarity, {"a": a, "b": b}, axis, where=where)


@op("reduction", plain_form="vectors.cosine_similarity")
def _cosine_similarity(backend: Backend, u: Array, v: Array, mask: Array | None) -> Array:
    xp = backend.xp
    first, second = (Scaled(backend, masked(backend, x, mask)) for x in (u, v))
    cosine = backend.sum(first.rows * second.rows) / (first.length * second.length)
    cosine = cosine + first.alarm(second)
    # Rounding can carry the sum past 1, where arccos would be NaN.
    value = backend.stop_gradient(cosine)
    return with_value(backend, xp.where(xp.abs(value) > 1, backend.sign(value), value), cosine)


@repeatable
def angle(
    a: MixedInput[ArrayT], b: MixedInput[ArrayT], axis: Axis = -1, *, where: ArrayLike = None
) -> ArrayT:
    """Compute the angle between `a` and `b`: ``2 * atan2(|u - v|, |u + v|)`` of their directions.

    Unlike ``arccos(cosine)``, it is accurate near 0 and pi, and has gradient 0 at them. It is
    pi / 2 if either vector is zero. An entry where `where` is false is excluded from both.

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
    return over_rows(_angle, {"a": a, "b": b}, axis, where=where)


@op("reduction", plain_form="vectors.angle")
def _angle(backend: Backend, u: Array, v: Array, mask: Array | None) -> Array:
    """Kahan's form: twice the angle whose tangent is `|u - v| / |u + v|`, for unit vectors."""
    xp = backend.xp
    first, second = (Scaled(backend, masked(backend, x, mask)) for x in (u, v))
    u, v = first.direction(), second.direction()
    # A fused multiply-add rounds only one side of `u - v`, so equal rows need not give 0.
    same = ~backend.any(~xp.equal(first.rows, second.rows))
    opposite = ~backend.any(~xp.equal(first.rows, -second.rows))
    gap, middle = xp.where(same, 0.0, u - v), xp.where(opposite, 0.0, u + v)
    # The two are at right angles, so whatever `gap` has along `middle` is rounding error.
    apart, along = (
        backend.apply(_length, gap - middle * (0.25 * backend.sum(gap * middle))),
        backend.apply(_length, middle),
    )
    zero = first.zero | second.zero
    between = 2.0 * backend.apply(_atan2, apart, along)
    sliver = backend.apply(_length, first.magnified() - second.magnified()) / backend.stop_gradient(
        first.length
    )
    tiny = sliver < SMALLEST_NORMAL[backend.dtype_of(sliver)] * MAGNIFICATION**2
    value = xp.where(tiny, sliver * (1 / MAGNIFICATION), backend.stop_gradient(between))
    right_angle = zero_unless_nan(backend, apart) + math.pi / 2
    return xp.where(zero, right_angle, with_value(backend, value, between)) + first.alarm(second)


@repeatable
def atan2(y: MixedInput[ArrayT], x: MixedInput[ArrayT]) -> ArrayT:
    """Compute the angle of the point ``(x, y)``, in [-pi, pi].

    The values are those of IEEE 754, at signed zeros and infinities too. The gradient is 0 at the
    origin and where either is infinite, and ``x * x + y * y`` in it never overflows or underflows.

    Returns
    -------
    array
        Of the shape that `y` and `x` broadcast to, and their wider dtype.

    Examples
    --------
    >>> nf.atan2([0.0, 1.0], [0.0, -1.0]).round(4)
    array([0.    , 2.3562])
    """
    return elementwise(_atan2, y=y, x=x)


@op("elementwise", plain_form="elementwise.atan2")
def _atan2(backend: Backend, y: Array, x: Array) -> Array:
    xp, (y, x) = backend.xp, backend.broadcast_pair(y, x)
    y0, x0 = backend.stop_gradient(y), backend.stop_gradient(x)
    steep = xp.abs(y0) > xp.abs(x0)
    high, low = xp.abs(xp.where(steep, y0, x0)), xp.abs(xp.where(steep, x0, y0))
    zero, room = is_zero(backend, high), division_headroom(backend, high)
    divisor = xp.where(zero, 1.0, high * room)
    ratio = xp.where(xp.isinf(low) & xp.isinf(high), 1.0, low * room / divisor)
    value = xp.where(steep, math.pi / 2 - xp.atan(ratio), xp.atan(ratio))
    value = xp.where(has_minus_sign(x0), math.pi - value, value)
    value = xp.where(has_minus_sign(y0), -value, value)

    # The derivatives are those of the angle between the point and where it stands, both scaled.
    fixed = zero | ~xp.isfinite(high) | xp.isnan(low)
    divisor = xp.where(fixed, 1.0, divisor)
    y, x = xp.where(fixed, 0.0, y) * room, xp.where(fixed, 1.0, x) * room
    v, u = backend.stop_gradient(y) / divisor, backend.stop_gradient(x) / divisor
    dv, du = (backend.divide(backend.change(each), divisor) for each in (y, x))
    # Subtracting 0 keeps the sign of -0.0, as adding it would not.
    return value - (0.0 - xp.atan((u * dv - v * du) / (u * (u + du) + v * (v + dv))))
