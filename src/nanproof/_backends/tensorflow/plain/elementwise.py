"""Plain forms of the functions that work entry by entry."""

import math

import tensorflow as tf

from nanproof._backends.tensorflow import internals
from nanproof._backends.tensorflow.plain.steps import (
    Option,
    Plain,
    Steps,
    filling,
    masked,
    row_length,
    row_max,
    row_min,
    row_sum,
)
from nanproof._core.series import SHORT_EXP_REMAINDER, polynomial
from nanproof._core.typing import Tensor
from nanproof._formulas.rising import Stirling

# Enough to find an entry that is kept, unless nearly all are left out.
_FIRST_FEW = 1024


def replace_nan(steps: Steps, x: Tensor, value: Tensor) -> Plain:
    replaced, zero = tf.math.is_nan(x), tf.zeros((), x.dtype)
    return Plain(
        steps.finite(tf.where(replaced, value, x)),
        lambda g: [tf.where(replaced, zero, g), tf.where(replaced, g, zero)],
    )


def nan_to_num(steps: Steps, x: Tensor, nan: Tensor, posinf: Tensor, neginf: Tensor) -> Plain:
    value, gradients = replace_nan(steps, x, nan)
    return Plain(value, lambda g: [*gradients(g), tf.zeros_like(posinf), tf.zeros_like(neginf)])


def first_kept(steps: Steps, x: Tensor, keep: Tensor, default: Tensor) -> Plain:
    x, keep = x[:, :_FIRST_FEW], keep[:, :_FIRST_FEW]
    steps.require(tf.reduce_any(keep, -1, keepdims=True))
    is_first = keep & tf.equal(tf.cumsum(tf.cast(keep, tf.int32), -1), 1)
    return Plain(row_sum(masked(is_first, x)), lambda g: [])


def multiply_no_nan(steps: Steps, x: Tensor, y: Tensor) -> Plain:
    absorbed = filling(
        ~tf.math.is_finite(row_sum(x)), lambda: tf.equal(y, 0) & ~tf.math.is_finite(x)
    )
    x_kept = absorbed(x, 0.0)

    def gradients(g: Tensor) -> list[Tensor]:
        g = absorbed(g, 0.0)
        return [g * y, g * x_kept]

    return Plain(steps.finite(x_kept * y), gradients)


def divide_no_nan(steps: Steps, x: Tensor, y: Tensor) -> Plain:
    steps.require(row_length(y) < steps.high)
    divide = tf.math.divide_no_nan
    value = steps.finite(divide(x, y))
    return Plain(value, lambda g: [divide(g, y), divide(-(g * value), y)])


def xlogx(steps: Steps, x: Tensor) -> Plain:
    zeros = filling(row_min(x) <= 0, lambda: tf.equal(x, 0))
    log = tf.math.log(zeros(x, 1.0))
    return Plain(steps.finite(x * log), lambda g: [zeros(g * (log + 1), 0.0)])


def xlogy(steps: Steps, x: Tensor, y: Tensor) -> Plain:
    zeros = filling(row_min(y) <= 0, lambda: tf.equal(x, 0) & (y <= 0))
    positive = zeros(y, 1.0) if y.shape[1] != 1 else y
    log = tf.math.log(positive)
    return Plain(steps.finite(x * log), lambda g: [g * log, zeros(g * x / positive, 0.0)])


def _odds(gap: Tensor) -> Tensor:
    """`p / (1 - p)` for `p = exp(-gap)`. Its `log1p` is `-log(1 - p)`, accurate in both tails."""
    return tf.math.reciprocal(tf.math.expm1(gap))


def log1mexp(steps: Steps, x: Tensor) -> Plain:
    odds = _odds(-steps.finite(x))
    return Plain(steps.finite(-tf.math.log1p(odds)), lambda g: [-(g * odds)])


def logsubexp(steps: Steps, x: Tensor, y: Tensor) -> Plain:
    odds = _odds(steps.finite(x - y))

    def gradients(g: Tensor) -> list[Tensor]:
        part = g * odds
        return [g + part, -part]

    return Plain(steps.finite(x - tf.math.log1p(odds)), gradients)


def logaddexp(steps: Steps, x: Tensor, y: Tensor) -> Plain:
    gap = x - y
    value = steps.finite(tf.maximum(x, y) + tf.math.log1p(tf.exp(-tf.abs(gap))))
    return Plain(value, lambda g: [g * tf.sigmoid(gap), g * tf.sigmoid(-gap)])


def softplus(steps: Steps, x: Tensor) -> Plain | None:
    if internals.is_under_xla():  # which makes one pass of the formula, and more of these tests
        return None
    value = tf.math.log1p(tf.exp(steps.finite(x)))
    return Plain(steps.finite(value), lambda g: [g * tf.sigmoid(x)])


def log_softplus(steps: Steps, x: Tensor) -> Plain:
    inner = tf.math.log1p(tf.exp(x))
    steps.require(row_min(inner) > steps.low)
    return Plain(steps.finite(tf.math.log(inner)), lambda g: [g * (tf.sigmoid(x) / inner)])


def inverse_softplus(steps: Steps, x: Tensor) -> Plain:
    growth = tf.math.expm1(x)
    return Plain(steps.finite(tf.math.log(growth)), lambda g: [g + g / growth])


def log_cosh(steps: Steps, x: Tensor) -> Plain:
    growth = tf.math.expm1(tf.abs(x))
    value = tf.math.log1p(growth * growth / (2 * growth + 2))
    return Plain(steps.finite(value), lambda g: [g * tf.tanh(x)])


def sqrt(steps: Steps, x: Tensor) -> Plain:
    root = steps.finite(tf.sqrt(x))
    zeros = filling(row_min(root) <= 0, lambda: tf.equal(root, 0))
    return Plain(root, lambda g: [zeros(tf.raw_ops.SqrtGrad(y=root, dy=g), 0.0)])


def power(steps: Steps, x: Tensor, p: Tensor) -> Plain:
    value, not_positive = tf.pow(steps.finite(x), steps.finite(p)), row_min(x) <= 0
    zeros = filling(not_positive, lambda: tf.equal(x, 0) & (p > 0) & ~tf.equal(p, 1))
    size = tf.abs(zeros(steps.finite(value), 1.0))
    steps.require((row_min(size) > steps.low) & (row_max(size) < steps.high))

    def gradients(g: Tensor) -> list[Tensor]:
        log = tf.math.log(filling(not_positive, lambda: x <= 0)(x, 1.0))
        return [g * steps.finite(zeros(value / x * p, 0.0)), g * (value * log)]

    return Plain(value, gradients)


def log_ndtr(steps: Steps, x: Tensor) -> Plain:
    scaled = x * math.sqrt(0.5)
    below = tf.math.erfc(-scaled)
    odds = tf.math.erfc(scaled) / below
    steps.require(row_sum(odds) < steps.high**2 / 2**4)
    return Plain(
        -tf.math.log1p(odds),
        lambda g: [g * (tf.exp(0.5 * math.log(2 / math.pi) - tf.square(scaled)) / below)],
    )


def log_rising_factorial(steps: Steps, x: Tensor, n: Tensor) -> Plain:
    for each in (x, n):
        steps.require((row_min(each) > steps.low) & (row_max(each) < 2.0**30))
    series = Stirling(tf.math, steps.dtype, x, n)
    value = n * series.per_count(series.log_ratio / series.ratio)
    value -= tf.math.log1p(n / x) + series.of_later_steps(n)

    def gradients(g: Tensor) -> list[Tensor]:
        by_x, by_n = series.slopes()
        for k in range(series.precision.steps):
            start = x + k
            inverse = 1 / (start + n)
            by_x, by_n = by_x + n * inverse / start, by_n - inverse
        return [g * by_x, g * by_n]

    return Plain(steps.finite(value), gradients)


def atan2(steps: Steps, y: Tensor, x: Tensor) -> Plain:
    square = x * x + y * y
    steps.require((row_min(square) > steps.low) & (row_sum(square) < steps.high))
    return Plain(tf.atan2(y, x), lambda g: [x / square * g, y / square * -g])


def kl_estimate(steps: Steps, log_p: Tensor, log_q: Tensor, mask: Option) -> Plain:
    d = masked(mask, log_q - log_p)
    growth = tf.math.expm1(d)
    square = d * d
    series = square * polynomial(d, SHORT_EXP_REMAINDER[steps.dtype])

    def gradients(g: Tensor) -> list[Tensor]:
        of_q = masked(mask, g * growth)
        return [-of_q, of_q]

    return Plain(steps.finite(tf.where(square < 1 / 16, series, growth - d)), gradients)
