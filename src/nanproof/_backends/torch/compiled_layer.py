"""The output layer's chunks as custom operators, for `torch.compile` to call on any device.

The compiler would unroll a loop over the chunks, and be free to keep them all.
"""

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch

from nanproof._backends.torch import output_layer, tensors, tracing
from nanproof._backends.torch.operations import TorchOperations
from nanproof._core import routes
from nanproof._core.backend import Backend
from nanproof._core.dtypes import working
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran, Refusal
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._formulas.projection import EMPTY, Layer, Settings

_ARRAYS = ", ".join(f"Tensor? {name}" for name in Layer._fields)
_ARGUMENTS = f"str op, int[] wanted, bool entropy, SymInt? chunk_size, {_ARRAYS}"
_OPTIONS = 4
_OPERATIONS = TorchOperations()
# The operators read which rows count, which a CUDA graph cannot hold, on the CPU alone.
_MAY_WAIT = False


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if (refusal := tracing.refusal(arrays)) is not None:
        return refusal
    if arrays[0].numel() == 0 or arrays[1].numel() == 0:
        return Refusal(EMPTY)
    arrays = output_layer.apart_from_shares(arrays)
    wanted = [i for i, x in enumerate(arrays) if tensors.needs_backward([x])]
    return Ran(_value(task.op.path, wanted, *task.options[0][:-1], *arrays)[0], "")


def _unpacked(arguments: Sequence[Any]) -> tuple[Task, Layer, list[int]]:
    path, wanted, *options = arguments[:_OPTIONS]
    layer, settings = Layer(*arguments[_OPTIONS:]), Settings(*options, _MAY_WAIT)  # type: ignore[call-arg]
    dtype = working(_OPERATIONS.dtype_of(layer.hidden))
    return Task(pkgutil.resolve_name(path), dtype, options=(settings,)), layer, wanted


@torch.library.custom_op("nanproof::layer", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")  # type: ignore[untyped-decorator]
def _value(*arguments: Any) -> list[Tensor]:
    task, layer, wanted = _unpacked(arguments)
    routes.note(task.op.name, "forward", "chunked", "", 0)
    return output_layer.forward(task, layer, wanted)


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "nanproof::layer_gradients",
    mutates_args=(),
    schema=f"(Tensor incoming, Tensor[] ahead, {_ARGUMENTS}) -> Tensor[]",
)
def _gradients(incoming: Tensor, ahead: list[Tensor], *arguments: Any) -> list[Tensor]:
    task, layer, wanted = _unpacked(arguments)
    routes.note(task.op.name, "backward", "chunked", "", 0)
    return output_layer.backward(task, layer, wanted, incoming, [x.clone() for x in ahead])


def _value_types(*arguments: Any) -> list[Tensor]:
    task, layer, wanted = _unpacked(arguments)
    shapes = [(*layer.hidden.shape[:-1], task.options[0].width)]
    if wanted and output_layer.works_ahead(layer):
        flat = layer.with_rows(lambda x: x.flatten(0, -2))
        shapes += [flat.index.shape, *(flat[i].shape for i in wanted)]
    return [layer.hidden.new_empty(shape, dtype=getattr(torch, task.dtype)) for shape in shapes]


def _gradient_types(incoming: Tensor, ahead: list[Tensor], *arguments: Any) -> list[Tensor]:
    _, layer, wanted = _unpacked(arguments)
    return [incoming.new_empty(layer[i].shape) for i in wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.options = inputs[:_OPTIONS]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[_OPTIONS:], *output[1:])


def _backward(ctx: Any, incoming: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved, count = ctx.saved_tensors, len(Layer._fields)
    arguments = *ctx.options, *saved[:count]
    task, layer, wanted = _unpacked(arguments)
    if torch.is_grad_enabled():
        found = tensors.formula_gradients(_OPERATIONS.evaluate, task, layer, wanted, incoming[0])
    else:
        found = _gradients(incoming[0], list(saved[count:]), *arguments)
    return *[None] * _OPTIONS, *tensors.in_place_of(wanted, found, count)


_value.register_fake(_value_types)
_value.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(_gradient_types)
