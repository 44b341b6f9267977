"""Check a loss's targets and weights, and decide which rows count."""

import math
from typing import Any

from nanproof._calls.arguments import Call, check_broadcasts_to, same_shape
from nanproof._calls.checks import Fault
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS
from nanproof._core.typing import Array, Shape

# A row's *state* is its class index (0 if its target holds probabilities), or one of these.
EXCLUDED, INVALID = -1, -2

BAD_WEIGHT = "it must be finite and at least 0"


def holds_indices(
    name: str, shape: Shape | None, target: Shape | None, dtype: str, axis: int
) -> bool:
    """Whether a target of this shape holds class indices, rather than probabilities."""
    if shape is None or target is None:
        return dtype not in FLOATS
    if not shape:
        raise ValueError(f"`{name}` is 0-d; it needs an axis of classes.")
    as_indices = _fits_as_indices(shape, target, axis)
    if same_shape(target, shape) and not (as_indices and shape[axis] is None):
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


def without(shape: Shape, axis: int) -> Shape:
    index = axis + len(shape)
    return (*shape[:index], *shape[index + 1 :])


def _fits_as_indices(shape: Shape, target: Shape, axis: int) -> bool:
    if len(target) == len(shape) and target[axis] == 1:
        target = without(target, axis)
    return same_shape(target, without(shape, axis))


def checked_sample_weight(call: Call, loss_shape: Shape | None) -> Array | None:
    weight = call.optional_floats("sample_weight")
    if weight is not None:
        check_fits_loss("sample_weight", call.backend.shape(weight), loss_shape)
    return weight


def check_fits_loss(name: str, own: Shape | None, loss_shape: Shape | None) -> None:
    """A lower rank is refused, since it is as often meant for the first axes as for the last."""
    if own and loss_shape is not None and len(own) != len(loss_shape):
        raise ValueError(
            f"`{name}` has shape {own}; it must be a scalar, or have the rank of the unreduced "
            f"loss, whose shape is {loss_shape}. Add or drop axes of size 1 to say what you mean."
        )
    check_broadcasts_to(name, own, loss_shape)


def checked_class_weight(call: Call, classes: int | None) -> Array | None:
    weight = call.optional_floats("class_weight")
    own = None if weight is None else call.backend.shape(weight)
    if own is not None and not same_shape(own, (classes,)):
        raise ValueError(
            f"`class_weight` has shape {own}; it needs one weight a class, shape ({classes},)."
        )
    return weight


def is_bad_weight(weight: Array) -> Array:
    return (weight < 0) | (weight >= math.inf)


def nan_if_bad(b: Backend, weight: Array) -> Array:
    return b.xp.where(is_bad_weight(weight), math.nan, weight)


def label_states(b: Backend, labels: Array, classes: Any, ignore_index: int | None) -> Array:
    xp, dtype = b.xp, b.dtype_of(labels)
    if dtype in FLOATS:
        labels = b.constant(labels)
        whole = xp.equal(xp.floor(labels), labels) & (xp.abs(labels) < 2.0**31)
        index = b.cast(xp.where(whole, labels, 0.0), b.index_dtype())
    else:
        whole, index = None, b.cast(labels, b.index_dtype())
    states = xp.where((index >= 0) & xp.less(index, classes), index, INVALID)
    # A huge unsigned label wraps around in the cast, and must not pass for a negative one.
    if ignore_index is not None and (ignore_index >= 0 or not dtype.startswith("uint")):
        states = xp.where(xp.equal(index, ignore_index), EXCLUDED, states)
    return states if whole is None else xp.where(whole, states, INVALID)


def label_mass(b: Backend, states: Array, class_weight: Array) -> Array:
    """The weight of each row's class, and 1 for a row that has none."""
    xp = b.xp
    padded = xp.concat([xp.ones_like(b.sum(class_weight)), class_weight], axis=0)
    index = xp.reshape(xp.where(states < 0, 0, states + 1), (-1,))
    return b.reshape_like(xp.take(padded, index, axis=0), states)


def masked_target(b: Backend, target: Array, mask: Array | None) -> Array:
    return target if mask is None else b.xp.where(mask | (target > 0), target, 0.0)


def target_mass(b: Backend, target: Array, mask: Array | None, class_weight: Array | None) -> Array:
    """Each row's class-weighted sum of probabilities; NaN if one is out of range."""
    mass = nan_if_bad(b, masked_target(b, target, mask))
    return b.sum(mass if class_weight is None else mass * class_weight)


def weighted_states(
    b: Backend, states: Array | None, mass: Array | None, sample_weight: Array | None
) -> Array:
    """Exclude the rows of weight 0, and mark those whose weight is bad."""
    xp = b.xp
    if states is None:
        states = xp.zeros_like(mass, dtype=getattr(xp, b.index_dtype()))
    weights = [w for w in (mass, sample_weight) if w is not None]
    for weight in weights:
        states = xp.where((states >= 0) & xp.isnan(nan_if_bad(b, weight)), INVALID, states)
    for weight in weights:
        states = xp.where(xp.equal(weight, 0.0), EXCLUDED, states)
    return states


def weight_fault(b: Backend, name: str, weight: Array, counts: Array | None = None) -> Fault:
    """Bad entries of `weight`, among those where `counts` is true."""
    bad = is_bad_weight(weight)
    if counts is not None:
        bad, weight = b.broadcast_pair(bad & counts, weight)
    return Fault(name, BAD_WEIGHT, bad, weight)
