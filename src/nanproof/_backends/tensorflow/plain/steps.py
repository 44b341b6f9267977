"""What the plain forms are written with."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from nanproof._backends.tensorflow import internals
from nanproof._backends.tensorflow.operations import OPERATIONS, opaque
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.typing import Tensor

Option: TypeAlias = Tensor | None
#: From an array and a number, to the array with that number in some entries.
Fill: TypeAlias = Callable[[Tensor, float], Tensor]


class Plain(NamedTuple):
    """A value, and from its gradient, those of the arguments; None where there is none."""

    value: Tensor
    gradients: Callable[[Tensor], Sequence[Option]]


def row_sum(x: Tensor) -> Tensor:
    return tf.reduce_sum(x, -1, keepdims=True)


def row_max(x: Tensor) -> Tensor:
    return tf.reduce_max(x, -1, keepdims=True)


def row_min(x: Tensor) -> Tensor:
    return tf.reduce_min(x, -1, keepdims=True)


def row_length(x: Tensor) -> Tensor:
    return tf.math.reduce_euclidean_norm(x, -1, keepdims=True)


def masked(mask: Option, x: Tensor, fill: float = 0.0) -> Tensor:
    return x if mask is None else tf.where(mask, x, tf.constant(fill, x.dtype))


def if_any(needed: Tensor, careful: Callable[[], Tensor], quick: Tensor) -> Tensor:
    """`careful()` if some row has need of it. In the other rows it must equal `quick`."""
    if internals.is_under_xla():  # which fuses the extra steps, but not across a branch
        return careful()
    return tf.cond(has_any(needed), careful, lambda: quick)


def has_any(flags: Tensor) -> Tensor:
    """The test of a branch. If Grappler could fold it, a result might come out empty."""
    found = tf.reduce_any(flags)
    return found if internals.is_under_xla() else opaque(found)


def filling(needed: Tensor, entries: Callable[[], Tensor]) -> Fill:
    """A fill of a common edge, such as zeros, which costs nothing while no row has one."""

    def fill(x: Tensor, number: float) -> Tensor:
        return if_any(needed, lambda: tf.where(entries(), tf.constant(number, x.dtype), x), x)

    return fill


class Steps:
    """Collects what a form requires of its rows.

    Attributes
    ----------
    ordinary : true for each row that has met every requirement so far
    low, high : the range of moderate numbers, whose squares are normal
    """

    def __init__(self, first: Tensor) -> None:
        self.dtype: str = first.dtype.name
        count, length = OPERATIONS.sizes(first)
        self.ordinary = tf.fill([count, 1], length > 0)
        self.low = math.sqrt(SMALLEST_NORMAL[self.dtype])
        self.high = 1 / self.low

    def require(self, flags: Tensor) -> None:
        self.ordinary = self.ordinary & flags

    def finite(self, x: Tensor) -> Tensor:
        """`x`, whose entries are required to be finite."""
        self.require(tf.math.is_finite(row_sum(x)))
        return x

    def is_moderate(self, x: Tensor) -> Tensor:
        return (x > self.low) & (x < self.high)

    def factor(self, incoming: Tensor, slope: Tensor) -> Tensor:
        """The product of two numbers of each row, which is required to stay in range."""
        product = incoming * slope
        size, vanishes = tf.abs(product), tf.equal(incoming, 0) | tf.equal(slope, 0)
        self.require((size < math.inf) & (vanishes | (size >= SMALLEST_NORMAL[self.dtype])))
        return product
