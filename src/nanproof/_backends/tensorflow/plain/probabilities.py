"""Plain forms of the functions of probabilities and weights, in which zeros are ordinary."""

import math

import tensorflow as tf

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
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.typing import Tensor


def kl_divergence(steps: Steps, p: Tensor, q: Tensor, mask: Option, unit: Option) -> Plain:
    p, q = masked(mask, p), masked(mask, q)
    steps.require((row_min(q) >= 0) & (row_sum(q) < steps.high))
    zeros = filling(row_min(p) <= 0, lambda: tf.equal(p, 0))
    ratio = zeros(p / q, 1.0)
    log = tf.math.log(ratio)
    unit = tf.ones((), p.dtype) if unit is None else unit

    def gradients(g: Tensor) -> list[Tensor]:
        g = g * unit
        return [zeros((log + 1) * g, 0.0), zeros(ratio * -g, 0.0)]

    return Plain(steps.finite(row_sum(p * log) * unit), gradients)


def normalized_entropy(steps: Steps, w: Tensor) -> Plain:
    """With `r = |w| / max|w|`, and `m` the mean of `log r` weighted by `r`: `log sum(r) - m`."""
    size, tiny = tf.abs(w), SMALLEST_NORMAL[steps.dtype]
    peak = row_max(size)
    origin = masked(peak > 0, peak, 1.0)
    # A weight that underflows has lost its logarithm. Beside a small peak, it has lost little.
    large = origin > 256
    faint = if_any(
        large, lambda: large & tf.reduce_any((size > 0) & (size < tiny * origin), -1, True), large
    )
    steps.require(steps.is_moderate(origin) & ~faint)
    weight = size / origin
    total = row_sum(weight) + tf.cast(tf.equal(peak, 0), w.dtype)
    confident = (total < 1.5) & (peak > 0)
    top = filling(confident, lambda: confident & tf.equal(size, peak))
    others = if_any(confident, lambda: row_sum(top(weight, 0.0)), total)
    logs = tf.math.log(tf.maximum(top(weight, 1.0), tiny))
    mean = row_sum(weight * logs) / total

    def gradients(g: Tensor) -> list[Tensor]:
        # A whole layer is one row, too long to redo for a NaN. The mean spreads that anyway.
        slope = steps.factor(g, 1 / (masked(total > 0, total, 1.0) * origin))
        return [tf.math.multiply_no_nan((mean - logs) * slope, tf.sign(w))]

    return Plain(tf.math.log1p(tf.where(confident, others, total - 1)) - mean, gradients)


def target_mass(
    steps: Steps, probs: Tensor, mask: Option, class_weight: Option, scale: Option
) -> Plain | None:
    if class_weight is not None:
        return None
    steps.require(row_min(probs) >= 0)
    return Plain(steps.finite(row_sum(probs)), lambda g: [])


def expected_nll(
    steps: Steps, logs: Tensor, probs: Tensor, counts: Tensor, class_weight: Option, scale: Option
) -> Plain | None:
    if class_weight is not None:
        return None
    absorbed = filling(
        ~tf.math.is_finite(row_sum(logs)), lambda: tf.equal(probs, 0) & ~tf.math.is_finite(logs)
    )
    logs = absorbed(logs, 0.0)
    steps.require(counts | tf.math.is_finite(row_sum(probs)))

    def gradients(g: Tensor) -> list[Tensor]:
        g = steps.finite(masked(counts, -g))
        return [probs * g, absorbed(tf.math.multiply_no_nan(logs, g), 0.0)]

    return Plain(steps.finite(masked(counts, 0.0 - row_sum(probs * logs))), gradients)


def binary_losses(
    steps: Steps, x: Tensor, probs: Tensor, *weights_and_gamma: Option
) -> Plain | None:
    if any(option is not None for option in weights_and_gamma):
        return None
    steps.require((row_min(probs) >= 0) & (row_max(probs) <= 1))
    # Either side's slope is a small number less another, so a confident entry keeps its digits.
    positive, odds = x > 0, tf.exp(-tf.abs(x))
    slope = tf.cast(positive, x.dtype) - probs

    def gradients(g: Tensor) -> list[Tensor]:
        rarer = odds / (1 + odds)
        return [g * (slope + tf.where(positive, -rarer, rarer)), -g * x]

    value = x * slope + tf.math.log1p(odds)
    steps.require(row_sum(value) < math.inf)
    return Plain(value, gradients)
