"""Elementwise arithmetic, signs and rounding."""

import builtins

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import (
    as_tensor,
    asarray,
    promote_pair,
    without_rare_integers,
)
from nanproof._backends.tensorflow.namespace._elementwise import (
    Binary,
    Unary,
    binary,
    by_parts,
    with_value,
)
from nanproof._backends.tensorflow.namespace._logic import signbit
from nanproof._core.typing import ArrayLike, Tensor

add, subtract, multiply = binary(tf.add), binary(tf.subtract), binary(tf.multiply)
divide, floor_divide = binary(tf.divide), binary(tf.math.floordiv)
nextafter = binary(tf.math.nextafter)


def positive(x: Tensor, /) -> Tensor:
    return as_tensor(x)


def negative(x: Tensor, /) -> Tensor:
    x = as_tensor(x)
    return tf.bitwise.invert(x) + 1 if x.dtype.is_unsigned else tf.negative(x)


def abs(x: Tensor, /) -> Tensor:
    x = as_tensor(x)
    return x if x.dtype.is_unsigned else tf.abs(x)


def sign(x: Tensor, /) -> Tensor:
    x = as_tensor(x)
    return tf.cast(tf.not_equal(x, 0), x.dtype) if x.dtype.is_unsigned else tf.sign(x)


def square(x: Tensor, /) -> Tensor:
    return tf.square(as_tensor(x))


def reciprocal(x: Tensor, /) -> Tensor:
    return divide(1, x)


def real(x: Tensor, /) -> Tensor:
    return tf.math.real(as_tensor(x))


def imag(x: Tensor, /) -> Tensor:
    return tf.math.imag(as_tensor(x))


def conj(x: Tensor, /) -> Tensor:
    return tf.math.conj(as_tensor(x))


def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    x1, x2 = promote_pair(x1, x2)
    return tf.where(tf.equal(signbit(x1), signbit(x2)), x1, tf.negative(x1))


def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    x1, x2 = promote_pair(x1, x2)
    rest = tf.math.floormod(x1, x2)
    if not rest.dtype.is_floating:
        return rest
    # TensorFlow gives a zero the sign of `x1`.
    return tf.where(tf.equal(rest, 0), with_value(rest, copysign(rest, x2)), rest)


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    # A uint64 exponent above 2**63 arrives negative. Powers modulo 2**64 repeat every 2**62.
    return tf.pow(base, tf.where(exponent < 0, exponent % 2**62 + 2**62, exponent))


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    x1, x2 = promote_pair(x1, x2)
    return without_rare_integers(_integer_power, x1, x2) if x1.dtype.is_unsigned else tf.pow(x1, x2)


def _rounding(operation: Unary) -> Unary:
    def to_whole(x: Tensor, /) -> Tensor:
        x = as_tensor(x)
        if x.dtype.is_complex:
            return by_parts(operation, x)
        return x if x.dtype.is_integer else operation(x)

    return to_whole


ceil, floor, round = _rounding(tf.math.ceil), _rounding(tf.floor), _rounding(tf.round)
trunc = _rounding(lambda x: tf.where(x < 0, tf.math.ceil(x), tf.floor(x)))


def may_drop_nan(x: Tensor) -> bool:
    """Whether a maximum of `x` could pass over NaN. XLA's does, and any graph may be compiled."""
    return bool(x.dtype.is_floating and not tf.executing_eagerly())


def _extreme(operation: Binary) -> Binary:
    def keeping_nan(x1: Tensor, x2: Tensor) -> Tensor:
        result = operation(x1, x2)
        if not may_drop_nan(result):
            return result
        return tf.where(tf.math.is_nan(x1), x1, tf.where(tf.math.is_nan(x2), x2, result))

    return binary(keeping_nan)


maximum, minimum = _extreme(tf.maximum), _extreme(tf.minimum)


def _bounded(x: Tensor, bound: ArrayLike, beyond: Binary) -> Tensor:
    if bound is None:
        return x
    if isinstance(bound, int) and x.dtype.is_integer:
        bound = builtins.min(builtins.max(bound, x.dtype.min), x.dtype.max)
    wide, bound = promote_pair(x, bound)
    replaced = beyond(wide, bound)
    if x.dtype.is_floating:
        replaced |= tf.math.is_nan(bound)
    return tf.where(replaced, asarray(bound, dtype=x.dtype), x)


def clip(x: Tensor, /, min: ArrayLike = None, max: ArrayLike = None) -> Tensor:
    return _bounded(_bounded(as_tensor(x), min, tf.less), max, tf.greater)
