"""Torch's fused attention, and the eager CPU calls in which its inputs show that it is safe."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nanproof._backends.torch import device_attention, internals, tensors
from nanproof._core import routes
from nanproof._core.backend import Backend
from nanproof._core.dtypes import LARGEST, SMALLEST_NORMAL, working
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran, Refusal
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._formulas.visibility import (
    simplest_diagonal,
    visible_keys,
    with_query_heads,
    without_unseen,
)

# The fused backward pass keeps a row's largest score and its log-total in one number. A larger
# score would round the total away, and the weights that it makes again would not sum to 1.
_LARGEST_SCORE = 2.0**8
_LARGE_SCORES = "a score may be too large for the fused backward pass"


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if refusal := _unfit(task, arrays):
        return refusal
    is_compiling = torch.compiler.is_compiling()
    if arrays[0].is_cpu and not is_compiling:
        return _on_the_cpu(backend, task, arrays)
    if reason := device_attention.unfit(task, arrays):
        return Refusal(reason)
    output = device_attention.attend(backend, task, arrays)
    if output.requires_grad and not is_compiling:
        output = _attach(backend, task, output, *arrays)
    return Ran(output, "native")


def _on_the_cpu(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if not _fits_the_cpu(*arrays[:3]):
        return Refusal("it does not take these shapes")
    dtype, (mask, bias, scale) = working(task.dtype), arrays[3:6]
    q, k, v = (_four(backend.cast(x, dtype)) for x in arrays[:3])
    if isinstance(scale, torch.Tensor):
        q, scale = q * backend.cast(scale, dtype), 1.0
    elif scale is not None and scale < SMALLEST_NORMAL[dtype]:  # it would multiply a mask's -inf
        q, scale = q * scale, 1.0
    diagonal = simplest_diagonal(task.options[0], q.shape[-2], k.shape[-2])
    bias = None if bias is None else backend.cast(bias, dtype)
    if (largest := _largest_score(q, k, v, scale, dtype)) is None:
        visible = visible_keys(backend, q, k, mask, bias, diagonal)
        if visible is not None:
            k, v = with_query_heads(backend, k, q), with_query_heads(backend, v, q)
            q, k, v = without_unseen(backend, q, k, v, visible)
            largest = _largest_score(q, k, v, scale, dtype)
        if largest is None:
            return Refusal("an input is not finite, or a score may overflow")
    if bias is not None:
        visible = visible_keys(backend, q, k, mask, None, diagonal)
        mask, diagonal = bias if visible is None else torch.where(visible, bias, -math.inf), None
        peaks = torch.amax(mask, -1).detach()
        largest += peaks.masked_fill(peaks.isneginf(), 0).abs().max().item()
        if not 2 * largest < LARGEST[dtype]:
            return Refusal("the bias is NaN, or huge throughout a row")

    k, v = (x.expand(len(q), -1, -1, -1) for x in (k, v))
    attend = (
        torch.autocast("cpu", enabled=False)(_attend)
        if torch.is_autocast_enabled("cpu")
        else _attend
    )
    output = attend(backend, q, k, v, mask, diagonal, scale)
    rank = max(arrays[0].ndim, arrays[1].ndim)
    output = backend.narrow(output if rank == 4 else output.reshape(q.shape[-rank:]), task.dtype)
    if output.requires_grad:
        output = output if largest <= _LARGEST_SCORE else output.detach()
        output = _attach(backend, task, output, *arrays)
    return Ran(output, "native")


def _four(x: Tensor) -> Tensor:
    return x if x is None or x.ndim == 4 else x[(None,) * (4 - x.ndim)]


def _attend(
    backend: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    diagonal: str | None,
    scale: float | None,
) -> Tensor:
    """With no array of queries by keys for the diagonal, where there is a way."""

    def fused(q: Tensor, mask: Tensor | None, *, causal: bool = False) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, _four(mask), is_causal=causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
        )

    if diagonal == "upper_left":
        if mask is None:
            return fused(q, None, causal=True)
        # The kernel takes a mask beside its diagonal, which the public call refuses.
        offsets = torch.where(_four(mask), q.new_zeros(()), -math.inf)
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
        return internals.cpu_attention(q, k, v, 0.0, True, attn_mask=offsets, scale=scale)[0]
    if diagonal == "lower_right" and mask is None:
        # With the queries in reverse, each row of the mask is the last one moved along by a key.
        queries, keys = q.shape[-2], k.shape[-2]
        line = torch.cat([q.new_zeros(keys), q.new_full((queries,), -math.inf)])
        return fused(q.flip(-2), line.as_strided((queries, keys), (1, 1))).flip(-2)
    return fused(q, visible_keys(backend, q, k, mask, None, diagonal))


def _unfit(task: Task, arrays: Sequence[ArrayLike]) -> Refusal | None:
    if task.options[1] or arrays[-1] is not None:
        return Refusal("it returns no weights, and its dropout has another random stream")
    if not torch.compiler.is_compiling() and internals.is_traced():
        return tensors.TRACED
    if any(type(tensor) not in tensors.PLAIN_TYPES for tensor in tensors.tensors_in(arrays)):
        return tensors.NOT_PLAIN
    return None


def _fits_the_cpu(q: Tensor, k: Tensor, v: Tensor) -> bool:
    leading = zip((1, 1, *q.shape)[-4:-2], (1, 1, *k.shape)[-4:-2], strict=True)
    return bool(
        max(q.ndim, k.ndim) <= 4
        and all(own >= shared for own, shared in leading)
        and v.shape == k.shape
        and q.numel() * k.numel()
    )


def _largest_score(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, dtype: str
) -> float | None:
    """A bound on the scores' size; None if one may overflow, or an input is not finite."""
    try:
        lengths = [torch.linalg.vector_norm(x.detach(), dim=-1).max().item() for x in (q, k, v)]
    except RuntimeError:  # a mode that holds no values
        return None
    product: float = lengths[0] * lengths[1]
    factor: float = q.shape[-1] ** -0.5 if scale is None else scale
    stays_finite = 2 * product * max(1, factor) < LARGEST[dtype] and math.isfinite(lengths[2])
    return product * factor if stays_finite else None


class _AnyOrder(torch.autograd.Function):  # type: ignore[misc]
    """Takes the formula's gradient if `output` is detached, or the gradient needs a derivative."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, task: Task, output: Tensor, *arrays: ArrayLike
    ) -> Tensor:
        ctx.backend, ctx.task = backend, task
        tensors.save(ctx, arrays)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        count = len(ctx.needs_input_grad) - 3
        is_fused = ctx.needs_input_grad[2]
        if is_fused and not torch.is_grad_enabled() and not internals.is_traced():
            routes.note(ctx.task.op.name, "backward", "native", "", 0)
            return None, None, incoming, *[None] * count
        wanted = tensors.wanted_in(ctx.needs_input_grad[3:])
        reason = tensors.AGAIN.reason if is_fused else _LARGE_SCORES
        routes.note(ctx.task.op.name, "backward", "formula", reason, 0)
        with routes.suspended():
            found = tensors.formula_gradients(
                ctx.backend.evaluate, ctx.task, tensors.saved(ctx), wanted, incoming
            )
        return None, None, None, *tensors.in_place_of(wanted, found, count)


_attach = internals.bare_apply(_AnyOrder)
