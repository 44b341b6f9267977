"""Sums, means and deviations of rows, with no overflow or underflow on the way."""

import math
from typing import Any

from nanproof._core.backend import Backend
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.graph import ArrayOrNode
from nanproof._core.typing import Array
from nanproof._formulas.guards import is_zero, larger, masked, nan_if_bad, with_value, within_range
from nanproof._formulas.overflow import alarm

# Leaves room to add up any row.
_HEADROOM = 2.0**40
LARGEST_UNSCALED = 2.0**44


def scale_for_squares(xp: Any, size: ArrayOrNode, one: ArrayOrNode) -> ArrayOrNode:
    """A power of two that brings a row of this size to where its squares can be summed."""
    raised = xp.where(size < 2.0**-20, 2.0**64, one)
    scale: ArrayOrNode = xp.where(size > LARGEST_UNSCALED, 1 / LARGEST_UNSCALED, raised)
    return scale


def count_kept(backend: Backend, x: Array, mask: Array | None) -> Array:
    return backend.sum(masked(backend, backend.xp.ones_like(backend.stop_gradient(x)), mask))


def at_least_one(backend: Backend, count: Array) -> Array:
    return backend.xp.where(count > 0, count, 1.0)


def constant_sum(backend: Backend, x: Array, count: Array | None = None) -> Array:
    """Row sums, over `count` if that is given, with no derivative.

    A magnified sum has no subnormal step for XLA to flush, and a shrunk one serves where that
    overflows. Both fit in one pass, where finding a scale first would take two.
    """
    xp, value = backend.xp, backend.stop_gradient(x)
    magnified, shrunk = backend.sum(value * _HEADROOM), backend.sum(value * (1 / _HEADROOM))
    in_range = xp.isfinite(magnified)
    total = xp.where(in_range, magnified, shrunk)
    unit = xp.where(in_range, 1 / _HEADROOM, _HEADROOM * xp.ones_like(total))
    if count is None:
        return total * unit
    mean = total / count * unit
    return xp.where(xp.isfinite(total), within_range(backend, mean), mean)


class Extent:
    """What is known of rows after one pass, and the rows in a range where they can be squared.

    Attributes
    ----------
    low, high : the least and greatest entry that is kept; `high < low` if none is
    infinite : true for rows that hold an infinity
    scale : a power of two, which is 1 for ordinary rows
    rows : `x * scale`; or in an infinite row the limit of its direction, a constant
    floor : `sqrt(eps) * scale`, a constant
    """

    def __init__(
        self, backend: Backend, x: Array, mask: Array | None, eps: Array | None = None
    ) -> None:
        xp, value = backend.xp, backend.stop_gradient(x)
        self._backend, self._mask = backend, mask
        self._eps = None if eps is None else nan_if_bad(backend, eps)
        self.count = count_kept(backend, x, mask)
        self.high = backend.max(masked(backend, value, mask, -math.inf))
        self.low = -backend.max(masked(backend, -value, mask, -math.inf))
        self.peak = xp.where(self.count > 0, larger(backend, self.high, -self.low), 0.0)
        self.infinite = xp.isinf(self.peak)
        root = None if self._eps is None else xp.sqrt(backend.stop_gradient(self._eps))
        size = self.peak if root is None else larger(backend, self.peak, root)
        self.scale = scale_for_squares(xp, size, xp.ones_like(size))
        self.floor = None if root is None else root * self.scale
        self._kept = kept = masked(backend, x, mask)
        finite = kept * xp.where(self.infinite, 0.0, self.scale)
        self.rows = xp.where(
            xp.equal(kept, math.inf), 1.0, xp.where(xp.equal(kept, -math.inf), -1.0, finite)
        )

    def alarm(self, result: Array) -> Array:
        """0 for each row, with NaN derivatives where it holds an infinity or `result` is NaN."""
        backend, source = self._backend, self._backend.sum(self._kept)
        spoilt = self.infinite | backend.xp.isnan(result)
        return alarm(backend, spoilt, source if self._eps is None else source + self._eps)

    def over_root(self, rows: Array, size: Array, divisor: Array) -> Array:
        """`rows / sqrt(sum(rows ** 2) / divisor + eps)`, where no entry is above `size`."""
        backend, xp = self._backend, self._backend.xp
        size = size if self.floor is None else larger(backend, size, self.floor)
        size = xp.where(self.infinite, 1.0, size)
        zero = size < SMALLEST_NORMAL[backend.dtype_of(size)]
        unit = xp.where(zero, 0.0, 1.0 / xp.where(zero, 1.0, size))
        small = rows * unit
        square = backend.sum(small * small) / divisor
        if self._eps is not None:
            factor = within_range(backend, xp.where(self.infinite, 0.0, self.scale * unit))
            square = square + self._eps * factor * factor
        inverse = 1.0 / xp.sqrt(xp.where(is_zero(backend, square), 1.0, square))
        # A result may be normal where `small` is not; but the derivatives of this product overflow.
        value = backend.stop_gradient(rows * (unit * inverse))
        moving = small * (inverse + self.alarm(inverse))
        return masked(backend, with_value(backend, value, moving), self._mask)


class Deviations(Extent):
    """Rows less their means, by the corrected two-pass algorithm.

    Attributes
    ----------
    centred : the deviations times `scale`; 0 where excluded, and exactly 0 in a flat row
    flat : true for rows that are empty or constant
    freedom : `count - correction`; where that is not positive, NaN, or `inf` in a flat row
    """

    def __init__(
        self,
        backend: Backend,
        x: Array,
        mask: Array | None,
        correction: Array,
        eps: Array | None = None,
    ) -> None:
        super().__init__(backend, x, mask, eps)
        xp, count = backend.xp, at_least_one(backend, self.count)
        self.flat = ~(self.high > self.low)
        mean = constant_sum(backend, self._kept, count)
        mean = xp.where(self.flat & (self.count > 0), self.high, mean)
        limit = xp.where(self.flat, backend.sign(self.high), 0.0)
        rows = masked(backend, self.rows - xp.where(self.infinite, limit, mean * self.scale), mask)
        # The second mean removes the rounding error of the first.
        self.centred = masked(backend, rows - backend.sum(rows) / count, mask)
        lacking = xp.where(self.flat, xp.ones_like(count) * math.inf, math.nan)
        self.freedom = xp.where(self.count > correction, self.count - correction, lacking)

    def unless_infinite(self, spread: Array) -> Array:
        unbounded = self._backend.stop_gradient(spread) + math.inf
        return self._backend.xp.where(self.infinite & ~self.flat, unbounded, spread)

    def standardized(self) -> Array:
        width = self.high * self.scale - self.low * self.scale
        size = self._backend.xp.where(self.flat, 0.0, width)
        return self.over_root(self.centred, size, self.freedom)
