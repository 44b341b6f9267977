"""Plain forms of the functions of logits. Masks, logits of `-inf` and empty rows are ordinary."""

import math
from collections.abc import Callable

import tensorflow as tf

from nanproof._backends.tensorflow import internals
from nanproof._backends.tensorflow.operations import OPERATIONS
from nanproof._backends.tensorflow.plain.steps import (
    Option,
    Plain,
    Steps,
    filling,
    if_any,
    masked,
    row_max,
    row_min,
    row_sum,
)
from nanproof._core.dtypes import EPS
from nanproof._core.typing import Tensor

_times_weight = tf.math.multiply_no_nan
# A row whose weights add up to less is confident: taking 1 from its total would lose digits.
_CONFIDENT = 1.5
# In rows of up to this length, a pass over all entries is quicker than a step for each row.
_SHORT = 64


class _Rows:
    """Logits as weights, with the largest at 1. An empty row has a total of 1."""

    def __init__(self, steps: Steps, x: Tensor, mask: Option, temperature: Option) -> None:
        self._steps, self._temperature = steps, temperature
        if mask is not None and mask.shape[1] == 1:
            x = filling(~mask, lambda: ~mask)(x, -math.inf)
        else:
            x = masked(mask, x, -math.inf)
        self.peak = row_max(x)
        self.empty = tf.equal(self.peak, -math.inf)
        self.logits, self._origin = x, masked(~self.empty, self.peak)
        if temperature is not None:
            steps.require(steps.is_moderate(temperature) & (tf.abs(self._origin) < steps.high))
        self.shifted = self.shift(x)
        self.weight = tf.exp(self.shifted)
        self.total = row_sum(self.weight) + tf.cast(self.empty, x.dtype)
        steps.require(tf.math.is_finite(self.total))
        self.confident = (self.total < _CONFIDENT) & ~self.empty

    def shift(self, x: Tensor) -> Tensor:
        gap = x - self._origin
        return gap if self._temperature is None else gap / self._temperature

    def rest(self, matters: Tensor = True) -> Tensor:
        """The total less 1, with all its digits in the rows where that `matters`."""
        needed, rough = self.confident & matters, self.total - 1
        weight = self.weight
        return if_any(
            needed, lambda: tf.where(needed, row_sum(weight - tf.floor(weight)), rough), rough
        )

    def share(self, incoming: Tensor) -> Tensor:
        """A row's gradient over its total. An empty row passes none."""
        return self._steps.factor(masked(~self.empty, incoming), 1 / self.total)

    def gradients(self, of_shifted: Tensor) -> list[Option]:
        """Those of the logits, the mask and the temperature."""
        if self._temperature is None:
            return [of_shifted]
        moment = row_sum(_times_weight(self.shifted, of_shifted))
        return [of_shifted / self._temperature, None, -moment / self._temperature]


def _fused_softmax(steps: Steps, x: Tensor) -> Tensor:
    """With oneDNN, a bad row has a NaN in one place only, and a long row's total loses digits."""
    rough = tf.nn.softmax(x)
    total = row_sum(rough)
    is_bad = tf.math.is_nan(total)
    empty = if_any(is_bad, lambda: tf.reduce_all(x <= -math.inf, -1, keepdims=True), is_bad)
    is_off = empty | (tf.abs(total - 1) > 4 * EPS[steps.dtype])
    steps.require(empty | (total > 0.5))
    return if_any(is_off, lambda: masked(~empty, rough / tf.where(is_off, total, 1)), rough)


def softmax(steps: Steps, x: Tensor, mask: Option, temperature: Option) -> Plain:
    rows = None if temperature is None else _Rows(steps, x, mask, temperature)
    if rows is None:
        probs = _fused_softmax(steps, masked(mask, x, -math.inf))
    else:
        probs = rows.weight / rows.total

    def gradients(g: Tensor) -> list[Option]:
        # The second mean is what rounding the first has lost, and all there is in a confident row.
        centred = g - row_sum(probs * g)
        of_shifted = probs * (centred - steps.finite(row_sum(probs * centred)))
        return [of_shifted] if rows is None else rows.gradients(of_shifted)

    return Plain(probs, gradients)


def _adding_at_top(rows: _Rows) -> Callable[[Tensor, Tensor], Tensor]:
    """What adds a number to the top entry of each confident row of an array."""
    confident, weight = rows.confident, rows.weight
    if internals.is_under_xla() or (weight.shape[1] or math.inf) <= _SHORT:
        return lambda x, number: x + tf.floor(weight) * masked(confident, number)
    # Without fusion, a scatter in place saves whole passes.
    lines = tf.range(tf.shape(weight, tf.int64)[0])
    top = if_any(confident, lambda: tf.argmax(weight, -1), lines)

    def added(x: Tensor, number: Tensor) -> Tensor:
        places, numbers = tf.stack([lines, top], -1), masked(confident, number)[:, 0]
        return if_any(confident, lambda: tf.tensor_scatter_nd_add(x, places, numbers), x)

    return added


def log_softmax(steps: Steps, x: Tensor, mask: Option, temperature: Option) -> Plain:
    rows = _Rows(steps, x, mask, temperature)
    add_at_top = _adding_at_top(rows)
    others = add_at_top(rows.weight, -tf.ones_like(rows.total))
    rest = tf.where(rows.confident, row_sum(others), rows.total - 1)
    dead = filling(row_min(rows.shifted) <= -math.inf, lambda: rows.shifted <= -math.inf)

    def gradients(g: Tensor) -> list[Option]:
        g = dead(g, 0.0)
        incoming = row_sum(g)
        share = rows.share(incoming)
        # `1 / total` is `1 - rest / total`, and in a confident row the 1 cancels exactly.
        return rows.gradients(add_at_top(add_at_top(g - others * share, -incoming), share * rest))

    return Plain(rows.shifted - tf.math.log1p(rest), gradients)


def logsumexp(steps: Steps, x: Tensor, mask: Option) -> Plain:
    rows = _Rows(steps, x, mask, None)
    value = rows.peak + tf.math.log1p(rows.rest(tf.abs(rows.peak) < 1))
    return Plain(value, lambda g: [rows.weight * rows.share(g)])


def entropy_from_logits(steps: Steps, x: Tensor, mask: Option, temperature: Option) -> Plain:
    rows = _Rows(steps, x, mask, temperature)
    mean = row_sum(_times_weight(rows.shifted, rows.weight)) / rows.total
    return Plain(
        tf.math.log1p(rows.rest()) - mean,
        lambda g: rows.gradients(_times_weight(mean - rows.shifted, rows.weight) * rows.share(g)),
    )


def _with_entry(x: Tensor, index: Tensor, number: Tensor) -> Tensor:
    """`x`, with one entry of each row replaced."""
    index = tf.cast(index, tf.int64)
    if internals.is_under_xla() or not x.shape[1]:
        return tf.where(OPERATIONS.one_at(index, x), number, x)
    places = tf.stack([tf.range(tf.shape(x, tf.int64)[0]), index[:, 0]], -1)
    # `jacobian` refuses an update with int64 places, and int32 ones may not reach every entry.
    cleared = tf.tensor_scatter_nd_sub(x, places, tf.gather_nd(x, places))
    return tf.tensor_scatter_nd_add(cleared, places, number[:, 0])


def nll_of_class(
    steps: Steps, x: Tensor, mask: Option, temperature: Option, index: Tensor, counts: Tensor
) -> Plain:
    rows = _Rows(steps, x, mask, temperature)
    shifted = rows.shift(OPERATIONS.pick(rows.logits, index))  # so that `exp` can work in place
    at_top = tf.equal(shifted, 0)
    rest = rows.rest(at_top & counts)
    steps.require(tf.math.is_finite(shifted) | ~counts)

    def gradients(g: Tensor) -> list[Option]:
        share = rows.share(masked(counts, g))
        at_target = share * tf.where(at_top, -rest, tf.exp(shifted) - rows.total)
        return rows.gradients(_with_entry(rows.weight * share, index, at_target))

    return Plain(masked(counts, tf.math.log1p(rest) - shifted, math.inf), gradients)


def kl_divergence_from_logits(
    steps: Steps, p_logits: Tensor, q_logits: Tensor, mask: Option, temperature: Option
) -> Plain:
    """The sum of `q - p - p * d`, for `d = log(q / p)`, in which an error of `d` nearly cancels."""
    p, q = (_Rows(steps, x, mask, temperature) for x in (p_logits, q_logits))
    d = q.shifted - p.shifted - tf.math.log(q.total / p.total)
    p_prob = p.weight / p.total
    change = tf.where(tf.abs(d) < 1, p_prob * tf.math.expm1(d), q.weight / q.total - p_prob)
    value = masked(~p.empty, steps.finite(row_sum(change - _times_weight(d, p_prob))))
    # A class that is live in `p` alone costs infinity, even if it has no weight.
    lacks = row_min(q.shifted) <= -math.inf
    unmatched = if_any(
        lacks,
        lambda: tf.reduce_any((q.shifted <= -math.inf) & (p.shifted > -math.inf), -1, True),
        lacks,
    )
    # Rounding costs about the distance in `eps`, which the bound allows unless the rows are flat.
    distance = tf.abs(change)
    allowed = value - row_sum(_times_weight(q.shifted, distance))
    distance = row_sum(distance)
    is_resolved = (distance > 2.0**-12) | tf.equal(distance, 0) & ~p.confident
    steps.require(p.empty | (distance <= 3 * allowed) & (value >= 0) & is_resolved & ~unmatched)

    def gradients(g: Tensor) -> list[Option]:
        g = steps.finite(masked(~p.empty, g))
        of_p, *by_p = p.gradients(_times_weight(d + value, p_prob) * -g)
        of_q, *by_q = q.gradients(change * g)
        return [of_p, of_q, None, tf.add(by_p[1], by_q[1]) if by_p else None]

    return Plain(value, gradients)


def logcumsumexp(steps: Steps, x: Tensor, mask: Option, reverse: bool) -> Plain | None:
    """In float64, one running sum holds the digits and the range that float32 needs."""
    if steps.dtype != "float32":
        return None
    x = masked(mask, x, -math.inf)
    weight = tf.exp(tf.cast(x, tf.float64))
    totals = tf.cumsum(weight, -1, reverse=reverse)
    # A prefix with no weight is empty, unless some logit is low enough to have lost its own.
    empty = filling(row_min(totals) <= 0, lambda: tf.equal(totals, 0))
    value = tf.cast(tf.math.log(totals), x.dtype)
    size = tf.abs(value)
    steps.require((row_min(masked(x > -math.inf, x)) > -300) & (row_min(size) > 2.0**-22))
    steps.require(row_sum(weight) < math.exp(300))

    def gradients(g: Tensor) -> list[Tensor]:
        shares = empty(tf.cast(steps.finite(g), tf.float64) / totals, 0.0)
        return [tf.cast(weight * tf.cumsum(shares, -1, reverse=not reverse), x.dtype)]

    return Plain(value, gradients)


def last_kept(
    steps: Steps, x: Tensor, mask: Option, temperature: Option, top_k: Option, *shares: Option
) -> Plain | None:
    count, classes = None if top_k is None else tf.get_static_value(top_k), x.shape[-1]
    others = temperature, *shares
    if count is None or count.ndim or any(option is not None for option in others):
        return None
    if classes is None or not 0 < count <= classes:
        return None
    x = masked(mask, x, -math.inf)
    ranked, order = tf.math.top_k(x, int(count))
    # XLA ranks 0.0 before -0.0.
    cutoff = ranked[:, -1:]
    steps.require((row_sum(x) < math.inf) & (cutoff > -math.inf) & ~tf.equal(cutoff, 0))
    return Plain(tf.cast(order[:, -1:], tf.int64), lambda g: [])


def filter_logits(steps: Steps, x: Tensor, mask: Option, last: Tensor) -> Plain:
    x = masked(mask, x, -math.inf)
    index = tf.maximum(last, 0)
    cutoff = OPERATIONS.pick(x, index)
    steps.require((last >= 0) & (cutoff > -math.inf) & (row_max(x) < math.inf))
    keep = (x > cutoff) | tf.equal(x, cutoff) & OPERATIONS.up_to(index, x)
    return Plain(masked(keep, x, -math.inf), lambda g: [masked(keep, g)])
