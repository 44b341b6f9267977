"""Exponentials, logarithms, roots and trigonometry."""

import math

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import (
    as_inexact,
    promote_pair,
    without_halves,
)
from nanproof._backends.tensorflow.namespace._elementwise import Unary, binary, by_parts, with_value
from nanproof._core.typing import Array, ArrayLike


def _elementary(operation: Unary) -> Unary:
    def function(x: Array, /) -> Array:
        return operation(as_inexact(x))

    return function


sqrt = _elementary(tf.sqrt)
exp, expm1 = _elementary(tf.exp), _elementary(tf.math.expm1)
log, log1p = _elementary(tf.math.log), _elementary(tf.math.log1p)
sin, cos, tan = _elementary(tf.sin), _elementary(tf.cos), _elementary(tf.tan)
asin, acos, atan = _elementary(tf.asin), _elementary(tf.acos), _elementary(tf.atan)
sinh, cosh, tanh = _elementary(tf.sinh), _elementary(tf.cosh), _elementary(tf.tanh)
asinh, acosh, atanh = _elementary(tf.asinh), _elementary(tf.acosh), _elementary(tf.atanh)
atan2 = binary(tf.atan2)


def _logarithm(base: int) -> Unary:
    def of_reals(x: Array) -> Array:
        quotient = tf.math.log(x) / math.log(base)
        # The quotient can miss the whole number at a power of the base, and `floor` would show it.
        whole = tf.round(quotient)
        exact = tf.equal(tf.pow(tf.constant(base, x.dtype), whole), x) & tf.math.is_finite(whole)
        return tf.where(exact, with_value(quotient, whole), quotient)

    def logarithm(x: Array, /) -> Array:
        x = as_inexact(x)
        if x.dtype.is_complex:
            return by_parts(lambda part: part / math.log(base), log(x))
        return without_halves(of_reals, x)

    return logarithm


log2, log10 = _logarithm(2), _logarithm(10)


def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    x1, x2 = map(as_inexact, promote_pair(x1, x2))
    first = tf.greater(x1, x2)
    high, low = tf.where(first, x1, x2), tf.where(first, x2, x1)
    same_infinity = tf.equal(high, low) & tf.math.is_inf(high)
    gap = tf.where(same_infinity, tf.constant(-math.inf, high.dtype), low - high)
    return high + tf.math.log1p(tf.exp(gap))


def _hypot(x1: Array, x2: Array) -> Array:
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


def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return without_halves(_hypot, *map(as_inexact, promote_pair(x1, x2)))
