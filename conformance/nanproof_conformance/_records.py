"""One record for each numeric function. They drive the suite and the table in the docs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from . import _inputs as inputs
from ._calls import Checks
from ._dtypes import FloatType
from ._inputs import Batch, Domain, Extra, Source
from ._oracle import distributions, elementwise, losses, sampling, vectors

#: Public names that compute no numbers, and so have no record.
TOOLS = frozenset(
    {"array_namespace", "checks", "check_finite", "explain", "record_routes", "shape"}
)

#: The largest error allowed in each quantity, in units of `eps` times the entry's scale.
LIMITS = {"value": 8.0, "reverse": 64.0, "forward": 64.0, "second": 64.0}


@dataclass(frozen=True)
class Variant:
    """One way to call a function: its options, and the arguments beside its operands."""

    name: str = "plain"
    options: Mapping[str, Any] = field(default_factory=dict)
    extras: tuple[Extra, ...] = ()
    #: Arguments to differentiate by, besides the operands.
    also_by: tuple[str, ...] = ()
    #: Draws the operands, for a function whose samples are not rows.
    draw: Callable[[Source, int], Batch] | None = None
    #: Whether to run it on other axes and on long rows too, as the first variant always is.
    reshaped: bool = False
    #: Whether to run it with mixed dtypes too, as the first and those with `also_by` always are.
    mixes_dtypes: bool = False
    #: The mode of `nanproof.checks` to call it under.
    checks: Checks = "eager"


@dataclass(frozen=True)
class Record:
    """What the suite knows about a function."""

    name: str
    definition: Callable[..., Any]
    #: "entry" works entry by entry, "row" maps a row to a row, "total" maps it to a number,
    #: "loss" does that and can reduce a batch, "head" is attention, and "draw" is a sampler.
    form: Literal["entry", "row", "total", "loss", "head", "draw"]
    operands: Mapping[str, Domain]
    variants: tuple[Variant, ...] = (Variant(),)
    #: The arguments that are passed by position, if they are not just the operands.
    positional: tuple[str, ...] = ()
    #: Whether halves give float32.
    widens: bool = False
    never_negative: bool = False
    #: Whether `axis` may be a tuple or None, and whether there is a `keepdims`.
    many_axes: bool = True
    keepdims: bool = False
    #: Whether it is checked on arrays that are split between devices.
    splits: bool = False

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.positional or tuple(self.operands)

    def result_dtype(self, dtype: FloatType) -> FloatType:
        return dtype.working if self.widens else dtype


_PLAIN = Variant()
_MASKED = Variant("where", extras=(inputs.mask,))
_TEMPERED = (
    _PLAIN,
    Variant("where, temperature 0.7", {"temperature": 0.7}, (inputs.mask,), reshaped=True),
    Variant("temperature by row", extras=(inputs.temperatures,), also_by=("temperature",)),
    Variant("temperature 0", {"temperature": 0.0}),
)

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

_SQUARE = partial(inputs.heads, queries=3, keys=3)
_CACHED = partial(inputs.heads, queries=2, keys=3)
_DRAWS = {"seed": 7, "on_invalid": -1}
_MANY_DRAWS = Variant("64 draws", {**_DRAWS, "num_samples": 64})
_ONE_DRAW = Variant("one draw", _DRAWS)
_DISTINCT_DRAWS = Variant("no replacement", {**_DRAWS, "num_samples": 3, "replacement": False})
_FILTERS = {"top_k": 4, "top_p": 0.83, "min_p": 0.11}

_X = {"x": inputs.REAL}
_XY = {"x": inputs.REAL, "y": inputs.REAL}
_LOGITS = {"logits": inputs.LOGITS}
_VECTORS = {"a": inputs.PAIRED_VECTOR, "b": inputs.PAIRED_VECTOR}

_information = partial(Record, form="total", widens=True, keepdims=True)
_loss = partial(Record, form="loss", widens=True, many_axes=False)

_RECORDS = (
    Record(
        "replace_nan",
        elementwise.replace_nan,
        "entry",
        {"x": inputs.REAL, "value": inputs.SIGNAL},
    ),
    Record(
        "nan_to_num",
        elementwise.nan_to_num,
        "entry",
        _X,
        (_PLAIN, Variant("own values", {"nan": 1.0, "posinf": 9.0, "neginf": -9.0})),
    ),
    Record(
        "apply_where",
        elementwise.log_where,
        "entry",
        _X,
        (Variant("log of the positive", {"fill": -2.0}, (inputs.positive_entries,)),),
        positional=("condition", "x"),
    ),
    Record("multiply_no_nan", elementwise.multiply_no_nan, "entry", _XY),
    Record("divide_no_nan", elementwise.divide_no_nan, "entry", _XY),
    Record("xlogx", elementwise.xlogx, "entry", {"x": inputs.POSITIVE}),
    Record("xlogy", elementwise.xlogy, "entry", {"x": inputs.REAL, "y": inputs.POSITIVE}),
    Record("log1mexp", elementwise.log1mexp, "entry", {"x": inputs.NEGATIVE}),
    Record("softplus", elementwise.softplus, "entry", _X),
    Record("log_sigmoid", elementwise.log_sigmoid, "entry", _X),
    Record("logaddexp", elementwise.logaddexp, "entry", _XY),
    Record("logsubexp", elementwise.logsubexp, "entry", _XY),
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
        (_PLAIN, _MASKED),
        keepdims=True,
        splits=True,
    ),
    _information(
        "entropy",
        distributions.entropy,
        operands={"probs": inputs.PROBS},
        variants=(_PLAIN, _MASKED),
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
        variants=(_PLAIN, _MASKED),
    ),
    _information(
        "kl_divergence_from_logits",
        distributions.kl_divergence_from_logits,
        operands={"p_logits": inputs.PAIRED_LOGITS, "q_logits": inputs.PAIRED_LOGITS},
        variants=_TEMPERED[:3],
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
        ),
        positional=("logits", "target"),
        never_negative=True,
        splits=True,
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
        ),
        widens=True,
        never_negative=True,
    ),
    Record(
        "attention",
        vectors.attention,
        "head",
        dict.fromkeys(("query", "key", "value"), inputs.SIGNAL),
        (
            Variant("where", extras=(inputs.key_mask,), draw=_CACHED),
            Variant("plain", draw=_CACHED),
            Variant("causal", {"causal": True}, draw=_SQUARE),
            Variant(
                "bias, scale, cached keys",
                {"causal": "lower_right", "scale": 0.5},
                (inputs.score_bias,),
                also_by=("bias",),
                draw=_CACHED,
            ),
            Variant(
                "weights",
                {"causal": "upper_left", "return_weights": True},
                (inputs.key_mask,),
                draw=_CACHED,
            ),
        ),
    ),
    Record("sqrt", elementwise.sqrt, "entry", {"x": inputs.POSITIVE}),
    Record("norm", vectors.norm, "total", {"x": inputs.VECTOR}, keepdims=True),
    Record("normalize", vectors.normalize, "row", {"x": inputs.VECTOR}),
    Record(
        "std",
        vectors.std,
        "total",
        {"x": inputs.SERIES},
        (_PLAIN, Variant("correction 1", {"correction": 1})),
        keepdims=True,
    ),
    Record("cosine_similarity", vectors.cosine_similarity, "total", _VECTORS),
    Record("angle", vectors.angle, "total", _VECTORS),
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

RECORDS = {record.name: record for record in _RECORDS}
