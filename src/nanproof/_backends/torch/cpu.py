"""Memory and threads for the CPU kernels, when the arrays are torch's."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable
from typing import Any

import torch

from nanproof._backends.torch import internals
from nanproof._core.dtypes import ITEM_SIZES
from nanproof._core.routes import Refusal
from nanproof._core.typing import ArrayLike
from nanproof._kernels.cpu import tiling
from nanproof._kernels.cpu.loader import load
from nanproof._kernels.plan import Plan
from nanproof._kernels.request import NUMBERS
from nanproof._kernels.schedule import StretchRule
from nanproof._kernels.threads import allowed_threads, may_be_forked

ROUTE = "kernel"

_HUGE_PAGE = 2**21
# From this size, glibc maps fresh memory for each allocation.
_FRESH_BYTES = 2**25


def stretch_rule(device: Any) -> StretchRule:
    return tiling.stretch


def prepare(plan: Plan, device: Any, like: object) -> Callable[[list[ArrayLike]], None] | Refusal:
    """A function that runs a plan on its buffers, or why there is none."""
    executable = load(plan)
    if isinstance(executable, Refusal):
        return executable
    sizes = [math.prod(layout.shape) * ITEM_SIZES[layout.dtype] for layout in plan.results]
    fresh = [(i, size) for i, size in enumerate(sizes, len(plan.inputs)) if size >= _FRESH_BYTES]

    run, address_of = executable.run, torch.Tensor.data_ptr
    if not (executable.is_threaded or any(layout.by_value for layout in plan.inputs)):
        return lambda arrays: run(map(address_of, arrays))

    def launch(arrays: list[ArrayLike]) -> None:
        buffers = [a if type(a) in NUMBERS else a.data_ptr() for a in arrays]
        if not executable.is_threaded:
            run(buffers)
            return
        for i, size in fresh:
            _ask_for_huge_pages(buffers[i], size)
        # Torch's workers spin between operations, so threads of our own would fight them for cores.
        pool = 0 if may_be_forked() else _openmp()
        run(buffers, allowed_threads(torch.get_num_threads()), pool)

    return launch


def _ask_for_huge_pages(address: int, size: int) -> None:
    """As NumPy does. Faulting in small pages would take several times as long as the kernel."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = address + -address % _HUGE_PAGE
        span = ctypes.c_size_t(address + size - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), span, mmap.MADV_HUGEPAGE)


@functools.cache
def _openmp() -> int:
    """The address of the entry to the OpenMP runtime that torch itself uses, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(internals.LIBRARY).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0
