"""Right values and right gradients at the edges, on NumPy, PyTorch, TensorFlow and JAX."""

from nanproof._calls.checks import checks
from nanproof._calls.dispatch import array_namespace, shape
from nanproof._core.routes import Route, record_routes
from nanproof._diagnosis import Explanation, NonFiniteError, check_finite, explain, watch
from nanproof._functions.attention import attention
from nanproof._functions.binary_losses import sigmoid_cross_entropy
from nanproof._functions.divergences import (
    js_divergence_from_logits,
    kl_divergence,
    kl_divergence_from_logits,
    kl_estimate,
)
from nanproof._functions.entropies import entropy, entropy_from_logits
from nanproof._functions.filters import filter_logits
from nanproof._functions.logarithms import log1mexp, logaddexp, logsubexp, xlogx, xlogy
from nanproof._functions.losses import cross_entropy, log_prob, nll_loss
from nanproof._functions.matrices import matrix_log, matrix_rsqrt, matrix_sqrt, polar
from nanproof._functions.output_layer import linear_cross_entropy, linear_log_prob
from nanproof._functions.repair import (
    apply_where,
    divide_no_nan,
    multiply_no_nan,
    nan_to_num,
    replace_nan,
)
from nanproof._functions.rotations import rotation_matrix, rotation_vector
from nanproof._functions.sampling import sample, sample_probs
from nanproof._functions.scans import logcumsumexp
from nanproof._functions.segments import segment_log_softmax, segment_logsumexp, segment_softmax
from nanproof._functions.softmax import log_softmax, logsumexp, softmax
from nanproof._functions.softplus import (
    inverse_softplus,
    log_cosh,
    log_sigmoid,
    log_softplus,
    softplus,
)
from nanproof._functions.special import log_ndtr, log_ndtr_interval, log_rising_factorial, power
from nanproof._functions.statistics import mean, rms_normalize, standardize, std, sum, var
from nanproof._functions.vectors import angle, atan2, cosine_similarity, norm, normalize, sqrt
from nanproof._functions.weights import weight_entropy

__version__ = "0.3.0"

__all__ = [
    "Explanation",
    "NonFiniteError",
    "Route",
    "angle",
    "apply_where",
    "array_namespace",
    "atan2",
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
    "inverse_softplus",
    "js_divergence_from_logits",
    "kl_divergence",
    "kl_divergence_from_logits",
    "kl_estimate",
    "linear_cross_entropy",
    "linear_log_prob",
    "log1mexp",
    "log_cosh",
    "log_ndtr",
    "log_ndtr_interval",
    "log_prob",
    "log_rising_factorial",
    "log_sigmoid",
    "log_softmax",
    "log_softplus",
    "logaddexp",
    "logcumsumexp",
    "logsubexp",
    "logsumexp",
    "matrix_log",
    "matrix_rsqrt",
    "matrix_sqrt",
    "mean",
    "multiply_no_nan",
    "nan_to_num",
    "nll_loss",
    "norm",
    "normalize",
    "polar",
    "power",
    "record_routes",
    "replace_nan",
    "rms_normalize",
    "rotation_matrix",
    "rotation_vector",
    "sample",
    "sample_probs",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_softmax",
    "shape",
    "sigmoid_cross_entropy",
    "softmax",
    "softplus",
    "sqrt",
    "standardize",
    "std",
    "sum",
    "var",
    "watch",
    "weight_entropy",
    "xlogx",
    "xlogy",
]
