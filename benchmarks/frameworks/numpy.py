import numpy as np
from scipy import special, stats

from benchmarks.frameworks import Framework, repeated


def _unit(x):
    return x / np.linalg.vector_norm(x, axis=-1, keepdims=True)


def _cosine(a, b):
    return np.vecdot(_unit(a), _unit(b))


def _nll(log_probs, labels):
    return -np.take_along_axis(log_probs, labels[..., None], -1).mean()


def _kl_from_logits(p, q):
    log_p, log_q = special.log_softmax(p, -1), special.log_softmax(q, -1)
    return np.vecdot(np.exp(log_p), log_p - log_q)


def _quiet(function):
    return np.errstate(all="ignore")(function)


class NumPy(Framework):
    differentiates = False
    peers = {  # noqa: RUF012
        "replace_nan": lambda x: np.where(np.isnan(x), 0, x),
        "nan_to_num": np.nan_to_num,
        "apply_where": _quiet(lambda x: np.where(x > 0, np.log(x), 0)),
        "multiply_no_nan": lambda x, y: np.where(y == 0, 0, x * y),
        "divide_no_nan": _quiet(lambda x, y: np.where(y == 0, 0, x / y)),
        "xlogx": lambda x: special.xlogy(x, x),
        "xlogy": special.xlogy,
        "log1mexp": _quiet(lambda x: np.log1p(-np.exp(x))),
        "softplus": special.softplus,
        "log_sigmoid": special.log_expit,
        "logaddexp": np.logaddexp,
        "logsubexp": _quiet(lambda x, y: x + np.log1p(-np.exp(y - x))),
        "softmax": lambda x: special.softmax(x, -1),
        "softmax, learned temperature": lambda x, t: special.softmax(x / t, -1),
        "log_softmax": lambda x, axis=-1: special.log_softmax(x, axis),
        "logsumexp": lambda x: special.logsumexp(x, -1),
        "entropy": lambda p: special.entr(p).sum(-1),
        "entropy_from_logits": lambda x: special.entr(special.softmax(x, -1)).sum(-1),
        "kl_divergence": lambda p, q: special.rel_entr(p, q).sum(-1),
        "kl_divergence_from_logits": _kl_from_logits,
        "weight_entropy": lambda w: special.entr((size := abs(w)) / size.sum()).sum(),
        "cross_entropy": lambda x, labels: _nll(special.log_softmax(x, -1), labels),
        "cross_entropy, soft targets": lambda x, p: (
            -np.vecdot(p, special.log_softmax(x, -1)).mean()
        ),
        "nll_loss": _nll,
        "sigmoid_cross_entropy": lambda x, p: (special.softplus(x) - x * p).mean(),
        "attention": lambda q, k, v: special.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v,
        "power": lambda x: x**0.3,
        "log_ndtr": special.log_ndtr,
        "log_rising_factorial": lambda x, n: special.gammaln(x + n) - special.gammaln(x),
        "sqrt": np.sqrt,
        "norm": lambda x: np.linalg.vector_norm(x, axis=-1),
        "normalize": _unit,
        "std": lambda x: x.std(-1),
        "cosine_similarity": _cosine,
        "angle": lambda a, b: np.arccos(_cosine(a, b)),
        "log_softplus": lambda x: np.log(special.softplus(x)),
        "inverse_softplus": lambda x: np.log(np.expm1(x)),
        "log_cosh": lambda x: np.log(np.cosh(x)),
        "logsumexp, weighted": lambda x, w: special.logsumexp(x, -1, w),
        "logcumsumexp": lambda x: np.logaddexp.accumulate(x, -1),
        "log_prob": lambda x, y: np.take_along_axis(special.log_softmax(x, -1), y[:, None], -1),
        "entropy, normalize": lambda p: stats.entropy(p, axis=-1),
        "kl_divergence, normalize": lambda p, q: stats.entropy(p, q, axis=-1),
        "kl_estimate": lambda p, q: np.exp(d := q - p) - 1 - d,
        "atan2": np.atan2,
        "sum, masked": lambda x, mask: (x * mask).sum(-1),
        "mean, masked": lambda x, mask: (x * mask).sum(-1) / mask.sum(-1),
        "var": lambda x: x.var(-1),
        "standardize": lambda x: stats.zscore(x, -1),
        "rms_normalize": lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5),
        "filter_logits, top_k=5": lambda x: np.where(
            x < np.partition(x, -5)[..., -5:-4], -np.inf, x
        ),
    }

    def array(self, values, dtype, repeats):
        return repeated(
            values.astype(dtype, copy=False) if values.dtype.kind == "f" else values, repeats
        )

    def timed(self, function, arrays, moving):
        return lambda: function(*arrays)

    def copy(self, array):
        return array.copy

    def masked(self, x, mask):
        return np.where(mask, x, -np.inf)


def ways(device):
    return [NumPy("NumPy", device)] if device == "cpu" else []
