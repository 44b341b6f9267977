"""Put a fast route's result into autograd. Its gradient then chooses a route of its own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nanproof._backends.torch import internals, tensors
from nanproof._core import routes
from nanproof._core.op import Task
from nanproof._core.routes import Outcome
from nanproof._core.typing import ArrayLike, Tensor


class Pull(NamedTuple):
    """What a backward pass is asked for: the gradients of the `wanted` arrays."""

    arrays: list[ArrayLike]
    wanted: tuple[int, ...]
    incoming: Tensor


class Routed:
    """One call by a fast route. It holds whatever its forward pass leaves for the backward one.

    `evaluate` gives the task's value in a way that autograd can follow.
    """

    def __init__(self, task: Task, evaluate: Callable[[Task, Sequence[ArrayLike]], Tensor]) -> None:
        self.task, self.evaluate = task, evaluate

    def value(self, arrays: Sequence[ArrayLike], needs_gradients: tuple[bool, ...]) -> Tensor:
        raise NotImplementedError

    def gradients(self, pull: Pull) -> Outcome:
        """Autograd itself sums a gradient to its operand's shape, and casts it."""
        raise NotImplementedError


def _by_route(call: Routed, _: Task, pull: Pull) -> Outcome:
    if torch.is_grad_enabled():
        return tensors.AGAIN
    if torch.compiler.is_compiling() or (not internals.is_unobserved() and internals.is_traced()):
        return tensors.TRACED
    return call.gradients(pull)


def _by_formula(call: Routed, task: Task, pull: Pull) -> list[Tensor]:
    return tensors.formula_gradients(call.evaluate, task, *pull)


def pulled_back(
    call: Routed, arrays: list[ArrayLike], needs_gradients: tuple[bool, ...], incoming: Tensor
) -> list[Tensor | None]:
    """A gradient, or None, for each of a call's arrays."""
    pull = Pull(arrays, tensors.wanted_in(needs_gradients), incoming)
    found = routes.choose("backward", (_by_route,), _by_formula, call, call.task, pull)
    return tensors.in_place_of(pull.wanted, found, len(arrays))


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Routed, *arrays: ArrayLike) -> Tensor:
        ctx.call = call
        tensors.save(ctx, arrays)
        return call.value(arrays, ctx.needs_input_grad[1:])

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, *pulled_back(ctx.call, tensors.saved(ctx), ctx.needs_input_grad[1:], incoming)


#: From a `Routed` and its arrays to its value.
attach = internals.bare_apply(_Function)
