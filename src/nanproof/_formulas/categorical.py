"""The categorical distribution behind rows of logits, which every softmax-like formula shares.

Each row is split into its first largest entry, the *top*, and the *rest*. With the top's weight
kept out of the sum, `log1p` stays accurate for a confident row, and so do the derivatives. The top
is found by index: `x == max(x)` is wrong at ties, and unreliable once a compiler recomputes `x`.
"""

import math
from typing import Protocol

from nanproof._core.backend import Backend
from nanproof._core.dtypes import LOWEST_EXPONENT, SMALLEST_NORMAL
from nanproof._core.typing import Array
from nanproof._formulas.guards import masked, relative_change, zero_unless_nan
from nanproof._formulas.overflow import alarm, nan_where


class RowOperations(Protocol):
    """What says which entries make a row: a `Backend`, or `Segments`."""

    def argmax(self, array: Array) -> Array: ...
    def one_at(self, index: Array, like: Array) -> Array: ...
    def sum(self, array: Array) -> Array: ...
    def any(self, array: Array) -> Array: ...
    def may_be_empty(self, array: Array) -> bool: ...


class Totals:
    """Row totals, from the sum of the rest's weights and the logarithm of the top's.

    `log_top` is always 0; it is there for its derivatives. Each total takes the form in which
    those do not cancel, whether the top holds nearly all of the mass or nearly none.
    """

    def __init__(self, backend: Backend, rest: Array, log_top: Array) -> None:
        self._xp = xp = backend.xp
        self._rest, self._log_top = rest, log_top
        self._odds = rest * xp.exp(-log_top)
        self.total = rest + xp.exp(log_top)
        self.log_total = xp.log1p(rest + backend.expm1(log_top))

    def top_prob(self) -> Array:
        return 1.0 / (1.0 + self._odds)

    def top_nll(self) -> Array:
        return self._xp.log1p(self._odds)

    def entropy(self, weighted_logs: Array) -> Array:
        """The entropy, given the sum of `weight * log(weight)` over the rest."""
        xp, log_top = self._xp, self._log_top
        confident = self.top_nll() + (log_top * self._rest - weighted_logs) / self.total
        spread = self.log_total - (log_top * xp.exp(log_top) + weighted_logs) / self.total
        return xp.where(self._rest < 0.5, confident, spread)


class Categorical:
    """Rows of logits along the last axis, with the rules for masks and infinities applied.

    Attributes
    ----------
    peak : each row's largest logit, a constant
    top_index : where that first stands
    shifted : `(logits - peak) / temperature`, and 0 at dead classes
    dead : true where the log-probability is `-inf`, or would be but for a NaN in the row
    empty : true for rows with no live class
    overflowed : true for rows that hold `+inf`. They have their limit, a constant, to which a
        function adds the `alarm`.
    """

    def __init__(
        self,
        backend: Backend,
        logits: Array,
        mask: Array | None,
        temperature: Array | None = None,
        rows: RowOperations | None = None,
    ) -> None:
        xp, rows = backend.xp, backend if rows is None else rows
        self._backend, self._mask, self._rows = backend, mask, rows
        self._x = x = logits if mask is None else xp.where(mask, logits, -math.inf)
        dtype = backend.dtype_of(x)

        self.top_index = rows.argmax(backend.stop_gradient(x))
        self._is_top = rows.one_at(self.top_index, x)
        top = rows.sum(xp.where(self._is_top, x, 0.0))
        if rows.may_be_empty(x):
            top = xp.where(rows.any(self._is_top), top, -math.inf)
        self.peak = backend.stop_gradient(top)
        self.overflowed = xp.equal(self.peak, math.inf)

        # In a frozen row the largest entries share the mass, and nothing has a derivative.
        self._frozen = xp.isinf(self.peak)
        self._temperature, self._given_temperature = None, temperature
        if temperature is not None:
            valid = (temperature >= 0) & (temperature < math.inf)
            warm = valid & (temperature >= SMALLEST_NORMAL[dtype])
            self._frozen = self._frozen | ~warm
            self._temperature = xp.where(warm, temperature, 1.0)
        self.shifted, self.dead = self._shift(x)
        log_top, self.empty = self._shift(top)
        if temperature is not None:
            log_top = xp.where(valid, log_top, math.nan)

        # Weights that round to 0 are left out, since 0 times an overflowed derivative is NaN.
        self._weightless = self.dead | (self.shifted < LOWEST_EXPONENT[dtype])
        skipped = self._is_top | self._weightless
        self._logs = xp.where(skipped, 0.0, self.shifted)
        self._weights = xp.where(skipped, 0.0, xp.exp(self._logs))
        self.totals = Totals(backend, rows.sum(self._weights), log_top)

    def _shift(self, x: Array) -> tuple[Array, Array]:
        backend, xp = self._backend, self._backend.xp
        origin = xp.where(self._frozen, 0.0, self.peak)
        if self._temperature is None:
            shifted = x - origin
        else:
            divisor = backend.stop_gradient(self._temperature)
            # A high temperature can bring a difference that would overflow back into range.
            scale = xp.where(divisor > 1, 0.25, xp.ones_like(divisor))
            shifted = backend.divide(x * scale - origin * scale, divisor * scale)
        dead = xp.equal(shifted, -math.inf) | (self._frozen & (x < self.peak))
        shifted = xp.where(dead | (self._frozen & (x <= self.peak)), 0.0, shifted)
        if self._temperature is not None:
            shifted = shifted / (1.0 + relative_change(backend, self._temperature))
        return shifted, dead

    def _dead_log_prob(self) -> Array:
        return self._backend.stop_gradient(self.totals.log_total) - math.inf

    def alarm(self, overflowed: Array | None = None) -> Array:
        """0 for each row, with NaN derivatives by the logits above `-inf` where one overflowed."""
        source = self._rows.sum(self._backend.xp.where(self._x > -math.inf, self._x, 0.0))
        if self._given_temperature is not None:
            source = source + self._given_temperature
        return alarm(self._backend, self.overflowed if overflowed is None else overflowed, source)

    def loud_limit(self, entries: Array) -> Array:
        """A result for each entry, with the alarm in those of the logits above `-inf`."""
        return entries + self._backend.xp.where(self._x > -math.inf, self.alarm(), 0.0)

    def nan_if_overflowed(self, result: Array) -> Array:
        return result + nan_where(self._backend, self.overflowed, self.alarm())

    def has_nan(self) -> Array:
        return self._backend.xp.isnan(self.totals.total)

    def weights(self) -> Array:
        """`probs` before normalising, for rows with no NaN: the largest is 1."""
        return self._backend.xp.where(self._is_top & ~self.dead, 1.0, self._weights)

    def probs(self) -> Array:
        xp, totals = self._backend.xp, self.totals
        live = xp.where(self._is_top, totals.top_prob(), self._weights / totals.total)
        nothing = zero_unless_nan(self._backend, totals.total)
        return masked(self._backend, xp.where(self._weightless, nothing, live), self._mask)

    def log_probs(self) -> Array:
        xp, totals = self._backend.xp, self.totals
        live = xp.where(self._is_top, 0.0 - totals.top_nll(), self.shifted - totals.log_total)
        logs = xp.where(self.dead, self._dead_log_prob(), live)
        return masked(self._backend, logs, self._mask, -math.inf)

    def nll_at(self, index: Array) -> Array:
        """`-log_probs` at one class of each row, without making the others."""
        backend, xp, totals = self._backend, self._backend.xp, self.totals
        shifted = backend.pick(xp.where(self.dead, -math.inf, self.shifted), index)
        at_top = xp.equal(index, self.top_index)
        live = xp.where(at_top, totals.top_nll(), totals.log_total - shifted)
        return xp.where(xp.isinf(shifted), -self._dead_log_prob(), live)

    def log_normalizer(self) -> Array:
        return self.peak + self.totals.log_total

    def entropy(self) -> Array:
        return self.totals.entropy(self._backend.sum(self._weights * self._logs))
