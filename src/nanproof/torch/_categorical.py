"""A categorical distribution that survives masks and infinities."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, distributions
from torch.distributions import constraints
from torch.distributions.utils import lazy_property

import nanproof as nf
from nanproof._backends.torch.backend import TORCH
from nanproof._calls.arguments import check_broadcasts_to
from nanproof._formulas.guards import masked
from nanproof._formulas.overflow import nan_where
from nanproof.torch._dtypes import as_float, widened


class Categorical(distributions.Categorical):  # type: ignore[misc]
    """`torch.distributions.Categorical`, with a mask, and with no clipping of probabilities.

    A class that is masked, `-inf` or of probability 0 is never drawn, has log-probability `-inf`,
    and adds nothing to the entropy or to a KL divergence. Classes that are `+inf` share the draws,
    but every other figure of their row is NaN, since it has overflowed.

    Parameters
    ----------
    probs, logits : Tensor
        One of the two, with the classes on the last axis. Neither has to be normalised.
    validate_args : bool, optional
        As in torch: whether to raise at once for a NaN or a negative probability.
    mask : Tensor of bool, optional
        Broadcasts to them. A class where it is false is excluded, and may hold anything. A row
        with every class masked is padding: its `log_prob` and entropy are 0, and `sample` raises.
    """

    arg_constraints: ClassVar = {
        "probs": constraints.independent(constraints.nonnegative, 1),  # an empty row sums to 0
        "logits": constraints.real_vector,
    }

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
        *,
        mask: Tensor | None = None,
    ) -> None:
        if not isinstance(validate_args, int | None):
            raise TypeError(
                f"`validate_args` must be True, False or None, got {type(validate_args).__name__}. "
                "Pass a mask by its name, as in mask=legal."
            )
        name, given = ("logits", logits) if probs is None else ("probs", probs)
        if given is None or (probs is not None and logits is not None):
            raise ValueError("Pass either `probs` or `logits`, and not both.")
        if not isinstance(given, Tensor) or given.is_complex():
            kind = given.dtype if isinstance(given, Tensor) else type(given).__name__
            raise TypeError(f"`{name}` must be a tensor of real numbers, got {kind}.")
        given = as_float(given)
        if given.ndim == 0:
            raise ValueError(f"`{name}` is 0-d; it needs an axis of classes.")
        self.mask = None if mask is None else _checked_mask(mask, given)
        # Halves are normalised in float32, and only the results are rounded.
        kept: Tensor = masked(TORCH, widened(given), self.mask, -math.inf if probs is None else 0.0)
        normalized = nf.log_softmax(kept) if probs is None else _shares(kept)
        self._limit = normalized if probs is None else nf.xlogy(1.0, normalized)
        self._num_events = given.shape[-1]
        if given.numel() == 0:  # torch's checks fail on it
            validate_args = False
        setattr(self, name, normalized)
        distributions.Distribution.__init__(self, given.shape[:-1], validate_args=validate_args)

        # Only now, so that a row that has overflowed passes the checks, and can be sampled.
        overflowed = (kept == math.inf).any(-1, keepdim=True)
        overflow: Tensor = nan_where(TORCH, overflowed, overflowed.new_zeros((), dtype=kept.dtype))
        self._log_probs = self._limit + overflow
        self._param = (self._log_probs if probs is None else normalized + overflow).to(given.dtype)
        setattr(self, name, self._param)

    @lazy_property  # type: ignore[untyped-decorator]
    def logits(self) -> Tensor:
        return self._log_probs.to(self._param.dtype)

    @lazy_property  # type: ignore[untyped-decorator]
    def probs(self) -> Tensor:
        return nf.softmax(self._log_probs).to(self._param.dtype)

    def expand(
        self, batch_shape: Sequence[int], _instance: "Categorical | None" = None
    ) -> "Categorical":
        new: Categorical = self._get_checked_instance(Categorical, _instance)
        super().expand(batch_shape, new)
        new._limit = self._limit.expand(new.param_shape)
        new._log_probs = self._log_probs.expand(new.param_shape)
        new.mask = None if self.mask is None else self.mask.expand(new.param_shape)
        return new

    @property
    def mode(self) -> Tensor:
        return self._limit.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = nf.sample(self._limit, num_samples=math.prod(sample_shape))
        return draws.movedim(-1, 0).reshape((*sample_shape, *self.batch_shape)).contiguous()

    def log_prob(self, value: Tensor) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"`value` must be a tensor of classes, got {type(value).__name__}.")
        shape = torch.broadcast_shapes(value.shape, self.batch_shape)
        nll = nf.nll_loss(
            self._log_probs.expand(*shape, self._num_events),
            value.expand(shape),
            ignore_index=None,
            sample_weight=None if self.mask is None else self.mask.any(-1).expand(shape),
            reduction="none",
        )
        return (0.0 - nll).to(self._param.dtype)

    def entropy(self) -> Tensor:
        return nf.entropy_from_logits(self._log_probs).to(self._param.dtype)


def _checked_mask(mask: Tensor, like: Tensor) -> Tensor:
    mask = torch.as_tensor(mask, device=like.device)
    if mask.is_floating_point():
        raise TypeError(
            f"`mask` has dtype {mask.dtype}, but a float mask may be additive. Pass a bool or "
            "integer mask that is true where classes are kept."
        )
    check_broadcasts_to("mask", tuple(mask.shape), tuple(like.shape))
    return mask.bool().expand(like.shape)


def _shares(weights: Tensor) -> Tensor:
    """Weights over their total. Taking the direction first deals with overflow and infinities."""
    direction = nf.normalize(weights)
    total = direction.sum(-1, keepdim=True)
    return direction / torch.where(direction.any(-1, keepdim=True), total, 1.0)


def _log_probs(distribution: distributions.Categorical) -> Tensor:
    if isinstance(distribution, Categorical):
        return distribution._log_probs
    # Torch's logits are clipped where a probability is 0.
    return distribution.logits.masked_fill(distribution.probs == 0, -math.inf)


def _kl_divergence(p: distributions.Categorical, q: distributions.Categorical) -> Tensor:
    divergence = nf.kl_divergence_from_logits(_log_probs(p), _log_probs(q))
    return divergence.to(torch.promote_types(p._param.dtype, q._param.dtype))


distributions.register_kl(Categorical, Categorical)(_kl_divergence)
distributions.register_kl(Categorical, distributions.Categorical)(_kl_divergence)
distributions.register_kl(distributions.Categorical, Categorical)(_kl_divergence)
