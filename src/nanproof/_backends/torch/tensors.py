"""What all of torch's routes need to know of their tensors."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from nanproof._core.op import Task
from nanproof._core.routes import Refusal
from nanproof._core.typing import ArrayLike, Tensor

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_NUMBER_TYPES = frozenset({float, int})
TRACED = Refusal("a transform or a tracer has to see the operations")
AGAIN = Refusal("the gradient is to be differentiated again")
NOT_PLAIN = Refusal("a tensor is of a subclass, or has no memory of its own")


def tensors_in(arrays: Sequence[ArrayLike]) -> list[Tensor]:
    return [array for array in arrays if isinstance(array, torch.Tensor)]


def needs_backward(arrays: Sequence[ArrayLike]) -> bool:
    for array in arrays:
        if array is not None and getattr(array, "requires_grad", False):
            return bool(torch.is_grad_enabled())
    return False


def savable(arrays: Sequence[ArrayLike]) -> Sequence[ArrayLike]:
    """Autograd cannot save a tensor from `inference_mode`, since it has no version counter."""
    for array in arrays:
        if type(array) is torch.Tensor and array.is_inference() and needs_backward(arrays):
            return [
                a.clone() if type(a) is torch.Tensor and a.is_inference() else a for a in arrays
            ]
    return arrays


def save(ctx: Tensor, arrays: Sequence[ArrayLike]) -> None:
    """Python numbers are kept beside the tensors."""
    ctx.numbers = {}
    if not _NUMBER_TYPES.isdisjoint(map(type, arrays)):
        ctx.numbers = {i: a for i, a in enumerate(arrays) if type(a) in _NUMBER_TYPES}
        arrays = [None if i in ctx.numbers else a for i, a in enumerate(arrays)]
    ctx.save_for_backward(*arrays)


def without_the_callers_hooks() -> AbstractContextManager[None]:
    """Checkpointing must not take a graph that is built in this block for the model's."""
    hooks: AbstractContextManager[None] = torch.autograd.graph.saved_tensors_hooks(
        torch.Tensor.detach, lambda tensor: tensor
    )
    return hooks


def saved(ctx: Tensor) -> list[ArrayLike]:
    arrays = list(ctx.saved_tensors)
    for i, number in ctx.numbers.items():
        arrays[i] = number
    return arrays


@functools.cache
def wanted_in(needs_input_grad: tuple[bool, ...]) -> tuple[int, ...]:
    return tuple(i for i, needed in enumerate(needs_input_grad) if needed)


def in_place_of(wanted: Sequence[int], found: Sequence[Tensor], count: int) -> list[Tensor | None]:
    """One gradient for each of `count` arrays: None for those not `wanted`."""
    gradients: list[Tensor | None] = [None] * count
    for i, gradient in zip(wanted, found, strict=True):
        gradients[i] = gradient
    return gradients


def is_whole(tensor: Tensor) -> bool:
    """False for subclasses, and for the wrappers that stand for a batch of gradients."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return type(tensor) in PLAIN_TYPES


def formula_gradients(
    evaluate: Callable[[Task, Sequence[ArrayLike]], Tensor],
    task: Task,
    arrays: Sequence[ArrayLike],
    wanted: Sequence[int],
    incoming: Tensor,
) -> list[Tensor]:
    """The `wanted` gradients by way of the formula, with a graph if one is being built."""
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view each keeps a tensor that was passed twice from being counted twice.
        own = [a.view_as(a) if isinstance(a, torch.Tensor) else a for a in arrays]
        value = evaluate(task, own)
    if not value.requires_grad:
        return [None] * len(wanted)
    options = {"create_graph": higher_order, "allow_unused": True}
    return list(torch.autograd.grad(value, [own[i] for i in wanted], incoming, **options))
