"""Means, spreads and normalisations, with torch's signatures."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

import nanproof as nf
from nanproof.torch._coverage import instead_of, require, require_floats, written_to
from nanproof.torch._dtypes import widened, widened_by_autocast
from nanproof.torch._vectors import Dim, reduced_axes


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
    return written_to(out, nf.mean(input, reduced_axes(dim), keepdims=keepdim))


def _spread_options(
    dim: Dim, unbiased: bool | None, correction: float | None
) -> tuple[int | tuple[int, ...] | None, float]:
    """The axis and the correction, from any of torch's three signatures."""
    if isinstance(dim, bool):
        require(unbiased is None)
        dim, unbiased = None, dim
    if unbiased is None:
        return reduced_axes(dim), 1 if correction is None else correction
    require(correction is None and isinstance(unbiased, bool))
    return reduced_axes(dim), int(unbiased)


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
    require_floats(input)
    axis, correction = _spread_options(dim, unbiased, correction)
    return written_to(out, nf.std(input, axis, correction=correction, keepdims=keepdim))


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
    require_floats(input)
    axis, correction = _spread_options(dim, unbiased, correction)
    return written_to(out, nf.var(input, axis, correction=correction, keepdims=keepdim))


def _trailing_axes(
    input: Tensor, shape: Sequence[int], *parameters: Tensor | None
) -> tuple[int, ...]:
    require_floats(input)
    require(len(shape) > 0 and input.shape[-len(shape) :] == tuple(shape))
    for parameter in parameters:
        require(parameter is None or parameter.shape == tuple(shape))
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
    require(eps == 0)
    axes, input = _trailing_axes(input, normalized_shape, weight, bias), widened_by_autocast(input)
    result = nf.standardize(widened(input), axes)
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
    require(eps == 0)
    axes, input = _trailing_axes(input, normalized_shape, weight), widened_by_autocast(input)
    result = nf.rms_normalize(widened(input), axes)
    return (result if weight is None else result * weight).to(input.dtype)
