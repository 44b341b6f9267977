import math

import torch
from torch.nn import functional

from benchmarks.frameworks import Framework
from benchmarks.inputs import segments_for


def _kl_from_logits(p, q):
    logs = q.log_softmax(-1), p.log_softmax(-1)
    return functional.kl_div(*logs, reduction="none", log_target=True).sum(-1)


def _jensen_shannon(p, q):
    logs = p.log_softmax(-1), q.log_softmax(-1)
    mixture = torch.logaddexp(*logs) - math.log(2)
    return sum(own.exp() * (own - mixture) for own in logs).sum(-1) / 2


def _by_segment(finish):
    """As PyTorch Geometric's softmax does it."""

    def call(x, ids):
        room = x.new_zeros(segments_for(len(ids)), *x.shape[1:])
        index = ids.view(-1, *[1] * (x.ndim - 1)).expand_as(x)
        peak = room.scatter_reduce(0, index, x.detach(), "amax", include_self=False)
        shifted = x - peak.index_select(0, ids)
        weights = shifted.exp()
        return finish(ids, peak, shifted, weights, room.scatter_add(0, index, weights))

    return call


def _focal(x, labels):
    losses = functional.cross_entropy(x, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def _sigmoid_focal(x, t):
    p, losses = x.sigmoid(), functional.binary_cross_entropy_with_logits(x, t, reduction="none")
    return (losses * (1 - p * t - (1 - p) * (1 - t)) ** 2).mean()


def _kl(p, q):
    return functional.kl_div(q.log(), p, reduction="none").sum(-1)


def _weighted_var(x, w):
    total = w.sum(-1, True)
    return (w * (x - (w * x).sum(-1, True) / total).square()).sum(-1) / total[..., 0]


def _of_eigenvalues(function):
    def call(a):
        values, vectors = torch.linalg.eigh(a)
        return vectors * function(values)[..., None, :] @ vectors.mT

    return call


def _top_k(k):
    def sample(x):
        values, classes = x.topk(min(k, x.shape[-1]))
        return classes.gather(-1, torch.multinomial(values.softmax(-1), 1))

    return sample


def _top_p(x):
    """As transformers' TopPLogitsWarper does it."""
    ranked, order = x.sort(-1)
    dropped = ranked.softmax(-1).cumsum(-1) <= 0.1
    kept = x.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf)
    return torch.multinomial(kept.softmax(-1), 1)


class Torch(Framework):
    peers = {  # noqa: RUF012
        "replace_nan": lambda x: torch.where(x.isnan(), 0, x),
        "nan_to_num": torch.nan_to_num,
        "apply_where": lambda x: torch.where(x > 0, x.log(), 0),
        "multiply_no_nan": lambda x, y: torch.where(y == 0, 0, x * y),
        "divide_no_nan": lambda x, y: torch.where(y == 0, 0, x / y),
        "xlogx": lambda x: torch.xlogy(x, x),
        "xlogy": torch.xlogy,
        "log1mexp": lambda x: torch.log1p(-x.exp()),
        "softplus": functional.softplus,
        "log_sigmoid": functional.logsigmoid,
        "logaddexp": torch.logaddexp,
        "logsubexp": lambda x, y: x + torch.log1p(-(y - x).exp()),
        "softmax": lambda x: x.softmax(-1),
        "softmax, learned temperature": lambda x, t: (x / t).softmax(-1),
        "log_softmax": lambda x, axis=-1: x.log_softmax(axis),
        "logsumexp": lambda x: x.logsumexp(-1),
        "entropy": lambda p: torch.special.entr(p).sum(-1),
        "entropy_from_logits": lambda x: torch.distributions.Categorical(
            logits=x, validate_args=False
        ).entropy(),
        "kl_divergence": _kl,
        "kl_divergence_from_logits": _kl_from_logits,
        "weight_entropy": lambda w: torch.special.entr((size := w.abs()) / size.sum()).sum(),
        "cross_entropy": functional.cross_entropy,
        "cross_entropy, smoothed": lambda x, y: functional.cross_entropy(x, y, label_smoothing=0.1),
        "cross_entropy, soft targets": functional.cross_entropy,
        "nll_loss": functional.nll_loss,
        "sigmoid_cross_entropy": functional.binary_cross_entropy_with_logits,
        "attention": functional.scaled_dot_product_attention,
        "sqrt": torch.sqrt,
        "norm": lambda x: torch.linalg.vector_norm(x, dim=-1),
        "normalize": lambda x: functional.normalize(x, dim=-1),
        "std": lambda x: x.std(-1, correction=0),
        "cosine_similarity": lambda a, b: functional.cosine_similarity(a, b, -1),
        "angle": lambda a, b: functional.cosine_similarity(a, b, -1).acos(),
        "log_softplus": lambda x: functional.softplus(x).log(),
        "inverse_softplus": lambda x: x.expm1().log(),
        "log_cosh": lambda x: x.cosh().log(),
        "logsumexp, weighted": lambda x, w: (x + w.log()).logsumexp(-1),
        "logcumsumexp": lambda x: x.logcumsumexp(-1),
        "segment_softmax": _by_segment(lambda ids, _, x, e, sums: e / sums.index_select(0, ids)),
        "segment_log_softmax": _by_segment(
            lambda ids, _, x, e, sums: x - sums.log().index_select(0, ids)
        ),
        "segment_logsumexp": _by_segment(lambda ids, peak, x, e, sums: peak + sums.log()),
        "log_prob": lambda x, y: x.log_softmax(-1).gather(-1, y[:, None])[:, 0],
        "entropy, normalize": lambda p: torch.special.entr(p / p.sum(-1, True)).sum(-1),
        "kl_divergence, normalize": lambda p, q: _kl(p / p.sum(-1, True), q / q.sum(-1, True)),
        "js_divergence_from_logits": _jensen_shannon,
        "kl_estimate": lambda p, q: (d := q - p).exp() - 1 - d,
        "cross_entropy, temperature": lambda x, y: functional.cross_entropy(x / 0.7, y),
        "cross_entropy, focal": _focal,
        "sigmoid_cross_entropy, pos_weight": lambda x, t, w: (
            functional.binary_cross_entropy_with_logits(x, t, pos_weight=w)
        ),
        "sigmoid_cross_entropy, focal": _sigmoid_focal,
        "power": lambda x: x**0.3,
        "power, learned exponent": torch.pow,
        "log_ndtr": torch.special.log_ndtr,
        "log_ndtr_interval": lambda lo, hi: (torch.special.ndtr(hi) - torch.special.ndtr(lo)).log(),
        "log_rising_factorial": lambda x, n: (x + n).lgamma() - x.lgamma(),
        "var, weighted": _weighted_var,
        "matrix_sqrt": _of_eigenvalues(torch.sqrt),
        "matrix_rsqrt": _of_eigenvalues(torch.rsqrt),
        "matrix_log": _of_eigenvalues(torch.log),
        "polar": lambda a: (factors := torch.linalg.svd(a, False)).U @ factors.Vh,
        "atan2": torch.atan2,
        "sum": lambda x: x.sum(-1),
        "sum, masked": lambda x, mask: (x * mask).sum(-1),
        "mean": lambda x: x.mean(-1),
        "mean, masked": lambda x, mask: (x * mask).sum(-1) / mask.sum(-1),
        "mean, weighted": lambda x, w: (x * w).sum(-1) / w.sum(-1),
        "var": lambda x: x.var(-1, correction=0),
        "standardize": lambda x: functional.layer_norm(x, x.shape[-1:], eps=1e-5),
        "rms_normalize": lambda x: functional.rms_norm(x, x.shape[-1:], eps=1e-5),
        "filter_logits, top_k=5": lambda x: x.masked_fill(
            x < x.topk(5).values[..., -1:], -torch.inf
        ),
        "sample": lambda x: torch.multinomial(x.softmax(-1), 1),
        "sample, top_k=10": _top_k(10),
        "sample, top_k=50": _top_k(50),
        "sample, top_p=0.9": _top_p,
        "sample_probs": lambda p: torch.multinomial(p, 1),
    }

    def array(self, values, dtype, repeats):
        tensor = torch.from_numpy(values).to(self.device)
        tensor = tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor
        return torch.cat([tensor] * repeats) if tensor.ndim and repeats > 1 else tensor

    def timed(self, function, arrays, moving):
        if self.name == "torch.compile":
            function = torch.compile(_with_own_code(function), fullgraph=True, dynamic=False)
        if not moving:
            return lambda: function(*arrays)
        leaves = [array.detach().requires_grad_() for array in arrays[:moving]]
        arrays = [*leaves, *arrays[moving:]]
        incoming = torch.rand_like(function(*arrays))
        return lambda: torch.autograd.grad(function(*arrays), leaves, incoming)

    def copy(self, array):
        return array.clone

    def masked(self, x, mask):
        return torch.where(mask, x, -torch.inf)


def _with_own_code(function):
    """torch.compile keeps, and limits, its compilations by code object."""

    def call(*arrays):
        return function(*arrays)

    call.__code__ = call.__code__.replace()
    return call


def ways(device):
    return [Torch("torch", device), Torch("torch.compile", device)]
