"""A stand-in for `torch.nn.functional`: ``from nanproof.torch import functional as F``.

The functions in `__all__` have torch's signatures, defaults, dtypes and reductions. Where torch's
value and gradient are finite they agree with it, and an overflow is as loud as in torch. Elsewhere
they follow nanproof's rules. Every other name is torch's own.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn import functional as _torch_functional

from nanproof.torch._attention import scaled_dot_product_attention
from nanproof.torch._elementwise import atan2, entr, logaddexp, logsigmoid, softplus, sqrt, xlogy
from nanproof.torch._losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    kl_div,
    nll_loss,
)
from nanproof.torch._mode import call_patched
from nanproof.torch._softmax import gumbel_softmax, log_softmax, logcumsumexp, logsumexp, softmax
from nanproof.torch._statistics import layer_norm, mean, rms_norm, std, var
from nanproof.torch._vectors import cosine_similarity, normalize, vector_norm

__all__ = [
    "atan2",
    "binary_cross_entropy_with_logits",
    "cosine_similarity",
    "cross_entropy",
    "entr",
    "gumbel_softmax",
    "kl_div",
    "layer_norm",
    "log_softmax",
    "logaddexp",
    "logcumsumexp",
    "logsigmoid",
    "logsumexp",
    "mean",
    "multi_head_attention_forward",
    "nll_loss",
    "normalize",
    "rms_norm",
    "scaled_dot_product_attention",
    "softmax",
    "softmin",
    "softplus",
    "sqrt",
    "std",
    "var",
    "vector_norm",
    "xlogy",
]


def _patched(original: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's own function, with the rules for the calls that it makes."""

    @functools.wraps(original, assigned=("__name__", "__qualname__", "__doc__"))
    def function(*args: Any, **kwargs: Any) -> Any:
        return call_patched(original, *args, **kwargs)

    return function


softmin = _patched(_torch_functional.softmin)
multi_head_attention_forward = _patched(_torch_functional.multi_head_attention_forward)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_torch_functional, name)


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(_torch_functional)})
