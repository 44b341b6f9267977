"""CPU kernels, compiled by Numba on first use."""

from __future__ import annotations

import platform
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from numba.core.codegen import get_host_cpu_features
from numba.core.config import CPU_FEATURES

from nanproof._kernels.cpu import job
from nanproof._kernels.cpu.launch import Launch, Threads
from nanproof._kernels.cpu.split import LONGEST_WHOLE_ROW, SplitLaunch
from nanproof._kernels.cpu.threads import allowed_threads, run_on_threads
from nanproof._kernels.request import Request, merge_batch

__all__ = ["allowed_threads", "on_own_threads", "prepare", "run_on_threads"]


def prepare(request: Request, elementwise: bool) -> Callable[[Sequence[int], Threads], None] | None:
    """A function that runs the request on its operands' addresses; None if no kernel can."""
    if not _converts_float16() and any(o.dtype == "float16" for o in request.operands):
        return None
    request = merge_batch(request)
    if elementwise:
        request = _as_one_row(request)
    if len(request.batch) > job.OUTER_AXES:
        return None
    return SplitLaunch(request) if request.length > LONGEST_WHOLE_ROW else Launch(request)


def on_own_threads(limit: int | None, kernel: Any, fields: array[int], wanted: int) -> None:
    """With `limit` bound, a `Threads` for frameworks that have no pool to lend."""
    run_on_threads(
        lambda: kernel.ctypes(fields.buffer_info()[0]), min(wanted, allowed_threads(limit))
    )


def _as_one_row(request: Request) -> Request:
    """Join the last batch axis to the rows of an elementwise program, if the strides allow."""
    if any(o.batch_strides[-1] != o.entry_stride * request.length for o in request.operands):
        return request
    operands = tuple(o._replace(batch_strides=o.batch_strides[:-1]) for o in request.operands)
    length = request.length * request.batch[-1]
    return request._replace(batch=request.batch[:-1], length=length, operands=operands)


def _converts_float16() -> bool:
    """Without the instructions, LLVM calls a library that Numba does not link."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return True
    return "+f16c" in (get_host_cpu_features() if CPU_FEATURES is None else CPU_FEATURES)
