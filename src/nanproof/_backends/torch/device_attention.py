"""Torch's fused attention where no value may be read: on a device, and in compiled code.

What takes no part is cleared first, and a query with no key is lent some. Whatever else goes wrong
in the fused kernels is made NaN.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from nanproof._backends.torch import internals
from nanproof._backends.torch.operations import has_autocast
from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._formulas.visibility import simplest_diagonal, visible_keys

# The fused backward pass keeps a row's largest score and its log-total in one number, which then
# holds the total to about 3 digits in float32, and to a half's own precision in a half.
_LARGEST_SCORES = {torch.float64: 2.0**26, torch.float32: 2.0**12}
_LARGEST_HALF_SCORE = 2.0**15
# The fused kernels want a multiple of this many features.
_FEATURES = 8
# With fewer queries than this share of the keys, a mask costs less than padding the queries does.
_LEAST_PADDED_SHARE = 1 / 8
_PLAIN_SCALES = 2.0**-10, 2.0**10


def unfit(task: Task, arrays: Sequence[ArrayLike]) -> str:
    q, k, v = arrays[:3]
    if task.dtype == "float64" and q.device.type != "cpu":
        return "no fused kernel takes float64"
    heads = [_heads(x) for x in (k, v)]
    if 0 in (*q.shape, *k.shape, *v.shape) or min(heads) not in (1, max(heads)):
        return "it does not take these shapes"
    return ""


def _heads(x: Tensor) -> Any:
    return x.shape[-3] if x.ndim > 2 else 1


def attend(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
    q, k, v, mask, bias, scale = arrays[:6]
    result_dtype, rank = getattr(torch, task.dtype), max(q.ndim, k.ndim, v.ndim)
    dtype = result_dtype
    if bias is not None and bias.dtype != dtype:
        dtype = torch.promote_types(dtype, torch.float32)
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    shared = max(_heads(k), _heads(v))
    q = _four(q.to(dtype), batch, max(_heads(q), shared))
    k, v = (_four(x.to(dtype), batch, shared) for x in (k, v))
    mask, bias = (None if x is None else _four(x, batch) for x in (mask, bias))
    bias = None if bias is None else bias.to(dtype)

    queries, keys = q.shape[-2], k.shape[-2]
    diagonal, lead = simplest_diagonal(task.options[0], queries, keys), 0
    is_by_key = bias is None and (mask is None or mask.shape[1] == mask.shape[2] == 1)
    if diagonal == "lower_right" and is_by_key and queries >= keys * _LEAST_PADDED_SHARE:
        diagonal, lead = "upper_left", keys - queries
        q = pad(q, (0, 0, lead, 0))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    with _without_autocast(q):
        if diagonal == "upper_left" and is_by_key and (mask is None or q.shape[-2] == keys):
            output = _causal(q, k[..., : q.shape[-2], :], v[..., : q.shape[-2], :], mask, scale)
        else:
            visible = visible_keys(backend, q, k, mask, bias, diagonal)
            output = _masked(q, k, v, visible, bias, scale)
    output = pad(output, (0, 0, -lead, 0)) if lead else output
    shape = (*batch, *output.shape[1:])
    output = output.reshape(shape[len(shape) - rank :])
    return output if dtype == result_dtype else backend.narrow(output, task.dtype)


def _without_autocast(x: Tensor) -> Any:
    return torch.autocast(x.device.type, enabled=False) if has_autocast(x) else nullcontext()


def _four(x: Tensor, batch: Sequence[int], heads: int | None = None) -> Tensor:
    """With one axis for the batch. Without `heads`, what broadcasts still does."""
    x = x.reshape((1,) * (3 - x.ndim) + x.shape)
    if heads is None and math.prod(x.shape[:-3]) == 1:
        return x.reshape(1, *x.shape[-3:])
    sizes = x.shape[-3] if heads is None else heads, *x.shape[-2:]
    return x.expand(*batch, *sizes).reshape(math.prod(batch), *sizes)


def _masked(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, bias: Tensor | None, scale: ArrayLike
) -> Tensor:
    if visible is None:
        return _guarded(q, k, v, scale)
    visible = _four(visible, visible.shape[:-3])
    has_key, seen = visible.any(-1, keepdim=True), visible.any(-2).unsqueeze(-1)
    if seen.shape[1] > k.shape[1]:
        seen = seen.unflatten(1, (k.shape[1], -1)).any(2)
    offsets = torch.where(visible, q.new_zeros(()) if bias is None else bias, -math.inf)
    offsets = offsets.where(has_key, 0.0)
    if bias is not None:  # a bias that is huge throughout a row would round its scores away
        offsets = offsets - offsets.detach().amax(-1, keepdim=True)
    offsets = offsets.expand(-1, -1, -1, k.shape[-2]).contiguous()
    cleared = q.where(has_key, 0.0), k.where(seen, 0.0), v.where(seen, 0.0)
    return _guarded(*cleared, scale, offsets=offsets).where(has_key, 0.0)


def _causal(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: ArrayLike) -> Tensor:
    """Not every kernel takes a mask beside its diagonal, so a mask of keys becomes a feature."""
    if mask is None:
        return _guarded(q, k, v, scale, causal=True)
    seen = mask.mT.expand(-1, -1, k.shape[-2], -1)
    has_key = seen.cumsum(-2, dtype=torch.int32) > 0
    cleared = q.where(has_key, 0.0), k.where(seen, 0.0), v.where(seen, 0.0)
    return _guarded(*cleared, scale, causal=True, repelled=(has_key, ~seen)).where(has_key, 0.0)


def _guarded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: ArrayLike,
    *,
    offsets: Tensor | None = None,
    causal: bool = False,
    repelled: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The queries and the keys that are `repelled` get a score far below any other."""
    wide = torch.promote_types(q.dtype, torch.float32)
    if isinstance(scale, torch.Tensor) or not _PLAIN_SCALES[0] <= scale <= _PLAIN_SCALES[1]:
        q, scale = (q.to(wide) * scale).to(q.dtype), 1.0
    lengths = [
        torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True, dtype=wide) for x in (q, k)
    ]
    longest = lengths[1].amax(-2, keepdim=True).repeat_interleave(q.shape[1] // k.shape[1], 1)
    bound = lengths[0] * longest * scale
    # All the scores of an infinite query may be `-inf`, and would pass for masked.
    is_lost = ~q.detach().isfinite().all(-1, keepdim=True)
    if repelled is not None:
        far = min(torch.finfo(q.dtype).max, torch.finfo(wide).max ** 0.45)
        q = torch.cat([q, (repelled[0].to(q.dtype) * far).expand(*q.shape[:-1], 1)], -1)
        k = torch.cat([k, (repelled[1].to(q.dtype) * -far).expand(*k.shape[:-1], 1)], -1)
        is_lost = is_lost | (bound > 0.5 * far * far * scale)
    features = (max(q.shape[-1], v.shape[-1]) + _FEATURES - 1) // _FEATURES * _FEATURES
    output = _by_groups(
        _widened(q, features), _widened(k, features), _widened(v, features), offsets, causal, scale
    )
    output = output[..., : v.shape[-1]] + torch.where(is_lost, math.nan, output.new_zeros(()))
    if not output.requires_grad:
        return output
    is_large = bound > _LARGEST_SCORES.get(q.dtype, _LARGEST_HALF_SCORE)
    return _Doubted.apply(output, is_lost | is_large)


def _widened(x: Tensor, features: int) -> Tensor:
    x = x if x.shape[-1] == features else pad(x, (0, features - x.shape[-1]))
    return x if x.stride(-1) == 1 else x.contiguous()


def _takes_groups(q: Tensor, offsets: Tensor | None) -> bool:
    return bool(q.is_cpu or (q.is_cuda and q.element_size() == 2 and offsets is None))


def _by_groups(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """A kernel that takes no grouped heads takes one group at a time, with views of its keys."""
    group = q.shape[1] // k.shape[1]
    if group == 1 or _takes_groups(q, offsets):
        return _fused(q, k, v, offsets, causal, scale)
    masks = [offsets] * k.shape[1]
    if offsets is not None and offsets.shape[1] > 1:
        masks = offsets.split(group, 1)
    keys, values = ([x.expand(-1, group, -1, -1) for x in whole.split(1, 1)] for whole in (k, v))
    groups = zip(q.split(group, 1), keys, values, masks, strict=True)
    return torch.cat([_fused(*each, causal, scale) for each in groups], 1)


def _fused(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor | None, causal: bool, scale: float
) -> Tensor:
    if q.is_meta:  # it stands for a card, but torch would choose the unfused steps for it
        offsets = None if offsets is None else offsets.expand(*q.shape[:-1], -1)
        return internals.efficient_attention(q, k, v, offsets, True, 0.0, causal, scale=scale)[0]
    options = {} if k.shape[1] == q.shape[1] else {"enable_gqa": True}
    return scaled_dot_product_attention(q, k, v, offsets, is_causal=causal, scale=scale, **options)


class _Doubted(torch.autograd.Function):  # type: ignore[misc]
    """Makes NaN of any gradient that reaches a query which is in doubt."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, in_doubt: Tensor) -> Tensor:
        ctx.save_for_backward(in_doubt)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        return incoming.masked_fill(ctx.saved_tensors[0] & (incoming != 0), math.nan), None
