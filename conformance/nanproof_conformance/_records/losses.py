"""The records of the losses."""

from functools import partial

from .. import _inputs as inputs
from .._oracle import losses
from .record import Record, Variant

_UNREDUCED = {"reduction": "none"}
_CLASS_WEIGHT = {"class_weight": [0.5, 1.0, 0.0, 0.25, 0.75]}
_SMOOTHED = {**_CLASS_WEIGHT, "label_smoothing": 0.125}
_INDICES = Variant("indices", _UNREDUCED, (inputs.labels,))
_SOFT = Variant("probabilities", _UNREDUCED, (inputs.soft_labels,), also_by=("target",))
_BAD_LABELS = Variant("bad labels, unchecked", _UNREDUCED, (inputs.bad_labels,), checks="off")
_WEIGHTED_LABELS = (inputs.labels, inputs.sample_weights)
_WEIGHTED_MEAN = Variant(
    "weighted mean", {**_CLASS_WEIGHT, "reduction": "mean"}, _WEIGHTED_LABELS, mixes_dtypes=True
)
_SUMMED = Variant("sum", {"reduction": "sum"}, (inputs.labels,))

_LOGITS = {"logits": inputs.LOGITS}
_loss = partial(Record, form="loss", widens=True, many_axes=False)


RECORDS = (
    _loss(
        "cross_entropy",
        losses.cross_entropy,
        operands=_LOGITS,
        variants=(
            _INDICES,
            _SOFT,
            Variant(
                "indices, every option",
                {**_SMOOTHED, **_UNREDUCED},
                (*_WEIGHTED_LABELS, inputs.mask),
            ),
            Variant(
                "probabilities, every option",
                {**_SMOOTHED, "reduction": "mean"},
                (inputs.soft_labels, inputs.sample_weights, inputs.mask),
                also_by=("target",),
            ),
            _WEIGHTED_MEAN,
            _SUMMED,
            _BAD_LABELS,
            Variant(
                "indices, focal, temperature by row",
                {"focal_gamma": 0.5, **_UNREDUCED},
                (inputs.labels, inputs.temperatures),
                also_by=("temperature",),
            ),
            Variant(
                "probabilities, focal, temperature 0.7",
                {"focal_gamma": 2.0, "temperature": 0.7, **_SMOOTHED, **_UNREDUCED},
                (inputs.soft_labels, inputs.mask),
                also_by=("target",),
            ),
        ),
        positional=("logits", "target"),
        never_negative=True,
        splits=True,
    ),
    _loss(
        "log_prob",
        losses.log_prob,
        operands=_LOGITS,
        variants=(
            Variant(extras=(inputs.indices,)),
            Variant(
                "where, temperature by row",
                extras=(inputs.indices, inputs.mask, inputs.temperatures),
                also_by=("temperature",),
            ),
        ),
        positional=("logits", "index"),
    ),
    _loss(
        "nll_loss",
        losses.nll_loss,
        operands={"log_probs": inputs.LOG_PROBS},
        variants=(_INDICES, _SOFT, _WEIGHTED_MEAN, _BAD_LABELS),
        positional=("log_probs", "target"),
    ),
    Record(
        "sigmoid_cross_entropy",
        losses.sigmoid_cross_entropy,
        "entry",
        {"logits": inputs.REAL, "target": inputs.FRACTION},
        (
            Variant("unreduced", _UNREDUCED),
            Variant("weighted mean", {"reduction": "mean"}, (inputs.sample_weights,)),
            Variant("pos_weight", _UNREDUCED, (inputs.positive_weights,), also_by=("pos_weight",)),
            Variant("focal", {"focal_gamma": 0.5, **_UNREDUCED}),
        ),
        widens=True,
        never_negative=True,
    ),
)
