"""Right values and right gradients at the edges, on NumPy, PyTorch, TensorFlow and JAX."""

from nanproof._calls.checks import checks
from nanproof._calls.dispatch import array_namespace, shape
from nanproof._core.routes import Route, record_routes
from nanproof._diagnosis import Explanation, check_finite, explain
from nanproof._functions.attention import attention
from nanproof._functions.binary_losses import sigmoid_cross_entropy
from nanproof._functions.filters import filter_logits
from nanproof._functions.information import (
    entropy,
    entropy_from_logits,
    kl_divergence,
    kl_divergence_from_logits,
)
from nanproof._functions.logarithms import (
    log1mexp,
    log_sigmoid,
    logaddexp,
    logsubexp,
    softplus,
    xlogx,
    xlogy,
)
from nanproof._functions.losses import cross_entropy, nll_loss
from nanproof._functions.repair import (
    apply_where,
    divide_no_nan,
    multiply_no_nan,
    nan_to_num,
    replace_nan,
)
from nanproof._functions.sampling import sample, sample_probs
from nanproof._functions.softmax import log_softmax, logsumexp, softmax
from nanproof._functions.vectors import angle, cosine_similarity, norm, normalize, sqrt, std
from nanproof._functions.weights import weight_entropy

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "Route",
    "angle",
    "apply_where",
    "array_namespace",
    "attention",
    "check_finite",
    "checks",
    "cosine_similarity",
    "cross_entropy",
    "divide_no_nan",
    "entropy",
    "entropy_from_logits",
    "explain",
    "filter_logits",
    "kl_divergence",
    "kl_divergence_from_logits",
    "log1mexp",
    "log_sigmoid",
    "log_softmax",
    "logaddexp",
    "logsubexp",
    "logsumexp",
    "multiply_no_nan",
    "nan_to_num",
    "nll_loss",
    "norm",
    "normalize",
    "record_routes",
    "replace_nan",
    "sample",
    "sample_probs",
    "shape",
    "sigmoid_cross_entropy",
    "softmax",
    "softplus",
    "sqrt",
    "std",
    "weight_entropy",
    "xlogx",
    "xlogy",
]
