"""The records of the output layer, and its inputs. A sample is a whole call."""

from functools import partial
from math import inf, nan

import numpy as np

from .. import _inputs as inputs
from .._dtypes import Array
from .._inputs import Batch, Source
from .._oracle import output_layer
from .record import Record, Variant

_ROWS, _FEATURES, _CLASSES = 5, 2, 4


def _hide_rubbish(source: Source, array: Array, excluded: Array) -> None:
    array[excluded] = source.rng.choice([nan, inf, -inf, 1.0], array[excluded].shape)


def _layers(source: Source, calls: int, labels: str) -> Batch:
    """Draw layers whose rows go from flat to very peaked. The first has no row that counts."""
    hidden = source.normal((calls, _ROWS, _FEATURES)) * source.powers(-4, 4, (calls, _ROWS, 1))
    ignored = source.chance(0.25, (calls, _ROWS))
    ignored[0] = True
    _hide_rubbish(source, hidden, ignored)
    return {
        "hidden": hidden,
        "weight": source.normal((calls, _CLASSES, _FEATURES)),
        labels: np.where(ignored, -100, source.rng.integers(0, _CLASSES, ignored.shape)),
    }


def _bias(source: Source, batch: Batch) -> None:
    excluded = source.chance(0.2, batch["weight"].shape[:2])
    excluded[1] = True
    _hide_rubbish(source, batch["weight"], excluded)
    batch["bias"] = np.where(excluded, -inf, source.normal(excluded.shape))


def _sample_weights(source: Source, batch: Batch) -> None:
    weights = source.rng.choice([0.0, 0.125, 0.25, 0.5], batch["hidden"].shape[:2])
    _hide_rubbish(source, batch["hidden"], weights == 0)
    batch["sample_weight"] = weights


def _temperatures(source: Source, batch: Batch) -> None:
    shape = (*batch["hidden"].shape[:2], 1)
    batch["temperature"] = np.where(source.chance(0.15, shape), 0, source.powers(-2, 2, shape))


def _overflowed_hidden(source: Source, batch: Batch) -> None:
    inputs.overflows("hidden")(source, batch)
    batch["weight"][:, 0] = np.abs(batch["weight"][:, 0])  # so that a logit is +inf


_CHUNKED = {"chunk_size": 2}
_of_target = partial(Variant, draw=partial(_layers, labels="target"))
_of_index = partial(Variant, draw=partial(_layers, labels="index"))
_layer = partial(
    Record,
    form="head",
    operands=dict.fromkeys(("hidden", "weight"), inputs.FEATURES),
    widens=True,
    batches=False,
)

RECORDS = (
    _layer(
        "linear_cross_entropy",
        output_layer.linear_cross_entropy,
        variants=(
            _of_target("mean", {**_CHUNKED, "reduction": "mean"}),
            _of_target("bias, unreduced", {"reduction": "none"}, (_bias,), ("bias",)),
            _of_target(
                "every option",
                {**_CHUNKED, "softcap": 3.0, "label_smoothing": 0.125, "reduction": "sum"},
                (_bias, _sample_weights),
                ("bias",),
            ),
            _of_target(
                "temperature by row",
                {**_CHUNKED, "softcap": 3.0, "reduction": "mean"},
                (_temperatures,),
                ("temperature",),
            ),
            _of_target("overflow", {**_CHUNKED, "reduction": "mean"}, (_overflowed_hidden,)),
        ),
        positional=("hidden", "weight", "target"),
        never_negative=True,
    ),
    _layer(
        "linear_log_prob",
        output_layer.linear_log_prob,
        variants=(
            _of_index("plain", _CHUNKED),
            _of_index(
                "every option",
                {**_CHUNKED, "softcap": 3.0},
                (_bias, _temperatures),
                ("bias", "temperature"),
            ),
            _of_index("entropy", {"return_entropy": True, "temperature": 0.7}, (_bias,), ("bias",)),
            _of_index(
                "entropy, overflow under a cap",
                {"return_entropy": True, "softcap": 3.0},
                (_bias, inputs.overflows("bias")),
                ("bias",),
            ),
        ),
        positional=("hidden", "weight", "index"),
    ),
)
