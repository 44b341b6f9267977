"""The linear algebra of the main namespace."""

from collections.abc import Sequence

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import (
    as_tensor,
    promote_pair,
    without_rare_integers,
)
from nanproof._backends.tensorflow.namespace._manipulation import moveaxis
from nanproof._backends.tensorflow.namespace._statistics import sum
from nanproof._core.typing import Tensor


def matrix_transpose(x: Tensor, /) -> Tensor:
    return tf.linalg.matrix_transpose(as_tensor(x))


def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    x1, x2 = promote_pair(x1, x2)
    if 0 in (x1.shape.rank, x2.shape.rank):
        raise ValueError(f"`matmul` needs at least one axis, got shapes {x1.shape} and {x2.shape}.")
    if x2.shape.rank == 1:
        return matmul(x1, x2[:, None])[..., 0]
    if x1.shape.rank == 1:
        return matmul(x1[None], x2)[..., 0, :]
    return without_rare_integers(tf.matmul, x1, x2)


def tensordot(
    x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    pairs = axes if isinstance(axes, int) else [list(side) for side in axes]
    return without_rare_integers(lambda a, b: tf.tensordot(a, b, pairs), *promote_pair(x1, x2))


def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    x1, x2 = (moveaxis(x, axis, -1) for x in promote_pair(x1, x2))
    if not x1.shape[-1:].is_compatible_with(x2.shape[-1:]):
        raise ValueError(f"The vectors have lengths {x1.shape[-1]} and {x2.shape[-1]}.")
    return sum(tf.math.conj(x1) * x2, axis=-1, dtype=x1.dtype)
