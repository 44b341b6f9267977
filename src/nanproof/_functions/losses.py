"""Losses over an axis of classes. Each op takes the labels and weights, and reduces too."""

import math
from typing import Any, NamedTuple

from nanproof._calls.class_loss import ClassLoss
from nanproof._calls.repeats import repeatable_loss
from nanproof._calls.targets import Reduction
from nanproof._core.backend import Backend
from nanproof._core.op import op
from nanproof._core.typing import Array, ArrayLike, ArrayT, Input
from nanproof._formulas import closed_forms, lean_forms
from nanproof._formulas.categorical import Categorical
from nanproof._formulas.focus import focused
from nanproof._formulas.guards import gated_product, nan_if_bad, product, stop_at_infinity
from nanproof._formulas.weighting import ClassArrays, ClassTargets, class_terms, masked_target
from nanproof._functions.logarithms import _log1mexp
from nanproof._functions.softmax import _strict_log_softmax


@repeatable_loss
def cross_entropy(
    logits: Input[ArrayT],
    target: ArrayLike,
    axis: int = -1,
    *,
    where: ArrayLike = None,
    ignore_index: int | None = -100,
    class_weight: ArrayLike = None,
    sample_weight: ArrayLike = None,
    label_smoothing: ArrayLike = 0.0,
    temperature: ArrayLike = 1.0,
    focal_gamma: ArrayLike = 0.0,
    reduction: Reduction = "mean",
) -> ArrayT:
    """Compute ``-sum(class_weight * target * log_softmax(logits))`` for each row, and reduce.

    A row that is ignored, has weight 0 or has every class excluded may hold anything, and gets
    gradient 0. In any other, a target on a class that is `-inf` or excluded costs `+inf`, with
    gradient 0. A logit of `+inf` is an overflow, and makes its row's loss and gradient NaN.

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
    label_smoothing : number or 0-d array
        The share of the target that is spread evenly over the row's live classes.
    temperature : number or array_like
        Divides the logits, in float32 at least. An array has their rank, and size 1 along `axis`.
    focal_gamma : number or 0-d array
        At least 0. Each class's term is multiplied by ``(1 - its probability) ** focal_gamma``.
    reduction : {"mean", "sum", "none"}
        ``"mean"`` divides by the rows' total weight, and is 0 if that is.

    Returns
    -------
    array
        A scalar, or unreduced, of the shape of `logits` less `axis`. It has the wider dtype of
        `logits` and any probabilities, or float32 for halves.

    Raises
    ------
    ValueError
        For a label that is fractional or out of range, or a negative weight or probability.
        Compiled code makes that row's loss NaN instead; see `checks`.

    References
    ----------
    Lin, Goyal, Girshick, He and Dollár, "Focal loss for dense object detection", ICCV 2017.

    Examples
    --------
    >>> logits = [[0.0, 0.0, -np.inf], [np.nan, np.nan, np.nan]]  # the second row is padding
    >>> print(nf.cross_entropy(logits, [1, -100]).round(4))
    0.6931
    """
    loss: ArrayT = ClassLoss(
        {"logits": logits, "target": target},
        axis,
        ignore_index=ignore_index,
        reduction=reduction,
        where=where,
        class_weight=class_weight,
        sample_weight=sample_weight,
        temperature=temperature,
        label_smoothing=label_smoothing,
        focal_gamma=focal_gamma,
    ).run(_cross_entropy)
    return loss


@op("reduction", composite=True)
def _cross_entropy(backend: Backend, *arguments: Any) -> Array:
    *fields, temperature, smoothing, gamma, ignore_index, reduction = arguments
    arrays, smoothed = ClassArrays(*fields), smoothing is not None
    rows = ClassTargets(
        backend, arrays, ignore_index=ignore_index, reduction=reduction, smoothed=smoothed
    )
    if temperature is not None:
        temperature = backend.xp.where(rows.counts, temperature, 1.0)
    scored = arrays.scores, arrays.mask, temperature, rows.index, rows.counts
    if arrays.probs is None and not smoothed:
        losses = backend.apply(_nll_of_class, *scored)
        if gamma is not None:
            losses = focused(backend, losses, backend.apply(_log1mexp, -losses), gamma)
        return rows.reduced(_class_weighted(backend, losses, rows.mass))
    mixture = _Mixture(
        *scored,
        probs=arrays.probs,
        smoothing=smoothing,
        gamma=gamma,
        class_weight=rows.class_weight,
        scale=rows.scale,
        mass=rows.mass,
    )
    return rows.reduced(backend.apply(_nll_of_mixture, *mixture))


@op(
    "reduction",
    closed_form=closed_forms.nll_of_class,
    lean_form=lean_forms.NllOfClass,
    plain_form="logits.nll_of_class",
)
def _nll_of_class(
    backend: Backend,
    logits: Array,
    mask: Array | None,
    temperature: Array | None,
    index: Array,
    counts: Array,
) -> Array:
    kept = counts if mask is None else mask & counts
    rows = Categorical(backend, logits, kept, temperature)
    return rows.nan_if_overflowed(rows.nll_at(index))


class _Mixture(NamedTuple):
    """The arrays of `_nll_of_class`, then a target that is spread by `probs` or by `smoothing`."""

    logits: Array
    mask: Array | None
    temperature: Array | None
    label: Array | None
    counts: Array
    probs: Array | None
    smoothing: Array | None
    gamma: Array | None
    class_weight: Array | None
    scale: Array | None
    mass: Array | None


@op("reduction")
def _nll_of_mixture(backend: Backend, *arrays: Any) -> Array:
    xp, given = backend.xp, _Mixture(*arrays)

    def expected_under(probs: Array) -> Array:
        weights = given.class_weight, given.scale
        return backend.apply(_expected_nll, log_probs, probs, given.counts, *weights)

    # Masked here, so that a NaN shows in every class of its row.
    kept = given.logits if given.mask is None else xp.where(given.mask, given.logits, -math.inf)
    log_probs = backend.apply(_strict_log_softmax, kept, given.counts, given.temperature)
    if given.gamma is not None:
        log_probs = focused(backend, log_probs, backend.apply(_log1mexp, log_probs), given.gamma)
    if given.label is not None:
        losses = _class_weighted(backend, 0.0 - backend.pick(log_probs, given.label), given.mass)
    else:
        assert given.probs is not None
        losses = expected_under(masked_target(backend, given.probs, given.mask))
    if given.smoothing is None:
        return losses
    live = backend.cast(log_probs > -math.inf, backend.dtype_of(given.logits))
    classes = backend.sum(live)
    spread = expected_under(live * (1.0 / xp.where(classes > 0, classes, 1.0)))
    smoothing = xp.where(given.smoothing > 1, math.nan, nan_if_bad(backend, given.smoothing))
    infinite = xp.isinf(losses)
    smoothed = (1.0 - smoothing) * xp.where(infinite, 0.0, losses)
    smoothed = smoothed + gated_product(backend, spread, smoothing)
    return stop_at_infinity(backend, xp.where(infinite, losses, smoothed))


def _class_weighted(backend: Backend, losses: Array, mass: Array | None) -> Array:
    if mass is None:
        return stop_at_infinity(backend, losses)
    return product(backend, losses, mass)


@op("reduction", plain_form="probabilities.expected_nll")
def _expected_nll(
    backend: Backend,
    log_probs: Array,
    probs: Array,
    counts: Array,
    class_weight: Array | None,
    scale: Array | None,
) -> Array:
    weights = class_terms(backend, backend.xp.where(counts, probs, 0.0), class_weight, scale)
    return stop_at_infinity(backend, 0.0 - backend.sum(gated_product(backend, log_probs, weights)))


@repeatable_loss
def log_prob(
    logits: Input[ArrayT],
    index: ArrayLike,
    axis: int = -1,
    *,
    where: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    ignore_index: int | None = -100,
) -> ArrayT:
    """Compute ``log_softmax(logits / temperature)`` at one class of each row, and not the others.

    A row that is ignored or has every class excluded may hold anything, and gives 0. In any other,
    a class that is `-inf` or excluded gives `-inf`. Both get gradient 0. A logit of `+inf` is an
    overflow, and makes its row's result and gradient NaN.

    Parameters
    ----------
    logits : array_like
    index : array_like
        Class indices, shaped like `logits` less `axis`, or with size 1 along it.
    axis : int
        The axis of classes.
    where : array_like of bool, optional
        Broadcasts to `logits`. A class where it is false is excluded.
    temperature : number or array_like
        Divides the logits, in float32 at least. An array has their rank, and size 1 along `axis`.
    ignore_index : int or None
        Rows with this class index are excluded.

    Returns
    -------
    array
        Of the shape of `logits` less `axis`, and its dtype, or float32 for a half.

    Raises
    ------
    ValueError
        For an index that is fractional or out of range. Compiled code gives NaN for that row
        instead; see `checks`.

    Examples
    --------
    >>> nf.log_prob([[0.0, 0.0, -np.inf], [np.nan, np.nan, np.nan]], [1, -100]).round(4)
    array([-0.6931,  0.    ])
    """
    result: ArrayT = ClassLoss(
        {"logits": logits, "index": index},
        axis,
        ignore_index=ignore_index,
        reduction="none",
        takes_probabilities=False,
        where=where,
        temperature=temperature,
    ).run(_log_prob)
    return result


@op("reduction", composite=True)
def _log_prob(backend: Backend, *arguments: Any) -> Array:
    *arrays, ignore_index, reduction = arguments
    return 0.0 - backend.apply(_cross_entropy, *arrays, None, None, ignore_index, reduction)


@repeatable_loss
def nll_loss(
    log_probs: Input[ArrayT],
    target: ArrayLike,
    axis: int = -1,
    *,
    ignore_index: int | None = -100,
    class_weight: ArrayLike = None,
    sample_weight: ArrayLike = None,
    reduction: Reduction = "mean",
) -> ArrayT:
    """Compute ``-sum(class_weight * target * log_probs)`` for each row, and reduce.

    A log-probability whose target weight is 0 may hold anything, and gets gradient 0.

    Parameters
    ----------
    log_probs : array_like
        Taken as given, not renormalised.
    target : array_like
        Class indices, shaped like `log_probs` less `axis`, or probabilities, shaped like it.
    axis, ignore_index, class_weight, sample_weight, reduction
        The axis of classes, the label of rows to exclude, one weight a class, one weight a row,
        and "mean", "sum" or "none". `cross_entropy` gives the details, and the errors.

    Returns
    -------
    array
        A scalar, or unreduced, of the shape of `log_probs` less `axis`. It has the wider dtype of
        `log_probs` and any probabilities, or float32 for halves.

    Examples
    --------
    >>> print(nf.nll_loss([[-np.inf, -0.5], [-2.5, np.nan]], [[0.0, 1.0], [1.0, 0.0]]))
    1.5
    """
    loss: ArrayT = ClassLoss(
        {"log_probs": log_probs, "target": target},
        axis,
        ignore_index=ignore_index,
        reduction=reduction,
        class_weight=class_weight,
        sample_weight=sample_weight,
    ).run(_nll_loss)
    return loss


@op("reduction", composite=True)
def _nll_loss(backend: Backend, *arguments: Any) -> Array:
    *fields, ignore_index, reduction = arguments
    arrays = ClassArrays(*fields)
    rows = ClassTargets(backend, arrays, ignore_index=ignore_index, reduction=reduction)
    log_probs, probs = arrays.scores, arrays.probs
    if rows.index is not None:
        picked = backend.xp.where(rows.counts, backend.pick(log_probs, rows.index), 0.0)
        return rows.reduced(_class_weighted(backend, 0.0 - picked, rows.mass))
    weights = rows.class_weight, rows.scale
    return rows.reduced(backend.apply(_expected_nll, log_probs, probs, rows.counts, *weights))
