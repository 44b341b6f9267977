"""Sums of weighted exponentials, whose weights may have any sign and size."""

import math

from nanproof._core.backend import Backend
from nanproof._core.typing import Array
from nanproof._formulas.guards import is_present, masked, relative_change
from nanproof._formulas.overflow import alarm


class SignedSum:
    """`sum(weights * exp(x))` along the last axis, as a multiple of its largest term.

    Adding `log(weights)` to `x` would round each term, so that those that cancel leave a rest.
    """

    def __init__(self, backend: Backend, x: Array, mask: Array | None, weights: Array) -> None:
        xp, stop = backend.xp, backend.stop_gradient
        weights = masked(backend, weights, mask)
        present = is_present(backend, weights)
        live = present & xp.isfinite(x) & xp.isfinite(weights)
        unbounded = present & ~((x < math.inf) & xp.isfinite(weights))
        limit = xp.where(x > -math.inf, stop(weights) * math.inf, math.nan)
        self._backend = backend
        self._x, self._weights = xp.where(live, x, 0.0), xp.where(live, weights, 1.0)

        logs, sizes = xp.where(live, stop(x), -math.inf), xp.abs(stop(self._weights))
        peak = backend.max(logs)
        top = backend.argmax(logs - xp.where(xp.isinf(peak), 0.0, peak) + xp.log(sizes))
        self._origin = backend.pick(stop(self._x), top)
        # The largest term is to be near 1 or above, so that the others underflow no sooner than
        # their shares do, and to leave room for the sum.
        size = backend.pick(sizes, top)
        up = 1.0 / xp.where(size < 2.0**-4, size, 1.0)
        down = xp.where(size > 2.0**88, 2.0**-40, xp.ones_like(size))
        self._scale = up * down
        # A tiny weight may stand beside an exponential that overflows, so that comes in halves.
        half = xp.exp((logs - self._origin) * 0.5)
        self._terms = stop(self._weights) * (half * up) * down * half
        self._total = backend.sum(xp.where(unbounded, limit, self._terms))
        spoilt = backend.any(present & xp.equal(x, math.inf)) | xp.isnan(self._total)
        source = backend.sum(xp.where(present & ~xp.equal(x, -math.inf), x + weights, 0.0))
        self._alarm = alarm(backend, spoilt, source)

    def sign(self) -> Array:
        xp, total = self._backend.xp, self._total
        return xp.where(xp.isnan(total), total, self._backend.sign(total))

    def log_magnitude(self) -> Array:
        backend, xp = self._backend, self._backend.xp
        value = self._origin + (xp.log(xp.abs(self._total)) - xp.log(self._scale))
        finite = xp.isfinite(value)
        shares = xp.where(finite, self._terms, 0.0) * (1.0 / xp.where(finite, self._total, 1.0))
        growth = xp.exp(backend.change(self._x)) * (1.0 + relative_change(backend, self._weights))
        return value + xp.log1p(backend.sum(shares * (growth - 1.0))) + self._alarm
