"""Ways to lay a batch of samples out as one array: on other axes, repeated, or as long rows.

The oracle sees each distinct sample once. Its answers go through the same layout as the inputs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ._dtypes import Array


@dataclass(frozen=True)
class Layout:
    """Where each sample, and each entry of its row, goes."""

    #: The sample at each position of the batch. It is 0-d for a call on a single sample.
    samples: Array
    #: The entry at each position of a row, or None to leave the samples as they are.
    entries: Array | None = None
    axis: int | tuple[int, ...] | None = -1
    keepdims: bool = False

    @property
    def counts(self) -> list[int] | None:
        """How often each entry occurs in a row, if any is repeated."""
        if self.entries is None or self.entries.size <= self.entries.max(initial=0) + 1:
            return None
        return [int(count) for count in np.bincount(self.entries.ravel())]

    def options(self) -> dict[str, Any]:
        if self.entries is None:
            return {}
        return {"axis": self.axis, **({"keepdims": True} if self.keepdims else {})}

    def place(self, batch: Array) -> Array:
        """Lay out an array that has one sample along each step of its first axis."""
        if self.entries is None or batch.ndim == 1:
            return np.asarray(batch[self.samples])
        rank = self.entries.ndim
        if batch.shape[1] == 1:
            rows = batch.reshape(-1, *[1] * rank)[self.samples]
        else:
            rows = batch[:, self.entries][self.samples]
        if self.axis is not None:
            rows = np.moveaxis(rows, tuple(range(-rank, 0)), self.axis)
        return np.asarray(rows, order="C")

    def place_result(self, batch: Array) -> Array:
        return self.place(batch[:, None] if self.keepdims else batch)

    def place_labels(self, labels: Array) -> Array:
        """Lay out class indices, each pointing at the place that its entry went to."""
        if self.entries is not None and self.counts is not None:
            places = np.unique(self.entries, return_index=True)[1]
            labels = np.where(labels < 0, labels, places[np.maximum(labels, 0)])
        return self.place(labels)


def long_row(rng: np.random.Generator, distinct: int, length: int) -> Array:
    """Choose entries for a row made of `distinct` values, followed by the same values again.

    Each of the first kind occurs once, one of them at each end. The second kind fill the rest.
    """
    middle = np.concatenate(
        [np.arange(2, 2 * distinct), rng.integers(distinct, 2 * distinct, length - 2 * distinct)]
    )
    return np.concatenate([[0], rng.permutation(middle), [1]]).astype(np.int8)
