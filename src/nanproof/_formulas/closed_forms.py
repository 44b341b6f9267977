"""Hand-written values and gradients on graph nodes, where those beat the derived ones.

Each function takes the working dtype and its op's arrays.

A formula of logits finds a row's top by its index, which takes two more passes than these do. Here
every largest logit counts as a top. That is exact for the value and the gradient, but would be
wrong at ties if differentiated again, so higher derivatives always come from the formulas.
"""

import math
from typing import TypeAlias

from nanproof._core import graph
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.graph import (
    ClosedForm,
    Node,
    carry,
    earlier,
    exp_of_gap,
    is_at,
    isinf,
    isnan,
    lift,
    log,
    log1p,
    pick,
    row_max,
    row_sum,
    where,
)
from nanproof._core.series import exp_remainder, expm1_near_zero, log1p_up_to_one
from nanproof._formulas.divergence_terms import MAGNIFIED, Mixture, kl_terms

Option: TypeAlias = Node | None


def masked(mask: Option, x: Node, fill: float) -> Node:
    return x if mask is None else where(mask, x, fill)


def alarm(dtype: str, overflowed: Node, source: Node) -> ClosedForm:
    return ClosedForm(lift(0.0), lambda g: [None, where(overflowed, math.nan, 0.0)])


def _parts(weight: Node, top: Node) -> tuple[Node, Node]:
    """The number of weights that are the largest, and the sum of the others."""
    return row_sum(where(top, 1.0, 0.0)), row_sum(where(top, 0.0, weight))


def _rest(tops: Node, others: Node, empty: Node) -> Node:
    """The sum of weights whose largest is 1, less one such 1, with no digits lost to it."""
    return others + where(empty, 0.0, tops - 1.0)


class _Rows:
    """Logits as weights, with the largest at 1. As in the formula, one 1 stays out of `rest`.

    A row that holds `+inf` has its limit, or if `strict` is NaN. A `rough` rest is the total
    less 1, which is cheaper, and serves where only the total's digits matter.
    """

    def __init__(
        self,
        dtype: str,
        logits: Node,
        mask: Option,
        temperature: Option,
        strict: bool = False,
        *,
        rough: bool = False,
    ) -> None:
        self._mask, self._temperature = mask, temperature
        self._x = x = masked(mask, logits, -math.inf)
        self.peak = row_max(x)
        self.overflowed = self.peak.equals(math.inf)
        self.empty = self.peak.equals(-math.inf)
        self.frozen = isinf(self.peak)
        self._origin, self._is_strict = where(self.empty, 0.0, self.peak), strict
        if temperature is not None:
            self._cold = temperature < SMALLEST_NORMAL[dtype]
            self.frozen = self.frozen | self._cold
            # A high temperature can bring a difference that would overflow back into range.
            self._before = where(temperature > 1.0, 0.25, 1.0)
            self._after = where(self._cold, 1.0, 1.0 / (temperature * self._before))
        self.top, self.shifted = x.equals(self._origin), self._shift(x)
        self.dead = self.shifted.equals(-math.inf)
        self.weight = exp_of_gap(self.shifted)
        tops, others = _parts(self.weight, self.top)
        rest = _rest(tops, others, self.empty)
        if rough:
            rest = row_sum(self.weight) - where(self.empty, 0.0, 1.0)
        self.rest = self.nan_unless_valid(rest)

        # The peak so far is a logit like any other, and stands for all that went into the sums.
        stays, self._fall = earlier(self.peak).equals(self._origin), self._shift(earlier(self.peak))
        self._total_so_far = earlier(tops) + earlier(others)
        carry(tops, where(stays, earlier(tops), 0.0))
        carry(others, where(stays, earlier(others), self._total_so_far * exp_of_gap(self._fall)))
        if strict:
            self.rest = where(self.overflowed, math.nan, self.rest)
        self.log_total = log1p(self.rest)
        self.top_prob = 1.0 / (1.0 + self.rest)
        self.prob = self.weight * self.top_prob
        self.log_prob = self.shifted - self.log_total

    def _shift(self, x: Node) -> Node:
        gap = x - self._origin
        if self._temperature is not None:
            gap = (x * self._before - self._origin * self._before) * self._after
            # A comparison, since the difference from the peak may be flushed to 0.
            gap = where(x < where(self._cold, self._origin, -math.inf), -math.inf, gap)
        return gap if self._is_strict else where(x.equals(self._origin), 0.0, gap)

    def weighted_sum(self) -> tuple[Node, Node]:
        """The shifted logits, with 0 where their weight is, and their sum by those weights."""
        logs = where(self.weight.equals(0.0), 0.0, self.shifted)
        total, shrink = row_sum(self.weight * logs), exp_of_gap(self._fall)
        fall = where(shrink.equals(0.0), 0.0, self._fall)
        carry(total, shrink * (earlier(total) + self._total_so_far * fall))
        return logs, total

    def nan_unless_valid(self, x: Node) -> Node:
        if self._temperature is None:
            return x
        return where((self._temperature >= 0.0) & (self._temperature < math.inf), x, math.nan)

    def less_total(self, g: Node, terms: Node) -> Node:
        """`g - sum(terms) / total` at a top, whose term is `g`, with no cancellation."""
        at_top = row_sum(where(self.top, terms, 0.0))
        elsewhere = row_sum(where(self.top, 0.0, terms))
        return g * (self.rest * self.top_prob) + ((g - at_top) - elsewhere) * self.top_prob

    def gradients(
        self, of_shifted: Node, stopped: Option = None, overflowed: Option = None
    ) -> tuple[Node, None, Option]:
        """Those of the logits, the mask and the temperature.

        They are NaN in the rows that count as `overflowed`, and else 0 in `stopped` ones.
        """
        overflowed = self.overflowed if overflowed is None else overflowed
        frozen = self.frozen & ~isnan(self.rest)
        still = self.dead | (frozen if stopped is None else frozen | stopped)
        of_logits, of_temperature = of_shifted, None
        if self._temperature is not None:
            of_logits = of_shifted * self._after * self._before
            moment = row_sum(where(still, 0.0, of_shifted * self.shifted))
            of_temperature = where(overflowed, math.nan, -moment * self._after * self._before)
        quiet = masked(self._mask, where(still, 0.0, of_logits), 0.0)
        loud = where(self._x > where(overflowed, -math.inf, math.inf), math.nan, quiet)
        return loud, None, of_temperature


def softmax(
    dtype: str, x: Node, mask: Option, temperature: Option, strict: bool = False
) -> ClosedForm:
    rows = _Rows(dtype, x, mask, temperature, strict)

    def gradients(g: Node) -> tuple[Option, ...]:
        g = where(rows.weight.equals(0.0), 0.0, g)
        terms = rows.weight * g
        centred = where(rows.top, rows.less_total(g, terms), g - row_sum(terms) * rows.top_prob)
        return rows.gradients(rows.prob * centred)

    return ClosedForm(masked(mask, rows.prob, 0.0), gradients)


def log_softmax(
    dtype: str, x: Node, mask: Option, temperature: Option, strict: bool = False
) -> ClosedForm:
    rows = _Rows(dtype, x, mask, temperature, strict)

    def gradients(g: Node) -> tuple[Option, ...]:
        g = where(rows.dead, 0.0, g)
        return rows.gradients(where(rows.top, rows.less_total(g, g), g - rows.prob * row_sum(g)))

    return ClosedForm(masked(mask, rows.log_prob, -math.inf), gradients)


def logsumexp(dtype: str, x: Node, mask: Option) -> ClosedForm:
    rows = _Rows(dtype, x, mask, None)
    return ClosedForm(rows.peak + rows.log_total, lambda g: rows.gradients(g * rows.prob))


def entropy_from_logits(dtype: str, x: Node, mask: Option, temperature: Option) -> ClosedForm:
    rows = _Rows(dtype, x, mask, temperature)
    logs, total = rows.weighted_sum()
    mean = total * rows.top_prob
    return ClosedForm(
        rows.log_total - mean, lambda g: rows.gradients(g * (rows.prob * (mean - logs)))
    )


def _log_ratios(dtype: str, p: _Rows, q: _Rows) -> tuple[Node, Node]:
    """`d = log(q / p)`, and the classes that both have, outside which it is 0.

    It is the `gap` between the shifted logits, less an `offset`: the logarithm of the ratio of the
    rows' totals. That ratio is `1 + sum(p * expm1(gap))`, which loses no digits.
    """
    both = ~(p.dead | q.dead)
    gap = q.shifted - p.shifted
    change = p.weight * expm1_near_zero(gap, dtype)
    excess = row_sum(where(abs(gap) <= 0.25, change, q.weight - p.weight)) * p.top_prob
    offset = where(abs(excess) < 0.25, log1p(excess), q.log_total - p.log_total)
    return where(both, gap - offset, 0.0), both


def _of_both(p: _Rows, q: _Rows, of_p: Node, of_q: Node, stopped: Node) -> tuple[Option, ...]:
    """The gradients of two arrays of logits, their mask and their temperature."""
    either = p.overflowed | q.overflowed
    of_p, _, by_p = p.gradients(of_p, stopped, either)
    of_q, _, by_q = q.gradients(of_q, stopped, either)
    return of_p, of_q, None, None if by_p is None or by_q is None else by_p + by_q


def kl_divergence_from_logits(
    dtype: str, p_logits: Node, q_logits: Node, mask: Option, temperature: Option
) -> ClosedForm:
    """The gradients of the shifted logits are `-p * (d + KL)` and `q - p = p * expm1(d)`."""
    p, q = (_Rows(dtype, x, mask, temperature, True, rough=True) for x in (p_logits, q_logits))
    d, both = _log_ratios(dtype, p, q)
    terms = kl_terms(graph, dtype, p.weight, q.weight * (q.top_prob / p.top_prob), d, both)
    # A NaN in either row is in the factor too, and so no infinite term hides it.
    factor = where(isnan(q.rest), math.nan, p.top_prob)
    total = row_sum(where(q.dead & ~p.dead, math.inf, terms)) * factor
    value = where(p.empty & ~isnan(total), 0.0, total)

    def gradients(g: Node) -> tuple[Option, ...]:
        stopped = isinf(value) | (p.empty & ~isnan(value))
        of_p = where(p.weight.equals(0.0), 0.0, -g * (p.prob * (d + total)))
        growth = p.prob * (d + exp_remainder(d, dtype))
        of_q = g * where(both & (abs(d) <= 1.0), growth, q.prob - p.prob)
        return _of_both(p, q, of_p, of_q, stopped)

    return ClosedForm(value, gradients)


def js_divergence_from_logits(
    dtype: str, p_logits: Node, q_logits: Node, mask: Option, temperature: Option, *shares: Node
) -> ClosedForm:
    """The gradient of the shifted logits of `p` is `-share * p * (log(m / p) + KL(p, m))`."""
    p, q = (_Rows(dtype, x, mask, temperature, True, rough=True) for x in (p_logits, q_logits))
    mixture = Mixture(
        graph, dtype, (p.prob, q.prob), *_log_ratios(dtype, p, q), (shares[0], shares[1])
    )
    parts = [row_sum(terms) for terms in mixture.terms]
    total = (shares[0] * parts[0] + shares[1] * parts[1]) * (1 / MAGNIFIED)
    empty = (p.empty | q.empty) & ~isnan(total)

    def gradients(g: Node) -> tuple[Option, ...]:
        of_p, of_q = (
            where(
                rows.weight.equals(0.0),
                0.0,
                rows.prob * (logs + part * (1 / MAGNIFIED)) * -(g * share),
            )
            for rows, logs, part, share in zip((p, q), mixture.logs, parts, shares, strict=True)
        )
        return _of_both(p, q, of_p, of_q, empty)

    return ClosedForm(where(empty, 0.0, total), gradients)


def nll_of_class(
    dtype: str, logits: Node, mask: Option, temperature: Option, index: Node, counts: Node
) -> ClosedForm:
    """With one target class, the gradient needs no sum over the row."""
    rows = _Rows(dtype, logits, mask, temperature, strict=True)
    shifted = pick(rows.shifted, index)
    nll = where(counts, rows.log_total - shifted, math.inf)

    def gradients(g: Node) -> tuple[Option, ...]:
        at_top, below_top = -rows.rest * rows.top_prob, exp_of_gap(shifted) * rows.top_prob - 1.0
        at_target = where(shifted.equals(0.0), at_top, below_top)
        of_shifted = where(is_at(index), at_target * g, rows.weight * (rows.top_prob * g))
        return rows.gradients(of_shifted, isinf(nll), rows.overflowed & counts)

    return ClosedForm(nll, gradients)


def class_weights(dtype: str, x: Node, temperature: Option) -> Node:
    """For the samplers: weights whose largest is 1, with -0.0 at dead classes."""
    rows = _Rows(dtype, x, None, temperature)
    return rows.nan_unless_valid(where(rows.dead, -0.0, rows.weight))


def log1p_exp(dtype: str, x: Node) -> ClosedForm:
    """For `x <= 0`, neither function needs its whole range."""
    weight = exp_of_gap(x)
    return ClosedForm(log1p_up_to_one(weight, dtype), lambda g: [g * (weight / (1.0 + weight))])


def xlogx(dtype: str, x: Node) -> ClosedForm:
    zero = x.equals(0.0)
    logarithm = log(where(zero, 1.0, x))
    value = x * logarithm
    return ClosedForm(
        value, lambda g: [where(zero | (value >= math.inf), 0.0, g * (logarithm + 1.0))]
    )


def normalized_entropy(dtype: str, w: Node, slope_at_infinity: float = 0.0) -> ClosedForm:
    """With `r = |w| / max|w|`, and `m` the mean of `log r` weighted by `r`, it is `log sum(r) - m`.

    Its slope in `|w|` is `(m - log r) / sum|w|`.
    """
    size, tiny = abs(w), SMALLEST_NORMAL[dtype]
    peak = row_max(size)
    empty = peak.equals(0.0)
    origin = where(empty, 1.0, peak)
    top = size.equals(origin)
    # XLA may divide by way of the reciprocal, and flush that to 0.
    headroom = where(peak > 2.0**64, 0.25, 1.0)
    weight = where(top, 1.0, size * headroom / (origin * headroom))
    # A weight that underflows still has a logarithm, which its gradient needs.
    faint = weight < tiny
    logs = log(where(faint, where(size > 0.0, size, 1.0), weight)) - where(faint, log(origin), 0.0)
    logs = where(isinf(peak), 0.0, logs)
    rest = _rest(*_parts(weight, top), empty)
    mean = row_sum(weight * logs) / (1.0 + rest)

    def gradients(g: Node) -> list[Node]:
        slope = (mean - logs) * (g * headroom / (1.0 + rest)) / (origin * headroom)
        fixed = where(isinf(peak), slope_at_infinity, 0.0)
        return [where(isinf(peak) | size.equals(0.0), fixed, where(w < 0.0, -slope, slope))]

    return ClosedForm(log1p(rest) - mean, gradients)
