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
from nanproof._backends.torch.routed import Pull, Routed, attach
from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran, Refusal
from nanproof._core.typing import ArrayLike, Tensor


def _observer() -> Refusal | None:
    if internals.is_traced():
        return tensors.TRACED
    return Refusal("a mode has to see the operations") if internals.is_watched() else None


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if not task.op.has_kernel:
        return None
    if not internals.is_unobserved() and (refusal := _observer()):
        return refusal
    key = describe(arrays)
    if key is None:
        return tensors.NOT_PLAIN
    backward = tensors.needs_backward(arrays)
    kernel = find_kernel(task, key, backward)
    outputs = launch(kernel, arrays)
    if isinstance(outputs, Refusal):
        return outputs
    assert isinstance(kernel, Kernel)
    result = attach(Fused(backend, kernel, outputs), *arrays) if backward else outputs[0]
    return Ran(result, kernel.name, kernel.launches)


def launch(kernel: Kernel | Refusal, arrays: Sequence[ArrayLike]) -> list[Tensor] | Refusal:
    """A kernel's outputs, or why there are none."""
    if isinstance(kernel, Refusal):
        return kernel
    return (
        kernel(arrays) if kernel.trusted else self_check.objection(kernel, arrays) or kernel(arrays)
    )


class Fused(Routed):
    """A result that the forward kernel has already made."""

    def __init__(self, backend: Any, kernel: Kernel, outputs: list[Tensor]) -> None:
        super().__init__(kernel.work.task, backend.without_kernels)
        self._kernel, self._outputs = kernel, outputs
        self.pulled_by: Kernel | None = None  # the kernel that has made the gradients

    def value(self, arrays: Sequence[ArrayLike], needs_gradients: tuple[bool, ...]) -> Tensor:
        # The result holds this object, so to hold the result would make a cycle.
        result, *workspace = self._outputs
        self._outputs = workspace if self._kernel.plan.kept else []
        return result

    def gradients(self, pull: Pull) -> Outcome:
        if not internals.is_unobserved() and _observer():
            return tensors.TRACED
        arrays = [*pull.arrays, pull.incoming]
        key = describe(arrays)
        if key is None:
            return tensors.NOT_PLAIN
        kept_by = None
        # A hook on saved tensors may give them back with other strides.
        if self._outputs and key[:-1] == self._kernel.work.key:
            kept_by = self._kernel
            arrays += self._outputs
        kernel = find_kernel(self.task, key, False, pull.wanted, kept_by)
        outputs = launch(kernel, arrays)
        if isinstance(outputs, Refusal):
            return outputs
        assert isinstance(kernel, Kernel)
        self.pulled_by = kernel
        return Ran(outputs[: len(pull.wanted)], kernel.name, kernel.launches)


def steps_aside_for_a_mode(task: Task, arrays: Sequence[ArrayLike]) -> bool:
    """Whether a kernel would run and be differentiated, were it not for a mode."""
    if not task.op.has_kernel or internals.is_traced() or not internals.is_watched():
        return False
    key = describe(arrays) if tensors.needs_backward(arrays) else None
    kernel = "" if key is None else find_kernel(task, key, True)
    return isinstance(kernel, Kernel) and not self_check.has_failed(kernel)


@contextlib.contextmanager
def saving_as_a_kernel_does(arrays: Sequence[ArrayLike]) -> Iterator[None]:
    """Show hooks on saved tensors the arrays, and not what the formula saves in this block.

    Checkpointing runs a function twice, maybe only once under a mode, and both runs have to save
    the same tensors.
    """
    _Saves.apply(*arrays)
    with tensors.without_the_callers_hooks():
        yield


class _Saves(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arrays: ArrayLike) -> Tensor:
        tensors.save(ctx, arrays)
        return arrays[0].new_empty(())
