"""The kernels' mathematics: each function's value and gradient, in closed form.

A function here is named after its formula and takes the same arrays, as nodes. It returns the
value, and a function from the incoming gradient to those of its leading operands. Whichever a
launch does not ask for is never emitted.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from nanproof._core.dtypes import HALF_OVERFLOW, LARGEST, SMALLEST_NORMAL, working
from nanproof._core.graph import (
    POSITION,
    Node,
    exp,
    floor,
    isinf,
    isnan,
    lift,
    log,
    log1p,
    or_plain,
    row_max,
    row_sum,
    take,
    where,
)
from nanproof._core.series import exp_remainder
from nanproof._functions.targets import EXCLUDED, INVALID

Option: TypeAlias = Node | None


class Result(NamedTuple):
    value: Node
    gradients: Callable[[Node], tuple[Node, ...]] | None = None


def _masked(mask: Option, x: Node, fill: float) -> Node:
    return x if mask is None else where(mask, x, fill)


def _overflows(x: Node, dtype: str) -> Node:
    return abs(x) >= HALF_OVERFLOW.get(dtype, math.inf)


def _nan_unless_valid(temperature: Option, x: Node) -> Node:
    if temperature is None:
        return x
    return where((temperature >= 0.0) & (temperature < math.inf), x, math.nan)


def _plain_rest(weight: Node) -> Node:
    """Taking 1 from a total of 2 or more loses little, and a smaller total holds only one 1."""
    total = row_sum(weight)
    confident = total < 2.0
    fractions = or_plain(row_sum(weight - floor(weight)), total, ~confident)
    return where(confident, fractions, total - 1.0)


class _Rows:
    """Logits as weights, with the largest at 1. As in the formula, one 1 stays out of `rest`."""

    def __init__(self, dtype: str, logits: Node, mask: Option, temperature: Option) -> None:
        self._mask = mask
        x = _masked(mask, logits, -math.inf)
        self.peak = row_max(x)
        self.empty = self.peak.equals(-math.inf)
        self.frozen = isinf(self.peak)
        self._origin = where(self.empty, 0.0, self.peak)
        self._scale: tuple[Node, Node] | None = None
        if temperature is not None:
            cold = temperature < SMALLEST_NORMAL[working(dtype)]
            self.frozen = self.frozen | cold
            # A high temperature can bring a difference that would overflow back into range.
            before = where(temperature > 1.0, 0.25, 1.0)
            self._scale = before, where(cold, 1.0, 1.0 / (temperature * before))
            # A comparison, since the difference from the peak may be flushed to 0.
            self._lowest_live = where(cold, self._origin, -math.inf)
        self.top, self.shifted = self.shift(x)
        self.dead = self.shifted.equals(-math.inf)
        self.weight = exp(self.shifted)
        tops = row_sum(where(self.top, 1.0, 0.0))
        rest = row_sum(where(self.top, 0.0, self.weight)) + where(self.empty, 0.0, tops - 1.0)
        self.rest = _nan_unless_valid(temperature, or_plain(rest, _plain_rest(self.weight)))
        self.has_nan = isnan(self.rest)
        self.log_total = log1p(self.rest)
        self.top_prob = 1.0 / (1.0 + self.rest)
        self.prob = self.weight * self.top_prob
        self.log_prob = self.shifted - self.log_total

    def shift(self, x: Node) -> tuple[Node, Node]:
        """Whether `x` is a largest logit, and its log-weight."""
        top = x.equals(self._origin)
        if self._scale is None:
            gap = x - self._origin
            shifted = where(top, 0.0, gap)
            return top, or_plain(shifted, gap, self.peak < math.inf) if x.varies else shifted
        before, after = self._scale
        gap = x * before - self._origin * before
        return top, where(top, 0.0, where(x < self._lowest_live, -math.inf, gap * after))

    def less_total(self, g: Node, terms: Node) -> Node:
        """`g - sum(terms) / total` at a top, whose term is `g`, with no cancellation."""
        at_top, elsewhere = (
            row_sum(where(self.top, terms, 0.0)),
            row_sum(where(self.top, 0.0, terms)),
        )
        return g * (self.rest * self.top_prob) + ((g - at_top) - elsewhere) * self.top_prob

    def through_log_prob(self, g: Node) -> Node:
        """The gradient of the shifted logits, from that of the live log-probabilities."""
        return where(self.top, self.less_total(g, g), g - self.prob * row_sum(g))

    def to_logits(self, gradient: Node, stopped: Option = None) -> Node:
        """The gradient of the logits, from that of the shifted ones; 0 in `stopped` rows."""
        if self._scale is not None:
            gradient = gradient * self._scale[1] * self._scale[0]
        frozen = self.frozen & ~self.has_nan
        frozen = frozen if stopped is None else frozen | stopped
        return _masked(self._mask, where(self.dead | frozen, 0.0, gradient), 0.0)


def softmax(dtype: str, x: Node, mask: Option, temperature: Option) -> Result:
    rows = _Rows(dtype, x, mask, temperature)

    def gradients(g: Node) -> tuple[Node]:
        g = where(rows.weight.equals(0.0), 0.0, g)
        terms = rows.weight * g
        centred = where(rows.top, rows.less_total(g, terms), g - row_sum(terms) * rows.top_prob)
        return (rows.to_logits(rows.prob * centred),)

    return Result(_masked(mask, rows.prob, 0.0), gradients)


def log_softmax(dtype: str, x: Node, mask: Option, temperature: Option) -> Result:
    rows = _Rows(dtype, x, mask, temperature)
    infinite = _overflows(rows.log_prob, dtype) if dtype in HALF_OVERFLOW else rows.dead
    return Result(
        _masked(mask, rows.log_prob, -math.inf),
        lambda g: (rows.to_logits(rows.through_log_prob(where(infinite, 0.0, g))),),
    )


def logsumexp(dtype: str, x: Node, mask: Option, temperature: None) -> Result:
    rows = _Rows(dtype, x, mask, None)
    value = rows.peak + rows.log_total
    return Result(value, lambda g: (rows.to_logits(g * rows.prob, _overflows(value, dtype)),))


def entropy_from_logits(dtype: str, x: Node, mask: Option, temperature: Option) -> Result:
    rows = _Rows(dtype, x, mask, temperature)
    logs = where(rows.weight.equals(0.0), 0.0, rows.shifted)
    mean = row_sum(rows.weight * logs) * rows.top_prob
    return Result(
        rows.log_total - mean, lambda g: (rows.to_logits(g * (rows.prob * (mean - logs))),)
    )


def kl_divergence_from_logits(
    dtype: str, p_logits: Node, q_logits: Node, mask: Option, temperature: Option
) -> Result:
    p, q = _Rows(dtype, p_logits, mask, temperature), _Rows(dtype, q_logits, mask, temperature)
    both = ~(p.dead | q.dead)
    gap = q.shifted - p.shifted
    change = p.weight * (gap + exp_remainder(gap, dtype))
    excess = row_sum(where(abs(gap) <= 1.0, change, q.weight - p.weight)) * p.top_prob
    offset = where(abs(excess) < 0.25, log1p(excess), q.log_total - p.log_total)
    d = where(both, gap - offset, 0.0)
    small, remainder = both & (abs(d) <= 1.0), exp_remainder(d, dtype)
    total = row_sum(where(small, p.prob * remainder, q.prob - p.prob * (1.0 + d)))
    forbidden = row_sum(where(q.dead & ~p.dead, 1.0, 0.0)) > 0.0
    value = where(isnan(total), total, where(p.empty, 0.0, where(forbidden, math.inf, total)))

    def gradients(g: Node) -> tuple[Node, Node]:
        stopped = isinf(value) | (p.empty & ~isnan(value))
        of_p = where(p.weight.equals(0.0), 0.0, -g * (p.prob * (d + total)))
        of_q = g * where(small, p.prob * (d + remainder), q.prob - p.prob)
        return p.to_logits(of_p, stopped), q.to_logits(of_q, stopped)

    return Result(value, gradients)


def _mass(probs: Node, mask: Option) -> Node:
    return probs if mask is None else where(mask | (probs > 0.0), probs, 0.0)


def target_mass(dtype: str, probs: Node, mask: Option, class_weight: Option) -> Result:
    mass = _mass(probs, mask)
    mass = where((mass >= 0.0) & (mass < math.inf), mass, math.nan)
    return Result(row_sum(mass if class_weight is None else mass * class_weight))


def cross_entropy(
    dtype: str,
    logits: Node,
    mask: Option,
    state: Node,
    probs: Option,
    class_weight: Option,
    smoothing: Option,
) -> Result:
    rows = _Rows(dtype, logits, mask, None)
    if probs is None:
        index = where(state < 0, 0, state)
        chosen = _masked(
            None if mask is None else take(mask, index), take(logits, index), -math.inf
        )
        at_top, shifted = rows.shift(chosen)
        own = lift(1.0) if class_weight is None else take(class_weight, index)
        loss = (rows.log_total - shifted) * own
        weights = where(POSITION.equals(index), own, 0.0)
    else:
        weights = _mass(probs, mask) * (1.0 if class_weight is None else class_weight)
        loss = row_sum(where(weights.equals(0.0), 0.0, -weights * rows.log_prob))
    if smoothing is not None:
        live = where(rows.dead, 0.0, 1.0)
        share = live * (smoothing / where(rows.empty, 1.0, row_sum(live)))
        share = share * (1.0 if class_weight is None else class_weight)
        spread = row_sum(where(rows.dead, 0.0, -share * rows.log_prob))
        loss = where(isinf(loss), loss, (1.0 - smoothing) * loss + spread)
        weights = (1.0 - smoothing) * weights + share

    def gradients(g: Node) -> tuple[Node]:
        stopped = (state < 0) | isinf(loss)
        if probs is not None or smoothing is not None:
            return (rows.to_logits(-g * rows.through_log_prob(weights), stopped),)
        # With one target class, the sums over the weights need no pass.
        at_target = where(at_top, -rows.rest * rows.top_prob, exp(shifted) * rows.top_prob - 1.0)
        scale = g * own
        elsewhere = rows.weight * (rows.top_prob * scale)
        return (
            rows.to_logits(where(POSITION.equals(index), at_target * scale, elsewhere), stopped),
        )

    value = where(state.equals(INVALID), math.nan, where(state.equals(EXCLUDED), 0.0, loss))
    return Result(value, gradients)


def _x_log_x(x: Node) -> tuple[Node, Node]:
    """The value and the slope."""
    zero, logarithm = x.equals(0.0), log(x)
    return where(zero, 0.0, x * logarithm), where(zero, 0.0, logarithm + 1.0)


def x_log_x(dtype: str, x: Node) -> Result:
    value, slope = _x_log_x(x)
    return Result(
        value, lambda g: (where(x.equals(0.0) | _overflows(value, dtype), 0.0, g * slope),)
    )


def entropy(dtype: str, probs: Node, mask: Option) -> Result:
    p = _masked(mask, probs, 0.0)
    terms, slope = _x_log_x(p)
    value = 0.0 - row_sum(terms)
    return Result(value, lambda g: (where(p.equals(0.0) | isinf(value), 0.0, -g * slope),))


def kl_divergence(dtype: str, p: Node, q: Node, mask: Option) -> Result:
    p, q = _masked(mask, p, 0.0), _masked(mask, q, 0.0)
    ratio = p / q
    in_range = (ratio >= SMALLEST_NORMAL[dtype]) & (ratio <= LARGEST[dtype])
    # The remainder restores what rounding the ratio lost, which is all there is for close rows.
    remainder = where(abs(p - q) <= 0.25 * q, (p - q) / q - (ratio - 1.0), 0.0)
    log_ratio = where(in_range, log(ratio) + remainder / ratio, log(p) - log(q))
    absent = p.equals(0.0)
    terms = where((p >= 0.0) & (q >= 0.0), where(absent, 0.0, p * log_ratio), math.nan)
    value = row_sum(terms)

    def gradients(g: Node) -> tuple[Node, Node]:
        stopped = absent | isinf(value)
        return where(stopped, 0.0, g * (log_ratio + 1.0)), where(stopped, 0.0, -g * p / q)

    return Result(value, gradients)


def replace_nan(dtype: str, x: Node, value: Node) -> Result:
    kept = abs(x) < math.inf
    return Result(where(isnan(x), value, x), lambda g: (where(kept, g, 0.0),))


def nan_to_num(dtype: str, x: Node, nan: Node, posinf: Node, neginf: Node) -> Result:
    kept = abs(x) < math.inf
    value = where(kept, x, where(isnan(x), nan, where(x > 0.0, posinf, neginf)))
    return Result(value, lambda g: (where(kept, g, 0.0),))


# The sampler's inputs, which have no formula of their own


def class_weights(dtype: str, x: Node, mask: Option, temperature: Option) -> Result:
    """Weights whose largest is 1: -0.0 at dead classes, and NaN somewhere in a NaN row."""
    rows = _Rows(dtype, x, mask, temperature)
    return Result(_nan_unless_valid(temperature, where(rows.dead, -0.0, rows.weight)))


def masked_logits(dtype: str, x: Node, mask: Option) -> Result:
    return Result(_masked(mask, x, -math.inf))
