"""Which calls this layer answers, and how the rest reach torch."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from nanproof._backends.torch import internals
from nanproof._backends.torch.backend import TORCH

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def instead_of(
    original: Callable[..., object],
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Send to `original` each call that the decorated function, or nanproof inside it, refuses.

    Torch then either serves the call or raises the error that its callers expect.
    """

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            if all(is_ordinary(value) for value in (*args, *kwargs.values())):
                named = {_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
                try:
                    return function(*args, **named)  # type: ignore[arg-type]
                except (TypeError, ValueError):
                    pass
            return original(*args, **kwargs)  # type: ignore[return-value]

        return call

    return decorate


def is_ordinary(value: object) -> bool:
    """False for a sparse, nested or complex tensor, and for what overrides torch's functions."""
    if not isinstance(value, Tensor):
        return not hasattr(type(value), "__torch_function__")
    if value.layout is not torch.strided or value.is_nested or value.is_complex():
        return False
    return type(value) is Tensor or not internals.overrides_functions(type(value))


def require(condition: object) -> None:
    if not condition:
        raise ValueError("nanproof.torch leaves this call to torch.")


def require_floats(*values: object) -> None:
    require(all(isinstance(value, Tensor) and value.dtype in _FLOATS for value in values))


def is_seen_to_hold(condition: Callable[[Tensor], Tensor], values: Tensor) -> bool:
    """For choosing a faster way. False for values that are traced, move, or lie on a device."""
    if torch.compiler.is_compiling() or internals.MISSING or internals.is_traced():
        return False
    if values.requires_grad or not values.is_cpu or values.numel() == 0:
        return False
    return bool(TORCH.truth(condition(values)))


def written_to(out: Tensor | None, result: Tensor) -> Tensor:
    """`result`, in `out` if there is one."""
    if out is None:
        return result
    require(out.dtype == result.dtype and out.device == result.device)
    require(out.shape == result.shape or out.numel() == 0)
    require(not (torch.is_grad_enabled() and (result.requires_grad or out.requires_grad)))
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
