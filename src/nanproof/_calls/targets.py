"""The rules for the shapes of a loss's targets and weights."""

from typing import Literal, TypeAlias

from nanproof._calls.arguments import (
    Arguments,
    check_broadcasts_to,
    same_shape,
    same_size,
)
from nanproof._calls.checks import Fault
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS
from nanproof._core.typing import Array, Shape
from nanproof._formulas.guards import is_bad_weight

Reduction: TypeAlias = Literal["mean", "sum", "none"]
REDUCTIONS = ("mean", "sum", "none")


def holds_indices(
    name: str, shape: Shape | None, target: Shape | None, dtype: str, axis: int
) -> bool:
    """Whether a target of this shape holds class indices, rather than probabilities."""
    _check_has_classes(name, shape)
    if shape is None or target is None:
        return dtype not in FLOATS
    fits = _fits_as_indices(shape, target, axis)
    if same_shape(target, shape) and not (fits and (target[axis], shape[axis]) == (1, None)):
        return False
    if fits:
        return True
    others = [i for i in range(len(shape)) if _fits_as_indices(shape, target, i - len(shape))]
    hint = " or ".join(f"axis={i}" for i in others)
    raise ValueError(
        f"`target` has shape {target}, which does not fit `{name}` of shape {shape} with "
        f"classes on axis {axis + len(shape)}: class indices need shape {without(shape, axis)}, "
        f"and probabilities {shape}." + (f" It fits another `axis`: pass {hint}." if hint else "")
    )


def may_be_either(shape: Shape | None, target: Shape | None, axis: int) -> bool:
    """Whether a graph learns only when it runs if the target is a column or a whole row."""
    if not shape or target is None or len(target) != len(shape):
        return False
    return (target[axis], shape[axis]) == (1, None) or (target[axis] is None and shape[axis] != 1)


def check_index(name: str, shape: Shape | None, index: Shape | None, axis: int) -> None:
    _check_has_classes(name, shape)
    if shape is not None and index is not None and not _fits_as_indices(shape, index, axis):
        raise ValueError(
            f"`index` has shape {index}, which does not fit `{name}` of shape {shape} with classes "
            f"on axis {axis + len(shape)}: it needs one class a row, shape {without(shape, axis)}."
        )


def _check_has_classes(name: str, shape: Shape | None) -> None:
    if shape == ():
        raise ValueError(f"`{name}` is 0-d; it needs an axis of classes.")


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


def weight_fault(backend: Backend, name: str, weight: Array, among: Array | None = None) -> Fault:
    """Bad entries of `weight`, of those where `among` is true."""
    bad = is_bad_weight(weight)
    if among is not None:
        bad, among = backend.broadcast_pair(bad, among)
        bad, weight = backend.broadcast_pair(bad & among, weight)
    return Fault(name, "it must be finite and at least 0", bad, weight)
