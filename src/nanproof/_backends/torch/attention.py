"""Torch's fused attention, for the eager CPU calls in which it obeys the rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from nanproof import _kernels
from nanproof._backends.torch import kernels as torch_kernels
from nanproof._core.dtypes import LARGEST
from nanproof._core.typing import Array

if TYPE_CHECKING:
    from nanproof._core.backend import Backend
    from nanproof._core.op import Task


def run(b: Backend, task: Task, tensors: Sequence[Array | None]) -> Array | None:
    """The output of the `attend` task; None if the formula has to run."""
    given = [tensor for tensor in tensors if tensor is not None]
    (only_causal, return_weights), (q, k, v, _) = task.options, given[:4]
    visible, bias = tensors[4:]
    if return_weights or _kernels.setting() == "off" or bias is not None:
        return None
    if not all(torch_kernels.owns_its_values(tensor) and tensor.is_cpu for tensor in given):
        return None
    if q.ndim > 4 or k.shape[:-2] != q.shape[:-2] or v.shape != k.shape:
        return None
    # It makes NaN of a score that overflows, and has no rules for other non-finite values.
    size_q, size_k, size_v = (float(x.detach().abs().amax()) for x in (q, k, v))
    limit = LARGEST[task.dtype]
    if (
        not (size_q * size_k * q.shape[-1] < limit and size_v * k.shape[-2] < limit)
        or given[3].any()
    ):
        return None

    def four(x: Array) -> Array:
        return x[(None,) * (4 - x.ndim)]

    mask = None if only_causal or visible is None else four(visible)
    with torch.autocast("cpu", enabled=False):
        output = torch.nn.functional.scaled_dot_product_attention(
            four(q), four(k), four(v), mask, is_causal=only_causal, scale=1.0
        ).reshape(q.shape)
    return _AnyOrder.apply(b, task, output, *tensors) if output.requires_grad else output


class _AnyOrder(torch.autograd.Function):  # type: ignore[misc]
    """The fused backward has no derivative, so a backward that needs one takes the formula."""

    @staticmethod
    def forward(ctx: Any, b: Backend, task: Task, output: Array, *tensors: Array) -> Array:
        ctx.backend, ctx.task = b, task
        ctx.save_for_backward(*tensors)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Array) -> tuple[Array | None, ...]:
        tensors = ctx.saved_tensors
        if not torch.is_grad_enabled() and torch_kernels.unobserved():
            return None, None, incoming, *[None] * len(tensors)
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        with _kernels.suspended():
            found = torch_kernels.formula_gradients(
                ctx.backend, ctx.task, tensors, wanted, incoming
            )
        return None, None, None, *torch_kernels.in_place_of(wanted, found, len(tensors))
