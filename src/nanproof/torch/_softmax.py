"""The softmax family, with torch's signatures."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

import nanproof as nf
from nanproof._backends.torch import internals
from nanproof.torch._coverage import instead_of, require, require_floats, written_to
from nanproof.torch._dtypes import as_float, widened_by_autocast


def along(
    function: Callable[[Tensor, int], Tensor],
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`nf.softmax` or `nf.log_softmax`, with the arguments of `torch.softmax`."""
    require(isinstance(input, Tensor))
    input = widened_by_autocast(input) if dtype is None else input.to(dtype=dtype)
    require_floats(input)
    # Torch's result is always contiguous, and callers take views of it.
    return written_to(out, function(input, operator.index(dim)).contiguous())


def _dim(name: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    # Two more frames stand between the warning and the caller than in torch.
    return internals.implicit_softmax_dim(name, input.ndim, stacklevel + 2) if dim is None else dim


@instead_of(F.softmax)
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.softmax`. A row that is all `-inf` gives zeros."""
    return along(nf.softmax, input, _dim("softmax", input, dim, _stacklevel), dtype)


@instead_of(F.log_softmax)
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`. A result of `-inf` passes no gradient back."""
    return along(nf.log_softmax, input, _dim("log_softmax", input, dim, _stacklevel), dtype)


@instead_of(torch.logsumexp)
def logsumexp(
    input: Tensor, dim: int | Sequence[int], keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`torch.logsumexp`. An infinite result has gradient 0."""
    axis = tuple(dim) if isinstance(dim, Sequence) else operator.index(dim)
    input = widened_by_autocast(as_float(input))
    require(axis != () or input.ndim == 0)
    return written_to(out, nf.logsumexp(input, axis, keepdims=keepdim))


@instead_of(torch.logcumsumexp)
def logcumsumexp(input: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """`torch.logcumsumexp`. Infinite entries and results pass no gradient."""
    require_floats(input)
    return written_to(out, nf.logcumsumexp(input, operator.index(dim)))
