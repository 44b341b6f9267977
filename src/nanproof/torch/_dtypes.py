"""Torch's choice of dtypes, autocast included."""

import functools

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


def result_dtype(*operands: Tensor | float) -> torch.dtype:
    """`torch.result_type` with a float among the operands, in a form that the compiler traces.

    To torch, and not to nanproof, a 0-d tensor yields to any float tensor that has dimensions.
    """
    floats = [x for x in operands if isinstance(x, Tensor) and x.is_floating_point()]
    dtypes = [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats]
    return functools.reduce(torch.promote_types, dtypes or [torch.get_default_dtype()])


def as_float(tensor: Tensor) -> Tensor:
    """Integers and booleans as the default float."""
    return tensor.to(result_dtype(tensor))


def promoted(*operands: Tensor | float) -> list[Tensor]:
    dtype = result_dtype(*operands)
    return [x.to(dtype) if isinstance(x, Tensor) else float(x) for x in operands]
