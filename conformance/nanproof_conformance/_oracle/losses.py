"""Definitions of the losses, for one row or for a batch of rows."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

from . import tape
from .context import INF, NAN, NOUGHT, Context, Mask, Row, UnspecifiedError, kept
from .distributions import strict_log_probs
from .elementwise import log1mexp, log_sigmoid
from .tape import Number, Operand, Real, mp


class _Loss(NamedTuple):
    value: Number
    weight: Real


_EXCLUDED = _Loss(NOUGHT, 0)


def _number(operand: Operand | None) -> Number:
    return operand if isinstance(operand, Number) else Number(1 if operand is None else operand)


def _reduce(
    context: Context, row_loss: Callable[..., _Loss], batch: bool, reduction: str, **rows: Any
) -> Number | list[Number]:
    """Apply `row_loss` to a lone row, or to each row of a batch and reduce."""
    if not batch:
        return row_loss(**rows).value
    losses = [
        row_loss(**{name: row[i] if isinstance(row, list) else row for name, row in rows.items()})
        for i in range(len(rows["target"]))
    ]
    if reduction == "none":
        return [loss.value for loss in losses]
    divisor = mp.fsum(loss.weight for loss in losses) if reduction == "mean" else 1
    if divisor == 0:
        return context.by_convention("a mean over no rows")
    total = tape.add_up(loss.value for loss in losses if loss.value.is_finite) / divisor
    if limit := sum(loss.value.value for loss in losses if not loss.value.is_finite):
        # An infinite row is a constant, so the others keep their gradients.
        context.singular("an infinite loss")
        return Number(limit, [tape.Edge(total, tape.UNIT)])
    return total


def _weighted_sum(
    context: Context, weights: Mapping[int, Number], log_probs: Mapping[int, Number]
) -> Number:
    """Return `-sum(weights * log_probs)`. A class missing from `log_probs` is dead."""
    terms = {}
    limit = mp.mpf(0)
    for index, weight in weights.items():
        log_prob = log_probs.get(index, Number(-inf))
        if log_prob.is_finite:
            terms[index] = weight * log_prob
        elif weight.value != 0:
            limit -= log_prob.value
    return Number(limit) if limit != 0 else -context.total(terms)


def _focused(log_prob: Number, log_complement: Number, gamma: float) -> Number:
    """Return `log_prob * (1 - prob) ** gamma`."""
    if not (gamma and log_prob.is_finite):
        return log_prob
    return log_prob * tape.exp(log_complement * gamma) if log_complement.is_finite else NOUGHT


def _categorical(
    context: Context,
    normalise: Callable[[Mapping[int, Number], Any], Mapping[int, Number] | None],
    scores: Sequence[Any],
    target: Any,
    *,
    where: Any = None,
    ignore_index: int = -100,
    class_weight: Sequence[float] | None = None,
    sample_weight: Any = None,
    label_smoothing: float = 0.0,
    temperature: Any = 1.0,
    focal_gamma: float = 0.0,
    reduction: str = "mean",
) -> Number | list[Number]:
    def row_loss(
        scores: Row, target: Any, where: Mask, sample_weight: Operand | None, temperature: Any
    ) -> _Loss:
        scale = _number(sample_weight)
        per_class = class_weight or [1.0] * len(scores)
        if scale.value == 0:
            context.by_convention("a row of weight 0")
            return _EXCLUDED
        if where is not None and not any(where):
            context.by_convention("a row with every class excluded")
            return _EXCLUDED
        if isinstance(target, list):
            wanted = {
                index: prob
                for index, prob in enumerate(target)
                if where is None or where[index] or prob.value > 0
            }
        else:
            label = _number(target).value
            if label == ignore_index:
                return _EXCLUDED
            if label not in range(len(scores)):
                return _Loss(context.by_convention("a label out of range", NAN), 1)
            wanted = {int(label): Number(1)}
        mass = mp.fsum(p.value * per_class[i] * context.count(i) for i, p in wanted.items())
        if mass == 0:
            context.by_convention("a row of weight 0")
            return _EXCLUDED
        log_probs = normalise(kept(scores, where), temperature)
        if log_probs is None or mp.isnan(mass):
            return _Loss(NAN, mass * scale.value)
        if label_smoothing:
            live = sum(map(context.count, log_probs))
            if len(log_probs) < len(scores):
                context.by_convention("smoothing over the live classes alone")
            wanted = {index: prob * (1 - label_smoothing) for index, prob in wanted.items()}
            for index in log_probs:
                wanted[index] = wanted.get(index, NOUGHT) + mp.mpf(label_smoothing) / live
        weights = {index: prob * per_class[index] for index, prob in wanted.items()}
        lost = [i for i, p in log_probs.items() if p.is_finite and context.overflows(p)]
        if lost and (isinstance(target, list) or class_weight or label_smoothing):
            raise UnspecifiedError  # such a class is live exactly, and dead once rounded
        if focal_gamma:
            complements = {i: log1mexp(context, context.divisor(p)) for i, p in log_probs.items()}
            log_probs = {i: _focused(p, complements[i], focal_gamma) for i, p in log_probs.items()}
        loss = _weighted_sum(context, weights, log_probs)
        return _Loss(loss * scale if loss.is_finite else loss, mass * scale.value)

    rows = {"scores": scores, "target": target, "where": where, "sample_weight": sample_weight}
    batch = isinstance(scores[0], list)
    return _reduce(context, row_loss, batch, reduction, temperature=temperature, **rows)


def cross_entropy(
    context: Context, logits: Sequence[Any], target: Any, **options: Any
) -> Number | list[Number]:
    return _categorical(context, partial(strict_log_probs, context), logits, target, **options)


def log_prob(
    context: Context, logits: Sequence[Any], index: Any, **options: Any
) -> Number | list[Number]:
    losses = cross_entropy(context, logits, index, reduction="none", **options)
    return [-loss for loss in losses] if isinstance(losses, list) else -losses


def nll_loss(
    context: Context, log_probs: Sequence[Any], target: Any, **options: Any
) -> Number | list[Number]:
    return _categorical(context, lambda row, _: row, log_probs, target, **options)


def sigmoid_cross_entropy(
    context: Context,
    logits: Any,
    target: Any,
    sample_weight: Any = None,
    pos_weight: Any = None,
    focal_gamma: float = 0.0,
    reduction: str = "mean",
) -> Number | list[Number]:
    def entry_loss(
        logit: Number, target: Number, sample_weight: Operand | None, pos_weight: Operand | None
    ) -> _Loss:
        scale = _number(sample_weight)
        if scale.value == 0:
            return _EXCLUDED
        if logit.is_nan or target.is_nan:
            return _Loss(NAN, scale.value)
        yes, no = target if pos_weight is None else target * pos_weight, -target + 1
        if not logit.is_finite:
            return _Loss(INF if (no if logit.value > 0 else yes).value else NOUGHT, scale.value)
        log_yes, log_no = log_sigmoid(context, logit), log_sigmoid(context, -logit)
        loss = yes * _focused(log_yes, log_no, focal_gamma) + no * _focused(
            log_no, log_yes, focal_gamma
        )
        return _Loss(-loss * scale, scale.value)

    rows = {"logit": logits, "target": target, "sample_weight": sample_weight}
    batch = isinstance(logits, list)
    return _reduce(context, entry_loss, batch, reduction, pos_weight=pos_weight, **rows)
