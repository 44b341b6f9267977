"""The records of the filters and the samplers."""

from .. import _inputs as inputs
from .._inputs import Batch, Source
from .._oracle import sampling
from .record import Record, Variant

_DRAWS = {"seed": 7, "on_invalid": -1}
_MANY_DRAWS = Variant("64 draws", {**_DRAWS, "num_samples": 64})
_ONE_DRAW = Variant("one draw", _DRAWS)
_DISTINCT_DRAWS = Variant("no replacement", {**_DRAWS, "num_samples": 3, "replacement": False})
_FILTERS = {"top_k": 4, "top_p": 0.83, "min_p": 0.11}
_CHOICES: dict[str, list[float]] = {
    "top_k": [0, 2, 4],
    "top_p": [0.61, 0.83],
    "min_p": [0.0, 0.11],
    "temperature": [0.0, 0.7, 1.0, 3.0],
}

_LOGITS = {"logits": inputs.LOGITS}


def _filters_by_row(source: Source, batch: Batch) -> None:
    for name, values in _CHOICES.items():
        batch[name] = source.rng.choice(values, (len(batch["logits"]), 1))


def _seeds_by_row(source: Source, batch: Batch) -> None:
    for name in ("seed", "step"):
        batch[name] = source.rng.integers(0, 2**31, (len(batch["logits"]), 1))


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
            Variant("where, settings by row", extras=(inputs.mask, _filters_by_row)),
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
            Variant(
                "settings by row",
                {"on_invalid": -1, "num_samples": 3, "replacement": False},
                (_filters_by_row, _seeds_by_row),
            ),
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
