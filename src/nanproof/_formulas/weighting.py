"""Which rows of a loss count, how much each weighs, and how they are reduced."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nanproof._core.backend import Backend
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.op import op
from nanproof._core.typing import Array
from nanproof._formulas.guards import nan_if_bad, product, rescaling


def masked_target(backend: Backend, target: Array, mask: Array | None) -> Array:
    return target if mask is None else backend.xp.where(mask | (target > 0), target, 0.0)


class Counted:
    """Rows, or entries, by what becomes of them. One that is in neither array is excluded.

    Attributes
    ----------
    counts : true where the loss is computed
    invalid : true where the target or a weight is bad, and the loss is NaN
    """

    def __init__(
        self, backend: Backend, sound: Array, ignored: Array | None, weights: Sequence[Array | None]
    ) -> None:
        self._backend = backend
        for weight in weights:
            if weight is not None:
                sound = sound & (weight >= 0) & (weight < math.inf)
                zero = backend.xp.equal(weight, 0.0)
                ignored = zero if ignored is None else ignored | zero
        self.counts = sound if ignored is None else sound & ~ignored
        self.invalid = ~sound if ignored is None else ~(sound | ignored)

    def settled(self, losses: Array) -> Array:
        xp = self._backend.xp
        return xp.where(self.invalid, math.nan, xp.where(self.counts, losses, 0.0))

    def weights(self, weight: Array) -> Array:
        """`weight` in the rows that count, and 0 in the others."""
        return self._backend.xp.where(self.counts, weight, 0.0)

    def summed(self, losses: Array, sample_weight: Array | None, reduction: str) -> Array:
        """Settled losses, weighted, and added up unless `reduction` is "none"."""
        backend = self._backend
        if sample_weight is not None:
            losses = product(backend, losses, backend.xp.where(self.counts, sample_weight, 1.0))
        return losses if reduction == "none" else backend.sum_all(losses)


@op("reduction", plain_form="probabilities.target_mass")
def _target_mass(
    backend: Backend,
    probs: Array,
    mask: Array | None,
    class_weight: Array | None,
    scale: Array | None,
) -> Array:
    """Each row's class-weighted sum of probabilities; NaN if one is out of range."""
    mass = nan_if_bad(backend, masked_target(backend, probs, mask))
    return backend.sum(class_terms(backend, mass, class_weight, scale))


def class_terms(
    backend: Backend, probs: Array, class_weight: Array | None, scale: Array | None
) -> Array:
    """`probs`, times each class's weight, which is first multiplied by each row's `scale`."""
    if class_weight is None:
        return probs
    if scale is not None:
        # A large weight whose class has no target may overflow, and must stay out of the sum.
        scaled = product(backend, class_weight, scale)
        class_weight = backend.xp.where(backend.xp.isinf(scaled), 0.0, scaled)
    return product(backend, probs, class_weight)


class ClassArrays(NamedTuple):
    """What a loss over classes is given. It has `labels`, or else `probs`."""

    scores: Array
    mask: Array | None = None
    labels: Array | None = None
    probs: Array | None = None
    class_weight: Array | None = None
    sample_weight: Array | None = None


class ClassTargets(Counted):
    """The rows of a loss over classes.

    Attributes
    ----------
    index : each row's label, or 0 if it has no good one
    class_weight : NaN where it is bad
    scale : for a mean, a power of two by which each row's class weights stay in range
    mass : the class-weighted sum of each row's unsmoothed target, times `scale`
    """

    def __init__(
        self,
        backend: Backend,
        arrays: ClassArrays,
        *,
        ignore_index: int | None,
        reduction: str,
        smoothed: bool = False,
    ) -> None:
        xp, stop = backend.xp, backend.stop_gradient
        scores, mask, labels, probs, class_weight, sample_weight = arrays
        self._sample_weight, self._reduction = sample_weight, reduction
        self.index = self.class_weight = self.scale = self.mass = ignored = None
        if labels is not None:
            sound = backend.is_index(labels, scores)
            self.index = index = xp.where(sound, labels, 0)
            ignored = None if ignore_index is None else xp.equal(labels, ignore_index)
        if mask is not None:
            padding = ~backend.any(backend.broadcast_pair(mask, scores)[0])
            ignored = padding if ignored is None else ignored | padding
        if class_weight is not None:
            self.class_weight = nan_if_bad(backend, class_weight)
            if labels is not None:
                self.mass = xp.where(sound, backend.look_up(self.class_weight, index), 1.0)
            if reduction == "mean":
                used = self.class_weight
                if probs is not None and not smoothed:
                    used = xp.where(probs > 0, used, 0.0)
                peak = backend.max(stop(used)) if self.mass is None or smoothed else self.mass
                self.scale = rescaling(backend, stop(peak))
                self.mass = None if self.mass is None else self.mass * self.scale
        if probs is not None:
            weights = None if self.class_weight is None else stop(self.class_weight)
            self.mass = backend.apply(_target_mass, stop(probs), mask, weights, self.scale)
            sound = ~xp.isnan(self.mass)
        super().__init__(backend, sound, ignored, [self.mass, sample_weight])

    def reduced(self, losses: Array) -> Array:
        """The loss, from each row's. That holds its class weights, and is constant if infinite."""
        backend, losses = self._backend, self.settled(losses)
        if self._reduction != "mean":
            return self.summed(losses, self._sample_weight, self._reduction)
        weights = backend.cast(self.counts, backend.dtype_of(losses))
        if self._sample_weight is not None:
            weights = self.weights(self._sample_weight)
            weights = weights * rescaling(backend, backend.max_all(backend.stop_gradient(weights)))
        if self.scale is not None:
            weights = weights * _relative_units(backend, self.scale, self.counts)
        mass = None if self.mass is None else self.weights(backend.stop_gradient(self.mass))
        finite, limit = _split(backend, losses)
        return backend.sum_all(finite * _shares(backend, weights, mass, backend.sum_all)[0] + limit)


def mean_of_entries(
    backend: Backend, entries: Counted, losses: Array, sample_weight: Array | None
) -> Array:
    """The weighted mean of each row, then that of the rows, so that a kernel reads them once."""
    xp = backend.xp
    finite, limit = _split(backend, xp.expand_dims(losses, axis=0))
    weights, scale = xp.ones_like(finite), None
    if sample_weight is not None:
        weights = backend.broadcast_pair(entries.weights(sample_weight), finite)[0]
        scale = rescaling(backend, backend.max(backend.stop_gradient(weights)))
        weights = weights * scale
    shares, totals = _shares(backend, weights, None, backend.sum)
    if scale is not None:
        totals = totals * _relative_units(backend, scale, totals > 0)
    means = backend.sum(finite * shares) * _shares(backend, totals, None, backend.sum_all)[0]
    return backend.sum_all(means + backend.sum(limit))


def _split(backend: Backend, losses: Array) -> tuple[Array, Array]:
    """The finite losses and the infinite ones, which no weight changes, each 0 elsewhere."""
    xp, infinite = backend.xp, backend.xp.isinf(losses)
    return xp.where(infinite, 0.0, losses), xp.where(infinite, backend.stop_gradient(losses), 0.0)


def _relative_units(backend: Backend, scale: Array, counts: Array) -> Array:
    """What undoes each row's `scale`, as a share of the largest that counts."""
    units = backend.xp.where(counts, 1.0 / scale, 0.0)
    largest = backend.max_all(units)
    return units / backend.xp.where(largest > 0, largest, 1.0)


def _shares(
    backend: Backend, weights: Array, mass: Array | None, add_up: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Weights over their total, and that total, a constant. Dividing first keeps sums in range."""
    constant = backend.stop_gradient(weights)
    total = add_up(constant if mass is None else constant * mass)
    divisor = backend.xp.where(total >= SMALLEST_NORMAL[backend.dtype_of(total)], total, 1.0)
    return weights * (1.0 / divisor), total
