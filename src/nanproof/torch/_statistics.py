"""Means, spreads and normalisations, with torch's signatures."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

import nanproof as nf
from nanproof._calls.arguments import is_number
from nanproof.torch._coverage import (
    axes_of,
    instead_of,
    laid_out_as,
    own_copy,
    require,
    require_floats,
    written_to,
)
from nanproof.torch._dtypes import widened, widened_by_autocast
from nanproof.torch._vectors import Dim, nan_if_infinite


@instead_of(torch.mean)
def mean(
    input: Tensor,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.mean`. An empty row gives 0."""
    input = input if dtype is None else input.to(dtype=dtype)
    require_floats(input)
    return written_to(out, nf.mean(own_copy(input), axes_of(input, dim, keepdim), keepdims=keepdim))


def _spread(
    function: Callable[..., Tensor],
    input: Tensor,
    dim: Dim,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
) -> Tensor:
    """`nf.std` or `nf.var`, from any of torch's three signatures."""
    require_floats(input)
    if isinstance(dim, bool) and unbiased is None:
        dim, unbiased = None, dim
    if unbiased is not None:
        require(correction is None and isinstance(unbiased, bool), "`unbiased` does not fit")
        correction = int(unbiased)
    correction = 1 if correction is None else correction
    require(is_number(correction) and 0 <= correction < math.inf, "`correction` is out of range")
    axes = axes_of(input, dim, keepdim)
    return function(nan_if_infinite(input), axes, correction=correction, keepdims=keepdim)


@instead_of(torch.std)
def std(
    input: Tensor,
    dim: Dim = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.std`. An empty or constant row, a row of one entry included, gives 0."""
    return written_to(out, _spread(nf.std, input, dim, unbiased, keepdim, correction))


@instead_of(torch.var)
def var(
    input: Tensor,
    dim: Dim = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.var`. An empty or constant row, a row of one entry included, gives 0."""
    return written_to(out, _spread(nf.var, input, dim, unbiased, keepdim, correction))


def _trailing_axes(
    input: Tensor, shape: Sequence[int], *parameters: Tensor | None
) -> tuple[int, ...]:
    require_floats(input)
    require(isinstance(shape, Sequence) and len(shape) > 0, "`normalized_shape` holds no size")
    shapes = [input.shape[-len(shape) :], *(x.shape for x in parameters if x is not None)]
    require(all(own == tuple(shape) for own in shapes), "`normalized_shape` does not fit")
    return tuple(range(-len(shape), 0))


@instead_of(F.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, which is left to torch unless `eps` is 0.

    A constant row then standardizes to 0.
    """
    require(eps == 0, "`eps` keeps it finite")
    axes, input = _trailing_axes(input, normalized_shape, weight, bias), widened_by_autocast(input)
    result = nf.standardize(nan_if_infinite(widened(input)), axes)
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(input.dtype)


@instead_of(F.rms_norm)
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, which is left to torch unless `eps` is 0.

    A row of zeros then stays zero.
    """
    require(eps == 0, "`eps` keeps it finite")
    axes, input = _trailing_axes(input, normalized_shape, weight), widened_by_autocast(input)
    result = nf.rms_normalize(nan_if_infinite(widened(input)), axes)
    result = (result if weight is None else result * weight).to(input.dtype)
    is_channels_last = input.ndim > 3 and input.movedim(1, -1).is_contiguous()
    return laid_out_as(input, result) if is_channels_last else result
