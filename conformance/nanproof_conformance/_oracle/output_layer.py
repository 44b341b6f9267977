"""Definitions of the output layer: the logits in full, and then the unfused functions."""

from collections.abc import Sequence
from math import inf
from typing import Any

from . import tape
from .context import NAN, NEG_INF, NOUGHT, Context, Row
from .distributions import entropy_from_logits, strict_log_probs
from .losses import cross_entropy, log_prob
from .tape import Edge, Input, Number, Terms, mp

_IGNORED = -100


def _tanh(x: Number) -> Number:
    """Its slope is `1 - t**2`, which counts as two terms."""
    t = mp.tanh(x.value)
    slope, terms = mp.sech(x.value) ** 2, 1 + t * t
    first = Terms(slope, terms, 2 * abs(t) * slope * x.spread)
    second = Terms(-2 * t * slope, 2 * abs(t) * terms, abs(6 * t * t - 2) * slope * x.spread)
    return Number(t, (Edge(x, first, second, x),))


def _logits(
    hidden: Row, weight: Sequence[Row], bias: Row | None, softcap: float | None
) -> list[Number]:
    logits = []
    for index, column in enumerate(weight):
        offset = NOUGHT if bias is None else bias[index]
        if offset.value == -inf:
            logits.append(NEG_INF)
            continue
        logit = tape.add_up([offset, *(h * w for h, w in zip(hidden, column, strict=True))])
        # A capped logit is rounded again, and counts in the bound as an input does.
        if softcap is not None and logit.value != inf:
            logit = _tanh(logit / softcap) * Input(softcap)
        logits.append(logit)
    return logits


def linear_cross_entropy(
    context: Context,
    hidden: Sequence[Row],
    weight: Sequence[Row],
    target: Sequence[int],
    bias: Row | None = None,
    softcap: float | None = None,
    chunk_size: int | None = None,
    **options: Any,
) -> Number | list[Number]:
    logits = [_logits(row, weight, bias, softcap) for row in hidden]
    return cross_entropy(context, logits, target, **options)


def linear_log_prob(
    context: Context,
    hidden: Sequence[Row],
    weight: Sequence[Row],
    index: Sequence[int],
    bias: Row | None = None,
    softcap: float | None = None,
    temperature: Any = 1.0,
    return_entropy: bool = False,
    chunk_size: int | None = None,
) -> list[Any]:
    """Return the log-probabilities, or with `return_entropy` the entropies alone."""

    def score(n: int) -> Any:
        if index[n] == _IGNORED:
            return NOUGHT
        logits: Any = _logits(hidden[n], weight, bias, softcap)
        own = temperature[n] if isinstance(temperature, list) else temperature
        if return_entropy:
            if strict_log_probs(context, dict(enumerate(logits)), own) is None:
                return NAN
            return entropy_from_logits(context, logits, temperature=own)
        return log_prob(context, logits, index[n], temperature=own)

    return [score(n) for n in range(len(hidden))]
