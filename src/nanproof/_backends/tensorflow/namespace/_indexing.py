"""Picking entries by index."""

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import as_tensor
from nanproof._backends.tensorflow.namespace._dtypes import INDEX
from nanproof._backends.tensorflow.namespace._manipulation import moveaxis
from nanproof._backends.tensorflow.namespace._shapes import broadcast_leading, rank_of, size_along
from nanproof._core.typing import Tensor


def _from_start(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """Indices with none negative: TensorFlow refuses those, and XLA takes them for 0."""
    indices = as_tensor(indices)
    if not indices.dtype.is_integer:
        raise TypeError(f"`indices` must be integers, got dtype {indices.dtype.name}.")
    if indices.dtype not in (tf.int32, tf.int64):
        indices = tf.cast(indices, INDEX)
    size = size_along(x, axis)
    size = size if isinstance(size, int) else tf.cast(size, indices.dtype)
    return tf.where(tf.less(indices, 0), tf.add(indices, size), indices)


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    x, axis = as_tensor(x), axis or 0
    return tf.gather(x, _from_start(indices, x, axis), axis=axis)


def take_from_rows(x: Tensor, indices: Tensor) -> Tensor:
    """`take_along_axis` on the last axis, where no index is negative and the other axes match."""
    last = rank_of(x) - 1
    return tf.gather(x, indices, axis=last, batch_dims=last)


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    x, indices = moveaxis(x, axis, -1), moveaxis(indices, axis, -1)
    if rank_of(x) != rank_of(indices):
        raise ValueError(f"`indices` has {rank_of(indices)} axes, but `x` has {rank_of(x)}.")
    rows = broadcast_leading(x, _from_start(indices, x, -1), kept=1)
    return moveaxis(take_from_rows(*rows), -1, axis)
