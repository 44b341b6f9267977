"""Ranks, sizes and axes, of which a graph may know only some."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from nanproof._core.typing import Tensor

# An int, or a scalar int32 tensor where a graph does not know the size yet.
Size: TypeAlias = Any


def rank_of(x: Tensor) -> int:
    rank: int | None = x.shape.rank
    if rank is None:
        raise ValueError(
            "This call needs the rank of its input, which is unknown here; use axis=-1, or give "
            "the tensor a rank, as in tf.TensorSpec([None, None])."
        )
    return rank


def size_along(x: Tensor, axis: int) -> Size:
    size = None if x.shape.rank is None else x.shape[axis]
    return tf.shape(x)[axis] if size is None else size


def sizes_of(x: Tensor) -> list[Size]:
    return [size_along(x, axis) for axis in range(rank_of(x))]


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


def normalize_axes(axis: int | Sequence[int], rank: int) -> list[int]:
    """Axes counted from the start, in the order given."""
    given = as_tuple(axis)
    if not all(-rank <= one < rank for one in given):
        raise IndexError(f"`axis` is {axis}, out of range for {rank} axes.")
    axes = [one % rank for one in given]
    if len(set(axes)) < len(axes):
        raise ValueError(f"`axis` is {axis}, which repeats an axis; name each once.")
    return axes


def shape_vector(shape: Any) -> Tensor:
    """A shape for TensorFlow's operations, which take neither a bare size nor mixed dtypes."""
    if tf.is_tensor(shape):
        return tf.reshape(shape, [-1])
    sizes = shape if hasattr(shape, "__iter__") else [shape]
    vector = [tf.cast(size, tf.int32) if tf.is_tensor(size) else size for size in sizes]
    return vector or tf.zeros([0], tf.int32)


def flatten(x: Tensor) -> Tensor:
    return x if x.shape.rank == 1 else tf.reshape(x, [-1])


def broadcast_leading(x1: Tensor, x2: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """Broadcast two tensors against each other, except along their last `kept` axes."""
    first, second = x1.shape[:-kept], x2.shape[:-kept]
    if first.is_fully_defined() and first == second:
        return x1, x2
    known = tf.broadcast_static_shape(first, second)
    shape1, shape2 = tf.shape(x1), tf.shape(x2)
    leading = tf.broadcast_dynamic_shape(shape1[:-kept], shape2[:-kept])

    def broadcast(x: Tensor, shape: Tensor) -> Tensor:
        wide = tf.broadcast_to(x, tf.concat([leading, shape[-kept:]], 0))
        wide.set_shape(known.concatenate(x.shape[-kept:]))
        return wide

    return broadcast(x1, shape1), broadcast(x2, shape2)
