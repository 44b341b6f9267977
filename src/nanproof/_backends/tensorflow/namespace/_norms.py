"""Norms of vectors and matrices. At a zero vector the gradient is 0."""

import math
from typing import Literal

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import as_inexact, without_halves
from nanproof._backends.tensorflow.namespace._decompositions import svdvals
from nanproof._backends.tensorflow.namespace._elementwise import root, squared_magnitude
from nanproof._backends.tensorflow.namespace._statistics import max, min, sum
from nanproof._core.typing import Axis, Tensor

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def _vector_norm(x: Tensor, axis: Axis, keepdims: bool, order: float) -> Tensor:
    if order == 2:
        return root(sum(squared_magnitude(x), axis=axis, keepdims=keepdims))
    sizes = tf.abs(x)
    if order == -math.inf:
        return min(sizes, axis=axis, keepdims=keepdims)
    if order == math.inf:
        largest = max(sizes, axis=axis, keepdims=keepdims)
        return tf.where(largest < 0, tf.zeros_like(largest), largest)  # -inf, of no entries
    if order == 0:
        return sum(tf.not_equal(sizes, 0), axis=axis, keepdims=keepdims, dtype=sizes.dtype)
    if order == 1:
        return sum(sizes, axis=axis, keepdims=keepdims)
    return root(sum(root(sizes, 1 / order), axis=axis, keepdims=keepdims), order)


def vector_norm(
    x: Tensor, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    return without_halves(lambda x: _vector_norm(x, axis, keepdims, ord), as_inexact(x))


def matrix_norm(
    x: Tensor, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro"
) -> Tensor:
    if ord not in _MATRIX_ORDERS:
        raise ValueError(f"`ord` must be one of {_MATRIX_ORDERS}, got {ord!r}.")
    if ord == "fro":
        norm = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        norm = sum(svdvals(x), axis=-1)
    else:
        axis = -2 if abs(ord) == 1 else -1
        gains = svdvals(x) if abs(ord) == 2 else vector_norm(x, axis=axis, ord=1)
        norm = vector_norm(gains, axis=-1, ord=math.copysign(math.inf, ord))
    return norm[..., None, None] if keepdims else norm
