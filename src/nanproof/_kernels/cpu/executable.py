"""A plan, compiled for the CPU."""

import ctypes
import platform
import struct
from array import array
from typing import Any

from numba.core.codegen import get_host_cpu_features
from numba.core.config import CPU_FEATURES

from nanproof._core.routes import Refusal
from nanproof._kernels.cpu import job
from nanproof._kernels.cpu.driver import driver, write_script
from nanproof._kernels.cpu.launch import write_job
from nanproof._kernels.cpu.scan_kernel import write_scan_job
from nanproof._kernels.cpu.scan_plan import Scan
from nanproof._kernels.cpu.segment_kernel import write_segments_job, write_sorting_job
from nanproof._kernels.cpu.segment_plan import EachSegment, Sorting
from nanproof._kernels.plan import Plan
from nanproof._kernels.request import Request

_DRIVER_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_int64] * 2)


def prepare(plan: Plan) -> "Executable | Refusal":
    """Compile a plan, or say why the CPU cannot run it."""
    if (
        any(layout.dtype == "float16" for layout in (*plan.inputs, *plan.results))
        and not _converts_float16()
    ):
        return Refusal("this CPU has no float16 instructions")
    if any(len(request.batch) > job.OUTER_AXES + 1 for request in plan.requests):
        return Refusal("the strides leave too many batch axes")
    return Executable(plan)


class Executable:
    """Ready for any arrays of the plan's layouts."""

    def __init__(self, plan: Plan) -> None:
        self.plan, jobs = plan, [_job_for(request, plan) for request in plan.requests]
        self.script = array("q", write_script(jobs))
        self.is_threaded = any(one[job.THREADS_TO_WAKE] > 1 for one in jobs)
        codes = ["d" if a.by_value and a.dtype == "float64" else "q" for a in plan.inputs]
        self._pack = struct.Struct("".join(codes) + "q" * len(plan.outputs)).pack
        self._address, self._drive = self.script.buffer_info()[0], _DRIVER_TYPE(driver().address)

    def run(self, buffers: list[int | float], thread_limit: int = 1, pool: int = 0) -> None:
        """`buffers` gives each buffer's address, or its value if it is a number."""
        self._drive(self._address, self._pack(*buffers), thread_limit, pool)


def _job_for(request: Any, plan: Plan) -> list[int]:
    if isinstance(request, Request):
        return write_job(request, plan.inputs)
    if isinstance(request, Scan):
        return write_scan_job(request)
    if isinstance(request, Sorting):
        return write_sorting_job(request)
    if isinstance(request, EachSegment):
        return write_segments_job(request, plan.inputs)
    from nanproof._kernels.cpu.sampling_kernel import write_sampler_job

    return write_sampler_job(request, plan.inputs)


def _converts_float16() -> bool:
    """Without the instructions, LLVM calls a library that Numba does not link."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return True
    return "+f16c" in (get_host_cpu_features() if CPU_FEATURES is None else CPU_FEATURES)
