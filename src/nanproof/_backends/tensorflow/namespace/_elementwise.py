"""Pieces that the elementwise functions and the reductions are built from."""

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import promote_pair
from nanproof._core.typing import ArrayLike, Tensor

Unary: TypeAlias = Callable[[ArrayLike], Tensor]
Binary: TypeAlias = Callable[[ArrayLike, ArrayLike], Tensor]


def binary(operation: Binary) -> Binary:
    """An operation of TensorFlow's, with the standard's promotion."""

    def promoting(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
        return operation(*promote_pair(x1, x2))

    return promoting


def by_parts(operation: Unary, z: Tensor) -> Tensor:
    return tf.complex(operation(tf.math.real(z)), operation(tf.math.imag(z)))


def with_value(x: Tensor, value: Tensor) -> Tensor:
    """`value`, with the derivatives of `x`, which is finite and differs from it by rounding."""
    return tf.stop_gradient(value) - (tf.stop_gradient(x) - x)


def root(x: Tensor, degree: float = 2) -> Tensor:
    """A root of a sum of powers. Its slope at 0 is 0, as that of `nanproof.norm` is."""
    zero = tf.equal(x, 0)
    safe = tf.where(zero, tf.ones_like(x), x)
    value = tf.sqrt(safe) if degree == 2 else tf.pow(safe, 1 / degree)
    return tf.where(zero, tf.constant(0 if degree > 0 else float("inf"), x.dtype), value)


def squared_magnitude(x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        return tf.square(tf.math.real(x)) + tf.square(tf.math.imag(x))
    return tf.square(x)
