"""Exponentials, logarithms, roots and trigonometry."""

import math

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._arithmetic import copysign
from nanproof._backends.tensorflow.namespace._conversion import (
    as_inexact,
    promote_pair,
    without_halves,
)
from nanproof._backends.tensorflow.namespace._elementwise import Unary, binary, by_parts, with_value
from nanproof._core.typing import ArrayLike, Tensor


def _elementary(operation: Unary, on_complex: Unary | None = None) -> Unary:
    def function(x: Tensor, /) -> Tensor:
        x = as_inexact(x)
        return on_complex(x) if on_complex and x.dtype.is_complex else operation(x)

    return function


def _near_zero(z: Tensor, accurate: Unary, plain: Tensor) -> Tensor:
    """TensorFlow's complex `expm1` and `log1p` make NaN of infinities, so use them near 0 alone."""
    near = tf.abs(z) < 0.5
    return tf.where(near, accurate(tf.where(near, z, tf.zeros_like(z))), plain)


def _plus(z: Tensor, number: float) -> Tensor:
    """A sum that keeps the sign of an imaginary zero, which picks the side of a branch cut."""
    return tf.complex(tf.math.real(z) + number, tf.math.imag(z))


def _complex_log(z: Tensor) -> Tensor:
    # TensorFlow's own gives NaN once the square of a part overflows. Even `abs` may, unhalved.
    x, y = tf.math.real(z), tf.math.imag(z)
    scale = tf.where(tf.math.is_inf(tf.abs(z)), tf.constant(0.5, x.dtype), 1)
    size = tf.abs(tf.complex(scale * x, scale * y))
    return tf.complex(tf.math.log(size) - tf.math.log(scale), tf.atan2(y, x))


def _complex_expm1(z: Tensor) -> Tensor:
    value = _near_zero(z, tf.math.expm1, _plus(tf.exp(z), -1))
    return tf.where(tf.equal(z, 0), _plus(z, 0), value)  # the real part is +0 even at -0


def _complex_log1p(z: Tensor) -> Tensor:
    return _near_zero(z, tf.math.log1p, _complex_log(_plus(z, 1)))


def _complex_tanh(z: Tensor) -> Tensor:
    # Far out, C gives the imaginary zero the sign of sin(2y), and the standard that of y.
    value = tf.tanh(z)
    limit = tf.complex(tf.math.real(value), copysign(0.0, tf.math.imag(z)))
    return tf.where(tf.math.is_inf(tf.math.real(z)), limit, value)


sqrt = _elementary(tf.sqrt)
exp, log = _elementary(tf.exp), _elementary(tf.math.log, _complex_log)
expm1 = _elementary(tf.math.expm1, _complex_expm1)
log1p = _elementary(tf.math.log1p, _complex_log1p)
sin, cos, tan = _elementary(tf.sin), _elementary(tf.cos), _elementary(tf.tan)
asin, acos, atan = _elementary(tf.asin), _elementary(tf.acos), _elementary(tf.atan)
sinh, cosh, tanh = _elementary(tf.sinh), _elementary(tf.cosh), _elementary(tf.tanh, _complex_tanh)
asinh, acosh, atanh = _elementary(tf.asinh), _elementary(tf.acosh), _elementary(tf.atanh)
atan2 = binary(tf.atan2)


def _logarithm(base: int) -> Unary:
    def of_reals(x: Tensor) -> Tensor:
        quotient = tf.math.log(x) / math.log(base)
        # The quotient can miss the whole number at a power of the base, and `floor` would show it.
        whole = tf.round(quotient)
        exact = tf.equal(tf.pow(tf.constant(base, x.dtype), whole), x) & tf.math.is_finite(whole)
        return tf.where(exact, with_value(quotient, whole), quotient)

    def logarithm(x: Tensor, /) -> Tensor:
        x = as_inexact(x)
        if x.dtype.is_complex:
            return by_parts(lambda part: part / math.log(base), log(x))
        return without_halves(of_reals, x)

    return logarithm


log2, log10 = _logarithm(2), _logarithm(10)


def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    x1, x2 = map(as_inexact, promote_pair(x1, x2))
    first = tf.greater(x1, x2)
    high, low = tf.where(first, x1, x2), tf.where(first, x2, x1)
    same_infinity = tf.equal(high, low) & tf.math.is_inf(high)
    gap = tf.where(same_infinity, tf.constant(-math.inf, high.dtype), low - high)
    return high + tf.math.log1p(tf.exp(gap))


def _hypot(x1: Tensor, x2: Tensor) -> Tensor:
    """Squares are taken in units of the longer side, so that none overflows or vanishes."""
    a, b = tf.abs(x1), tf.abs(x2)
    unit = tf.stop_gradient(tf.where(a > b, a, b))
    ordinary = (unit > 0) & tf.math.is_finite(a) & tf.math.is_finite(b)
    one = tf.ones_like(unit)
    unit = tf.where(ordinary, unit, one)
    scaled = [tf.where(ordinary, x, one) / unit for x in (x1, x2)]
    length = unit * tf.sqrt(tf.square(scaled[0]) + tf.square(scaled[1]))
    edge = tf.where(tf.math.is_inf(a), a, tf.where(tf.math.is_inf(b), b, a + b))
    return tf.where(ordinary, length, tf.stop_gradient(edge))


def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    return without_halves(_hypot, *map(as_inexact, promote_pair(x1, x2)))
