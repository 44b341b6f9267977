"""Lengths and directions, with torch's signatures."""

import operator
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

import nanproof as nf
from nanproof.torch._coverage import instead_of, require, require_floats, written_to
from nanproof.torch._dtypes import promoted, widened, widened_by_autocast

Dim: TypeAlias = int | Sequence[int] | None


def reduced_axes(dim: Dim) -> int | tuple[int, ...] | None:
    """To torch's reductions, no dimension means every one."""
    return (tuple(dim) or None) if isinstance(dim, Sequence) else dim


def _direction(x: Tensor, dim: Dim, eps: float, *, slope_in_length: bool) -> Tensor:
    """`x` over its length, or over `eps` where that is more.

    With `slope_in_length`, `eps` passes a gradient to the length that it replaces.
    """
    direction = nf.normalize(x, reduced_axes(dim))
    if eps == 0:
        return direction
    length = nf.norm(x if slope_in_length else x.detach(), reduced_axes(dim), keepdims=True)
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
    require(p == 2)
    return written_to(out, _direction(widened_by_autocast(input), dim, eps, slope_in_length=False))


@instead_of(F.cosine_similarity)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """`torch.nn.functional.cosine_similarity`. With ``eps=0``, a zero vector gives 0."""
    require(isinstance(x1, Tensor) and isinstance(x2, Tensor))
    dim = operator.index(dim)
    require(eps >= 0 and (x1.is_floating_point() or x2.is_floating_point()))
    pair = promoted(*torch.broadcast_tensors(widened_by_autocast(x1), widened_by_autocast(x2)))
    if eps == 0:
        return nf.cosine_similarity(pair[0], pair[1], dim)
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
    require(ord == 2 and (dtype is None or torch.promote_types(x.dtype, dtype) == dtype))
    x = widened_by_autocast(x) if dtype is None else x.to(dtype)
    return written_to(out, nf.norm(x, reduced_axes(dim), keepdims=keepdim))
