"""The CPU kernels as custom operators, for `torch.compile` to call.

Export gets the formula, so that an exported program needs only torch. So do `torch.func` and
forward mode, which a custom operator would give wrong derivatives with no error.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from nanproof import _kernels
from nanproof._backends.torch import kernels as torch_kernels
from nanproof._backends.torch.backend import TORCH
from nanproof._core.op import Task
from nanproof._core.typing import Array

_SLOTS = 6  # autograd does not follow a list of optional tensors
_ARGUMENTS = "str formula, str dtype, int axis, bool squeeze, int count, " + ", ".join(
    f"Tensor? array{i}" for i in range(_SLOTS)
)
# With more batch axes than this, a kernel may find no plan for some strides.
_HIGHEST_RANK = 5


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kernels_may_run() -> bool:
    # Traced by torch 2.11, `is_exporting` is always true.
    if torch.compiler.is_exporting() or _kernels.state.suspended:
        return False
    return _kernels.cpu_kernels() is not None


def run(task: Task, tensors: Sequence[Array | None]) -> Array | None:
    """A task's value as one operator; None if the formula should be traced."""
    lead: Array = tensors[0]
    if task.axis is None or task.name not in _kernels.PROGRAMS:
        return None
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return None
    for i, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if type(tensor) not in torch_kernels.PLAIN_TYPES or tensor.device.type != "cpu":
            return None
        if tensor.dtype == torch.float16 or (
            tensor.requires_grad and i >= _kernels.PROGRAMS[task.name]
        ):
            return None
    if not 0 < lead.ndim <= _HIGHEST_RANK or not _kernels_may_run():
        return None
    formula = f"{task.formula.__module__}:{task.formula.__name__}"
    padded = [*tensors, *[None] * (_SLOTS - len(tensors))]
    return _value(formula, task.dtype, task.axis, task.squeeze, len(tensors), *padded)


def _unpack(
    formula: str, dtype: str, axis: int, squeeze: bool, count: int, *slots: Array
) -> tuple[Task, Sequence[Array]]:
    module, _, name = formula.partition(":")
    return Task(getattr(importlib.import_module(module), name), dtype, axis, squeeze), slots[:count]


@torch.library.custom_op("nanproof::value", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor")  # type: ignore[untyped-decorator]
def _value(*arguments: Any) -> Array:
    task, tensors = _unpack(*arguments)
    results = torch_kernels.launch(task, tensors)
    if results is None:
        return task.evaluate(TORCH, *tensors).clone(memory_format=torch.contiguous_format)
    return results[0]


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "nanproof::gradients",
    mutates_args=(),
    schema=f"(Tensor incoming, int[] wanted, {_ARGUMENTS}) -> Tensor[]",
)
def _gradients(incoming: Array, wanted: Sequence[int], *arguments: Any) -> list[Array]:
    task, tensors = _unpack(*arguments)
    if tensors[0].numel() == 0:
        return _gradient_types(incoming, wanted, *arguments)
    # Autograd may stand for zeros by a tensor that has no memory.
    incoming = incoming if torch_kernels.owns_its_values(incoming) else incoming.clone()
    results = torch_kernels.launch(task, [*tensors, incoming], tuple(wanted))
    if results is None:
        raise RuntimeError(f"No kernel fits the gradient of {task.name}; set NANPROOF_KERNELS=off.")
    return results


def _value_type(*arguments: Any) -> Array:
    task, (lead, *_) = _unpack(*arguments)
    shape = list(lead.shape)
    if task.name not in _kernels.ENTRY_VALUED:
        assert task.axis is not None
        shape[task.axis] = 1
        if task.squeeze:
            del shape[task.axis]
    return lead.new_empty(shape, dtype=getattr(torch, task.dtype))


def _gradient_types(incoming: Array, wanted: Sequence[int], *arguments: Any) -> list[Array]:
    tensors = _unpack(*arguments)[1]
    return [tensors[i].new_empty(tensors[i].shape) for i in wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Array) -> None:
    ctx.settings = inputs[:-_SLOTS]
    ctx.save_for_backward(*inputs[-_SLOTS:])


def _backward(ctx: Any, incoming: Array) -> tuple[Array | None, ...]:
    arguments = (*ctx.settings, *ctx.saved_tensors)
    wanted = [i for i, needed in enumerate(ctx.needs_input_grad[len(ctx.settings) :]) if needed]
    if torch.is_grad_enabled():
        task, tensors = _unpack(*arguments)
        found = torch_kernels.formula_gradients(TORCH, task, tensors, wanted, incoming)
    else:
        found = _gradients(incoming, wanted, *arguments)
    return *[None] * len(ctx.settings), *torch_kernels.in_place_of(wanted, found, _SLOTS)


_value.register_fake(_value_type)
_value.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(_gradient_types)
