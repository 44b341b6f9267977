"""Comparisons, tests of floats, and operations on truth values and bits."""

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import as_inexact, as_tensor, promote_pair
from nanproof._backends.tensorflow.namespace._dtypes import SIGNED_OF_SIZE
from nanproof._backends.tensorflow.namespace._elementwise import Binary, Unary, binary
from nanproof._core.typing import ArrayLike, Tensor

equal, not_equal = binary(tf.equal), binary(tf.not_equal)
less, less_equal = binary(tf.less), binary(tf.less_equal)
greater, greater_equal = binary(tf.greater), binary(tf.greater_equal)
logical_and, logical_or = binary(tf.logical_and), binary(tf.logical_or)
logical_xor = binary(tf.math.logical_xor)


def logical_not(x: Tensor, /) -> Tensor:
    return tf.logical_not(x)


def _float_test(test: Unary, join_parts: Binary, *, of_integers: bool) -> Unary:
    def on_any_dtype(x: Tensor, /) -> Tensor:
        x = as_tensor(x)
        if x.dtype.is_floating:
            return test(x)
        if x.dtype.is_complex:
            return join_parts(test(tf.math.real(x)), test(tf.math.imag(x)))
        return tf.fill(tf.shape(x), of_integers)

    return on_any_dtype


isnan = _float_test(tf.math.is_nan, tf.logical_or, of_integers=False)
isinf = _float_test(tf.math.is_inf, tf.logical_or, of_integers=False)
isfinite = _float_test(tf.math.is_finite, tf.logical_and, of_integers=True)


def signbit(x: Tensor, /) -> Tensor:
    x = tf.stop_gradient(as_inexact(x))
    return tf.less(tf.bitcast(x, SIGNED_OF_SIZE[x.dtype.size]), 0)


def _bitwise(on_integers: Binary, on_bools: Binary) -> Binary:
    return binary(lambda x1, x2: (on_bools if x1.dtype.is_bool else on_integers)(x1, x2))


bitwise_and = _bitwise(tf.bitwise.bitwise_and, tf.logical_and)
bitwise_or = _bitwise(tf.bitwise.bitwise_or, tf.logical_or)
bitwise_xor = _bitwise(tf.bitwise.bitwise_xor, tf.not_equal)


def bitwise_invert(x: Tensor, /) -> Tensor:
    x = as_tensor(x)
    return tf.logical_not(x) if x.dtype.is_bool else tf.bitwise.invert(x)


def _shift(operation: Binary) -> Binary:
    def shift(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
        x, count = promote_pair(x1, x2)
        width, shifted = 8 * x.dtype.size, operation(x, count)
        if isinstance(x2, int) and x2 < width:
            return shifted
        # TensorFlow shifts by at most one bit less than the width.
        most, one = tf.constant(width - 1, x.dtype), tf.constant(1, x.dtype)
        return tf.where(tf.greater(count, most), operation(shifted, one), shifted)

    return shift


bitwise_left_shift = _shift(tf.bitwise.left_shift)
bitwise_right_shift = _shift(tf.bitwise.right_shift)
