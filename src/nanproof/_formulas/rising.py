"""`lgamma(x + n) - lgamma(x)`, with neither term formed, so that nothing cancels.

A few steps of the recurrence move `x` to where Stirling's series holds. The difference of two
values of that series is then a multiple of `n`, by divided differences.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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


class Stirling:
    """The series at `y = x + steps` and at `y + n`. `room` keeps a huge `y` fit to divide by."""

    def __init__(self, xp: Any, dtype: str, x: Array, n: Array, room: Array | None = None) -> None:
        self._xp, self._x = xp, x
        self.precision = _PRECISIONS[dtype]
        self._bernoulli = list(enumerate(_BERNOULLI[: self.precision.terms], 1))
        y = x + self.precision.steps
        self.ratio = n / y if room is None else n * room / (y * room)
        self._u, self._v, self.log_ratio = 1.0 / y, 1.0 / (y + n), xp.log1p(self.ratio)
        self._gap = self._u * (n * self._v)  # `u - v`
        self._log_end = xp.log(y) + self.log_ratio

    def per_count(self, per_ratio: Array) -> Array:
        """The difference of the two values over `n`, given `log_ratio / ratio`."""
        u, v = self._u, self._v
        rest, slope = _in_squares(u, v, [b / (2 * k * (2 * k - 1)) for k, b in self._bernoulli])
        leading: Array = self._log_end + (per_ratio * (1.0 - 0.5 * u) - 1.0)
        return leading - u * v * (rest + u * slope)

    def slopes(self) -> tuple[Array, Array]:
        """By `x` and by `n`: the rise of digamma between the ends, and digamma at the far one."""
        v = self._v
        rest, slope = _in_squares(self._u, v, [0.0, *(b / (2 * k) for k, b in self._bernoulli)])
        return self.log_ratio + self._gap * (0.5 + slope), self._log_end - 0.5 * v - rest

    def bend(self, dx: Array, dn: Array) -> Array:
        """The second differential, from trigamma in the same way."""
        u, v = self._u, self._v
        rest, slope = _in_squares(u, v, [1.0, *(b for _, b in self._bernoulli)])
        bend = dn * (dn + 2.0 * dx) * (v * (rest + 0.5 * v))
        return bend - dx * dx * (self._gap * (rest + u * slope + 0.5 * (u + v)))

    def of_later_steps(self, n: Array) -> Array:
        """The sum of `log1p(n / (x + k))` over all the steps but the first."""
        growth = n / (self._x + 1.0)
        for k in range(2, self.precision.steps):
            growth = growth + n / (self._x + k) * (1.0 + growth)
        total: Array = self._xp.log1p(growth)
        return total


def _of_the_steps(backend: Backend, series: Stirling, x: Array, n: Array) -> Array:
    xp, largest = backend.xp, LARGEST[backend.dtype_of(x)]
    n = xp.where(n > series.precision.largest_n, series.precision.largest_n, n)
    overflows, shrink = xp.isinf(n / x), 2.0 ** -(math.log2(largest) // 2)
    first = xp.log1p(xp.where(overflows, n * shrink, n) / x)
    return xp.where(overflows, first - math.log(shrink), first) + series.of_later_steps(n)


def log_rising(backend: Backend, base: Array, count: Array) -> Array:
    xp, stop = backend.xp, backend.stop_gradient
    base, count = backend.broadcast_pair(base, count)
    at_zero = is_zero(backend, base)
    is_valid = (count >= 0) & ((base > 0) & ~at_zero | at_zero & (count < math.inf))
    is_finite = is_valid & ~at_zero & (base < math.inf) & (count < math.inf)
    limit = xp.where(at_zero, -math.inf, xp.zeros_like(stop(base)) + math.inf)
    limit = xp.where(is_zero(backend, count), 0.0, limit)
    base, count = xp.where(is_finite, base, 1.0), xp.where(is_finite, count, 1.0)
    x, n = stop(base), stop(count)
    room = division_headroom(backend, x)
    series = Stirling(xp, backend.dtype_of(base), x, n, room)
    is_tiny = series.ratio < 2.0**-60
    per_ratio = xp.where(is_tiny, 1.0, series.log_ratio / xp.where(is_tiny, 1.0, series.ratio))
    # The result is in proportion to so small a count, whose terms XLA would flush to 0.
    is_faint = (n < SMALLEST_NORMAL[backend.dtype_of(n)] * _MAGNIFIED) & (x > 1 / _MAGNIFIED)
    scale = xp.where(is_faint, _MAGNIFIED, xp.ones_like(n))
    steps = _of_the_steps(backend, series, x, n * scale)
    value = (n * scale * series.per_count(per_ratio) - steps) / scale

    fixed = ~is_finite | xp.isinf(value)
    dx, dn = (backend.change(xp.where(fixed, 1.0, each)) for each in (base, count))
    by_x, by_n = series.slopes()
    change, bend = dn * by_n + dx * by_x, series.bend(dx, dn)
    for k in range(series.precision.steps):
        start, end = (x + k) * room, (x + k) * room + n * room
        of_x, of_n = backend.divide(dx * room, start), backend.divide(dn * room, end)
        share = n * room / end
        change = change + (of_x * share - of_n)
        bend = bend + of_n * (of_n + 2.0 * of_x * (start / end))
        bend = bend - of_x * (share * (2.0 - share)) * of_x
    return xp.where(is_finite, value, xp.where(is_valid, limit, math.nan)) + (change + 0.5 * bend)
