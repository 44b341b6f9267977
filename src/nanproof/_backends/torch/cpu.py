"""Memory and threads for the CPU kernels, when the arrays are torch's."""

from __future__ import annotations

import ctypes
import functools
import mmap
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from nanproof import _kernels
from nanproof._core.typing import Array

if TYPE_CHECKING:
    from nanproof._core.op import Task

_HUGE_PAGE = 2**21
# From this size, glibc maps fresh memory for each allocation.
_FRESH_BYTES = 2**25


def launcher(
    launch: Callable[..., None], results: Sequence[_kernels.Layout]
) -> Callable[[list[Array]], bool]:
    """A function that runs a launch on its inputs and results."""
    sizes = [layout.shape[0] * layout.strides[0] if layout.shape else 0 for layout in results]
    fresh = [(i - len(sizes), size) for i, size in enumerate(sizes) if size >= _FRESH_BYTES]

    def run(tensors: list[Array]) -> bool:
        addresses = [tensor.data_ptr() for tensor in tensors]
        for i, size in fresh:
            _ask_for_huge_pages(addresses[i], size)
        launch(addresses, _on_torch_threads)
        return True

    return run


def run_sampler(task: Task, tensors: Sequence[Array | None]) -> Array | None:
    from nanproof._backends.numpy import sampler as numpy_sampler

    lead: Array = tensors[0]
    keeps_values = task.name == "filter_logits"
    if keeps_values and lead.requires_grad and torch.is_grad_enabled():
        return None
    # NumPy has no bfloat16.
    wide = [t.float() if t is not None and t.dtype == torch.bfloat16 else t for t in tensors]
    task = task._replace(dtype="float32") if task.dtype == "bfloat16" else task
    views = [t if t is None else t.detach().numpy() for t in wide]
    result = numpy_sampler.run(task, views, torch.get_num_threads())
    if result is None:
        return None
    # A tensor over NumPy's memory could not be resized, and draws are small enough to copy.
    return (
        torch.from_numpy(result).to(lead.dtype)
        if keeps_values
        else torch.from_numpy(result).clone()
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
