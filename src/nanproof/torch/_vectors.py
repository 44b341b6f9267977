"""Lengths and directions, with torch's signatures."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

import nanproof as nf
from nanproof._backends.torch.backend import TORCH
from nanproof._formulas.overflow import nan_where
from nanproof.torch._coverage import (
    axes_of,
    axis_of,
    instead_of,
    laid_out_as,
    require,
    require_broadcast,
    require_floats,
    require_tensors,
    written_to,
)
from nanproof.torch._dtypes import promoted, widened, widened_by_autocast

Dim: TypeAlias = int | Sequence[int] | None


def nan_if_infinite(x: Tensor) -> Tensor:
    """Torch makes NaN of a vector that has overflowed, where nanproof would give its limit."""
    return nan_where(TORCH, x.isinf(), x)


def _direction(x: Tensor, dim: Dim, eps: float, *, slope_in_length: bool) -> Tensor:
    """`x` over its length, or over `eps` where that is more.

    With `slope_in_length`, `eps` passes a gradient to the length that it replaces.
    """
    axes, x = axes_of(x, dim), nan_if_infinite(x)
    direction = nf.normalize(x, axes)
    if eps == 0:
        return laid_out_as(x, direction)
    length = nf.norm(x if slope_in_length else x.detach(), axes, keepdims=True)
    # In float16, torch's default `eps` rounds to 0, and no vector is short.
    floor = x.new_full((), eps)
    short = length < floor
    divisor = torch.where(short, floor + (length - length.detach()), 1.0)
    return torch.where(short, torch.where(short, x, 0.0) / divisor, direction)


@instead_of(F.normalize)
def normalize(
    input: Tensor, p: float = 2.0, dim: Dim = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """`torch.nn.functional.normalize`. With ``eps=0``, a zero vector gets gradient 0."""
    require_floats(input)
    require(p == 2, "the norm is not the Euclidean")
    return written_to(out, _direction(widened_by_autocast(input), dim, eps, slope_in_length=False))


@instead_of(F.cosine_similarity)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """`torch.nn.functional.cosine_similarity`. With ``eps=0``, a zero vector gives 0."""
    require_tensors(x1, x2)
    require_floats(x1 if x1.is_floating_point() else x2)
    require_broadcast(x1, x2)
    require(eps >= 0, "`eps` is negative")
    pair = promoted(*torch.broadcast_tensors(widened_by_autocast(x1), widened_by_autocast(x2)))
    dim = axis_of(pair[0], dim)
    if eps == 0:
        return nf.cosine_similarity(nan_if_infinite(pair[0]), nan_if_infinite(pair[1]), dim)
    first, second = (_direction(x, dim, eps, slope_in_length=True) for x in pair)
    return (widened(first) * second).sum(dim).to(first.dtype)


@instead_of(torch.linalg.vector_norm)
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.linalg.vector_norm`. No square overflows or underflows on the way."""
    require_floats(x)
    require(ord == 2, "the norm is not the Euclidean")
    require(dtype is None or torch.promote_types(x.dtype, dtype) == dtype, "`dtype` is narrower")
    x = widened_by_autocast(x) if dtype is None else x.to(dtype)
    require_floats(x)
    return written_to(out, nf.norm(x, axes_of(x, dim, keepdim), keepdims=keepdim))
