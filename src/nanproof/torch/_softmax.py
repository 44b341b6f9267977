"""The softmax family, with torch's signatures."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import nanproof as nf
from nanproof._backends.torch import internals, tensors
from nanproof._calls.arguments import is_number
from nanproof._calls.rows import over_rows
from nanproof._core.backend import Backend
from nanproof._core.op import Op, op
from nanproof._functions.softmax import _strict_log_softmax, _strict_softmax
from nanproof.torch._coverage import (
    axes_of,
    axis_of,
    instead_of,
    is_eager,
    require,
    require_floats,
    require_tensors,
    written_to,
)
from nanproof.torch._dtypes import as_float, result_dtype, widened_by_autocast


@op("row")
def _softmax_gradient(backend: Backend, probs: Tensor, incoming: Tensor) -> Tensor:
    incoming = backend.xp.where(backend.xp.equal(probs, 0.0), 0.0, incoming)
    return probs * (incoming - backend.sum(probs * incoming))


@op("row")
def _log_softmax_gradient(backend: Backend, log_probs: Tensor, incoming: Tensor) -> Tensor:
    incoming = backend.xp.where(backend.xp.equal(log_probs, -math.inf), 0.0, incoming)
    return incoming - backend.xp.exp(log_probs) * backend.sum(incoming)


def _normalized(op: Op, input: Tensor, axis: int, temperature: Tensor | float = 1.0) -> Tensor:
    # Torch's result is always contiguous, and callers take views of it.
    result: Tensor = over_rows(op, {"x": input}, axis, where=None, temperature=temperature)
    return result.contiguous()


class _SavingTheResult(torch.autograd.Function):  # type: ignore[misc]
    """As torch does, so that the input may be changed in place, or freed."""

    @staticmethod
    def forward(ctx: Any, op: Op, input: Tensor, axis: int) -> Tensor:
        result = _normalized(op, input, axis).detach()  # a view could not be changed in place
        ctx.op, ctx.axis = op, axis
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[None, Tensor, None]:
        op = _softmax_gradient if ctx.op is _strict_softmax else _log_softmax_gradient
        operands = {"result": ctx.saved_tensors[0], "incoming": incoming}
        return None, over_rows(op, operands, ctx.axis), None


def along(
    op: Op, input: Tensor, dim: int, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """The op of `softmax` or `log_softmax`, with the arguments of `torch.softmax`."""
    require_tensors(input)
    input = widened_by_autocast(input) if dtype is None else input.to(dtype=dtype)
    require_floats(input)
    saves = is_eager() and tensors.needs_backward([input])
    run = _SavingTheResult.apply if saves else _normalized
    return written_to(out, run(op, input, axis_of(input, dim)))


def _dim(name: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    # Two more frames stand between the warning and the caller than in torch.
    return internals.implicit_softmax_dim(name, input.ndim, stacklevel + 2) if dim is None else dim


@instead_of(F.softmax)
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.softmax`. A row that is all `-inf` gives zeros."""
    return along(_strict_softmax, input, _dim("softmax", input, dim, _stacklevel), dtype)


@instead_of(F.log_softmax)
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`. A result of `-inf` passes no gradient back."""
    return along(_strict_log_softmax, input, _dim("log_softmax", input, dim, _stacklevel), dtype)


@instead_of(F.gumbel_softmax)
def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """`torch.nn.functional.gumbel_softmax`, with torch's noise. A small `tau` overflows nothing."""
    require_floats(logits)
    require(eps == 1e-10, "`eps` is deprecated")
    axis, temperature = axis_of(logits, dim), _as_temperature(tau, logits, dim)
    noise = torch.empty_like(logits, memory_format=torch.contiguous_format).exponential_().log()
    noisy = widened_by_autocast((logits - noise).to(result_dtype(logits, tau)))
    soft = _normalized(_strict_softmax, noisy, axis, temperature)
    if not hard:
        return soft
    largest, index = soft.max(axis, keepdim=True)
    chosen = torch.zeros_like(soft).scatter(axis, index, (largest > 0).to(soft.dtype))
    return chosen - soft.detach() + soft


def _as_temperature(tau: Any, logits: Tensor, dim: int) -> Tensor | float:
    if not isinstance(tau, Tensor):
        require(is_number(tau) and 0 <= tau <= torch.finfo().max, "`tau` is not a temperature")
        return float(tau)
    tau = tau[(None,) * (logits.ndim - tau.ndim)] if tau.ndim else tau
    by_row = tau.ndim == logits.ndim and all(
        n == 1 or n == size for n, size in zip(tau.shape, logits.shape, strict=True)
    )
    require(tau.ndim == 0 or (by_row and tau.shape[dim] == 1), "`tau` is not one for each row")
    return tau


@instead_of(torch.logsumexp)
def logsumexp(
    input: Tensor, dim: int | Sequence[int], keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`torch.logsumexp`. A result of `-inf` has gradient 0."""
    require_tensors(input)
    axes = axes_of(input, dim, keepdim)
    require(axes is not None or (input.ndim == 0 and dim is not None), "`dim` names no dimension")
    input = widened_by_autocast(as_float(input))
    return written_to(out, nf.logsumexp(input, axes, keepdims=keepdim))


@instead_of(torch.logcumsumexp)
def logcumsumexp(input: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """`torch.logcumsumexp`. Entries and results of `-inf` pass no gradient."""
    require_floats(input)
    return written_to(out, nf.logcumsumexp(input, axis_of(input, dim)))
