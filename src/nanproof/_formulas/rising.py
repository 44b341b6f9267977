"""`lgamma(x + n) - lgamma(x)`, with neither term formed, so that nothing cancels.

A few steps of the recurrence move `x` to where Stirling's series holds. The difference of two
values of that series is then a multiple of `n`, by divided differences.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nanproof._core.backend import Backend
from nanproof._core.dtypes import LARGEST, SMALLEST_NORMAL
from nanproof._core.typing import Array
from nanproof._formulas.guards import division_headroom, is_zero

# B_2, B_4, and so on.
_BERNOULLI = (
    1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798,
    -174611 / 330,
)  # fmt: skip


class _Precision(NamedTuple):
    steps: int
    terms: int
    # Beside the result for a larger `n`, what the steps add is lost in rounding.
    largest_n: float


_MAGNIFIED = 2.0**24
_PRECISIONS = {"float32": _Precision(4, 4, 2.0**30), "float64": _Precision(8, 10, 2.0**100)}


def _with_difference(u: Array, v: Array, coefficients: Sequence[float]) -> tuple[Array, Array]:
    """`P(v)` and `(P(u) - P(v)) / (u - v)`, for the polynomial `P` with the constant term first."""
    value = coefficients[-1] * v + coefficients[-2]
    value, difference = value * v + coefficients[-3], coefficients[-1] * u + value
    for coefficient in coefficients[-4::-1]:
        value, difference = value * v + coefficient, difference * u + value
    return value, difference


def _in_squares(u: Array, v: Array, coefficients: Sequence[float]) -> tuple[Array, Array]:
    """As `_with_difference`, for a polynomial in the square."""
    value, difference = _with_difference(u * u, v * v, coefficients)
    return value, difference * (u + v)


def _of_the_steps(backend: Backend, x: Array, n: Array, precision: _Precision) -> Array:
    """The sum of `log1p(n / (x + k))` over the steps."""
    xp, largest = backend.xp, LARGEST[backend.dtype_of(x)]
    n = xp.where(n > precision.largest_n, precision.largest_n, n)
    growth = n / (x + 1.0)
    for k in range(2, precision.steps):
        growth = growth + n / (x + k) * (1.0 + growth)
    overflows, shrink = xp.isinf(n / x), 2.0 ** -(math.log2(largest) // 2)
    first = xp.log1p(xp.where(overflows, n * shrink, n) / x)
    return xp.where(overflows, first - math.log(shrink), first) + xp.log1p(growth)


def log_rising(backend: Backend, base: Array, count: Array) -> Array:
    xp, stop = backend.xp, backend.stop_gradient
    base, count = backend.broadcast_pair(base, count)
    at_zero = is_zero(backend, base)
    is_valid = (count >= 0) & ((base > 0) & ~at_zero | at_zero & (count < math.inf))
    is_finite = is_valid & ~at_zero & (base < math.inf) & (count < math.inf)
    limit = xp.where(at_zero, -math.inf, xp.zeros_like(stop(base)) + math.inf)
    limit = xp.where(is_zero(backend, count), 0.0, limit)
    base, count = xp.where(is_finite, base, 1.0), xp.where(is_finite, count, 1.0)
    x, n, precision = stop(base), stop(count), _PRECISIONS[backend.dtype_of(base)]
    bernoulli = list(enumerate(_BERNOULLI[: precision.terms], 1))

    y = x + precision.steps
    room = division_headroom(backend, y)
    ratio = n * room / (y * room)
    u, v, log_ratio = 1.0 / y, 1.0 / (y + n), xp.log1p(ratio)
    gap, log_end = u * (n * v), xp.log(y) + log_ratio  # the gap is `u - v`
    is_tiny = ratio < 2.0**-60
    per_ratio = xp.where(is_tiny, 1.0, log_ratio / xp.where(is_tiny, 1.0, ratio))
    rest, slope = _in_squares(u, v, [b / (2 * k * (2 * k - 1)) for k, b in bernoulli])
    # The result is in proportion to so small a count, whose terms XLA would flush to 0.
    is_faint = (n < SMALLEST_NORMAL[backend.dtype_of(n)] * _MAGNIFIED) & (x > 1 / _MAGNIFIED)
    scale = xp.where(is_faint, _MAGNIFIED, xp.ones_like(n))
    per_count = log_end + (per_ratio * (1.0 - 0.5 * u) - 1.0) - u * v * (rest + u * slope)
    value = (n * scale * per_count - _of_the_steps(backend, x, n * scale, precision)) / scale

    fixed = ~is_finite | xp.isinf(value)
    dx, dn = (backend.change(xp.where(fixed, 1.0, each)) for each in (base, count))
    # Digamma and trigamma at the far end, and their differences between the two ends.
    rest, slope = _in_squares(u, v, [0.0, *(b / (2 * k) for k, b in bernoulli)])
    change = dn * (log_end - 0.5 * v - rest) + dx * (log_ratio + gap * (0.5 + slope))
    rest, slope = _in_squares(u, v, [1.0, *(b for _, b in bernoulli)])
    bend = dn * (dn + 2.0 * dx) * (v * (rest + 0.5 * v))
    bend = bend - dx * dx * (gap * (rest + u * slope + 0.5 * (u + v)))
    for k in range(precision.steps):
        start, end = (x + k) * room, (x + k) * room + n * room
        of_x, of_n = backend.divide(dx * room, start), backend.divide(dn * room, end)
        share = n * room / end
        change = change + (of_x * share - of_n)
        bend = bend + of_n * (of_n + 2.0 * of_x * (start / end))
        bend = bend - of_x * (share * (2.0 - share)) * of_x
    return xp.where(is_finite, value, xp.where(is_valid, limit, math.nan)) + (change + 0.5 * bend)
