"""The fused inference calls of torch's attention layers, as the steps that they stand for.

Eager layers avoid these under any mode. `torch.compile` overlooks modes when it makes that choice.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

_PADDING = 1  # the `mask_type` of a mask of keys


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    features: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    """The layers make this call only for self-attention, with the batch first."""
    x = query.transpose(0, 1)
    output, weights = F.multi_head_attention_forward(
        *(x, x, x, features, heads, in_weight, in_bias),
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=out_weight,
        out_proj_bias=out_bias,
        key_padding_mask=mask if mask_type == _PADDING else None,
        attn_mask=None if mask is None or mask_type == _PADDING else mask.flatten(0, 1),
        need_weights=need_weights,
        average_attn_weights=average_weights,
    )
    return output.transpose(0, 1).contiguous(), weights


def encoder_layer(x: Tensor, *arguments: Any) -> Tensor:
    attention, (gelu, norm_first, eps) = arguments[:6], arguments[6:9]
    norms, linears = (arguments[9:11], arguments[11:13]), (arguments[13:15], arguments[15:17])
    mask, mask_type = arguments[17:]

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(*(x, x, x, *attention, mask, False, False, mask_type))[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(x, *linears[0])), *linears[1])

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, x.shape[-1:], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), x.shape[-1:], weight, bias, eps)
    return x
