"""Plain forms of the lengths, directions and statistics. A row of zeros is ordinary."""

import tensorflow as tf

from nanproof._backends.tensorflow.plain.steps import (
    Option,
    Plain,
    Steps,
    if_any,
    masked,
    row_length,
    row_sum,
)
from nanproof._core.dtypes import EPS
from nanproof._core.typing import Tensor

_over = tf.math.divide_no_nan


def _length(steps: Steps, x: Tensor) -> Tensor:
    length = row_length(x)
    vanishes = tf.equal(length, 0)
    is_zero = if_any(vanishes, lambda: tf.reduce_all(tf.equal(x, 0), -1, True), vanishes)
    steps.require(steps.is_moderate(length * length) | is_zero)
    return length


def _count(x: Tensor, mask: Option) -> Tensor:
    """How many entries each row keeps."""
    size = tf.cast(tf.shape(x)[-1], x.dtype)
    if mask is None:
        return size
    return row_sum(tf.cast(mask, x.dtype)) * (size / tf.cast(tf.shape(mask)[-1], x.dtype))


def norm(steps: Steps, x: Tensor) -> Plain:
    length = _length(steps, x)
    return Plain(length, lambda g: [x * steps.factor(g, _over(tf.ones_like(length), length))])


def normalize(steps: Steps, x: Tensor, mask: Option) -> Plain:
    x = masked(mask, x)
    length = _length(steps, x)
    unit = _over(x, length)

    def gradients(g: Tensor) -> list[Tensor]:
        g = masked(mask, g)
        return [_over(g - unit * steps.finite(row_sum(g * unit)), length)]

    return Plain(unit, gradients)


def cosine_similarity(steps: Steps, a: Tensor, b: Tensor, mask: Option) -> Plain:
    a, b = masked(mask, a), masked(mask, b)
    first, second = _length(steps, a), _length(steps, b)
    both, product = first * second, row_sum(a * b)
    steps.require((tf.abs(product) > steps.low**1.5) | tf.equal(both, 0))  # no term was flushed
    cosine = _over(product, both)

    def gradients(g: Tensor) -> list[Tensor]:
        across = steps.factor(g, _over(tf.ones_like(both), both))
        return [
            other * across - own * steps.factor(g, _over(cosine, length * length))
            for own, other, length in ((a, b, first), (b, a, second))
        ]

    return Plain(tf.clip_by_value(cosine, -1, 1), gradients)


def angle(steps: Steps, a: Tensor, b: Tensor, mask: Option) -> Plain:
    cosine, gradients = cosine_similarity(steps, a, b, mask)
    steps.require(tf.abs(cosine) < 0.7)  # nearer to 1, it has too few of the angle's digits
    return Plain(tf.acos(cosine), lambda g: gradients(-g * tf.math.rsqrt(1 - cosine * cosine)))


def total(steps: Steps, x: Tensor, mask: Option) -> Plain:
    value = steps.finite(row_sum(masked(mask, x)))
    steps.require((tf.abs(value) > steps.low) | tf.equal(value, 0))  # no step was flushed
    if mask is None:
        return Plain(value, lambda g: [tf.broadcast_to(g, tf.shape(x))])
    return Plain(value, lambda g: [tf.broadcast_to(masked(mask, g), tf.shape(x))])


def mean(steps: Steps, x: Tensor, mask: Option, weights: Option) -> Plain | None:
    if weights is not None:
        return None
    (value, gradients), count = total(steps, x, mask), tf.maximum(_count(x, mask), 1)
    return Plain(value / count, lambda g: gradients(g / count))


class _Deviations:
    """Rows less their means. The second mean removes the rounding error of the first."""

    def __init__(self, steps: Steps, x: Tensor, mask: Option, correction: Tensor) -> None:
        count = _count(x, mask)
        self.count, self.freedom = tf.maximum(count, 1), count - correction
        self.freedom = masked(count > 0, self.freedom, 1.0)
        middle = row_sum(masked(mask, x)) / self.count
        gaps = masked(mask, x - middle)
        self.centred = masked(mask, gaps - row_sum(gaps) / self.count)
        self.length = _length(steps, self.centred)
        rounding = 2**6 * EPS[steps.dtype] * tf.abs(middle) * tf.sqrt(self.count)
        steps.require((self.freedom > 0) & (self.length >= rounding))


def var(steps: Steps, x: Tensor, mask: Option, weights: Option, correction: Tensor) -> Plain | None:
    if weights is not None:
        return None
    rows = _Deviations(steps, x, mask, correction)
    return Plain(
        steps.finite(rows.length * rows.length / rows.freedom),
        lambda g: [rows.centred * steps.factor(g, 2 / rows.freedom)],
    )


def std(steps: Steps, x: Tensor, mask: Option, weights: Option, correction: Tensor) -> Plain | None:
    if weights is not None:
        return None
    rows = _Deviations(steps, x, mask, correction)
    inverse = tf.math.rsqrt(rows.freedom)
    return Plain(
        rows.length * inverse,
        lambda g: [rows.centred * steps.factor(g, _over(inverse, rows.length))],
    )


def _over_root(
    steps: Steps, x: Tensor, length: Tensor, mask: Option, eps: Option, divisor: Tensor
) -> Plain:
    """`x / sqrt(length ** 2 / divisor + eps)`."""
    square = length * length / divisor
    if eps is not None:
        steps.require(eps >= 0)
        square = square + eps
    steps.require(steps.is_moderate(square))
    inverse = 1 / tf.sqrt(square)
    value = x * inverse

    def gradients(g: Tensor) -> list[Option]:
        g = masked(mask, g)
        along = steps.finite(row_sum(g * value))
        return [(g - value * (along / divisor)) * inverse, None, -0.5 * along / square]

    return Plain(value, gradients)


def rms_normalize(steps: Steps, x: Tensor, mask: Option, eps: Option) -> Plain:
    x = masked(mask, x)
    return _over_root(steps, x, row_length(x), mask, eps, tf.maximum(_count(x, mask), 1))


def standardize(steps: Steps, x: Tensor, mask: Option, eps: Option, correction: Tensor) -> Plain:
    rows = _Deviations(steps, x, mask, correction)
    value, of_centred = _over_root(steps, rows.centred, rows.length, mask, eps, rows.freedom)

    def gradients(g: Tensor) -> list[Option]:
        of_x, *others = of_centred(g)
        return [masked(mask, of_x - steps.finite(row_sum(of_x)) / rows.count), *others]

    return Plain(value, gradients)
