"""Run a plan's launches, each on several threads, in one native call.

No Python runs until every thread has finished, so an interrupt cannot free memory under one.
Numba's own threading layers do not serve: one is unsafe after fork, one under concurrent calls,
and the third is not installed with it.
"""

import ctypes
import functools
import os
from typing import Any

from nanproof._kernels.cpu import job
from nanproof._kernels.cpu.compiler import c_function
from nanproof._kernels.cpu.pointers import call, copy_to_stack, on_stack, words

# A script is these words, then the jobs, then a job of size 0.
_START_THREAD, _JOIN_THREAD, HEADER = range(3)


def _drive(script_address: int, arguments: int, thread_limit: int, pool: int) -> int:
    """`arguments` lists the buffers' addresses. `pool` is OpenMP's `GOMP_parallel`, or 0."""
    script, helpers, start = words(script_address), on_stack(thread_limit), HEADER
    while script[start + job.SIZE]:
        address = copy_to_stack(script_address + 8 * start, script[start + job.SIZE])
        own = words(address)
        start += own[job.SIZE]
        for i in range(own[job.OPERANDS]):
            field = job.HEADER + i * job.OPERAND
            buffer = own[field + job.BUFFER]
            base = arguments if buffer == job.ARGUMENTS else words(arguments)[buffer]
            own[field + job.ADDRESS] += base

        threads = own[job.THREADS_TO_WAKE if pool else job.THREADS_TO_START]
        threads = threads if threads < thread_limit else thread_limit
        if pool and threads > 1:
            call(pool, own[job.KERNEL], address, threads, 0)
            continue
        started = 0
        for _ in range(threads - 1 if script[_START_THREAD] else 0):
            status = call(script[_START_THREAD], helpers + 8 * started, 0, own[job.KERNEL], address)
            started += status & 0xFFFFFFFF == 0
        call(own[job.KERNEL], address, 0, 0, 0)
        for i in range(started):
            call(script[_JOIN_THREAD], words(helpers)[i], 0, 0, 0)
    return 0


@functools.cache
def driver() -> Any:
    return c_function(_drive, 4)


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


def write_script(jobs: list[list[int]]) -> list[int]:
    fields = [field for one in jobs for field in one]
    return [*_thread_functions(), *fields, *[0] * (job.SIZE + 1)]
