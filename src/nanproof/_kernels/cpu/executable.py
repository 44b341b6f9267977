"""A plan, compiled for the CPU."""

import ctypes
import functools
import os
import struct
from array import array
from collections.abc import Iterable
from typing import Any

from nanproof._core.routes import Refusal
from nanproof._kernels.cpu import job, machine_code
from nanproof._kernels.cpu.launch import write_job
from nanproof._kernels.cpu.sampling_plan import Sampling
from nanproof._kernels.cpu.scan_plan import Scan
from nanproof._kernels.cpu.segment_plan import Sorting
from nanproof._kernels.plan import Plan
from nanproof._kernels.request import Request

_DRIVER_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_int64] * 2)


def prepare(plan: Plan) -> "Executable | Refusal":
    """Compile a plan, or say why the CPU cannot run it."""
    if (
        any(layout.dtype == "float16" for layout in (*plan.inputs, *plan.results))
        and not machine_code.converts_float16()
    ):
        return Refusal("this CPU has no float16 instructions")
    if any(len(request.batch) > job.OUTER_AXES + 1 for request in plan.requests):
        return Refusal("the strides leave too many batch axes")
    return Executable(plan)


class Executable:
    """Ready for any arrays of the plan's layouts."""

    def __init__(self, plan: Plan) -> None:
        self.plan, jobs = plan, [_job_for(request, plan) for request in plan.requests]
        fields = [field for one in jobs for field in one]
        self.script = array("q", [*_thread_functions(), *fields, *[0] * (job.SIZE + 1)])
        self.is_threaded = any(one[job.THREADS_TO_WAKE] > 1 for one in jobs)
        codes = ["d" if a.by_value and a.dtype == "float64" else "q" for a in plan.inputs]
        self._pack = struct.Struct("".join(codes) + "q" * len(plan.outputs)).pack
        self._address, self._drive = self.script.buffer_info()[0], _DRIVER_TYPE(driver())

    def run(self, buffers: Iterable[float], thread_limit: int = 1, pool: int = 0) -> None:
        """`buffers` gives each buffer's address, or its value if it is a number."""
        self._drive(self._address, self._pack(*buffers), thread_limit, pool)


def _job_for(request: Any, plan: Plan) -> list[int]:
    """The kernels that are written in Python import Numba, so each is imported on demand."""
    if isinstance(request, Request):
        return write_job(request, plan.inputs)
    if isinstance(request, Sampling):
        from nanproof._kernels.cpu.sampling_kernel import write_sampler_job

        return write_sampler_job(request, plan.inputs)
    if isinstance(request, Scan):
        from nanproof._kernels.cpu.scan_kernel import write_scan_job

        return write_scan_job(request)
    from nanproof._kernels.cpu.segment_kernel import write_segments_job, write_sorting_job

    if isinstance(request, Sorting):
        return write_sorting_job(request)
    return write_segments_job(request, plan.inputs)


@functools.cache
def driver() -> int:
    def write() -> tuple[Any, str]:
        from nanproof._kernels.cpu.compiler import module_of_function
        from nanproof._kernels.cpu.driver import drive

        return module_of_function(drive)

    return machine_code.address_of("driver", write)


@functools.cache
def _thread_functions() -> tuple[int, int]:
    """Where there are no POSIX threads, a launch runs on the caller's alone."""
    if os.name != "posix":
        return 0, 0
    library = ctypes.CDLL(None)
    start, join = (
        ctypes.cast(library[f"pthread_{verb}"], ctypes.c_void_p) for verb in ("create", "join")
    )
    return start.value or 0, join.value or 0
