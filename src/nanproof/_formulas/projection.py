"""What the output layer's formula and its chunked routes share.

An output layer multiplies rows of `hidden` by `weight`, and *scores* each row of those products. No
score depends on another row, so a route may make the products of a few rows at a time.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nanproof._core.backend import Backend
from nanproof._core.dtypes import LARGEST
from nanproof._core.op import Op
from nanproof._core.typing import Array, Tensor
from nanproof._formulas.guards import masked

EMPTY = "an array is empty"
ROW_FIELDS = ("hidden", "index", "counts", "temperature", "shares")
# Arrays, though most are given as numbers, so that a new value compiles nothing anew.
SCALAR_FIELDS = ("smoothing", "softcap")

_FEWEST_ROWS, _MOST_ROWS, _FEWEST_ENTRIES = 128, 1024, 2**22


class Layer(NamedTuple):
    """An output layer's arrays. Those in `ROW_FIELDS` have the same leading axes, and one more."""

    hidden: Tensor
    weight: Tensor  # in the dtype of `hidden`
    bias: Tensor
    smoothing: Tensor
    softcap: Tensor
    index: Tensor
    counts: Tensor  # false in a row that is left out, whose scores are 0
    temperature: Tensor
    # Given if the scores only go into one sum, and in proportion to their weights in it. That fixes
    # the gradient but for a factor, so a route may make it while it has the products at hand.
    shares: Tensor

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> "Layer":
        """The layer, with `change` applied to each array that has a part for every row."""
        rows = {name: getattr(self, name) for name in ROW_FIELDS}
        return self._replace(**{name: change(x) for name, x in rows.items() if x is not None})

    def at(self, rows: Any) -> "Layer":
        return self.with_rows(lambda x: x[rows])


class Settings(NamedTuple):
    """An output layer's options."""

    entropy: bool
    chunk_size: int | None
    may_wait: bool  # for the device, to learn which rows count

    @property
    def width(self) -> int:
        """The number of scores in a row."""
        return 2 if self.entropy else 1

    def rows_in_a_chunk(self, classes: int | None, features: int | None) -> int:
        """With about as many rows as features, reading the weight costs little beside the product.

        The products then take about the weight's memory. A power of two divides most batches.
        """
        if self.chunk_size is not None:
            return self.chunk_size
        rows = min(max(features or 0, _FEWEST_ROWS), _MOST_ROWS)
        return 1 << (max(rows, _FEWEST_ENTRIES // (classes or _FEWEST_ENTRIES)).bit_length() - 1)


Score = Callable[[Backend, Array, Layer, Settings], Array]


class LayerOp(Op):
    """An output layer, declared by how it scores its products. Its one option is the `Settings`."""

    def __init__(self, score: Score) -> None:
        @functools.wraps(score)
        def formula(backend: Backend, *arguments: Any) -> Array:
            layer = Layer(*arguments[:-1])
            return score(backend, _products(backend, layer), layer, arguments[-1])

        super().__init__(formula, "other", native=lambda backend: backend.in_chunks)
        self.score = score


def guessed_seeds(backend: Backend, shares: Array) -> Array:
    """Shares that sum to 1. As seeds, they overflow no sooner than those of a mean or a sum."""
    xp, largest = backend.xp, backend.stop_gradient(backend.xp.max(shares))
    shares = shares / xp.where(largest > 0, largest, 1.0)
    return shares / xp.where(largest > 0, xp.sum(shares), 1.0)


def seeds_with_headroom(backend: Backend, layer: Layer) -> Array:
    """For a route that cannot try again: a loss that is scaled down may not overflow where a guess
    would, so the guess is scaled down too if a gradient could come near that."""
    xp, seeds = backend.xp, guessed_seeds(backend, layer.shares)
    operands = backend.cast(counted_hidden(backend, layer), backend.dtype_of(seeds)), layer.weight
    size = xp.maximum(*(xp.max(xp.abs(backend.stop_gradient(x))) for x in operands))
    if layer.temperature is not None:
        size = size / xp.min(backend.stop_gradient(layer.temperature))
    return xp.where(size > LARGEST[backend.dtype_of(seeds)] * 2.0**-8, seeds * 2.0**-40, seeds)


def factor_weights(backend: Backend, guessed: Array, scores: Array) -> Array:
    """Times the true seeds, these sum to the factor between those and the `guessed` ones.

    One row tells it, and a row whose score is infinite passes nothing back.
    """
    xp, guessed = (
        backend.xp,
        backend.flatten(backend.xp.where(backend.xp.isinf(scores), 0.0, guessed)),
    )
    tells = backend.one_at(backend.argmax(backend.stop_gradient(guessed)), guessed) & (guessed > 0)
    return backend.reshape_like(xp.where(tells, 1.0 / xp.where(tells, guessed, 1.0), 0.0), scores)


def counted_hidden(backend: Backend, layer: Layer) -> Array:
    """Zeros in the rows that are left out: a slope of 0 does not hide a NaN from a product."""
    return masked(backend, layer.hidden, layer.counts)


def live_weight(backend: Backend, layer: Layer) -> Array:
    """Zeros for the classes that are excluded, for the same reason."""
    live = None if layer.bias is None else backend.xp.not_equal(layer.bias, -math.inf)[:, None]
    return masked(backend, layer.weight, live)


def _products(backend: Backend, layer: Layer) -> Array:
    weight = backend.xp.matrix_transpose(live_weight(backend, layer))
    return backend.matmul(counted_hidden(backend, layer), weight)
