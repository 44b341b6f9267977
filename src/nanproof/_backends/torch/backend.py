"""Torch's routes, in order. `torch.compile` traces this, so it keeps no state."""

from collections.abc import Sequence

import torch

from nanproof._backends.torch import (
    attention,
    first_order,
    internals,
    kernels,
    output_layer,
    portable,
    repeats,
    tensors,
    triton,
)
from nanproof._backends.torch.operations import TorchOperations
from nanproof._core.backend import Backend
from nanproof._core.dtypes import HALVES, LARGEST
from nanproof._core.op import Task
from nanproof._core.routes import (
    FastRoute,
    Outcome,
    Ran,
    Refusal,
    choose,
    give_up,
    native,
    switched_off,
)
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._formulas.projection import LayerOp

# `torch.where` is slower than a kernel, but starts sooner.
_LARGEST_SELECTION = 2**12


def _select(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    """With a fill that has no gradient, the formula is one operation."""
    x, keep, fill = arrays
    if not (type(x) is torch.Tensor and x.is_cpu and keep.numel() <= _LARGEST_SELECTION):
        return None
    if backend.dtype_of(x) != task.dtype or task.dtype in HALVES:
        return None
    if type(fill) is float and abs(fill) > LARGEST[task.dtype]:
        return None
    if type(fill) is not float and (
        fill.requires_grad or fill.dtype != x.dtype or internals.is_transformed()
    ):
        return None
    return Ran(torch.where(keep, x, fill), "native")


def _without_internals(*_: object) -> Outcome:
    reason = f"this torch has no {internals.MISSING}"
    return (
        Refusal(reason) if torch.compiler.is_compiling() else give_up("torch has changed", reason)
    )


def _when_traced(*_: object) -> Outcome:
    return tensors.TRACED


def _formula(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
    if not (internals.MISSING or switched_off()) and kernels.steps_aside_for_a_mode(task, arrays):
        with kernels.saving_as_a_kernel_does(arrays):
            return backend.evaluate(task, arrays)
    return backend.evaluate(task, arrays)


class TorchBackend(TorchOperations):
    routes = (_without_internals,) if internals.MISSING else (native, kernels.run, portable.run)
    fused_attention = staticmethod(attention.run)
    in_chunks = staticmethod(output_layer.run)
    to_first_order = staticmethod(first_order.run)
    plain_select = staticmethod(_select)

    def without_kernels(self, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
        """A task's value again, for a backward pass that no kernel serves."""
        if triton.failure and isinstance(outcome := portable.run(self, task, arrays), Ran):
            return outcome.result
        return self.evaluate(task, arrays)

    def run(self, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
        if not torch.compiler.is_compiling():
            result = choose("forward", self.routes, _formula, self, task, tensors.savable(arrays))
            if (steps := repeats.observed.steps) is not None:
                steps.append(repeats.Step(self, task, arrays, result))
            return result
        route: FastRoute = _when_traced
        if torch.compiler.is_dynamo_compiling():
            from nanproof._backends.torch import compiled, compiled_layer

            route = compiled_layer.run if isinstance(task.op, LayerOp) else compiled.run
            route = _without_internals if internals.MISSING else route
        return choose("forward", (route,), Backend.evaluate, self, task, arrays)


TORCH = TorchBackend()
