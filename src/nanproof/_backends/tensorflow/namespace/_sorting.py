"""Sorting. It is always stable, the two zeros are equal, and NaN is above everything."""

import math

import numpy as np
import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import as_tensor
from nanproof._backends.tensorflow.namespace._dtypes import INDEX, SIGNED_OF_SIZE
from nanproof._backends.tensorflow.namespace._indexing import take_from_rows
from nanproof._backends.tensorflow.namespace._manipulation import moveaxis
from nanproof._backends.tensorflow.namespace._shapes import size_along
from nanproof._core.typing import Tensor


def sort_keys(x: Tensor) -> Tensor:
    """Integers in the order of `x`. One NaN among floats would disorder the other entries."""
    if x.dtype.is_complex:
        raise TypeError("Complex numbers have no order; sort their `real` part or their `abs`.")
    if x.dtype.size < 4:
        x = tf.cast(x, tf.float32 if x.dtype.is_floating else tf.int32)
    if not x.dtype.is_floating:
        return x
    # The bits of floats without a sign have the order of their values.
    zero = tf.constant(0, x.dtype)
    bits = tf.bitcast(tf.where(tf.equal(x, zero), zero, tf.abs(x)), SIGNED_OF_SIZE[x.dtype.size])
    infinity = np.array(math.inf, x.dtype.as_numpy_dtype).view(bits.dtype.as_numpy_dtype)
    magnitude = tf.minimum(bits, infinity + 1)  # every NaN alike
    return tf.where(tf.less(x, zero), tf.negative(magnitude), magnitude)


def row_order(x: Tensor, *, descending: bool = False) -> Tensor:
    """The int32 indices that sort the last axis."""
    keys = sort_keys(x)
    return tf.math.top_k(keys if descending else tf.bitwise.invert(keys), size_along(x, -1)).indices


def argsort(
    x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    order = row_order(moveaxis(x, axis, -1), descending=descending)
    return moveaxis(tf.cast(order, INDEX), -1, axis)


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    x = moveaxis(as_tensor(x), axis, -1)
    if x.shape.rank is None:
        rows = tf.reshape(x, [tf.reduce_prod(tf.shape(x)[:-1]), tf.shape(x)[-1]])
        return tf.reshape(sort(rows, descending=descending), tf.shape(x))
    return moveaxis(take_from_rows(x, row_order(x, descending=descending)), -1, axis)
