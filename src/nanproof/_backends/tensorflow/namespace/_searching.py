"""Finding and selecting entries."""

from collections.abc import Callable
from typing import Literal

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import as_tensor, astype, promote_pair
from nanproof._backends.tensorflow.namespace._dtypes import INDEX
from nanproof._backends.tensorflow.namespace._indexing import take
from nanproof._backends.tensorflow.namespace._shapes import flatten, rank_of
from nanproof._backends.tensorflow.namespace._sorting import sort_keys
from nanproof._core.typing import ArrayLike, Axis, Tensor


def where(condition: Tensor, x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    return tf.where(condition, *promote_pair(x1, x2))


def _search(
    operation: Callable[..., Tensor], extreme: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    def search(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
        x = as_tensor(x)
        if x.dtype.is_floating:
            # TensorFlow starts from the finite extreme, and so never finds an entry equal to it.
            # Halving everywhere would flush the smallest numbers.
            x = tf.where(tf.abs(extreme(x, axis, keepdims=True)) > 1, x * 0.5, x)
        if axis is None:
            index = operation(flatten(x))
            return tf.reshape(index, tf.ones_like(tf.shape(x))) if keepdims else index
        index = operation(x, axis)
        return tf.expand_dims(index, axis) if keepdims else index

    return search


argmax, argmin = _search(tf.argmax, tf.reduce_max), _search(tf.argmin, tf.reduce_min)


def count_nonzero(x: Tensor, /, *, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return tf.reduce_sum(tf.cast(astype(x, tf.bool), INDEX), axis, keepdims)


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    mask = astype(x, tf.bool)
    if rank_of(mask) == 0:
        raise ValueError("`nonzero` needs at least one axis; reshape a 0-d tensor to (1,).")
    return tuple(tf.unstack(tf.where(mask), rank_of(mask), axis=1))


def searchsorted(
    x1: Tensor,
    x2: ArrayLike,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Tensor = None,
) -> Tensor:
    if side not in ("left", "right"):
        raise ValueError(f"`side` must be 'left' or 'right', got {side!r}.")
    x1, x2 = promote_pair(x1, x2)
    if x1.shape.rank not in (1, None):
        raise ValueError(f"`x1` must have one axis, got shape {x1.shape}.")
    ordered = x1 if sorter is None else take(x1, sorter)
    places = tf.searchsorted(sort_keys(ordered), sort_keys(flatten(x2)), side, INDEX)
    return tf.reshape(places, tf.shape(x2))
