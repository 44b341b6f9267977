"""Run kernels on eager torch tensors, and step aside wherever torch has to see the operations.

A custom backward is invisible to transforms, and fails silently under some, so `unobserved` is
strict: in doubt, the formula runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch.autograd import forward_ad

from nanproof import _kernels
from nanproof._backends.torch import cpu as torch_cpu
from nanproof._backends.torch import triton as torch_triton
from nanproof._core.typing import Array

if TYPE_CHECKING:
    from nanproof._core.backend import Backend
    from nanproof._core.op import Task

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# From the tensors that are present to the results; None if the kernel failed.
_Kernel: TypeAlias = Callable[[list[Array]], list[Array] | None]


def unobserved() -> bool:
    """Whether no transform, tracer or mode is watching this thread's operations."""
    return not (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or _kernels.state.suspended
    )


def owns_its_values(tensor: Array) -> bool:
    """False for subclasses, wrappers, lazily negated views and tensors without memory."""
    try:
        return type(tensor) in PLAIN_TYPES and tensor.data_ptr() != 0 and not tensor.is_neg()
    except RuntimeError:
        return False


def run(b: Backend, task: Task, tensors: Sequence[Array | None]) -> Array | None:
    """A task's value, with its backward attached; None if no kernel serves."""
    if task.name in _kernels.SAMPLERS:
        plain = all(t is None or (owns_its_values(t) and t.is_cpu) for t in tensors)
        return torch_cpu.run_sampler(task, tensors) if plain else None
    results = launch(task, tensors)
    if results is None:
        return None
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return _Fused.apply(b, task, results, *tensors)
    return results[0]


def launch(
    task: Task, tensors: Sequence[Array | None], wanted: tuple[int, ...] | None = None
) -> list[Array] | None:
    """A program's value or `wanted` gradients, outside autograd; None if no kernel serves."""
    key: list[Any] = []
    present = []
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        elif owns_its_values(tensor):
            key.append(
                (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu or tensor.device)
            )
            present.append(tensor)
        else:
            return None
    kernel = _find_kernel(task, tuple(key), wanted)
    return None if kernel is None else kernel(present)


@functools.lru_cache(maxsize=_kernels.PLANS_KEPT)
def _find_kernel(
    task: Task, key: tuple[Any, ...], wanted: tuple[int, ...] | None
) -> _Kernel | None:
    place, *others = {part[3] for part in key if part is not None}
    device = torch.device("cpu") if place is True else place
    on_triton = torch_triton.serves(device)
    if others or not (on_triton or place is True):
        return None
    layouts = tuple(None if part is None else _layout(*part[:3]) for part in key)
    kernels = torch_triton.kernels() if on_triton else _kernels.cpu_kernels()
    plan = _kernels.make_plan(kernels, task, layouts, wanted)
    if plan is None:
        return None
    fill = (
        torch_triton.launcher(plan.launch)
        if on_triton
        else torch_cpu.launcher(plan.launch, plan.results)
    )
    allocators = [_allocator(result, layouts[0]) for result in plan.results]

    def kernel(inputs: list[Array]) -> list[Array] | None:
        results = [allocate(inputs[0]) for allocate in allocators]
        return results if fill(inputs + results) else None

    return kernel


def _layout(dtype: Any, shape: Sequence[int], strides: Sequence[int]) -> _kernels.Layout:
    name = str(dtype).rpartition(".")[2]
    return _kernels.Layout(name, tuple(shape), tuple(s * dtype.itemsize for s in strides))


def _allocator(layout: _kernels.Layout, lead: _kernels.Layout | None) -> Callable[[Array], Array]:
    if layout == lead:
        return torch.empty_like  # type: ignore[no-any-return]
    dtype = getattr(torch, layout.dtype)
    return lambda like: like.new_empty(layout.shape, dtype=dtype)


def formula_gradients(
    b: Backend, task: Task, tensors: Sequence[Array | None], wanted: Sequence[int], incoming: Array
) -> list[Array]:
    """The `wanted` gradients by way of the formula, with a graph if one is being built."""
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view each keeps a tensor that was passed twice from being counted twice.
        own = [t if t is None else t.view_as(t) for t in tensors]
        value = task.evaluate(b, *own)
    inputs = [own[i] for i in wanted]
    options = {"create_graph": higher_order, "allow_unused": True}
    return list(torch.autograd.grad(value, inputs, incoming, **options))


def in_place_of(wanted: Sequence[int], found: Sequence[Array], count: int) -> list[Array | None]:
    """One gradient for each of `count` tensors: None for those not `wanted`."""
    by_position = dict(zip(wanted, found, strict=True))
    return [by_position.get(i) for i in range(count)]


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    """Attaches the backward kernel to a result that the forward kernel has made."""

    @staticmethod
    def forward(ctx: Any, b: Backend, task: Task, results: list[Array], *tensors: Array) -> Array:
        ctx.backend, ctx.task = b, task
        ctx.save_for_backward(*tensors)
        return results[0]

    @staticmethod
    def backward(ctx: Any, incoming: Array) -> tuple[Array | None, ...]:
        wanted = tuple(i for i, needed in enumerate(ctx.needs_input_grad[3:]) if needed)
        tensors, found = ctx.saved_tensors, None
        if not torch.is_grad_enabled() and not torch.compiler.is_compiling() and unobserved():
            found = launch(ctx.task, [*tensors, incoming], wanted)
        if found is None:
            found = formula_gradients(ctx.backend, ctx.task, tensors, wanted, incoming)
        return None, None, None, *in_place_of(wanted, found, len(tensors))
