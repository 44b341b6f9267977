"""Which calls this layer answers, and how the rest reach torch."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from nanproof._backends.torch import internals
from nanproof._backends.torch.backend import TORCH
from nanproof._core import routes

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class LeftToTorch(Exception):
    """The signal to hand a call to torch, which serves it or raises the error that is expected."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise LeftToTorch(otherwise)


def instead_of(
    original: Callable[..., object],
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Send to `original` each call that the decorated function leaves to torch."""
    name = original.__name__

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            named = {_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
            try:
                ordinary = all(is_ordinary(value) for value in (*args, *kwargs.values()))
                require(ordinary, "a tensor is sparse, nested, complex or of a subclass")
                return function(*args, **named)  # type: ignore[arg-type]
            except LeftToTorch as signal:
                note_native(name, f"left to torch, since {signal.args[0]}")
            return original(*args, **kwargs)  # type: ignore[return-value]

        return call

    return decorate


def note_native(operation: str, reason: str = "") -> None:
    if not torch.compiler.is_compiling():
        routes.note(operation, "forward", "native", reason, 0)


def is_ordinary(value: object) -> bool:
    """False for a sparse, nested or complex tensor, and for what overrides torch's functions."""
    if not isinstance(value, Tensor):
        return not hasattr(type(value), "__torch_function__")
    if value.layout is not torch.strided or value.is_nested or value.is_complex():
        return False
    return type(value) is Tensor or not internals.overrides_functions(type(value))


def require_floats(*values: object) -> None:
    floats = all(isinstance(value, Tensor) and value.dtype in _FLOATS for value in values)
    require(floats, "an operand is not a tensor of floats")


def require_tensors(*values: object) -> None:
    require(all(isinstance(value, Tensor) for value in values), "an operand is not a tensor")


def require_broadcast(a: Tensor, b: Tensor) -> None:
    sizes = zip(a.shape[::-1], b.shape[::-1], strict=False)
    require(all(m == n or m == 1 or n == 1 for m, n in sizes), "the shapes do not broadcast")


def axis_of(input: Tensor, dim: Any) -> int:
    """A dimension that torch accepts, counted from the end."""
    require(hasattr(dim, "__index__") and not isinstance(dim, bool), "`dim` is not an integer")
    dim, rank = operator.index(dim), max(input.ndim, 1)
    require(-rank <= dim < rank, "`dim` is out of range")
    return int(dim % rank - rank)


def axes_of(input: Tensor, dim: Any, keepdim: object = False) -> int | tuple[int, ...] | None:
    """The dimensions of a reduction. To torch, none means every one."""
    require(isinstance(keepdim, bool), "`keepdim` is not a bool")
    if not isinstance(dim, Sequence):
        return None if dim is None else axis_of(input, dim)
    axes = tuple(axis_of(input, one) for one in dim)
    require(len(set(axes)) == len(axes), "`dim` repeats a dimension")
    return axes or None


def is_eager() -> bool:
    """Whether operations just run, and are not being compiled, traced or transformed."""
    return not (torch.compiler.is_compiling() or internals.MISSING or internals.is_traced())


def is_seen_to_hold(condition: Callable[[Tensor], Tensor], values: Tensor) -> bool:
    """For choosing a faster way. False for values that are traced, move, or lie on a device."""
    if not is_eager() or values.requires_grad or not values.is_cpu or values.numel() == 0:
        return False
    return bool(TORCH.truth(condition(values)))


def own_copy(input: Tensor) -> Tensor:
    """For a backward pass that reads an input which torch's lets the caller change in place."""
    return input.clone() if input.requires_grad and torch.is_grad_enabled() else input


def laid_out_as(like: Tensor, result: Tensor) -> Tensor:
    """`result`, with its axes in the order in which those of `like` lie in memory."""
    if result.shape != like.shape or (like.is_contiguous() and result.is_contiguous()):
        return result
    return torch.where(torch.ones_like(like, dtype=torch.bool), result, 0.0)


def written_to(out: Tensor | None, result: Tensor) -> Tensor:
    """`result`, in `out` if there is one."""
    if out is None:
        return result
    fits = out.dtype == result.dtype and out.device == result.device
    require(fits and (out.shape == result.shape or out.numel() == 0), "`out` does not fit")
    moves = torch.is_grad_enabled() and (result.requires_grad or out.requires_grad)
    require(not moves, "`out` cannot take a gradient")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
