"""The CPU kernels as custom operators, for `torch.compile` to call.

Export gets the formula, so that an exported program needs only torch. So do `torch.func` and
forward mode, which a custom operator would give wrong derivatives with no error. On other devices
the compiler fuses the formula itself.
"""

import ast
import functools
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch

from nanproof._backends.torch import attention, kernels, tensors, tracing
from nanproof._backends.torch.launch import Kernel, describe, find_kernel
from nanproof._backends.torch.operations import TorchOperations
from nanproof._core import routes
from nanproof._core.backend import Backend, is_python_number
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran, Refusal
from nanproof._core.typing import ArrayLike, Tensor

_SLOTS = 10  # autograd does not follow a list of optional tensors
_ARRAYS = ", ".join(f"Tensor? array{i}" for i in range(_SLOTS))
_ARGUMENTS = f"str task, SymInt width, int count, {_ARRAYS}"
_OPERATIONS = TorchOperations()

# The compiler calls these as it traces, and neither looks inside nor guards on what they read.
torch.compiler.assume_constant_result(routes.switched_off)
torch.compiler.assume_constant_result(routes.note)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_kernels() -> bool:
    return routes.setting() == "on"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _as_text(*fields: Any) -> str:
    return repr(fields)


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    """A task as one operator, which chooses its route when it runs."""
    if not task.op.has_kernel and task.op.name != "attention":
        return None
    if (refusal := tracing.refusal(arrays)) is not None:
        return refusal
    if task.op.name == "attention":
        return attention.run(backend, task, arrays)
    if not _has_kernels() or any(x.device.type != "cpu" for x in tensors.tensors_in(arrays)):
        return Refusal("the compiler fuses the formula")
    slots = [backend.number(a, task, arrays[0]) if is_python_number(a) else a for a in arrays]
    # The width stays out of the text, so that a new one compiles nothing anew.
    fixed = task._replace(options=task.options[task.op.sized :], width=1)
    text = _as_text(task.op.path, *fixed[1:])
    return Ran(_value(text, task.width, len(slots), *slots, *[None] * (_SLOTS - len(slots))), "")


@functools.cache
def _parsed(text: str) -> Task:
    path, *fields = ast.literal_eval(text)
    return Task(pkgutil.resolve_name(path), *fields)


def _task(text: str, width: int) -> Task:
    task = _parsed(text)
    return task._replace(options=(width, *task.options), width=width) if task.op.sized else task


def _launch(_: Backend, task: Task, arrays: Sequence[Tensor], *gradient: Any) -> Outcome:
    """The value; or, given `wanted` and the incoming gradient, those gradients."""
    arrays = [*arrays, *gradient[1:]]
    key = describe(arrays)
    if key is None:
        return tensors.NOT_PLAIN
    wanted = gradient[0] if gradient else ()
    kernel = find_kernel(task, key, False, wanted)
    outputs = kernels.launch(kernel, arrays)
    if isinstance(outputs, Refusal):
        return outputs
    assert isinstance(kernel, Kernel)
    return Ran(outputs[: len(wanted)] if wanted else outputs[0], kernel.name, kernel.launches)


@torch.library.custom_op("nanproof::value", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor")  # type: ignore[untyped-decorator]
def _value(text: str, width: int, count: int, *slots: Tensor) -> Tensor:
    def evaluate(backend: Backend, task: Task, arrays: Sequence[Tensor]) -> Tensor:
        return backend.evaluate(task, arrays).clone()

    return routes.choose(
        "forward", (_launch,), evaluate, _OPERATIONS, _task(text, width), slots[:count]
    ).contiguous()


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "nanproof::gradients",
    mutates_args=(),
    schema=f"(Tensor incoming, int[] wanted, {_ARGUMENTS}) -> Tensor[]",
)
def _gradients(
    incoming: Tensor, wanted: Sequence[int], text: str, width: int, count: int, *slots: Tensor
) -> list[Tensor]:
    arguments = _task(text, width), slots[:count], tuple(wanted), incoming
    found = routes.choose("backward", (_launch,), _inside_an_operator, _OPERATIONS, *arguments)
    operands = [slots[i] for i in wanted]
    return [
        gradient.sum_to_size(x.shape).to(x.dtype).contiguous()
        for gradient, x in zip(found, operands, strict=True)
    ]


def _inside_an_operator(
    backend: Backend, task: Task, arrays: Sequence[Tensor], wanted: Sequence[int], incoming: Tensor
) -> list[Tensor]:
    """Autograd is off inside an operator, but `torch.func` still works."""

    def value(*moving: Tensor) -> Tensor:
        replaced = dict(zip(wanted, moving, strict=True))
        return backend.evaluate(task, [replaced.get(i, array) for i, array in enumerate(arrays)])

    pull_back = torch.func.vjp(value, *(arrays[i] for i in wanted))[1]
    return [gradient.clone() for gradient in pull_back(incoming)]


def _value_type(text: str, width: int, count: int, *slots: Tensor) -> Tensor:
    task = _task(text, width)
    shape = torch.broadcast_shapes(*(slot.shape for slot in slots if slot is not None))
    dtype = getattr(torch, task.index_dtype or task.dtype)
    return slots[0].new_empty(task.result_shape(shape), dtype=dtype)


def _gradient_types(
    incoming: Tensor, wanted: Sequence[int], text: str, width: int, count: int, *slots: Tensor
) -> list[Tensor]:
    return [slots[i].new_empty(slots[i].shape) for i in wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.text, ctx.width, ctx.count, *slots = inputs
    ctx.save_for_backward(*slots)


def _backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
    slots, wanted = ctx.saved_tensors, tensors.wanted_in(tuple(ctx.needs_input_grad[3:]))
    if torch.is_grad_enabled():
        task = _task(ctx.text, ctx.width)
        found = tensors.formula_gradients(
            _OPERATIONS.evaluate, task, slots[: ctx.count], wanted, incoming
        )
    else:
        found = _gradients(incoming, list(wanted), ctx.text, ctx.width, ctx.count, *slots)
    return None, None, None, *tensors.in_place_of(wanted, found, _SLOTS)


_value.register_fake(_value_type)
_value.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(_gradient_types)
