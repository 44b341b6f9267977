"""The calls that are timed: every function, and the options that change its cost."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import nanproof as nf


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
    "logaddexp": Subject(nf.logaddexp, _PAIR, 2),
    "logsubexp": Subject(nf.logsubexp, ("probs", "log_probs"), 2),
    "softmax": Subject(nf.softmax),
    "softmax, learned temperature": Subject(
        lambda x, t: nf.softmax(x, temperature=t), ("logits", "temperature"), 2
    ),
    "log_softmax": Subject(nf.log_softmax, takes_axis=True),
    "logsumexp": Subject(nf.logsumexp),
    "entropy": Subject(nf.entropy, ("probs",)),
    "entropy_from_logits": Subject(nf.entropy_from_logits),
    "kl_divergence": Subject(nf.kl_divergence, _PROBS, 2),
    "kl_divergence_from_logits": Subject(nf.kl_divergence_from_logits, _PAIR, 2),
    "weight_entropy": Subject(nf.weight_entropy),
    "cross_entropy": Subject(nf.cross_entropy, ("logits", "labels")),
    "cross_entropy, smoothed": Subject(
        partial(nf.cross_entropy, label_smoothing=0.1), ("logits", "labels")
    ),
    "cross_entropy, soft targets": Subject(nf.cross_entropy, ("logits", "other_probs"), 2),
    "nll_loss": Subject(nf.nll_loss, ("log_probs", "labels")),
    "sigmoid_cross_entropy": Subject(nf.sigmoid_cross_entropy, ("logits", "other_probs")),
    "attention": Subject(nf.attention, ("heads", "keys", "values"), 3),
    "sqrt": Subject(nf.sqrt, ("probs",)),
    "norm": Subject(nf.norm),
    "normalize": Subject(nf.normalize),
    "std": Subject(nf.std),
    "cosine_similarity": Subject(nf.cosine_similarity, _PAIR, 2),
    "angle": Subject(nf.angle, _PAIR, 2),
    "filter_logits, top_k=5": Subject(partial(nf.filter_logits, top_k=5)),
    "sample": Subject(_draw, moving=0),
    "sample, top_k=10": Subject(partial(_draw, top_k=10), moving=0),
    "sample, top_k=50": Subject(partial(_draw, top_k=50), moving=0),
    "sample, top_p=0.9": Subject(partial(_draw, top_p=0.9), moving=0),
    "sample_probs": Subject(partial(nf.sample_probs, seed=0), ("probs",), 0),
}
