"""The linear algebra that needs no factorisation, beyond that of the main namespace."""

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import as_tensor, promote_pair
from nanproof._backends.tensorflow.namespace._creation import eye
from nanproof._backends.tensorflow.namespace._decompositions import inv
from nanproof._backends.tensorflow.namespace._dtypes import DType
from nanproof._backends.tensorflow.namespace._manipulation import moveaxis
from nanproof._backends.tensorflow.namespace._products import matmul
from nanproof._backends.tensorflow.namespace._shapes import size_along, sizes_of
from nanproof._backends.tensorflow.namespace._statistics import sum
from nanproof._core.typing import Tensor


def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    x1, x2 = (moveaxis(x, axis, -1) for x in promote_pair(x1, x2))
    if not all(x.shape[-1:].is_compatible_with([3]) for x in (x1, x2)):
        raise ValueError(f"The vectors must have length 3, got {x1.shape[-1]} and {x2.shape[-1]}.")
    a, b = tf.unstack(x1, 3, -1), tf.unstack(x2, 3, -1)
    product = tf.stack([a[i] * b[j] - a[j] * b[i] for i, j in [(1, 2), (2, 0), (0, 1)]], -1)
    return moveaxis(product, -1, axis)


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    x1, x2 = promote_pair(x1, x2)
    if not all(x.shape.is_compatible_with([None]) for x in (x1, x2)):
        raise ValueError(f"`outer` takes two vectors, got shapes {x1.shape} and {x2.shape}.")
    return x1[:, None] * x2


def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    # `tf.linalg.diag_part` refuses an offset beyond the matrix, and its gradient needs known sizes.
    x = as_tensor(x)
    *batch, rows, columns = sizes_of(x)
    row, column = max(-offset, 0), max(offset, 0)
    known = isinstance(rows, int) and isinstance(columns, int)
    smaller, larger = (min, max) if known else (tf.minimum, tf.maximum)
    steps = tf.range(larger(smaller(rows - row, columns - column), 0))
    places = (row + steps) * columns + column + steps
    return tf.gather(tf.reshape(x, [*batch, rows * columns]), places, axis=len(batch))


def trace(x: Tensor, /, *, offset: int = 0, dtype: DType = None) -> Tensor:
    return sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def matrix_power(x: Tensor, n: int, /) -> Tensor:
    x = as_tensor(x)
    if x.shape.rank in (0, 1) or not x.shape[-1:].is_compatible_with(x.shape[-2:-1]):
        raise ValueError(f"`x` must hold square matrices, got shape {x.shape}.")
    if n < 0:
        return matrix_power(inv(x), -n)
    if n == 0:
        return tf.broadcast_to(eye(size_along(x, -1), dtype=x.dtype), tf.shape(x))
    power = x
    for bit in f"{n:b}"[1:]:
        power = matmul(power, power)
        if bit == "1":
            power = matmul(power, x)
    return power
