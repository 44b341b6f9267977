"""The route to the kernels from eager torch, forward and backward.

A custom backward is invisible to transforms, and fails silently under some, so in doubt the formula
runs.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nanproof._backends.torch import internals, self_check, tensors
from nanproof._backends.torch.launch import Kernel, describe, find_kernel
from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, choose
from nanproof._core.typing import Array, ArrayLike


def _observer() -> str:
    if internals.is_traced():
        return tensors.TRACED
    return "a mode has to see the operations" if internals.is_watched() else ""


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if not task.op.has_kernel:
        return ""
    if not internals.is_unobserved() and (reason := _observer()):
        return reason
    key = describe(arrays)
    if key is None:
        return tensors.NOT_PLAIN
    backward = tensors.needs_backward(arrays)
    kernel = find_kernel(task, key, backward)
    outputs = launch(kernel, arrays)
    if isinstance(outputs, str):
        return outputs
    assert isinstance(kernel, Kernel)
    result = _attach((backend, kernel, outputs), *arrays) if backward else outputs[0]
    return result, kernel.name, kernel.launches


def launch(kernel: Kernel | str, arrays: Sequence[ArrayLike]) -> list[Array] | str:
    """A kernel's outputs, or why there are none."""
    if isinstance(kernel, str):
        return kernel
    return (
        kernel(arrays) if kernel.trusted else self_check.objection(kernel, arrays) or kernel(arrays)
    )


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    """Attaches the backward kernel to a result that the forward kernel has made."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *arrays: ArrayLike) -> Array:
        ctx.backend, ctx.kernel, outputs = state
        ctx.workspace = outputs[-1] if ctx.kernel.plan.kept else None
        tensors.save(ctx, arrays)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, incoming: Array) -> tuple[Array | None, ...]:
        arrays, wanted = tensors.saved(ctx), tensors.wanted_in(ctx.needs_input_grad[1:])
        arguments = ctx, ctx.kernel.work.task, arrays, wanted, incoming
        found = choose("backward", (_gradients,), _by_formula, *arguments)
        return None, *tensors.in_place_of(wanted, found, len(arrays))


_attach = internals.bare_apply(_Fused)


def _gradients(
    ctx: Any, task: Task, arrays: list[ArrayLike], wanted: tuple[int, ...], incoming: Array
) -> Outcome:
    """Autograd itself sums a gradient to its operand's shape, and casts it."""
    if torch.is_grad_enabled():
        return tensors.AGAIN
    if torch.compiler.is_compiling() or (not internals.is_unobserved() and _observer()):
        return tensors.TRACED
    arrays = [*arrays, incoming]
    key = describe(arrays)
    if key is None:
        return tensors.NOT_PLAIN
    kept_by = None
    # A hook on saved tensors may give them back with other strides.
    if ctx.workspace is not None and key[:-1] == ctx.kernel.work.key:
        kept_by = ctx.kernel
        arrays.append(ctx.workspace)
    kernel = find_kernel(task, key, False, wanted, kept_by)
    outputs = launch(kernel, arrays)
    if isinstance(outputs, str):
        return outputs
    assert isinstance(kernel, Kernel)
    return outputs[: len(wanted)], kernel.name, kernel.launches


def _by_formula(ctx: Any, *arguments: Any) -> list[Array]:
    return tensors.formula_gradients(ctx.backend.without_kernels, *arguments)


def steps_aside_for_a_mode(task: Task, arrays: Sequence[ArrayLike]) -> bool:
    """Whether a kernel would run and be differentiated, were it not for a mode."""
    if not task.op.has_kernel or internals.is_traced() or not internals.is_watched():
        return False
    key = describe(arrays) if tensors.needs_backward(arrays) else None
    kernel = "" if key is None else find_kernel(task, key, True)
    return isinstance(kernel, Kernel) and not self_check.verdict(kernel)


@contextlib.contextmanager
def saving_as_a_kernel_does(arrays: Sequence[ArrayLike]) -> Iterator[None]:
    """Show hooks on saved tensors the arrays, and not what the formula saves in this block.

    Checkpointing runs a function twice, maybe only once under a mode, and both runs have to save
    the same tensors.
    """
    _Saves.apply(*arrays)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        yield


class _Saves(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arrays: ArrayLike) -> Array:
        tensors.save(ctx, arrays)
        return arrays[0].new_empty(())
