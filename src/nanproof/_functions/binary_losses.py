"""Losses in which each entry is a yes or a no of its own."""

from nanproof._calls import late_shapes, targets
from nanproof._calls.arguments import Arguments, check_choice
from nanproof._calls.checks import Fault, checked
from nanproof._calls.repeats import repeatable_loss
from nanproof._core.backend import Backend
from nanproof._core.op import Task, op
from nanproof._core.typing import Array, ArrayLike, ArrayT, MixedInput
from nanproof._formulas.focus import focused
from nanproof._formulas.guards import gated_product, is_bad_weight, stop_where
from nanproof._formulas.weighting import Counted, mean_of_entries
from nanproof._functions.softplus import softplus_excess


@repeatable_loss
def sigmoid_cross_entropy(
    logits: MixedInput[ArrayT],
    target: MixedInput[ArrayT],
    *,
    sample_weight: ArrayLike = None,
    pos_weight: ArrayLike = None,
    focal_gamma: ArrayLike = 0.0,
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
    pos_weight : array_like, optional
        Broadcasts to `logits`, so one weight a class goes with the last axis. It multiplies the
        first, positive term.
    focal_gamma : number or 0-d array
        At least 0. Each term is multiplied by ``(1 - its probability) ** focal_gamma``.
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

    References
    ----------
    Lin, Goyal, Girshick, He and Dollár, "Focal loss for dense object detection", ICCV 2017.

    Examples
    --------
    >>> nf.sigmoid_cross_entropy([np.inf, 0.0], [1.0, 1.0], reduction="none").round(4)
    array([0.    , 0.6931])
    """
    check_choice("reduction", reduction, targets.REDUCTIONS)
    options = {"pos_weight": pos_weight, "focal_gamma": focal_gamma}
    given = Arguments({"logits": logits, "target": target}, sample_weight=sample_weight, **options)
    backend = given.backend
    x = given.checked_when_run(given.floats("logits"), late_shapes.of_binary_loss)
    probs = given.floats("target")
    targets.check_fits_loss("target", backend.shape(probs), backend.shape(x))
    weight = targets.checked_sample_weight(given, backend.shape(x))
    settings = [given.option(name, backend.shape(x), None) for name in options]
    task = Task(
        _sigmoid_cross_entropy, given.working, options=(reduction,), scalar=reduction != "none"
    )
    loss = backend.run(task, [x, probs, weight, *settings])

    def faults() -> list[Fault]:
        shown = backend.broadcast_pair(probs, x)[0]
        invalid = _entries(backend, shown, weight, settings[0]).invalid
        bad = ((shown < 0) | (shown > 1)) & invalid
        found = [Fault("target", "a probability must be in [0, 1]", bad, shown)]
        if weight is not None:
            found.append(targets.weight_fault(backend, "sample_weight", weight))
        if settings[0] is not None:
            found.append(targets.weight_fault(backend, "pos_weight", settings[0], invalid))
        return found

    result: ArrayT = backend.finish(checked(backend, loss, lambda: backend.has_nan(loss), faults))
    return result


def _entries(
    backend: Backend, probs: Array, sample_weight: Array | None, pos_weight: Array | None
) -> Counted:
    sound = (probs >= 0) & (probs <= 1)
    if pos_weight is not None:
        sound = sound & ~is_bad_weight(pos_weight)
    return Counted(backend, sound, None, [sample_weight])


def _plain(backend: Backend, x: Array, t: Array, pos_weight: Array | None) -> Array:
    """The two terms share their curved part."""
    xp, excess = backend.xp, softplus_excess(backend, x)
    slope = xp.where(x > 0, 1.0 - t, -t)
    if pos_weight is None:
        return gated_product(backend, x, slope) + excess
    # A quarter, so that a tangent does not overflow before it meets a weight of 0.
    quarter = gated_product(backend, x * 0.25, slope)
    linear = 4.0 * gated_product(backend, quarter, xp.where(x > 0, 1.0, pos_weight))
    return linear + excess * (1.0 - t + t * pos_weight)


def _focal(backend: Backend, x: Array, t: Array, pos_weight: Array | None, gamma: Array) -> Array:
    xp, excess = backend.xp, softplus_excess(backend, x)
    of_yes, of_no = xp.where(x > 0, 0.0, -x) + excess, xp.where(x > 0, x, 0.0) + excess
    positive = gated_product(backend, focused(backend, of_yes, -of_no, gamma), t)
    if pos_weight is not None:
        positive = gated_product(backend, positive, pos_weight)
    return positive + gated_product(backend, focused(backend, of_no, -of_yes, gamma), 1.0 - t)


@op("elementwise", plain_form="probabilities.binary_losses")
def _binary_losses(
    backend: Backend,
    logits: Array,
    probs: Array,
    sample_weight: Array | None,
    pos_weight: Array | None,
    gamma: Array | None,
) -> Array:
    """The loss of each entry. Its `sample_weight` decides only whether it counts."""
    xp, entries = backend.xp, _entries(backend, probs, sample_weight, pos_weight)
    x, t = xp.where(entries.counts, logits, 0.0), xp.where(entries.counts, probs, 0.0)
    arguments = x, t, None if pos_weight is None else entries.weights(pos_weight)
    losses = _plain(backend, *arguments) if gamma is None else _focal(backend, *arguments, gamma)
    return entries.settled(stop_where(backend, xp.isinf(x) | xp.isinf(losses), losses))


@op("elementwise")
def _sigmoid_cross_entropy(
    backend: Backend,
    logits: Array,
    probs: Array,
    sample_weight: Array | None,
    pos_weight: Array | None,
    gamma: Array | None,
    reduction: str,
) -> Array:
    losses = backend.apply(_binary_losses, logits, probs, sample_weight, pos_weight, gamma)
    entries = _entries(backend, probs, sample_weight, pos_weight)
    if reduction == "mean":
        return mean_of_entries(backend, entries, losses, sample_weight)
    return entries.summed(losses, sample_weight, reduction)
