"""Classification losses. Each finds its rows' states, computes a loss a row, and reduces."""

import math
from typing import Literal

import numpy as np

from nanproof._calls.arguments import Call, check_axis, check_choice, check_integer, check_number
from nanproof._calls.checks import Fault, checked
from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS
from nanproof._core.op import Task
from nanproof._core.typing import Array, ArrayLike
from nanproof._formulas.categorical import Categorical
from nanproof._formulas.guards import gated_product, hold_infinite, product
from nanproof._functions import targets
from nanproof._functions.logarithms import softplus_excess
from nanproof._functions.targets import EXCLUDED, INVALID

Reduction = Literal["mean", "sum", "none"]
_REDUCTIONS = ("mean", "sum", "none")


@public
def cross_entropy(
    logits: ArrayLike,
    target: ArrayLike,
    axis: int = -1,
    *,
    where: ArrayLike = None,
    ignore_index: int | None = -100,
    class_weight: ArrayLike = None,
    sample_weight: ArrayLike = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Array:
    """Compute the cross-entropy of ``softmax(logits)`` against `target`.

    A row that is ignored or has weight 0 may hold anything, and gets gradient 0. A target on a
    class that is `-inf` or excluded costs `+inf`.

    Parameters
    ----------
    logits : array_like
    target : array_like
        Class indices, shaped like `logits` less `axis`, or probabilities, shaped like `logits`.
    axis : int
        The axis of classes.
    where : array_like of bool, optional
        Broadcasts to `logits`. A class where it is false is excluded.
    ignore_index : int or None
        Rows with this class index are excluded.
    class_weight : array_like, optional
        One weight a class.
    sample_weight : array_like, optional
        A scalar, or an array with the rank of the unreduced loss.
    label_smoothing : float
        The share of the target that is spread evenly over the row's live classes.
    reduction : {"mean", "sum", "none"}
        ``"mean"`` divides by the rows' total weight, and is 0 if that is.

    Raises
    ------
    ValueError
        For a label that is fractional or out of range, or a negative weight or probability.
        Compiled code makes that row's loss NaN instead; see `checks`.
    """
    smoothing = check_number("label_smoothing", label_smoothing, 0, 1)
    options = {"where": where, "class_weight": class_weight, "sample_weight": sample_weight}
    rows = _ClassRows("logits", logits, target, axis, ignore_index, reduction, options)
    arrays = [rows.scores, rows.mask, rows.column_states, rows.probs, rows.class_weight]
    arrays.append(rows.call.number(smoothing) if smoothing else None)
    return rows.loss(Task(_cross_entropy, rows.call.working, rows.axis, True), arrays)


@public
def nll_loss(
    log_probs: ArrayLike,
    target: ArrayLike,
    axis: int = -1,
    *,
    ignore_index: int | None = -100,
    class_weight: ArrayLike = None,
    sample_weight: ArrayLike = None,
    reduction: Reduction = "mean",
) -> Array:
    """Compute the negative log-likelihood of `target` under `log_probs`, taken as given.

    A log-probability whose target weight is 0 may hold anything, and gets gradient 0.

    Parameters
    ----------
    log_probs : array_like
    target, axis, ignore_index, class_weight, sample_weight, reduction
        As in `cross_entropy`.
    """
    options = {"where": None, "class_weight": class_weight, "sample_weight": sample_weight}
    rows = _ClassRows("log_probs", log_probs, target, axis, ignore_index, reduction, options)
    arrays = [rows.scores, rows.column_states, rows.probs, rows.class_weight]
    return rows.loss(Task(_nll_loss, rows.call.working, rows.axis, True), arrays)


@public
def sigmoid_cross_entropy(
    logits: ArrayLike,
    target: ArrayLike,
    *,
    sample_weight: ArrayLike = None,
    reduction: Reduction = "mean",
) -> Array:
    """Compute the binary cross-entropy of ``sigmoid(logits)`` against `target`, entry by entry.

    Parameters
    ----------
    logits : array_like
    target : array_like
        Probabilities in [0, 1]: a scalar, or an array with the rank of `logits`.
    sample_weight : array_like, optional
        A scalar, or an array with the rank of `logits`. An entry of weight 0 is excluded.
    reduction : {"mean", "sum", "none"}
        ``"mean"`` divides by the sum of the broadcast `sample_weight`, and is 0 if that is.
    """
    check_choice("reduction", reduction, _REDUCTIONS)
    call = Call({"logits": logits, "target": target}, sample_weight=sample_weight)
    b, x, probs = call.backend, call.floats("logits"), call.floats("target")
    targets.check_fits_loss("target", b.shape(probs), b.shape(x))
    weight = targets.checked_sample_weight(call, b.shape(x))
    probs, x = b.broadcast_pair(probs, x)
    losses, states = b.run(Task(_sigmoid_cross_entropy, call.working), [x, probs, weight])
    loss = b.run(Task(_reduce, call.working, options=(reduction,)), [losses, states, None, weight])

    def faults() -> list[Fault]:
        bad = ((probs < 0) | (probs > 1)) & b.xp.equal(states, INVALID)
        found = [Fault("target", "a probability must be in [0, 1]", bad, probs)]
        if weight is not None:
            found.append(targets.weight_fault(b, "sample_weight", weight))
        return found

    return b.finish(checked(b, loss, lambda: b.xp.isnan(loss), faults))


class _ClassRows:
    """The checked arguments of a loss over an axis of classes."""

    def __init__(
        self,
        name: str,
        scores: ArrayLike,
        target: ArrayLike,
        axis: int,
        ignore_index: int | None,
        reduction: str,
        options: dict[str, ArrayLike],
    ) -> None:
        check_choice("reduction", reduction, _REDUCTIONS)
        if ignore_index is not None:
            ignore_index = check_integer("ignore_index", ignore_index, -(2**31), 2**31 - 1)
        call = Call({name: scores}, target=target, **options)
        b, labels = call.backend, call.array("target")
        self.scores = call.floats(name)
        shape = b.shape(self.scores)
        self.axis = axis = check_axis(axis, shape)
        self._labels = self.probs = None
        if targets.holds_indices(name, shape, b.shape(labels), b.dtype_of(labels), axis):
            self._labels = self._without_class_axis(b, labels)
        else:
            call = Call({name: scores, "target": target}, **options)
            self.scores, self.probs = call.floats(name), call.floats("target")
            if shape is None or None in shape:
                # Fails when it runs if the sizes differ, where broadcasting would not.
                self.probs = b.reshape_like(self.probs, self.scores)
        self.call, self.mask = call, call.mask(shape)
        self._target, self._ignore_index, self._reduction = target, ignore_index, reduction
        self._classes = None if shape is None else shape[axis]
        self._given_class_weight = targets.checked_class_weight(call, self._classes)
        self._sample_weight = targets.checked_sample_weight(
            call, None if shape is None else targets.without(shape, axis)
        )
        self._find_states(b, call.working)

    def _without_class_axis(self, b: Backend, labels: Array) -> Array:
        shape, own = b.shape(self.scores), b.shape(labels)
        if shape is None or own is None:
            return b.reshape_like(labels, b.move_axis(self.scores, self.axis, -1)[..., 0])
        return b.xp.squeeze(labels, axis=self.axis) if len(own) == len(shape) else labels

    def _find_states(self, b: Backend, dtype: str) -> None:
        weights = self.class_weight = self._given_class_weight
        if weights is not None:
            weights = b.run(Task(targets.nan_if_bad, dtype), [weights])
            self.class_weight = b.xp.reshape(weights, (-1, *[1] * (-self.axis - 1)))
        states = self._mass = None
        if self._labels is None:
            arrays = [b.constant(self.probs), self.mask, self.class_weight]
            self._mass = b.run(Task(targets.target_mass, dtype, self.axis, True), arrays)
        else:
            classes = self._classes
            if classes is None:
                classes = b.length(b.move_axis(self.scores, self.axis, -1))
                classes = b.cast(classes, b.index_dtype())
            exact = "float64" if b.dtype_of(self._labels) == "float64" else "float32"
            task = Task(targets.label_states, exact, options=(classes, self._ignore_index))
            states = b.run(task, [self._labels])
            if weights is not None:
                self._mass = b.run(Task(targets.label_mass, dtype), [states, weights])
        self._label_states = states
        if self._mass is not None or self._sample_weight is not None:
            task = Task(targets.weighted_states, dtype)
            states = b.run(task, [states, self._mass, self._sample_weight])
        self._states = states
        self.column_states = b.xp.expand_dims(states, axis=self.axis)

    def loss(self, task: Task, arrays: list[Array | None]) -> Array:
        """Run the task that gives each row's loss, reduce, and check."""
        b = self.call.backend
        parts = [b.run(task, arrays), self._states, self._mass, self._sample_weight]
        loss = b.run(Task(_reduce, task.dtype, options=(self._reduction,)), parts)

        def symptom() -> Array:
            if self.class_weight is None:
                return b.xp.isnan(loss)
            return b.xp.any(b.xp.isnan(loss)) | b.xp.any(b.xp.isnan(self.class_weight))

        return b.finish(checked(b, loss, symptom, self._faults))

    def _faults(self) -> list[Fault]:
        b, xp = self.call.backend, self.call.backend.xp
        invalid, found = xp.equal(self._states, INVALID), []
        if self._given_class_weight is not None:
            found.append(targets.weight_fault(b, "class_weight", self._given_class_weight))
        if self._sample_weight is not None:
            found.append(targets.weight_fault(b, "sample_weight", self._sample_weight, invalid))
        if self._labels is None:
            probs = targets.masked_target(b, self.probs, self.mask)
            counts = xp.expand_dims(invalid, axis=self.axis)
            return [*found, targets.weight_fault(b, "target", probs, counts)]
        cause = "a class index must be a whole number"
        if isinstance(self._classes, int):
            cause += f" in [0, {self._classes})"
        if self._ignore_index is not None:
            cause += f", or ignore_index ({self._ignore_index})"
        shown = self._labels
        if isinstance(self._target, np.ndarray) and b.dtype_of(shown) not in FLOATS:
            shown = self._target.reshape(b.shape(shown))  # JAX may have narrowed them
        bad = invalid & xp.equal(self._label_states, INVALID)
        return [*found, Fault("target", cause, bad, shown)]


def _settled(b: Backend, states: Array, losses: Array) -> Array:
    xp = b.xp
    return xp.where(xp.equal(states, INVALID), math.nan, xp.where(states < 0, 0.0, losses))


def _class_weighted(b: Backend, losses: Array, states: Array, class_weight: Array | None) -> Array:
    if class_weight is None:
        return losses
    return product(b, losses, targets.label_mass(b, states, b.xp.reshape(class_weight, (-1,))))


def _expected_surprise(b: Backend, log_probs: Array, weights: Array) -> Array:
    return 0.0 - b.sum(gated_product(b, log_probs, weights))


def _class_terms(b: Backend, probs: Array, counts: Array, class_weight: Array | None) -> Array:
    weights = b.xp.where(counts, probs, 0.0)
    return weights if class_weight is None else product(b, weights, class_weight)


def _cross_entropy(
    b: Backend,
    logits: Array,
    mask: Array | None,
    states: Array,
    probs: Array | None,
    class_weight: Array | None,
    smoothing: Array | None,
) -> Array:
    xp, counts = b.xp, states >= 0
    rows = Categorical(b, logits, counts if mask is None else mask & counts)
    log_probs = None if probs is None and smoothing is None else rows.log_probs()
    if probs is None:
        losses = _class_weighted(
            b, rows.surprise_at(xp.where(counts, states, 0)), states, class_weight
        )
    else:
        weights = _class_terms(b, targets.masked_target(b, probs, mask), counts, class_weight)
        losses = _expected_surprise(b, log_probs, weights)
    if smoothing is not None:
        live = b.cast(~rows.dead, b.dtype_of(logits))
        share = live / xp.where(rows.empty, 1.0, b.sum(live))
        spread = _expected_surprise(b, log_probs, _class_terms(b, share, counts, class_weight))
        infinite = xp.isinf(losses)
        smoothed = (1.0 - smoothing) * xp.where(infinite, 0.0, losses) + smoothing * spread
        losses = xp.where(infinite, losses, smoothed)
    return _settled(b, states, hold_infinite(b, losses))


def _nll_loss(
    b: Backend, log_probs: Array, states: Array, probs: Array | None, class_weight: Array | None
) -> Array:
    xp, counts = b.xp, states >= 0
    if probs is None:
        picked = xp.where(counts, b.pick(log_probs, xp.where(counts, states, 0)), 0.0)
        losses = _class_weighted(b, 0.0 - picked, states, class_weight)
    else:
        losses = _expected_surprise(b, log_probs, _class_terms(b, probs, counts, class_weight))
    return _settled(b, states, hold_infinite(b, losses))


def _sigmoid_cross_entropy(
    b: Backend, logits: Array, probs: Array, sample_weight: Array | None
) -> tuple[Array, Array]:
    xp = b.xp
    states = xp.zeros_like(probs, dtype=getattr(xp, b.index_dtype()))
    states = xp.where((probs >= 0) & (probs <= 1), states, INVALID)
    states = targets.weighted_states(b, states, None, sample_weight)
    x, t = xp.where(states >= 0, logits, 0.0), xp.where(states >= 0, probs, 0.0)
    linear = gated_product(b, x, xp.where(x > 0, 1.0 - t, -t))
    return _settled(b, states, hold_infinite(b, linear + softplus_excess(b, x))), states


def _reduce(
    b: Backend,
    losses: Array,
    states: Array,
    mass: Array | None,
    sample_weight: Array | None,
    reduction: str,
) -> Array:
    xp, counts = b.xp, states > EXCLUDED
    if sample_weight is not None:
        losses = product(b, losses, xp.where(counts, sample_weight, 1.0))
    if reduction == "none":
        return losses
    if reduction == "mean":
        weights = b.cast(counts, b.dtype_of(losses))
        for factor in (mass, sample_weight):
            if factor is not None:
                weights = weights * xp.where(counts, b.constant(factor), 0.0)
        total = xp.sum(weights)
        # Dividing first keeps the sum in range.
        losses = b.divide(losses, xp.where(total > 0, total, 1.0))
    return xp.sum(losses)
