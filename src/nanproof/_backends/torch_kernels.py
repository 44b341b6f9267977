"""Run kernels on eager torch tensors, and step aside wherever torch has to see the operations.

A custom backward is invisible to transforms, and fails silently under some, so `unobserved` is
strict: in doubt, the formula runs.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from nanproof import _kernels
from nanproof._typing import Array

if TYPE_CHECKING:
    from nanproof._backends.base import Backend
    from nanproof._task import Task

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_HUGE_PAGE = 2**21
# From this size, glibc maps fresh memory for each allocation.
_FRESH_BYTES = 2**25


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


def run(b: Backend, task: Task, tensors: Sequence[Array | None]) -> Array | None:
    """A task's value, with its backward attached; None if no kernel serves."""
    if task.name in _kernels.SAMPLERS:
        return _run_sampler(task, tensors)
    plan = find_plan(task, tensors)
    if plan is None:
        return None
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return _Fused.apply(b, task, plan, *tensors)
    return launch(plan, tensors)[0]


def _run_sampler(task: Task, tensors: Sequence[Array | None]) -> Array | None:
    from nanproof._backends import numpy_sampler

    given = [tensor for tensor in tensors if tensor is not None]
    if not all(owns_its_values(tensor) and tensor.is_cpu for tensor in given):
        return None
    keeps_values = task.name == "filter_logits"
    if keeps_values and given[0].requires_grad and torch.is_grad_enabled():
        return None
    # NumPy has no bfloat16.
    views = [
        t if t is None else (t.float() if t.dtype == torch.bfloat16 else t).detach().numpy()
        for t in tensors
    ]
    wide = task._replace(dtype="float32") if task.dtype == "bfloat16" else task
    result = numpy_sampler.run(wide, views, torch.get_num_threads())
    if result is None:
        return None
    return torch.from_numpy(result).to(given[0].dtype) if keeps_values else torch.from_numpy(result)


def find_plan(
    task: Task, tensors: Sequence[Array | None], wanted: tuple[int, ...] | None = None
) -> _kernels.Plan | None:
    key: list[Any] = []
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        elif owns_its_values(tensor):
            key.append(
                (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu or tensor.device)
            )
        else:
            return None
    return _plan(task, tuple(key), wanted)


def owns_its_values(tensor: Array) -> bool:
    """False for subclasses, wrappers, lazily negated views and tensors without memory."""
    try:
        return type(tensor) in _PLAIN_TYPES and tensor.data_ptr() != 0 and not tensor.is_neg()
    except RuntimeError:
        return False


@functools.lru_cache(maxsize=_kernels.PLANS_KEPT)
def _plan(task: Task, key: tuple[Any, ...], wanted: tuple[int, ...] | None) -> _kernels.Plan | None:
    if any(part is not None and part[3] is not True for part in key):
        return None
    layouts = tuple(None if part is None else _layout(*part[:3]) for part in key)
    return _kernels.cpu_plan(task, layouts, wanted)


def _layout(dtype: Any, shape: Sequence[int], strides: Sequence[int]) -> _kernels.Layout:
    name = str(dtype).rpartition(".")[2]
    return _kernels.Layout(name, tuple(shape), tuple(s * dtype.itemsize for s in strides))


def launch(plan: _kernels.Plan, tensors: Sequence[Array | None]) -> list[Array]:
    addresses = [tensor.data_ptr() for tensor in tensors if tensor is not None]
    results = []
    for layout in plan.results:
        result = torch.empty(layout.shape, dtype=getattr(torch, layout.dtype))
        addresses.append(result.data_ptr())
        if result.nbytes >= _FRESH_BYTES:
            _ask_for_huge_pages(addresses[-1], result.nbytes)
        results.append(result)
    plan.launch(addresses, _on_torch_threads)
    return results


def gradients(
    b: Backend,
    task: Task,
    tensors: Sequence[Array | None],
    wanted: tuple[int, ...],
    incoming: Array,
) -> list[Array | None]:
    """The gradient of each tensor, None unless `wanted`."""
    higher_order = torch.is_grad_enabled()
    plan = None
    if not higher_order and not torch.compiler.is_compiling() and unobserved():
        plan = find_plan(task, [*tensors, incoming], wanted)
    if plan is not None:
        found = launch(plan, [*tensors, incoming])
    else:
        with torch.enable_grad():
            # A view each keeps a tensor that was passed twice from being counted twice.
            own = [t if t is None else t.view_as(t) for t in tensors]
            value = task.evaluate(b, *own)
        inputs = [own[i] for i in wanted]
        found = torch.autograd.grad(value, inputs, incoming, create_graph=higher_order)
    by_position = dict(zip(wanted, found, strict=True))
    return [by_position.get(i) for i in range(len(tensors))]


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, b: Backend, task: Task, plan: _kernels.Plan, *tensors: Array) -> Array:
        ctx.backend, ctx.task = b, task
        ctx.save_for_backward(*tensors)
        return launch(plan, tensors)[0]

    @staticmethod
    def backward(ctx: Any, incoming: Array) -> tuple[Array | None, ...]:
        wanted = tuple(i for i, needed in enumerate(ctx.needs_input_grad[3:]) if needed)
        return (
            None,
            None,
            None,
            *gradients(ctx.backend, ctx.task, ctx.saved_tensors, wanted, incoming),
        )


def _ask_for_huge_pages(address: int, size: int) -> None:
    """As NumPy does. Faulting in small pages would take several times as long as the kernel."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = address + -address % _HUGE_PAGE
        span = ctypes.c_size_t(address + size - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), span, mmap.MADV_HUGEPAGE)


@functools.cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    """The entry to the OpenMP runtime that torch itself uses, if it has one."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def _on_torch_threads(kernel: Any, fields: array[int], wanted: int) -> None:
    """Torch's workers spin between operations, so threads of our own would fight them for cores."""
    limit, parallel = torch.get_num_threads(), _openmp()
    if parallel is None or _kernels.may_be_forked():
        _kernels.cpu_kernels().on_own_threads(limit, kernel, fields, wanted)
    else:
        threads = min(wanted, _kernels.cpu_kernels().allowed_threads(limit))
        parallel(kernel.address, fields.buffer_info()[0], threads, 0)
