"""The records of the softmax family, the entropies and the divergences."""

from dataclasses import replace
from functools import partial

from .. import _inputs as inputs
from .._oracle import distributions
from .record import MASKED, PLAIN, Record, Variant

_TEMPERED = (
    PLAIN,
    Variant("where, temperature 0.7", {"temperature": 0.7}, (inputs.mask,), reshaped=True),
    Variant("temperature by row", extras=(inputs.temperatures,), also_by=("temperature",)),
    Variant("temperature 0", {"temperature": 0.0}),
)

_IN_BITS = Variant("where, base 2", {"base": 2}, (inputs.mask,))
_COUNTS = Variant("where, normalize", {"normalize": True}, (inputs.mask,), reshaped=True)

_LOGITS = {"logits": inputs.LOGITS}
_information = partial(Record, form="total", widens=True, keepdims=True)


RECORDS = (
    Record("softmax", distributions.softmax, "row", {"x": inputs.LOGITS}, _TEMPERED, splits=True),
    Record(
        "log_softmax",
        distributions.log_softmax,
        "row",
        {"x": inputs.LOGITS},
        _TEMPERED,
        splits=True,
    ),
    Record(
        "logsumexp",
        distributions.logsumexp,
        "total",
        {"x": inputs.LOGITS},
        (
            PLAIN,
            MASKED,
            Variant("weights", extras=(inputs.weights,), also_by=("weights",), reshaped=True),
            Variant(
                "where, signed weights",
                {"return_sign": True},
                (inputs.signed_weights, inputs.mask),
                also_by=("weights",),
            ),
        ),
        keepdims=True,
        splits=True,
    ),
    _information(
        "entropy",
        distributions.entropy,
        operands={"probs": inputs.PROBS},
        variants=(PLAIN, _IN_BITS, replace(_COUNTS, domain=inputs.MASSES)),
        splits=True,
    ),
    _information(
        "entropy_from_logits",
        distributions.entropy_from_logits,
        operands=_LOGITS,
        variants=_TEMPERED,
        never_negative=True,
        splits=True,
    ),
    _information(
        "kl_divergence",
        distributions.kl_divergence,
        operands={"p": inputs.PROBS, "q": inputs.PROBS},
        variants=(PLAIN, _IN_BITS, replace(_COUNTS, domain=inputs.PAIRED_MASSES)),
    ),
    _information(
        "kl_divergence_from_logits",
        distributions.kl_divergence_from_logits,
        operands={"p_logits": inputs.PAIRED_LOGITS, "q_logits": inputs.PAIRED_LOGITS},
        variants=_TEMPERED[:3],
        never_negative=True,
    ),
    _information(
        "js_divergence_from_logits",
        distributions.js_divergence_from_logits,
        operands={"p_logits": inputs.PAIRED_LOGITS, "q_logits": inputs.PAIRED_LOGITS},
        variants=(PLAIN, Variant("where, beta 0.99", {"beta": 0.99}, (inputs.mask,)), _TEMPERED[2]),
        never_negative=True,
    ),
    _information(
        "weight_entropy",
        distributions.weight_entropy,
        operands={"w": inputs.VECTOR},
        variants=tuple(
            Variant(mode, {"mode": mode})
            for mode in ("normalized_abs", "abs", "positive", "softmax")
        ),
        keepdims=False,
    ),
)
