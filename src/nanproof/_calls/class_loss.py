"""The way from a loss over an axis of classes to its op, and the check of its values."""

import math

from nanproof._calls import late_shapes
from nanproof._calls.arguments import (
    Arguments,
    check_axis,
    check_choice,
    plain_operands,
    plain_options,
)
from nanproof._calls.checks import Fault, checked
from nanproof._calls.indices import ClassLabels, as_indices
from nanproof._calls.targets import (
    REDUCTIONS,
    check_index,
    checked_class_weight,
    checked_sample_weight,
    holds_indices,
    may_be_either,
    weight_fault,
    without,
)
from nanproof._core.backend import Backend
from nanproof._core.dtypes import working
from nanproof._core.op import Op, Task, op
from nanproof._core.typing import Array, ArrayLike, Tensor
from nanproof._formulas.guards import is_bad_weight
from nanproof._formulas.weighting import ClassArrays, ClassTargets, masked_target


@op("other")
def _invalid_rows(backend: Backend, *arguments: ArrayLike) -> Array:
    *arrays, ignore_index = arguments
    return ClassTargets(
        backend, ClassArrays(*arrays), ignore_index=ignore_index, reduction="none"
    ).invalid


class ClassLoss:
    """The checked arguments of one call. `operands` names the scores, and then the target.

    The op takes a `ClassArrays`' fields, the `settings` in their order, the `ignore_index` and the
    reduction.
    """

    def __init__(
        self,
        operands: dict[str, ArrayLike],
        axis: int,
        *,
        ignore_index: int | None,
        reduction: str,
        takes_probabilities: bool = True,
        where: ArrayLike = None,
        class_weight: ArrayLike = None,
        sample_weight: ArrayLike = None,
        **settings: ArrayLike,
    ) -> None:
        check_choice("reduction", reduction, REDUCTIONS)
        self._labels, self._reduction = ClassLabels(ignore_index), reduction
        (_, scores), (self._target_name, target) = operands.items()
        # The commonest call needs few checks, and on small arrays they are most of its cost.
        no_options = where is class_weight is sample_weight is None
        plain = no_options and type(axis) is int and axis == -1 and plain_operands([scores])
        numbers = plain_options(settings)
        if plain and numbers is not None and plain[0].is_plain(target, "int64", scores.shape[:-1]):
            self._settings: list[ArrayLike] = numbers
            self._backend, self._dtype, self._axis = plain[0], working(plain[1]), -1
            self._arrays, self._shown = ClassArrays(scores, labels=target), target
        else:
            options = {"where": where, "class_weight": class_weight, "sample_weight": sample_weight}
            given = self._read(operands, axis, options | settings, takes_probabilities)
            shape = given.shape(self._arrays.scores)
            self._settings = [given.option(key, shape, (self._axis,)) for key in settings]

    def _read(
        self,
        operands: dict[str, ArrayLike],
        axis: int,
        options: dict[str, ArrayLike],
        takes_probabilities: bool,
    ) -> Arguments:
        name, called = operands
        given = Arguments({name: operands[name]}, **{called: operands[called]}, **options)
        backend, scores = given.backend, given.floats(name)
        shape, (own, dtype) = backend.shape(scores), given.form(called)
        self._axis = axis = check_axis(axis, shape)
        if takes_probabilities:
            is_either = may_be_either(shape, own, axis)
            are_indices = holds_indices(name, shape, own, dtype, axis) and not is_either
        else:
            check_index(name, shape, own, axis)
            is_either, are_indices = False, True
        if not are_indices:  # probabilities have a say in the dtype
            given = Arguments(operands, **options)
            scores = given.floats(name)
        kinds = are_indices or is_either, not are_indices
        scores = given.checked_when_run(scores, late_shapes.of_class_loss, axis, *kinds)
        self._backend, self._dtype = backend, given.working

        labels = probs = None
        if are_indices:
            self._shown, labels = self._labels.read(given, called, scores)
            labels = self._without_class_axis(labels, scores)
        elif is_either:
            probs = self._as_probabilities(given, scores)
        else:
            probs = given.floats(called)
            probs = backend.reshape_like(probs, scores) if shape is None or None in shape else probs
        mask = given.mask(shape)
        by_class = checked_class_weight(given, None if shape is None else shape[axis])
        by_row = checked_sample_weight(given, without(shape, axis) if shape else None)
        self._arrays = ClassArrays(scores, mask, labels, probs, by_class, by_row)
        return given

    def _as_probabilities(self, given: Arguments, scores: Array) -> Array:
        """The target; or, if it turns out to be a column of labels, their one-hot rows."""
        backend, xp, axis = given.backend, given.backend.xp, self._axis
        scores, probs = (backend.to_last(x, axis) for x in (scores, given.floats("target")))
        column = backend.to_last(given.array("target"), axis)[..., :1]
        labels, dtype = as_indices(backend, column, self._labels.invalid), backend.dtype_of(probs)
        rows = backend.cast(backend.one_at(labels, scores), dtype)
        rows = xp.where(backend.is_index(labels, scores), rows, math.nan)
        if self._labels.ignored is not None:
            rows = xp.where(xp.equal(labels, self._labels.ignored), 0.0, rows)
        is_column = xp.not_equal(backend.length(probs), backend.length(scores))
        return backend.move_axis(xp.where(is_column, rows, probs), -1, axis)

    def _without_class_axis(self, labels: Array, scores: Array) -> Array:
        backend = self._backend
        shape, own = backend.shape(scores), backend.shape(labels)
        if shape is None or own is None:
            return backend.reshape_like(labels, backend.move_axis(scores, self._axis, -1)[..., 0])
        return backend.xp.squeeze(labels, axis=self._axis) if len(own) == len(shape) else labels

    def _broadcasting(self) -> ClassArrays:
        """The arrays as the ops take them: all broadcast to the scores."""
        backend, axis = self._backend, self._axis
        scores, mask, labels, probs, by_class, by_row = self._arrays
        if labels is not None:
            labels = backend.with_axis(labels, axis)
        if by_class is not None and axis != -1:
            by_class = backend.xp.reshape(by_class, (-1, *[1] * (-axis - 1)))
        if by_row is not None and backend.shape(by_row) != ():
            by_row = backend.with_axis(by_row, axis)
        return ClassArrays(scores, mask, labels, probs, by_class, by_row)

    def run(self, op: Op) -> Tensor:
        backend, scalar = self._backend, self._reduction != "none"
        options = self._labels.ignored, self._reduction
        task = Task(op, self._dtype, self._axis, not scalar, options, scalar)
        loss = backend.run(task, [*self._broadcasting(), *self._settings])

        def symptom() -> bool | None:
            found, by_class = backend.has_nan(loss), self._arrays.class_weight
            if found is False and by_class is not None:
                return backend.truth(backend.xp.any(is_bad_weight(by_class)))
            return found

        return backend.finish(checked(backend, loss, symptom, self._faults))

    def _faults(self) -> list[Fault]:
        backend, axis = self._backend, self._axis
        scores, mask, labels, probs, by_class, by_row = self._arrays
        found: list[Fault] = []
        task = Task(_invalid_rows, self._dtype, axis, True, (self._labels.ignored,))
        invalid = backend.evaluate(task, list(self._broadcasting()))
        if by_class is not None:
            found.append(weight_fault(backend, "class_weight", by_class))
        if by_row is not None:
            found.append(weight_fault(backend, "sample_weight", by_row, invalid))
        if labels is None:
            assert probs is not None
            if mask is not None:
                probs = masked_target(backend, *backend.broadcast_pair(probs, mask))
            among = backend.with_axis(invalid, axis)
            return [*found, weight_fault(backend, "target", probs, among)]
        shape, shown = backend.shape(scores), self._shown
        if shape is not None and shown.ndim == len(shape):
            shown = shown[(..., 0, *[slice(None)] * (-axis - 1))]
        has_class = backend.is_index(labels, backend.to_last(scores, axis))
        rule = self._labels.rule(None if shape is None else shape[axis])
        return [*found, Fault(self._target_name, rule, invalid & ~has_class, shown)]
