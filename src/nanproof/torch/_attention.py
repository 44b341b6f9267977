"""Torch's own fused attention, with the guards that a mask needs."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from nanproof._backends.torch.backend import TORCH
from nanproof._formulas.visibility import visible_keys
from nanproof.torch._coverage import (
    instead_of,
    is_eager,
    is_seen_to_hold,
    note_native,
    require,
    require_floats,
    require_tensors,
)
from nanproof.torch._dtypes import narrowed_by_autocast


@instead_of(F.scaled_dot_product_attention)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`.

    A query with no key gives zeros. A key hidden from all may hold anything, as may its value.
    """
    require_floats(query, key, value)
    require(min(query.ndim, key.ndim, value.ndim) >= 2, "an operand has too few dimensions")
    if is_causal and scale is not None and scale <= 0:  # the CPU's kernel would scale its `-inf`
        operands = query * scale, key, value
        return scaled_dot_product_attention(
            *operands, attn_mask, dropout_p, is_causal, scale=1.0, enable_gqa=enable_gqa
        )
    queries, keys = query.shape[-2], key.shape[-2]
    attend = functools.partial(
        F.scaled_dot_product_attention,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )
    if attn_mask is None:
        require(is_causal and keys > queries, "no key is hidden")
        seen = torch.arange(keys, device=key.device).unsqueeze(-1) < queries
        output = attend(query, _cleared(key, seen), _cleared(value, seen))
    else:
        require_tensors(attn_mask)
        sizes = zip(attn_mask.shape[::-1], (keys, queries), strict=False)
        require(all(n == 1 or n == size for n, size in sizes), "the mask does not fit")
        mask = narrowed_by_autocast(_without_repeats(attn_mask))
        allowed = mask if mask.dtype == torch.bool else mask != -math.inf
        diagonal = "upper_left" if is_causal else None
        visible: Tensor = visible_keys(TORCH, query, key, allowed, None, diagonal)
        seen, sees = visible.any(-2).unsqueeze(-1), visible.any(-1, keepdim=True)
        operands = _cleared(query, sees), _cleared(key, seen), _cleared(value, seen)
        if _has_safe_empty_rows(query):
            output = attend(*operands, attn_mask)
        else:
            opened = mask | ~sees if mask.dtype == torch.bool else torch.where(sees, mask, 0.0)
            output = _cleared(attend(*operands, opened), sees)
    note_native("scaled_dot_product_attention")
    return output


def _has_safe_empty_rows(query: Tensor) -> bool:
    """The CPU's kernels give zeros for a query with no key. Others may give NaN, or a mean."""
    return bool(query.is_cpu)


def _without_repeats(mask: Tensor) -> Tensor:
    """An expanded mask at the size that it is stored in."""
    if mask.requires_grad or not is_eager():
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-1])]


def _cleared(x: Tensor, needed: Tensor) -> Tensor:
    """`x`, in its own shape and layout, with zeros in the rows that no batch or head needs."""
    while needed.ndim > x.ndim:
        needed = needed.any(0)
    for axis in range(-needed.ndim, -1):
        own, given = x.shape[axis], needed.shape[axis]
        if given != 1 and given != own:
            require(0 < own < given and given % own == 0, "the mask does not fit")
            needed = torch.unflatten(needed, axis, (own, given // own)).any(axis)
    if is_seen_to_hold(Tensor.all, needed):
        return x
    return torch.where(torch.ones_like(x[..., :1], dtype=torch.bool) & needed, x, 0.0)


def without_padding(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *others: object,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    **_: object,
) -> tuple[object, ...]:
    """The positional arguments of `multi_head_attention_forward`, with zeros for padded keys.

    A NaN there would pass through the projections' gradients, and through the scores that torch
    computes itself for `need_weights`. Other self-attention keeps its single projection.
    """
    mask = key_padding_mask
    if mask is not None and (need_weights or query is not key) and mask.ndim in (1, 2):
        padded = (mask == -math.inf if mask.is_floating_point() else mask.bool()).t().unsqueeze(-1)
        if padded.shape[:-1] == key.shape[:-1] == value.shape[:-1]:
            cleared = key.masked_fill(padded, 0.0)
            key, value = cleared, cleared if value is key else value.masked_fill(padded, 0.0)
    return query, key, value, *others
