"""Distinct values, in ascending order. Each NaN is distinct, and the two zeros are not."""

from typing import NamedTuple

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import as_tensor, promote_pair
from nanproof._backends.tensorflow.namespace._dtypes import INDEX
from nanproof._backends.tensorflow.namespace._shapes import flatten
from nanproof._backends.tensorflow.namespace._sorting import row_order
from nanproof._core.typing import ArrayLike, Tensor


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


class _Groups:
    """The entries of a vector, sorted into runs of equal values."""

    def __init__(self, vector: Tensor) -> None:
        if vector.dtype.is_complex:
            by_imag = row_order(tf.math.imag(vector))
            self.order = tf.gather(by_imag, row_order(tf.gather(tf.math.real(vector), by_imag)))
        else:
            self.order = row_order(vector)
        ordered = tf.gather(vector, self.order)
        places = tf.range(tf.size(vector))
        before = tf.gather(ordered, tf.maximum(places - 1, 0))
        self.is_start = tf.equal(places, 0) | tf.not_equal(ordered, before)

    def labels(self) -> Tensor:
        """The number of each entry's run, in the vector's own order."""
        runs = tf.cumsum(tf.cast(self.is_start, INDEX)) - 1
        return tf.gather(runs, row_order(self.order))

    def first_indices(self) -> Tensor:
        return tf.cast(tf.gather(self.order, tf.where(self.is_start)[:, 0]), INDEX)


def unique_all(x: Tensor, /) -> UniqueAllResult:
    x = as_tensor(x)
    vector = flatten(x)
    groups = _Groups(vector)
    indices, labels = groups.first_indices(), groups.labels()
    counts = tf.math.unsorted_segment_sum(tf.ones_like(labels), labels, tf.size(labels))
    return UniqueAllResult(
        values=tf.gather(vector, indices),
        indices=indices,
        inverse_indices=tf.reshape(labels, tf.shape(x)),
        counts=tf.gather(counts, tf.gather(labels, indices)),
    )


def unique_counts(x: Tensor, /) -> UniqueCountsResult:
    unique = unique_all(x)
    return UniqueCountsResult(unique.values, unique.counts)


def unique_inverse(x: Tensor, /) -> UniqueInverseResult:
    unique = unique_all(x)
    return UniqueInverseResult(unique.values, unique.inverse_indices)


def unique_values(x: Tensor, /) -> Tensor:
    vector = flatten(as_tensor(x))
    return tf.gather(vector, _Groups(vector).first_indices())


def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Tensor:
    x1, x2 = promote_pair(x1, x2)
    labels = _Groups(tf.concat([flatten(x1), flatten(x2)], 0)).labels()
    asked, listed = labels[: tf.size(x1)], labels[tf.size(x1) :]
    matches = tf.math.unsorted_segment_sum(tf.ones_like(listed), listed, tf.size(labels))
    found = tf.reshape(tf.gather(matches, asked) > 0, tf.shape(x1))
    return ~found if invert else found
