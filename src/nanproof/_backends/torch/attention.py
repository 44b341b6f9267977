"""Torch's fused attention, for the eager CPU calls in which it obeys the rules."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nanproof._backends.torch import internals, tensors
from nanproof._core import routes
from nanproof._core.backend import Backend
from nanproof._core.dtypes import LARGEST, working
from nanproof._core.op import Task
from nanproof._core.typing import Array, ArrayLike
from nanproof._formulas.visibility import visible_keys, without_unseen


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> routes.Outcome:
    if reason := _unfit(task, arrays):
        return reason
    dtype, diagonal, (mask, _, scale) = working(task.dtype), task.options[0], arrays[3:]
    q, k, v = (backend.cast(x, dtype) for x in arrays[:3])
    if isinstance(scale, torch.Tensor):
        q, scale = q * backend.cast(scale, dtype), 1.0
    causal = mask is None and diagonal == "upper_left"
    visible = None if causal else visible_keys(backend, q, k, mask, None, diagonal)
    if not _stays_finite(q, k, v, scale, dtype):
        if visible is not None:
            q, k, v = without_unseen(backend, q, k, v, visible)
        if visible is None or not _stays_finite(q, k, v, scale, dtype):
            return "an input is not finite, or a score may overflow"

    def four(x: Array) -> Array:
        return x if x is None or x.ndim == 4 else x[(None,) * (4 - x.ndim)]

    attend = torch.nn.functional.scaled_dot_product_attention
    if torch.is_autocast_enabled("cpu"):
        attend = torch.autocast("cpu", enabled=False)(attend)
    output = attend(*map(four, (q, k, v, visible)), is_causal=causal, scale=scale)
    output = backend.narrow(output if q.ndim == 4 else output.reshape(q.shape), task.dtype)
    return _attach(backend, task, output, *arrays) if output.requires_grad else output, "native", 0


def _unfit(task: Task, arrays: Sequence[ArrayLike]) -> str:
    q, k, v, _, bias, _ = arrays
    if bias is not None or task.options[1]:
        return "it takes no bias, and returns no weights"
    if internals.is_traced():
        return tensors.TRACED
    given = tensors.tensors_in(arrays)
    if any(type(tensor) not in tensors.PLAIN_TYPES for tensor in given):
        return tensors.NOT_PLAIN
    if not all(tensor.is_cpu for tensor in given):
        return "checking that the inputs are finite would wait for the device"
    if (
        q.ndim > 4
        or k.shape[:-2] != q.shape[:-2]
        or v.shape != k.shape
        or not q.numel() * k.numel()
    ):
        return "it does not take these shapes"
    return ""


def _stays_finite(q: Array, k: Array, v: Array, scale: float | None, dtype: str) -> bool:
    """It makes NaN of a score that overflows, and has no rules for other non-finite values."""
    try:
        lengths = [torch.linalg.vector_norm(x.detach()).item() for x in (q, k, v)]
        score = lengths[0] * lengths[1] * max(1, abs(scale or 1))
        return bool(2 * score < LARGEST[dtype]) and math.isfinite(lengths[2])
    except RuntimeError:  # a mode that holds no values
        return False


class _AnyOrder(torch.autograd.Function):  # type: ignore[misc]
    """The fused backward has no derivative, so a backward that needs one takes the formula."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, task: Task, output: Array, *arrays: ArrayLike) -> Array:
        ctx.backend, ctx.task = backend, task
        tensors.save(ctx, arrays)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Array) -> tuple[Array | None, ...]:
        count = len(ctx.needs_input_grad) - 3
        if not torch.is_grad_enabled() and not internals.is_traced():
            routes.note(ctx.task.op.name, "backward", "native", "", 0)
            return None, None, incoming, *[None] * count
        wanted = tensors.wanted_in(ctx.needs_input_grad[3:])
        routes.note(ctx.task.op.name, "backward", "formula", tensors.AGAIN, 0)
        with routes.suspended():
            found = tensors.formula_gradients(
                ctx.backend.evaluate, ctx.task, tensors.saved(ctx), wanted, incoming
            )
        return None, None, None, *tensors.in_place_of(wanted, found, count)


_attach = internals.bare_apply(_AnyOrder)
