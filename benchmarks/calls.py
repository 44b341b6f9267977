"""The calls that are timed: every function, and the options that change its cost."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import nanproof as nf
from benchmarks.inputs import segments_for


class Subject(NamedTuple):
    ours: Callable[..., Any]
    #: The kind of each argument, as `inputs.Data` names them.
    operands: tuple[str, ...] = ("logits",)
    #: How many of those, from the first, it is differentiated by.
    moving: int = 1
    #: Whether it takes the input's `axis`, and `where` for a masked one.
    takes_axis: bool = False


def _log_where(x: Any) -> Any:
    return nf.apply_where(x > 0, nf.array_namespace(x).log, x)


def _by_segment(function: Callable[..., Any]) -> Subject:
    return Subject(lambda x, ids: function(x, ids, segments_for(len(ids))), ("logits", "edges"))


_PAIR, _PROBS = ("logits", "other_logits"), ("probs", "other_probs")
_draw = partial(nf.sample, seed=0)

SUBJECTS = {
    "replace_nan": Subject(nf.replace_nan),
    "nan_to_num": Subject(nf.nan_to_num),
    "apply_where": Subject(_log_where),
    "multiply_no_nan": Subject(nf.multiply_no_nan, _PAIR, 2),
    "divide_no_nan": Subject(nf.divide_no_nan, _PAIR, 2),
    "xlogx": Subject(nf.xlogx, ("probs",)),
    "xlogy": Subject(nf.xlogy, _PROBS, 2),
    "log1mexp": Subject(nf.log1mexp, ("log_probs",)),
    "softplus": Subject(nf.softplus),
    "log_sigmoid": Subject(nf.log_sigmoid),
    "log_softplus": Subject(nf.log_softplus),
    "inverse_softplus": Subject(nf.inverse_softplus, ("probs",)),
    "log_cosh": Subject(nf.log_cosh),
    "logaddexp": Subject(nf.logaddexp, _PAIR, 2),
    "logsubexp": Subject(nf.logsubexp, ("probs", "log_probs"), 2),
    "power": Subject(lambda x: nf.power(x, 0.3), ("probs",)),
    "power, learned exponent": Subject(nf.power, _PROBS, 2),
    "log_ndtr": Subject(nf.log_ndtr),
    "log_ndtr_interval": Subject(nf.log_ndtr_interval, ("log_probs", "other_probs"), 2),
    "log_rising_factorial": Subject(nf.log_rising_factorial, _PROBS, 2),
    "softmax": Subject(nf.softmax),
    "softmax, learned temperature": Subject(
        lambda x, t: nf.softmax(x, temperature=t), ("logits", "temperature"), 2
    ),
    "log_softmax": Subject(nf.log_softmax, takes_axis=True),
    "logsumexp": Subject(nf.logsumexp),
    "logsumexp, weighted": Subject(
        lambda x, w: nf.logsumexp(x, weights=w), ("logits", "other_probs"), 2
    ),
    "logcumsumexp": Subject(nf.logcumsumexp),
    "segment_softmax": _by_segment(nf.segment_softmax),
    "segment_log_softmax": _by_segment(nf.segment_log_softmax),
    "segment_logsumexp": _by_segment(nf.segment_logsumexp),
    "log_prob": Subject(nf.log_prob, ("logits", "labels")),
    "entropy": Subject(nf.entropy, ("probs",)),
    "entropy, normalize": Subject(partial(nf.entropy, normalize=True), ("probs",)),
    "entropy_from_logits": Subject(nf.entropy_from_logits),
    "kl_divergence": Subject(nf.kl_divergence, _PROBS, 2),
    "kl_divergence, normalize": Subject(partial(nf.kl_divergence, normalize=True), _PROBS, 2),
    "kl_divergence_from_logits": Subject(nf.kl_divergence_from_logits, _PAIR, 2),
    "js_divergence_from_logits": Subject(nf.js_divergence_from_logits, _PAIR, 2),
    "kl_estimate": Subject(nf.kl_estimate, _PAIR, 2),
    "weight_entropy": Subject(nf.weight_entropy),
    "cross_entropy": Subject(nf.cross_entropy, ("logits", "labels")),
    "cross_entropy, smoothed": Subject(
        partial(nf.cross_entropy, label_smoothing=0.1), ("logits", "labels")
    ),
    "cross_entropy, soft targets": Subject(nf.cross_entropy, ("logits", "other_probs"), 2),
    "cross_entropy, temperature": Subject(
        partial(nf.cross_entropy, temperature=0.7), ("logits", "labels")
    ),
    "cross_entropy, focal": Subject(
        partial(nf.cross_entropy, focal_gamma=2.0), ("logits", "labels")
    ),
    "nll_loss": Subject(nf.nll_loss, ("log_probs", "labels")),
    "sigmoid_cross_entropy": Subject(nf.sigmoid_cross_entropy, ("logits", "other_probs")),
    "sigmoid_cross_entropy, pos_weight": Subject(
        lambda x, t, w: nf.sigmoid_cross_entropy(x, t, pos_weight=w),
        ("logits", "other_probs", "class_weights"),
    ),
    "sigmoid_cross_entropy, focal": Subject(
        partial(nf.sigmoid_cross_entropy, focal_gamma=2.0), ("logits", "other_probs")
    ),
    "attention": Subject(nf.attention, ("heads", "keys", "values"), 3),
    "sqrt": Subject(nf.sqrt, ("probs",)),
    "norm": Subject(nf.norm),
    "normalize": Subject(nf.normalize),
    "cosine_similarity": Subject(nf.cosine_similarity, _PAIR, 2),
    "angle": Subject(nf.angle, _PAIR, 2),
    "atan2": Subject(nf.atan2, _PAIR, 2),
    "sum": Subject(nf.sum),
    "sum, masked": Subject(lambda x, mask: nf.sum(x, where=mask), ("logits", "mask")),
    "mean": Subject(nf.mean),
    "mean, masked": Subject(lambda x, mask: nf.mean(x, where=mask), ("logits", "mask")),
    "mean, weighted": Subject(lambda x, w: nf.mean(x, weights=w), ("logits", "other_probs")),
    "var": Subject(nf.var),
    "var, weighted": Subject(lambda x, w: nf.var(x, weights=w), ("logits", "other_probs")),
    "std": Subject(nf.std),
    "standardize": Subject(partial(nf.standardize, eps=1e-5)),
    "rms_normalize": Subject(partial(nf.rms_normalize, eps=1e-5)),
    "matrix_sqrt": Subject(nf.matrix_sqrt, ("covariances",)),
    "matrix_rsqrt": Subject(nf.matrix_rsqrt, ("covariances",)),
    "matrix_log": Subject(nf.matrix_log, ("covariances",)),
    "polar": Subject(nf.polar, ("matrices",)),
    "filter_logits, top_k=5": Subject(partial(nf.filter_logits, top_k=5)),
    "sample": Subject(_draw, moving=0),
    "sample, top_k=10": Subject(partial(_draw, top_k=10), moving=0),
    "sample, top_k=50": Subject(partial(_draw, top_k=50), moving=0),
    "sample, top_p=0.9": Subject(partial(_draw, top_p=0.9), moving=0),
    "sample_probs": Subject(partial(nf.sample_probs, seed=0), ("probs",), 0),
}
