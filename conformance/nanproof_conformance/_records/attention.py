"""The record of attention."""

from functools import partial

from .. import _inputs as inputs
from .._oracle import vectors
from .record import Record, Variant

_SQUARE = partial(inputs.heads, queries=3, keys=3)
_CACHED = partial(inputs.heads, queries=2, keys=3)


def _large_scores(source: inputs.Source, batch: inputs.Batch) -> None:
    """Give each query one key that wins by far, so that its gradients are well conditioned."""
    each = (len(batch["query"]), 1, 1)
    batch["query"] = source.normal(batch["query"].shape) * source.powers(12, 24, each)
    batch["key"] = source.normal(batch["key"].shape) * source.powers(12, 24, each)


RECORDS = (
    Record(
        "attention",
        vectors.attention,
        "head",
        dict.fromkeys(("query", "key", "value"), inputs.FEATURES),
        (
            Variant("where", extras=(inputs.key_mask,), draw=_CACHED),
            Variant("plain", draw=_CACHED),
            Variant("causal", {"causal": True}, draw=_SQUARE),
            Variant("causal, scale 0", {"causal": True, "scale": 0.0}, draw=_SQUARE),
            Variant("causal, negative scale", {"causal": True, "scale": -0.5}, draw=_SQUARE),
            Variant("large scores", extras=(_large_scores,), draw=_CACHED),
            Variant(
                "bias, scale, cached keys",
                {"causal": "lower_right", "scale": 0.5},
                (inputs.score_bias,),
                also_by=("bias",),
                draw=_CACHED,
            ),
            Variant(
                "overflowed scores",
                extras=(inputs.score_bias, inputs.overflows("bias")),
                also_by=("bias",),
                draw=_CACHED,
            ),
            Variant("overflowed queries", extras=(inputs.overflows("query"),), draw=_CACHED),
            Variant(
                "weights",
                {"causal": "upper_left", "return_weights": True},
                (inputs.key_mask,),
                draw=_CACHED,
            ),
        ),
    ),
)
