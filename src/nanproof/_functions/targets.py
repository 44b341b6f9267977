"""Check a loss's targets and weights: their shapes before it runs, and their values after."""

import math
from typing import Literal, TypeAlias

from nanproof._backends.numpy.backend import NUMPY
from nanproof._calls import late_shapes
from nanproof._calls.arguments import (
    Arguments,
    check_axis,
    check_broadcasts_to,
    check_choice,
    check_real,
    check_static,
    plain_operands,
    plain_options,
    same_shape,
    same_size,
)
from nanproof._calls.checks import Fault, checked
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS, working
from nanproof._core.host import host_array
from nanproof._core.op import Op, Task, op
from nanproof._core.typing import Array, ArrayLike, Shape
from nanproof._formulas.guards import is_bad_weight
from nanproof._formulas.weighting import ClassTargets, masked_target

Reduction: TypeAlias = Literal["mean", "sum", "none"]
REDUCTIONS = ("mean", "sum", "none")


def holds_indices(
    name: str, shape: Shape | None, target: Shape | None, dtype: str, axis: int
) -> bool:
    """Whether a target of this shape holds class indices, rather than probabilities."""
    if shape is None or target is None:
        return dtype not in FLOATS
    if not shape:
        raise ValueError(f"`{name}` is 0-d; it needs an axis of classes.")
    as_indices = _fits_as_indices(shape, target, axis)
    if same_shape(target, shape) and not (as_indices and (target[axis], shape[axis]) == (1, None)):
        return False
    if as_indices:
        return True
    others = [i for i in range(len(shape)) if _fits_as_indices(shape, target, i - len(shape))]
    hint = " or ".join(f"axis={i}" for i in others)
    raise ValueError(
        f"`target` has shape {target}, which does not fit `{name}` of shape {shape} with "
        f"classes on axis {axis + len(shape)}: class indices need shape {without(shape, axis)}, "
        f"and probabilities {shape}." + (f" It fits another `axis`: pass {hint}." if hint else "")
    )


def _may_be_either(shape: Shape | None, target: Shape | None, axis: int) -> bool:
    """Whether a graph learns only when it runs if the target is a column or a whole row."""
    if not shape or target is None or len(target) != len(shape):
        return False
    return (target[axis], shape[axis]) == (1, None) or (target[axis] is None and shape[axis] != 1)


def _check_index(name: str, shape: Shape | None, index: Shape | None, axis: int) -> None:
    if shape == ():
        raise ValueError(f"`{name}` is 0-d; it needs an axis of classes.")
    if shape is not None and index is not None and not _fits_as_indices(shape, index, axis):
        raise ValueError(
            f"`index` has shape {index}, which does not fit `{name}` of shape {shape} with classes "
            f"on axis {axis + len(shape)}: it needs one class a row, shape {without(shape, axis)}."
        )


def without(shape: Shape, axis: int) -> Shape:
    index = axis + len(shape)
    return (*shape[:index], *shape[index + 1 :])


def _fits_as_indices(shape: Shape, target: Shape, axis: int) -> bool:
    if len(target) == len(shape) and same_size(target[axis], 1):
        target = without(target, axis)
    return same_shape(target, without(shape, axis))


def checked_sample_weight(given: Arguments, loss_shape: Shape | None) -> Array | None:
    weight = given.optional_floats("sample_weight")
    if weight is not None:
        check_fits_loss("sample_weight", given.shape(weight), loss_shape)
    return weight


def check_fits_loss(name: str, own: Shape | None, loss_shape: Shape | None) -> None:
    """A lower rank is refused, since it is as often meant for the first axes as for the last."""
    if own and loss_shape is not None and len(own) != len(loss_shape):
        raise ValueError(
            f"`{name}` has shape {own}; it must be a scalar, or have the rank of the unreduced "
            f"loss, whose shape is {loss_shape}. Add or drop axes of size 1 to say what you mean."
        )
    check_broadcasts_to(name, own, loss_shape)


def checked_class_weight(given: Arguments, classes: int | None) -> Array | None:
    weight = given.optional_floats("class_weight")
    own = None if weight is None else given.backend.shape(weight)
    if own is not None and not same_shape(own, (classes,)):
        raise ValueError(
            f"`class_weight` has shape {own}; it needs one weight a class, shape ({classes},)."
        )
    return weight


def as_indices(backend: Backend, labels: Array, ignore_index: int | None) -> Array:
    """Labels as signed integers. One that is fractional or too large becomes a negative one."""
    dtype = backend.dtype_of(labels)
    if dtype in ("int32", "int64"):
        return labels
    xp, wide = backend.xp, backend.index_dtype()
    if dtype in FLOATS:
        labels = backend.cast(backend.stop_gradient(labels), working(dtype))
        whole = xp.equal(xp.floor(labels), labels) & (xp.abs(labels) < 2.0**31)
        index = backend.cast(xp.where(whole, labels, 0.0), wide)
    else:
        index = backend.cast(labels, wide)
        if not dtype.startswith("uint"):
            return index
        whole = index >= 0  # a huge one wraps around in the cast
    return xp.where(whole, index, -2 if ignore_index == -1 else -1)


def weight_fault(backend: Backend, name: str, weight: Array, among: Array | None = None) -> Fault:
    """Bad entries of `weight`, of those where `among` is true."""
    bad = is_bad_weight(weight)
    if among is not None:
        bad, among = backend.broadcast_pair(bad, among)
        bad, weight = backend.broadcast_pair(bad & among, weight)
    return Fault(name, "it must be finite and at least 0", bad, weight)


@op("other")
def _invalid_rows(backend: Backend, *arguments: ArrayLike) -> Array:
    *arrays, ignore_index = arguments
    return ClassTargets(backend, *arrays, ignore_index=ignore_index, reduction="none").invalid


class ClassRows:
    """The checked arguments of a loss over an axis of classes.

    `options` are the mask and the weights. The op takes the `settings` after those, in order. A
    target that is called `index` can hold only class indices.
    """

    def __init__(
        self,
        name: str,
        scores: ArrayLike,
        target: ArrayLike,
        axis: int,
        ignore_index: int | None,
        reduction: str,
        options: dict[str, ArrayLike],
        settings: dict[str, ArrayLike],
        target_name: str = "target",
    ) -> None:
        check_choice("reduction", reduction, REDUCTIONS)
        if ignore_index is not None:
            ignore_index = check_static("ignore_index", ignore_index, -(2**31), 2**31 - 1)
        self._target, self._ignore_index, self._reduction = target, ignore_index, reduction
        self._target_name = target_name
        self._probs: Array = None
        self._on_host: Array = None
        self._mask = self._class_weight = self._sample_weight = None
        # The commonest call needs few checks, and on small arrays they are most of its cost.
        no_options = options["where"] is options["class_weight"] is options["sample_weight"] is None
        plain = no_options and type(axis) is int and axis == -1 and plain_operands([scores])
        numbers = plain_options(settings)
        if plain and numbers is not None and plain[0].is_plain(target, "int64", scores.shape[:-1]):
            self._settings: list[ArrayLike] = numbers
            self._backend, self._dtype, self._axis = plain[0], working(plain[1]), -1
            self._scores, self._labels, self._classes = scores, target, scores.shape[-1]
        else:
            self._check(name, scores, axis, options | settings, list(settings))

    def _check(
        self,
        name: str,
        operand: ArrayLike,
        axis: int,
        options: dict[str, ArrayLike],
        settings: list[str],
    ) -> None:
        target, called = self._target, self._target_name
        given = Arguments({name: operand}, **{called: target}, **options)
        backend, scores = given.backend, given.floats(name)
        shape, (own, dtype) = backend.shape(scores), given.form(called)
        self._axis = axis = check_axis(axis, shape)
        self._labels = None
        if called == "index":
            _check_index(name, shape, own, axis)
        are_indices = called == "index" or holds_indices(name, shape, own, dtype, axis)
        may_be_either = called != "index" and _may_be_either(shape, own, axis)
        if may_be_either or not are_indices:
            given = Arguments({name: operand, "target": target}, **options)
            scores, are_indices = given.floats(name), False
        kinds = are_indices or may_be_either, not are_indices
        self._scores = given.checked_when_run(scores, late_shapes.of_class_loss, axis, *kinds)
        if may_be_either:
            self._probs = self._as_probabilities(given)
        elif not are_indices:
            self._probs = given.floats("target")
            if shape is None or None in shape:
                self._probs = backend.reshape_like(self._probs, self._scores)
        elif given.is_on_host(called):  # so that the device needs no float64
            self._on_host = host_array(called, target)
            check_real(called, dtype)
            indices = as_indices(NUMPY, self._on_host, self._ignore_index)
            labels = backend.from_host(called, indices, None, self._scores)
            self._labels = self._without_class_axis(backend, labels)
        else:
            self._labels = self._without_class_axis(backend, given.array(called))
        self._backend, self._dtype, self._mask = backend, given.working, given.mask(shape)
        self._classes = None if shape is None else shape[axis]
        self._class_weight = checked_class_weight(given, self._classes)
        if options["sample_weight"] is not None:
            rows = None if shape is None else without(shape, axis)
            self._sample_weight = checked_sample_weight(given, rows)
        self._settings = [given.option(key, shape, (axis,)) for key in settings]

    def _as_probabilities(self, given: Arguments) -> Array:
        """The target; or, if it turns out to be a column of labels, their one-hot rows."""
        backend, xp, axis = given.backend, given.backend.xp, self._axis
        scores, probs = (backend.to_last(x, axis) for x in (self._scores, given.floats("target")))
        column = backend.to_last(given.array("target"), axis)[..., :1]
        labels, dtype = as_indices(backend, column, self._ignore_index), backend.dtype_of(probs)
        rows = backend.cast(backend.one_at(labels, scores), dtype)
        rows = xp.where(backend.is_index(labels, scores), rows, math.nan)
        if self._ignore_index is not None:
            rows = xp.where(xp.equal(labels, self._ignore_index), 0.0, rows)
        is_column = xp.not_equal(backend.length(probs), backend.length(scores))
        return backend.move_axis(xp.where(is_column, rows, probs), -1, axis)

    def _without_class_axis(self, backend: Backend, labels: Array) -> Array:
        shape, own = backend.shape(self._scores), backend.shape(labels)
        if shape is None or own is None:
            first_class = backend.move_axis(self._scores, self._axis, -1)[..., 0]
            return backend.reshape_like(labels, first_class)
        return backend.xp.squeeze(labels, axis=self._axis) if len(own) == len(shape) else labels

    def _arrays(self) -> list[Array | None]:
        """The arrays as the ops take them: all broadcast to the scores."""
        backend, axis = self._backend, self._axis
        labels, by_class, by_row = self._labels, self._class_weight, self._sample_weight
        if labels is not None:
            labels = backend.with_axis(as_indices(backend, labels, self._ignore_index), axis)
        if by_class is not None and axis != -1:
            by_class = backend.xp.reshape(by_class, (-1, *[1] * (-axis - 1)))
        if by_row is not None and backend.shape(by_row) != ():
            by_row = backend.with_axis(by_row, axis)
        return [self._scores, self._mask, labels, self._probs, by_class, by_row]

    def loss(self, op: Op) -> Array:
        backend, scalar = self._backend, self._reduction != "none"
        options = self._ignore_index, self._reduction
        task = Task(op, self._dtype, self._axis, not scalar, options, scalar)
        loss = backend.run(task, [*self._arrays(), *self._settings])

        def symptom() -> bool | None:
            found = backend.has_nan(loss)
            if found is False and self._class_weight is not None:
                return backend.truth(backend.xp.any(is_bad_weight(self._class_weight)))
            return found

        return backend.finish(checked(backend, loss, symptom, self._faults))

    def _faults(self) -> list[Fault]:
        backend = self._backend
        found: list[Fault] = []
        task = Task(_invalid_rows, self._dtype, self._axis, True, (self._ignore_index,))
        invalid = backend.evaluate(task, self._arrays())
        if self._class_weight is not None:
            found.append(weight_fault(backend, "class_weight", self._class_weight))
        if self._sample_weight is not None:
            found.append(weight_fault(backend, "sample_weight", self._sample_weight, invalid))
        if self._labels is None:
            probs, mask = self._probs, self._mask
            if mask is not None:
                probs = masked_target(backend, *backend.broadcast_pair(probs, mask))
            among = backend.with_axis(invalid, self._axis)
            return [*found, weight_fault(backend, "target", probs, among)]
        cause = "a class index must be a whole number"
        if isinstance(self._classes, int):
            cause += f" in [0, {self._classes})"
        if self._ignore_index is not None:
            cause += f", or ignore_index ({self._ignore_index})"
        shown = self._labels
        if self._on_host is not None:  # show them as they were given
            shown = self._on_host
            if shown.ndim == len(backend.shape(self._scores) or ()):
                shown = shown.squeeze(self._axis)
        index = as_indices(backend, self._labels, self._ignore_index)
        has_class = backend.is_index(index, backend.to_last(self._scores, self._axis))
        return [*found, Fault(self._target_name, cause, invalid & ~has_class, shown)]
