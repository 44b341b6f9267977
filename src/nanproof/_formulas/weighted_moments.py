"""The spread of rows whose entries have weights, of any size."""

import math

from nanproof._core.backend import Backend
from nanproof._core.typing import Array
from nanproof._formulas.guards import is_present, masked, nan_if_bad, rescaling, within_range
from nanproof._formulas.moments import Extent
from nanproof._formulas.overflow import alarm


class WeightedDeviations(Extent):
    """Rows less their weighted means. All but `change` are constants.

    Attributes
    ----------
    weighed : each deviation times `scale` and the root of its share of the weight
    inflation : the total weight over what `correction` leaves of it; where nothing is left, NaN,
        or 0 in a flat row
    flat : true for rows that are empty or constant
    """

    def __init__(
        self, backend: Backend, x: Array, mask: Array | None, weights: Array, correction: Array
    ) -> None:
        xp, stop = backend.xp, backend.stop_gradient
        x, weights = backend.broadcast_pair(x, masked(backend, nan_if_bad(backend, weights), mask))
        present = is_present(backend, weights)
        super().__init__(backend, x, present)
        self._weights = xp.where(present, weights, 0.0)
        self.flat = ~(self.high > self.low)

        # A power of two keeps counts exact, so that a total which equals `correction` leaves 0.
        weights = stop(self._weights)
        unit = rescaling(backend, backend.max(weights))
        total = backend.sum(weights * unit)
        left = total - correction * unit
        lacking = xp.where(self.flat & ~xp.isnan(total), xp.zeros_like(total), math.nan)
        self.inflation = xp.where(left > 0, total / xp.where(left > 0, left, 1.0), lacking)
        total = xp.where(total > 0, total, 1.0)
        self._per_root = xp.sqrt(unit) / xp.sqrt(total)
        roots = xp.sqrt(weights) * self._per_root
        self._shares = roots * roots

        # From the heaviest entry, whose own deviation may be far below the last digit of the mean.
        rows = stop(self.rows)
        rows = masked(backend, rows - backend.pick(rows, backend.argmax(weights)), present)
        for _ in range(2):
            rows = masked(backend, rows - backend.sum(self._shares * rows), present)
        self._centred, self.weighed = rows, roots * rows

    def alarm(self, result: Array) -> Array:
        """By the weights too."""
        spoilt = self.infinite | self._backend.xp.isnan(result)
        return alarm(self._backend, spoilt, self._backend.sum(self._kept + self._weights))

    def unless_infinite(self, spread: Array) -> Array:
        return self._backend.xp.where(self.infinite & ~self.flat, spread + math.inf, spread)

    def change(self, std: Array, divisor: Array, moving: Array) -> Array:
        """0, with the variance's derivatives over a constant `divisor` in the `moving` rows."""
        backend, xp = self._backend, self._backend.xp

        def coefficient(x: Array) -> Array:
            return xp.where(moving, within_range(backend, x), 0.0)

        dx, dw = (backend.change(xp.where(moving, x, 0.0)) for x in (self._kept, self._weights))
        divisor, per_root = xp.where(moving, divisor, 1.0), coefficient(self._per_root)
        shares, inflation = coefficient(self._shares), coefficient(self.inflation)
        relative, root = coefficient(self._centred / (divisor * self.scale)), xp.sqrt(divisor)
        # A slope by a weight is a difference of two squares, whose roots stay in range.
        own = coefficient(self._centred / (root * self.scale) * per_root)
        usual = coefficient(std / root * per_root)
        gained = dw * per_root * per_root
        moved = backend.sum(backend.divide(shares * dx, root) + dw * own * per_root)
        # Not a factor of 2, which a compiler may move next to a `relative` that has no room for it.
        terms = (shares + gained) * ((dx + dx) * relative + dx * backend.divide(dx, divisor))
        excess = backend.sum(terms + (dw * own * own - dw * usual * usual)) - moved * moved
        return excess * inflation * (1.0 - backend.sum(gained) * inflation)
