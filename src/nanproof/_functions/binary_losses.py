"""Losses in which each entry is a yes or a no of its own."""

from nanproof._calls.arguments import Arguments, check_choice, plain_operands
from nanproof._calls.checks import Fault, checked
from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend
from nanproof._core.dtypes import working
from nanproof._core.op import Task, op
from nanproof._core.typing import Array, ArrayLike, ArrayT, MixedInput
from nanproof._formulas.guards import gated_product, stop_where
from nanproof._formulas.weighting import Counted, mean_of_entries
from nanproof._functions import targets
from nanproof._functions.logarithms import softplus_excess


@public
def sigmoid_cross_entropy(
    logits: MixedInput[ArrayT],
    target: MixedInput[ArrayT],
    *,
    sample_weight: ArrayLike = None,
    reduction: targets.Reduction = "mean",
) -> ArrayT:
    """Compute ``-target * log_sigmoid(logits) - (1 - target) * log_sigmoid(-logits)``, and reduce.

    An infinite logit costs 0 if the target agrees with it wholly, and else `+inf`, with gradient 0.

    Parameters
    ----------
    logits : array_like
    target : array_like
        Probabilities in [0, 1]: a scalar, or an array with the rank of `logits`.
    sample_weight : array_like, optional
        A scalar, or an array with the rank of `logits`. An entry of weight 0 is excluded.
    reduction : {"mean", "sum", "none"}
        ``"mean"`` divides by the sum of the broadcast `sample_weight`, and is 0 if that is.

    Returns
    -------
    array
        A scalar, or unreduced, of the shape of `logits`. It has the wider dtype of `logits` and
        `target`, or float32 for halves.

    Raises
    ------
    ValueError
        For a target outside [0, 1], or a negative weight. Compiled code makes that entry's loss
        NaN instead; see `checks`.

    Examples
    --------
    >>> nf.sigmoid_cross_entropy([np.inf, 0.0], [1.0, 1.0], reduction="none").round(4)
    array([0.    , 0.6931])
    """
    check_choice("reduction", reduction, targets.REDUCTIONS)
    x: Array = logits
    probs: Array = target
    weight = None
    if sample_weight is None and (plain := plain_operands([logits, target])):
        backend, dtype = plain
    else:
        given = Arguments({"logits": logits, "target": target}, sample_weight=sample_weight)
        backend, dtype = given.backend, given.dtype
        x, probs = given.floats("logits"), given.floats("target")
        targets.check_fits_loss("target", backend.shape(probs), backend.shape(x))
        weight = targets.checked_sample_weight(given, backend.shape(x))
    task = Task(
        _sigmoid_cross_entropy, working(dtype), options=(reduction,), scalar=reduction != "none"
    )
    loss = backend.run(task, [x, probs, weight])

    def faults() -> list[Fault]:
        shown = backend.broadcast_pair(probs, x)[0]
        bad = ((shown < 0) | (shown > 1)) & _entries(backend, shown, weight).invalid
        found = [Fault("target", "a probability must be in [0, 1]", bad, shown)]
        if weight is not None:
            found.append(targets.weight_fault(backend, "sample_weight", weight))
        return found

    result: ArrayT = backend.finish(checked(backend, loss, lambda: backend.has_nan(loss), faults))
    return result


def _entries(backend: Backend, probs: Array, sample_weight: Array | None) -> Counted:
    return Counted(backend, (probs >= 0) & (probs <= 1), None, [sample_weight])


@op("elementwise")
def _sigmoid_cross_entropy(
    backend: Backend, logits: Array, probs: Array, sample_weight: Array | None, reduction: str
) -> Array:
    xp, entries = backend.xp, _entries(backend, probs, sample_weight)
    x, t = xp.where(entries.counts, logits, 0.0), xp.where(entries.counts, probs, 0.0)
    linear = gated_product(backend, x, xp.where(x > 0, 1.0 - t, -t))
    losses = entries.settled(stop_where(backend, xp.isinf(x), linear + softplus_excess(backend, x)))
    if reduction == "mean":
        return mean_of_entries(backend, entries, losses, sample_weight)
    return entries.summed(losses, sample_weight, reduction)
