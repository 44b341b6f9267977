"""The losses, with torch's signatures and reductions.

Torch takes weights and soft targets of either sign, where nanproof's losses refuse negative ones.
So here they are factors, applied by `nf.multiply_no_nan`, for which a factor of 0 excludes. Targets
that are seen to be probabilities go straight to nanproof's loss, which is faster.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

import nanproof as nf
from nanproof._backends.torch import internals
from nanproof._backends.torch.backend import TORCH
from nanproof._calls.arguments import is_number
from nanproof._calls.checks import may_wait
from nanproof._calls.targets import REDUCTIONS, Reduction
from nanproof._functions.softmax import _strict_log_softmax
from nanproof.torch._coverage import (
    instead_of,
    is_seen_to_hold,
    laid_out_as,
    own_copy,
    require,
    require_broadcast,
    require_floats,
    require_tensors,
)
from nanproof.torch._dtypes import loss_dtype, result_dtype, widened
from nanproof.torch._softmax import along


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> Reduction:
    if size_average is not None or reduce is not None:
        reduction = internals.legacy_reduction(size_average, reduce)
    require(reduction in REDUCTIONS, "`reduction` is unknown")
    return reduction  # type: ignore[return-value]


def _reduced(losses: Tensor, reduction: Reduction, total_weight: Tensor | None = None) -> Tensor:
    losses = torch.where(losses.isinf(), losses.detach(), losses)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if total_weight is None:
        return (losses / max(losses.numel(), 1)).sum()
    return nf.divide_no_nan(losses, total_weight.detach()).sum()


def _are_probabilities(target: Tensor) -> Tensor:
    return (target.amin() >= 0) & (target.amax() <= 1)


def _are_positive(weight: Tensor) -> Tensor:
    return (weight.amin() > 0) & (weight.amax() < math.inf)


def _class_axis(input: Tensor, weight: Tensor | None) -> int:
    require_floats(input)
    require(input.ndim > 0, "the input has no classes")
    axis = 1 if input.ndim > 2 else -1
    if weight is not None:
        require_floats(weight)
        require(weight.shape == (input.shape[axis],), "`weight` is not one for each class")
    return axis


def _labels(
    input: Tensor, target: Tensor, axis: int, weight: Tensor | None, ignore_index: int
) -> Tensor:
    """Class indices, if torch would take them with this input and weight."""
    require_tensors(target)
    require(target.dtype in (torch.int64, torch.uint8), "the labels have another dtype")
    require(weight is None or loss_dtype(weight) == loss_dtype(input), "`weight` has another dtype")
    require(is_number(ignore_index) and abs(ignore_index) < 2**31, "`ignore_index` is no label")
    is_lone = input.ndim == 1 and target.shape == (1,)
    labels = (target[0] if is_lone else target).long()
    rows = input.shape[:1] + input.shape[2:] if input.ndim > 1 else ()
    require(labels.shape == rows, "the labels are not one for each row")
    if may_wait():
        sound = ((labels >= 0) & (labels < input.shape[axis]) | (labels == ignore_index)).all()
        if torch.compiler.is_compiling() or (type(sound) is Tensor and sound.is_cuda):
            internals.assert_async(sound, "A label is out of range.")  # with no wait, as in torch
        else:
            require(TORCH.truth(sound) is not False, "a label is out of range")
    return labels


def _weight_of_rows(weight: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """0 for an ignored row, and NaN for a label that is out of range, so that it counts."""
    classes = weight.shape[0]
    index = torch.where((labels >= 0) & (labels < classes), labels, classes)
    found = F.pad(widened(weight), (0, 1), value=math.nan).take(index)
    return torch.where(labels == ignore_index, 0.0, found)


def _against_labels(
    loss: Callable[..., Tensor],
    input: Tensor,
    labels: Tensor,
    axis: int,
    weight: Tensor | None,
    ignore_index: int,
    reduction: Reduction,
) -> Tensor:
    """`nf.cross_entropy` or `nf.nll_loss`, with class weights of either sign."""
    with nf.checks("off"):  # `_labels` has made torch's own check
        if weight is None:
            return loss(input, labels, axis, ignore_index=ignore_index, reduction=reduction)
        by_row = _weight_of_rows(weight, labels, ignore_index)
        counted = torch.where(by_row == 0, ignore_index, labels)
        losses = loss(input, counted, axis, ignore_index=ignore_index, reduction="none")
    return _reduced(nf.multiply_no_nan(losses, by_row), reduction, by_row.sum())


def _against_mixture(
    logits: Tensor, target: Tensor, axis: int, weight: Tensor | None, smoothing: float
) -> Tensor:
    """Each row's cross-entropy with a target over its classes, of any sign and total."""
    logits, target = widened(logits), widened(target)
    if smoothing:
        live = nf.log_softmax(logits.detach(), axis) != -math.inf
        even = nf.softmax(torch.zeros_like(logits), axis, where=live)
        target = (1 - smoothing) * target + smoothing * even
    if weight is not None:
        target = target * (weight if axis == -1 else weight.reshape(-1, *[1] * (logits.ndim - 2)))
    if is_seen_to_hold(_are_probabilities, target):
        return nf.cross_entropy(own_copy(logits), target.expand_as(logits), axis, reduction="none")
    # A row with no target may hold anything. If it is sound, its target has a slope, as in torch.
    kept = target.any(axis, keepdim=True) | (logits < math.inf).all(axis, keepdim=True)
    log_probs = along(_strict_log_softmax, torch.where(kept, logits, -math.inf), axis)
    return 0.0 - nf.multiply_no_nan(log_probs, target).sum(axis)


@instead_of(F.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`.

    An ignored row may hold anything, and a batch in which every row is ignored has loss 0.
    Smoothing is spread over the classes that are above `-inf`.
    """
    how, axis = _reduction(size_average, reduce, reduction), _class_axis(input, weight)
    require_tensors(target)
    require(0 <= label_smoothing <= 1, "`label_smoothing` is out of range")
    dtype, smoothing = loss_dtype(input), float(label_smoothing)
    if target.ndim == input.ndim and target.shape == input.shape:
        require_floats(target)
        require(ignore_index < 0, "probabilities have no index to ignore")
        for factor in (target,) if weight is None else (target, weight):
            dtype = torch.promote_types(dtype, loss_dtype(factor))
        return _reduced(_against_mixture(input, target, axis, weight, smoothing), how).to(dtype)

    labels, input = _labels(input, target, axis, weight, ignore_index), own_copy(input)
    smoothed = functools.partial(nf.cross_entropy, label_smoothing=smoothing)
    if weight is None or not smoothing:
        return _against_labels(smoothed, input, labels, axis, weight, ignore_index, how).to(dtype)
    # Unlike nanproof, torch smooths a row whose own class has weight 0. So the parts go apart.
    counts = labels != ignore_index
    logits = torch.where(counts.unsqueeze(axis), input, 0.0)
    spread = _against_mixture(logits, logits.new_zeros(()), axis, weight, smoothing)
    own = _against_labels(nf.cross_entropy, input, labels, axis, weight, ignore_index, "none")
    losses = nf.multiply_no_nan(own, 1 - smoothing) + torch.where(counts, spread, 0.0)
    return _reduced(losses, how, _weight_of_rows(weight, labels, ignore_index).sum()).to(dtype)


@instead_of(F.nll_loss)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`torch.nn.functional.nll_loss`. A batch in which every row is ignored has loss 0."""
    how, axis = _reduction(size_average, reduce, reduction), _class_axis(input, weight)
    labels = _labels(input, target, axis, weight, ignore_index)
    loss = _against_labels(nf.nll_loss, input, labels, axis, weight, ignore_index, how)
    return loss.to(loss_dtype(input))


@instead_of(F.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy_with_logits`.

    An infinite logit that agrees with its target costs 0. An entry of weight 0 may hold anything.
    """
    how = _reduction(size_average, reduce, reduction)
    require_floats(input, target)
    require(target.shape == input.shape, "the target has another shape")
    for factor in (weight, pos_weight):
        if factor is not None:
            require_tensors(factor)
            sizes = zip(factor.shape[::-1], input.shape[::-1], strict=False)
            fits = factor.ndim <= input.ndim and all(m == 1 or m == n for m, n in sizes)
            require(fits, "a weight does not broadcast to the input")
    if (
        weight is None
        and (pos_weight is None or is_seen_to_hold(_are_positive, pos_weight))
        and is_seen_to_hold(_are_probabilities, target)
    ):
        by_entry = None if pos_weight is None else pos_weight.expand_as(input)
        loss = nf.sigmoid_cross_entropy(input, target, pos_weight=by_entry, reduction=how)
        return laid_out_as(target, loss).to(loss_dtype(target))
    logits, yes = widened(input), widened(target)
    if weight is not None:
        logits, yes = torch.where(weight != 0, logits, 0.0), torch.where(weight != 0, yes, 0.0)
    no = 1 - yes
    if pos_weight is not None:
        yes = yes * pos_weight
    losses = nf.multiply_no_nan(nf.softplus(-logits), yes)
    losses = losses + nf.multiply_no_nan(nf.softplus(logits), no)
    if weight is not None:
        losses = nf.multiply_no_nan(losses, weight)
    return laid_out_as(target, _reduced(losses, how)).to(loss_dtype(target))


@instead_of(F.kl_div)
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`torch.nn.functional.kl_div`. A class of probability 0 adds nothing, and gets gradient 0."""
    by_batch = reduction == "batchmean"
    how = _reduction(size_average, reduce, "sum" if by_batch else reduction)
    require_floats(input, target)
    require_broadcast(input, target)
    dtype = result_dtype(input, target)
    if loss_dtype(input) != input.dtype:
        dtype = torch.promote_types(dtype, torch.float32)
    target = widened(target)
    probs, log_probs = (target.exp(), target) if log_target else (target, nf.xlogy(1.0, target))
    loss = _reduced(nf.multiply_no_nan(log_probs - widened(input), probs), how)
    return (loss / max(input.shape[0], 1) if by_batch and input.ndim else loss).to(dtype)
