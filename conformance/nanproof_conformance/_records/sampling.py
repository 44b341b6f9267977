"""The records of the filters and the samplers."""

from .. import _inputs as inputs
from .._oracle import sampling
from .record import Record, Variant

_DRAWS = {"seed": 7, "on_invalid": -1}
_MANY_DRAWS = Variant("64 draws", {**_DRAWS, "num_samples": 64})
_ONE_DRAW = Variant("one draw", _DRAWS)
_DISTINCT_DRAWS = Variant("no replacement", {**_DRAWS, "num_samples": 3, "replacement": False})
_FILTERS = {"top_k": 4, "top_p": 0.83, "min_p": 0.11}

_LOGITS = {"logits": inputs.LOGITS}


RECORDS = (
    Record(
        "filter_logits",
        sampling.filter_logits,
        "row",
        _LOGITS,
        (
            Variant("all filters", _FILTERS),
            Variant("top_k", {"top_k": 2}),
            Variant("top_p", {"top_p": 0.61}),
            Variant("min_p", {"min_p": 0.3}),
        ),
        many_axes=False,
    ),
    Record(
        "sample",
        sampling.sample,
        "draw",
        _LOGITS,
        (
            _MANY_DRAWS,
            _ONE_DRAW,
            _DISTINCT_DRAWS,
            Variant(
                "every filter",
                {**_MANY_DRAWS.options, **_FILTERS, "temperature": 0.7},
                (inputs.mask,),
            ),
            Variant("temperature 0", {**_DISTINCT_DRAWS.options, "temperature": 0.0}),
        ),
        many_axes=False,
    ),
    Record(
        "sample_probs",
        sampling.sample_probs,
        "draw",
        {"probs": inputs.MASSES},
        (_MANY_DRAWS, _ONE_DRAW, _DISTINCT_DRAWS),
        many_axes=False,
    ),
)
