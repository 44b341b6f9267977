"""Building blocks that keep derivatives right where values alone would be.

A `where` on a result is too late: the other side's derivative is still computed, and 0 * NaN is
NaN. So a formula first swaps its singular inputs for harmless ones, then selects the result.
"""

import math

from nanproof._core.backend import Backend
from nanproof._core.dtypes import LARGEST, SMALLEST_NORMAL
from nanproof._core.typing import Array


def masked(backend: Backend, x: Array, mask: Array | None, fill: float = 0.0) -> Array:
    return x if mask is None else backend.xp.where(mask, x, fill)


def is_bad_weight(weight: Array) -> Array:
    return (weight < 0) | (weight >= math.inf)


def nan_if_bad(backend: Backend, weight: Array) -> Array:
    return backend.xp.where(is_bad_weight(weight), math.nan, weight)


def larger(backend: Backend, a: Array, b: Array) -> Array:
    """`a`, unless `b` is larger."""
    return backend.xp.where(b > a, b, a)


def magnitude(backend: Backend, x: Array) -> Array:
    """`abs(x)`, whose slope at 0 is 1 on every framework."""
    return backend.xp.where(x < 0, -x, x)


def has_minus_sign(x: Array) -> Array:
    return (x < 0) | (1.0 / x < 0)


def within_range(backend: Backend, x: Array) -> Array:
    """`x`, with the largest float in place of an infinity."""
    xp, largest = backend.xp, LARGEST[backend.dtype_of(x)]
    return xp.where(x > largest, largest, xp.where(x < -largest, -largest, x))


def stop_where(backend: Backend, condition: Array, x: Array) -> Array:
    """`x`, with no derivative where `condition` is true."""
    return backend.xp.where(condition, backend.stop_gradient(x), x)


def stop_at_infinity(backend: Backend, x: Array) -> Array:
    return stop_where(backend, backend.xp.isinf(x), x)


def with_value(backend: Backend, value: Array, finite: Array) -> Array:
    """The constant `value`, with the derivatives of `finite`, which differs only by rounding."""
    return value + backend.change(finite)


def is_zero(backend: Backend, x: Array) -> Array:
    """True where arithmetic sees 0, as it does for a subnormal number under XLA.

    A compiler may merge `x == 0` with `isinf(x)` into one test of the bits, which does not.
    """
    return backend.xp.equal(backend.stop_gradient(x) * 2.0, 0.0)


def is_present(backend: Backend, weight: Array) -> Array:
    """True for a weight that is normal, infinite or NaN.

    TensorFlow's graph optimiser turns `~(a < b)` into `a >= b`, which would pass over NaN.
    """
    xp = backend.xp
    return (xp.abs(weight) >= SMALLEST_NORMAL[backend.dtype_of(weight)]) | xp.isnan(weight)


def zero_unless_nan(backend: Backend, x: Array) -> Array:
    """0, or NaN where `x` is. A compiler would fold `0 * x`."""
    return backend.xp.where(backend.xp.isnan(x), backend.stop_gradient(x), 0.0)


def division_headroom(backend: Backend, divisor: Array) -> Array:
    """A factor for both sides of a division: XLA may use the reciprocal, and flush it to 0."""
    return backend.xp.where(backend.xp.abs(divisor) > 2.0**64, 0.25, backend.xp.ones_like(divisor))


def rescaling(backend: Backend, peak: Array) -> Array:
    """A power of two that takes `peak` to within a third of the dtype's range of exponents.

    It is 1 for ordinary numbers. Long sums of products of two such results stay in range.
    """
    xp, third = backend.xp, 2.0 ** (math.log2(LARGEST[backend.dtype_of(peak)]) // 3)
    return xp.where(
        peak > third, third**-2, xp.where(peak < 1 / third, third**2, xp.ones_like(peak))
    )


def relative_change(backend: Backend, x: Array) -> Array:
    """`x / x0 - 1` at `x0 = x`: always 0, but it carries the derivatives of a finite, nonzero `x`.

    Frameworks differentiate `1 / x` through `x ** -2`, which overflows long before the derivative
    that is wanted does. Dividing by a constant first keeps every step in range.
    """
    return backend.divide(backend.change(x), backend.stop_gradient(x))


def log(backend: Backend, x: Array) -> Array:
    """The logarithm of a finite, nonzero `x`."""
    return backend.xp.log(backend.stop_gradient(x)) + backend.xp.log1p(relative_change(backend, x))


def log_ratio(backend: Backend, p: Array, q: Array) -> Array:
    """`log(p / q)` of finite, positive operands, accurate however close or far apart they are."""
    xp, dtype = backend.xp, backend.dtype_of(p)
    p0, q0 = backend.stop_gradient(p), backend.stop_gradient(q)
    ratio = p0 / q0
    close = xp.abs(p0 - q0) <= 0.25 * q0
    in_range = (ratio >= SMALLEST_NORMAL[dtype]) & (ratio <= LARGEST[dtype])
    value = xp.where(
        close,
        xp.log1p(xp.where(close, p0 - q0, 0.0) / q0),
        xp.where(in_range, xp.log(ratio), xp.log(p0) - xp.log(q0)),
    )
    return value + (xp.log1p(relative_change(backend, p)) - xp.log1p(relative_change(backend, q)))


def product(backend: Backend, x: Array, y: Array) -> Array:
    """`x * y`, with no derivative where it is infinite."""
    xp = backend.xp
    value = backend.stop_gradient(x) * backend.stop_gradient(y)
    infinite = xp.isinf(value)
    return xp.where(infinite, value, xp.where(infinite, 0.0, x) * xp.where(infinite, 0.0, y))


def gated_product(backend: Backend, x: Array, gate: Array) -> Array:
    """`x * gate`, and 0 where the gate is 0. A closed gate keeps its slope if `x` is finite."""
    xp = backend.xp
    absorbed = is_zero(backend, gate) & ~xp.isfinite(x)
    return product(backend, xp.where(absorbed, 0.0, x), gate)
