"""Attention, with torch's signature."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

import nanproof as nf
from nanproof._backends.torch.backend import TORCH
from nanproof._formulas.visibility import visible_keys
from nanproof._functions.attention import Causal
from nanproof.torch._coverage import instead_of, is_seen_to_hold, require, require_floats
from nanproof.torch._dtypes import narrowed_by_autocast, widened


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
    query, key, value = (narrowed_by_autocast(x) for x in (query, key, value))
    require(query.dtype == key.dtype == value.dtype and 0 <= dropout_p <= 1)
    require(query.numel() > 0 and key.numel() > 0)
    if enable_gqa:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    where, bias = _where_and_bias(attn_mask, query.dtype)
    causal: Causal = "upper_left" if is_causal else False
    if not dropout_p:
        return nf.attention(query, key, value, where=where, bias=bias, scale=scale, causal=causal)

    # The mask is drawn as torch draws it, so that a seed gives what it gave. With no features in
    # the value, nanproof computes the weights alone.
    require(value.ndim >= 2)
    operands = widened(query), key, value[..., :0].detach()
    _, weights = nf.attention(
        *operands, where=where, bias=bias, scale=scale, causal=causal, return_weights=True
    )
    seen = _seen_values(query, key, value, where if bias is None else bias != -math.inf, is_causal)
    return TORCH.matmul(F.dropout(weights, dropout_p), widened(seen)).to(query.dtype)


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    require(shared.ndim >= 3 and query.ndim >= 3 and query.shape[-3] % shared.shape[-3] == 0)
    return shared.repeat_interleave(query.shape[-3] // shared.shape[-3], -3)


def _where_and_bias(mask: Tensor | None, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    require(mask is None or isinstance(mask, Tensor))
    if mask is None or mask.dtype == torch.bool:
        return mask, None
    mask = narrowed_by_autocast(mask)
    require(mask.dtype in (dtype, torch.float32))
    # Torch's layers spell a boolean mask as 0 and -inf, and a bias would rule out the fused route.
    if is_seen_to_hold(lambda mask: ((mask == 0) | (mask == -math.inf)).all(), mask):
        return mask == 0, None
    return None, mask


def _seen_values(
    query: Tensor, key: Tensor, value: Tensor, where: Tensor | None, is_causal: bool
) -> Tensor:
    """Zeros for the values that no query may see."""
    visible = visible_keys(TORCH, query, key, where, None, "upper_left" if is_causal else None)
    return value if visible is None else torch.where(visible.any(-2).unsqueeze(-1), value, 0.0)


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
