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

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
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
    """False for what has its own idea of torch's functions: a sparse or masked tensor, a proxy."""
    if not isinstance(value, Tensor):
        return not hasattr(type(value), "__torch_function__")
    if value.layout is not torch.strided or value.is_nested:
        return False
    return type(value) is Tensor or not internals.overrides_functions(type(value))


def require(condition: object) -> None:
    if not condition:
        raise ValueError("nanproof.torch leaves this call to torch.")


def require_floats(*values: object) -> None:
    require(all(isinstance(value, Tensor) and value.dtype in FLOATS for value in values))


def is_known_within(values: Tensor, low: float, high: float) -> bool:
    """False also where looking is impossible, as in a trace, or would wait for a device."""
    if not values.is_cpu or values.numel() == 0:
        return False
    values = values.detach()
    return bool(TORCH.truth((values.amin() >= low) & (values.amax() <= high)))


def written_to(out: Tensor | None, result: Tensor) -> Tensor:
    """`result`, in `out` if there is one."""
    if out is None:
        return result
    require(out.dtype == result.dtype and out.device == result.device)
    require(out.shape == result.shape or out.numel() == 0)
    require(not (torch.is_grad_enabled() and (result.requires_grad or out.requires_grad)))
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
