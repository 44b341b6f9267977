"""Building blocks that keep derivatives right where values alone would be.

A `where` on a result is too late: the other side's derivative is still computed, and 0 * NaN is
NaN. So a formula first swaps its singular inputs for harmless ones, then selects the result.
"""

from collections.abc import Callable

from nanproof._calls.arguments import Call
from nanproof._core.backend import Backend
from nanproof._core.dtypes import LARGEST, SMALLEST_NORMAL
from nanproof._core.op import Task
from nanproof._core.typing import Array, ArrayLike


def elementwise(formula: Callable[..., Array], **operands: ArrayLike) -> Array:
    """Check the operands of an elementwise function and run its formula."""
    call = Call(operands)
    b = call.backend
    return b.finish(b.run(Task(formula, call.dtype), call.elementwise(*operands)))


def hold(b: Backend, condition: Array, x: Array) -> Array:
    """`x`, with no derivative where `condition` is true."""
    return b.xp.where(condition, b.constant(x), x)


def hold_infinite(b: Backend, x: Array) -> Array:
    return hold(b, b.xp.isinf(x), x)


def with_value(b: Backend, value: Array, finite: Array) -> Array:
    """The constant `value`, with the derivatives of `finite`, which differs only by rounding."""
    return value + (finite - b.constant(finite))


def is_zero(b: Backend, x: Array) -> Array:
    """True where arithmetic sees 0, as it does for a subnormal number under XLA.

    A compiler may merge `x == 0` with `isinf(x)` into one test of the bits, which does not.
    """
    return b.xp.equal(b.constant(x) * 2.0, 0.0)


def zero_unless_nan(b: Backend, x: Array) -> Array:
    """0, or NaN where `x` is. A compiler would fold `0 * x`."""
    return b.xp.where(b.xp.isnan(x), b.constant(x), 0.0)


def division_headroom(b: Backend, divisor: Array) -> Array:
    """A factor for both sides of a division: XLA may use the reciprocal, and flush it to 0."""
    return b.xp.where(b.xp.abs(divisor) > 2.0**64, 0.25, b.xp.ones_like(divisor))


def growth(b: Backend, x: Array) -> Array:
    """`x / x0 - 1` at `x0 = x`: always 0, but it carries the derivatives of a finite, nonzero `x`.

    Frameworks differentiate `1 / x` through `x ** -2`, which overflows long before the derivative
    that is wanted does. Dividing by a constant first keeps every step in range.
    """
    value = b.constant(x)
    return b.divide(x - value, value)


def log(b: Backend, x: Array) -> Array:
    """The logarithm of a finite, nonzero `x`."""
    return b.xp.log(b.constant(x)) + b.xp.log1p(growth(b, x))


def log_ratio(b: Backend, p: Array, q: Array) -> Array:
    """`log(p / q)` of finite, positive operands, accurate however close or far apart they are."""
    xp, dtype = b.xp, b.dtype_of(p)
    p0, q0 = b.constant(p), b.constant(q)
    ratio = p0 / q0
    close = xp.abs(p0 - q0) <= 0.25 * q0
    in_range = (ratio >= SMALLEST_NORMAL[dtype]) & (ratio <= LARGEST[dtype])
    value = xp.where(
        close,
        xp.log1p(xp.where(close, p0 - q0, 0.0) / q0),
        xp.where(in_range, xp.log(ratio), xp.log(p0) - xp.log(q0)),
    )
    return value + (xp.log1p(growth(b, p)) - xp.log1p(growth(b, q)))


def product(b: Backend, x: Array, y: Array) -> Array:
    """`x * y`, with no derivative where it is infinite."""
    xp = b.xp
    value = b.constant(x) * b.constant(y)
    infinite = xp.isinf(value)
    return xp.where(infinite, value, xp.where(infinite, 0.0, x) * xp.where(infinite, 0.0, y))


def gated_product(b: Backend, x: Array, gate: Array) -> Array:
    """`x * gate`, and 0 where the gate is 0. A closed gate keeps its slope if `x` is finite."""
    xp = b.xp
    absorbed = is_zero(b, gate) & ~xp.isfinite(x)
    return product(b, xp.where(absorbed, 0.0, x), gate)
