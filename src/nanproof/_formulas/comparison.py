"""Two distributions over the same classes, and the divergences between them."""

import math

from nanproof._core.backend import Backend
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.series import exp_remainder
from nanproof._core.typing import Array
from nanproof._formulas.categorical import Categorical, Totals
from nanproof._formulas.divergence_terms import MAGNIFIED, Mixture, kl_terms
from nanproof._formulas.guards import (
    is_zero,
    log_ratio,
    relative_change,
    stop_at_infinity,
    stop_where,
    with_value,
    zero_unless_nan,
)
from nanproof._formulas.lengths import Scaled
from nanproof._formulas.overflow import nan_where


class Proportions:
    """Rows of counts, with what `Comparison` needs of a `Categorical`.

    Attributes
    ----------
    weights : the counts over the row's largest
    faint : true where that may have underflowed
    shifted : the logarithms of the weights, constants that do not underflow
    """

    def __init__(self, backend: Backend, counts: Array) -> None:
        xp, stop = backend.xp, backend.stop_gradient
        counts = xp.where(counts < 0, math.nan, counts)
        scaled = Scaled(backend, counts)
        self.dead = is_zero(backend, counts) | (scaled.fixed & xp.isfinite(counts))
        self.weights = xp.where(self.dead, 0.0, scaled.rows)
        self.faint = self.weights < SMALLEST_NORMAL[backend.dtype_of(counts)]
        total = backend.sum(self.weights)
        self.empty = xp.equal(total, 0.0)
        self.totals = Totals(backend, xp.where(self.empty, 0.0, total - 1.0), xp.zeros_like(total))

        live = xp.where(self.dead | scaled.fixed, 1.0, counts)
        log_peak = xp.log(xp.where(scaled.fixed, 1.0, scaled.peak))
        logs = xp.log(stop(xp.where(self.faint, live, self.weights)))
        self.shifted = logs - xp.where(self.faint, log_peak, 0.0)
        self._log_changes = xp.log1p(relative_change(backend, live))

    def probs(self) -> Array:
        return self.weights / self.totals.total

    def log_probs(self) -> Array:
        return self.shifted + self._log_changes - self.totals.log_total


def of_logits(
    backend: Backend, p: Array, q: Array, mask: Array | None, temperature: Array | None
) -> tuple["Comparison", Array]:
    """The comparison, and what to add to a divergence: 0, or NaN if either row overflowed."""
    p_rows, q_rows = (Categorical(backend, logits, mask, temperature) for logits in (p, q))
    either = p_rows.overflowed | q_rows.overflowed
    overflow = nan_where(backend, either, p_rows.alarm(either) + q_rows.alarm(either))
    return Comparison(backend, p_rows, q_rows, q_rows.shifted - p_rows.shifted), overflow


def of_counts(backend: Backend, p: Array, q: Array) -> "Comparison":
    xp, p_rows, q_rows = backend.xp, Proportions(backend, p), Proportions(backend, q)
    faint = p_rows.faint | q_rows.faint
    weights = [xp.where(faint, 1.0, backend.stop_gradient(r.weights)) for r in (q_rows, p_rows)]
    gap = xp.where(faint, q_rows.shifted - p_rows.shifted, log_ratio(backend, *weights))
    return Comparison(backend, p_rows, q_rows, gap)


class Comparison:
    """`gap` is the logarithm of the ratio of the weights, `q` over `p`, before normalising."""

    def __init__(
        self,
        backend: Backend,
        p_rows: Categorical | Proportions,
        q_rows: Categorical | Proportions,
        gap: Array,
    ) -> None:
        xp, gap = backend.xp, backend.stop_gradient(gap)
        self._backend, self._p_rows, self._q_rows = backend, p_rows, q_rows
        self._p, self._q = p, q = p_rows.probs(), q_rows.probs()
        self._both = both = ~(p_rows.dead | q_rows.dead)

        # Subtracting the log-probabilities would lose the digits in which close rows differ.
        small = both & (xp.abs(gap) <= 1)
        small_gap = xp.where(small, gap, 0.0)
        ratio = q_rows.totals.total / p_rows.totals.total
        growth = small_gap + exp_remainder(small_gap, backend.dtype_of(gap))
        excess = backend.sum(xp.where(small, p * growth, q * ratio - p))
        excess, ratio = backend.stop_gradient(excess), backend.stop_gradient(ratio)
        near = xp.abs(excess) < 0.25
        offset = xp.where(near, xp.log1p(xp.where(near, excess, 0.0)), xp.log(ratio))
        plain = xp.where(both, q_rows.log_probs(), 0.0) - xp.where(both, p_rows.log_probs(), 0.0)
        self._d = with_value(backend, xp.where(both, gap - offset, 0.0), plain)  # log(q / p)

    def kullback_leibler(self) -> Array:
        backend, xp, p = self._backend, self._backend.xp, self._p
        d = stop_where(backend, xp.equal(p, 0.0), self._d)  # its tangent may have overflowed
        total = backend.sum(kl_terms(xp, backend.dtype_of(d), p, self._q, d, self._both))
        forbidden = backend.any(self._q_rows.dead & ~self._p_rows.dead)
        nothing = zero_unless_nan(backend, total)
        total = xp.where(forbidden, nothing + math.inf, total)
        return stop_at_infinity(backend, xp.where(self._p_rows.empty, nothing, total))

    def jensen_shannon(self, p_share: Array, q_share: Array) -> Array:
        backend, xp, p, q = self._backend, self._backend.xp, self._p, self._q
        d = stop_where(backend, xp.equal(p, 0.0) | xp.equal(q, 0.0), self._d)
        mixture = Mixture(xp, backend.dtype_of(d), (p, q), d, self._both, (p_share, q_share))
        total = backend.sum(p_share * mixture.terms[0] + q_share * mixture.terms[1]) * (
            1 / MAGNIFIED
        )
        empty = self._p_rows.empty | self._q_rows.empty
        return xp.where(empty, zero_unless_nan(backend, total), total)
