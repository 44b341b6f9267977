"""Rearranging, joining and broadcasting."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import as_tensor, promote
from nanproof._backends.tensorflow.namespace._shapes import (
    as_tuple,
    flatten,
    normalize_axes,
    rank_of,
    shape_vector,
    size_along,
)
from nanproof._core.typing import ArrayLike, Axis, Shape, Tensor


def reshape(x: Tensor, /, shape: Sequence[Any], *, copy: bool | None = None) -> Tensor:
    return tf.reshape(x, shape)


def expand_dims(x: Tensor, /, axis: int | tuple[int, ...]) -> Tensor:
    x = as_tensor(x)
    axes = as_tuple(axis)
    if len(axes) > 1 or x.shape.rank is not None:
        axes = tuple(sorted(normalize_axes(axis, rank_of(x) + len(axes))))
    return functools.reduce(tf.expand_dims, axes, x)


def squeeze(x: Tensor, /, axis: int | tuple[int, ...]) -> Tensor:
    x = as_tensor(x)
    if axis is None:
        return tf.squeeze(x)
    axes = as_tuple(axis)
    if x.shape.rank is not None:
        for one in normalize_axes(axes, x.shape.rank):
            if x.shape[one] not in (1, None):
                raise ValueError(f"Axis {one} of shape {x.shape} cannot be squeezed: it is not 1.")
    return tf.squeeze(x, axes) if axes else x  # TensorFlow takes no axis for every axis


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    return tf.transpose(x, normalize_axes(axes, len(axes))) if axes else as_tensor(x)


def moveaxis(
    x: Tensor, source: int | tuple[int, ...], destination: int | tuple[int, ...], /
) -> Tensor:
    x = as_tensor(x)
    if source == destination:
        return x
    rank = rank_of(x)
    sources, destinations = normalize_axes(source, rank), normalize_axes(destination, rank)
    if len(sources) != len(destinations):
        raise ValueError(f"`source` {source} and `destination` {destination} differ in length.")
    order = [axis for axis in range(rank) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return x if order == sorted(order) else tf.transpose(x, order)


def broadcast_shapes(*shapes: Shape) -> Shape:
    known = (tf.TensorShape(shape) for shape in shapes)
    return tuple(functools.reduce(tf.broadcast_static_shape, known, tf.TensorShape(())).as_list())


def broadcast_to(x: Tensor, /, shape: Sequence[Any]) -> Tensor:
    return tf.broadcast_to(x, shape_vector(shape))


def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    tensors = tuple(map(as_tensor, arrays))
    if len(tensors) < 2:
        return tensors
    known = functools.reduce(tf.broadcast_static_shape, (x.shape for x in tensors))
    shape = functools.reduce(tf.broadcast_dynamic_shape, map(tf.shape, tensors))
    results = tuple(tf.broadcast_to(x, shape) for x in tensors)
    for result in results:
        result.set_shape(known)  # in a graph, forward mode fails on `ensure_shape`
    return results


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    tensors = promote(*arrays)
    if axis is None:
        return tf.concat([flatten(x) for x in tensors], 0)
    return tf.concat(tensors, axis)


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    return tf.stack(promote(*arrays), axis)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    x = as_tensor(x)
    (axis,) = normalize_axes(axis, rank_of(x))
    if x.shape[axis] is None:
        raise ValueError(f"`unstack` needs the size of axis {axis}, which is unknown in {x.shape}.")
    return tuple(tf.unstack(x, axis=axis)) if x.shape[axis] else ()


def flip(x: Tensor, /, *, axis: Axis = None) -> Tensor:
    axes = tf.range(tf.rank(x)) if axis is None else shape_vector(axis)
    return tf.reverse(x, axes)


def roll(x: Tensor, /, shift: int | tuple[int, ...], *, axis: Axis = None) -> Tensor:
    x = as_tensor(x)
    if axis is None:
        return tf.reshape(roll(flatten(x), shift, axis=0), tf.shape(x))
    axes = as_tuple(axis)
    shifts = shift if isinstance(shift, Sequence) else [shift] * len(axes)
    if len(shifts) != len(axes):
        raise ValueError(f"`shift` {shift} and `axis` {axis} differ in length.")
    return tf.roll(x, shifts, axes) if axes else x


def repeat(x: Tensor, repeats: ArrayLike, /, *, axis: int | None = None) -> Tensor:
    x = as_tensor(x)
    if axis is None:
        x, axis = flatten(x), 0
    size = size_along(x, axis)
    if isinstance(repeats, int):
        if repeats < 0:
            raise ValueError(f"`repeats` must be at least 0, got {repeats}.")
        return tf.gather(x, tf.range(size * repeats) // max(repeats, 1), axis=axis)
    # `tf.repeat` would take memory for the largest count at every entry.
    counts = tf.broadcast_to(tf.cast(repeats, tf.int64), [size])
    with tf.control_dependencies([tf.debugging.assert_non_negative(counts, "`repeats`")]):
        places = tf.range(tf.reduce_sum(counts))
    return tf.gather(x, tf.searchsorted(tf.cumsum(counts), places, "right"), axis=axis)


def tile(x: Tensor, repetitions: tuple[int, ...], /) -> Tensor:
    x = as_tensor(x)
    if x.dtype == tf.uint16:  # the one dtype that has no kernel
        return tf.cast(tile(tf.cast(x, tf.int32), repetitions), tf.uint16)
    missing = len(repetitions) - rank_of(x)
    x = expand_dims(x, tuple(range(missing)))
    return tf.tile(x, shape_vector([1] * -missing + list(repetitions)))
