"""Torch's choice of dtypes, autocast included."""

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)


def _is_autocast(tensor: Tensor) -> bool:
    """Whether autocast would change this operand of a function that it covers."""
    if tensor.is_meta or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return False
    return bool(torch.is_autocast_enabled(tensor.device.type))


def widened(tensor: Tensor) -> Tensor:
    """A half as float32, so that a chain of steps rounds to a half only once."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


def loss_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that an operand of a loss counts as."""
    return torch.float32 if _is_autocast(tensor) else tensor.dtype


def widened_by_autocast(tensor: Tensor) -> Tensor:
    """An operand of a function that autocast runs in float32, except on the CPU."""
    return tensor.float() if not tensor.is_cpu and _is_autocast(tensor) else tensor


def narrowed_by_autocast(tensor: Tensor) -> Tensor:
    """An operand of a function that autocast runs in its lower precision."""
    if not _is_autocast(tensor):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def as_float(tensor: Tensor) -> Tensor:
    """Integers and booleans as the default float."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Expected a tensor, got {type(tensor).__name__}.")
    return tensor.to(torch.result_type(tensor, 1.0))


def promoted(*pair: Tensor | float) -> list[Tensor]:
    """Two operands as floats. To torch, and not to nanproof, a 0-d tensor is as weak as a number."""
    dtype = torch.result_type(*pair)
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    return [value.to(dtype) if isinstance(value, Tensor) else float(value) for value in pair]
