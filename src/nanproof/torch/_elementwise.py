"""Elementwise functions, with torch's signatures."""

import torch
from torch import Tensor
from torch.nn import functional as F

import nanproof as nf
from nanproof.torch._coverage import (
    instead_of,
    own_copy,
    require,
    require_broadcast,
    require_floats,
    require_tensors,
    written_to,
)
from nanproof.torch._dtypes import as_float, promoted, widened, widened_by_autocast


@instead_of(F.softplus)
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`torch.nn.functional.softplus`. An infinite input gets gradient 0."""
    require_floats(input)
    require(beta != 0, "`beta` is 0")
    input = widened_by_autocast(input)
    scaled = input if beta == 1 else widened(input) * beta
    curve = nf.softplus(scaled) if beta == 1 else (nf.softplus(scaled) / beta).to(input.dtype)
    return torch.where((scaled > threshold) & input.isfinite(), input, curve)


@instead_of(F.logsigmoid)
def logsigmoid(input: Tensor) -> Tensor:
    """`torch.nn.functional.logsigmoid`. An infinite input gets gradient 0."""
    require_floats(input)
    return nf.log_sigmoid(own_copy(input.contiguous()))


@instead_of(torch.logaddexp)
def logaddexp(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.logaddexp`. An infinite result has gradient 0."""
    require_tensors(input, other)
    require_floats(input if input.is_floating_point() else other)
    require_broadcast(input, other)
    return written_to(out, nf.logaddexp(*promoted(input, other)))


@instead_of(torch.xlogy)
def xlogy(input: Tensor | float, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """`torch.xlogy`. Where both arguments are 0, so are both gradients."""
    tensors = [x for x in (input, other) if not isinstance(x, int | float)]
    require_tensors(*tensors or [input])
    require_broadcast(tensors[0], tensors[-1])
    return written_to(out, nf.xlogy(*promoted(input, other)))


@instead_of(torch.special.entr)
def entr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.special.entr`. It has gradient 0 at 0, and is NaN below it."""
    require_tensors(input)
    return written_to(out, 0.0 - nf.xlogx(as_float(input)))


@instead_of(torch.sqrt)
def sqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.sqrt`. It has gradient 0 at 0."""
    require_tensors(input)
    return written_to(out, nf.sqrt(own_copy(as_float(input))))


@instead_of(torch.atan2)
def atan2(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.atan2`. It has gradient 0 at the origin, and where an argument is infinite."""
    require_tensors(input, other)
    require_broadcast(input, other)
    return written_to(out, nf.atan2(*promoted(input, other)))
