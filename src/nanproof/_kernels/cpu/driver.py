"""Run a plan's launches, each on several threads, in one native call.

No Python runs until every thread has finished, so an interrupt cannot free memory under one.
Numba's own threading layers do not serve: one is unsafe after fork, one under concurrent calls,
and the third is not installed with it.
"""

from nanproof._kernels.cpu import job
from nanproof._kernels.cpu.job import FIRST_JOB, JOIN_THREAD, START_THREAD
from nanproof._kernels.cpu.pointers import call, copy_to_stack, on_stack, words


def drive(script_address: int, arguments: int, thread_limit: int, pool: int) -> int:
    """`arguments` lists the buffers' addresses. `pool` is OpenMP's `GOMP_parallel`, or 0."""
    script, helpers, start = words(script_address), on_stack(thread_limit), FIRST_JOB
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
        for _ in range(threads - 1 if script[START_THREAD] else 0):
            status = call(script[START_THREAD], helpers + 8 * started, 0, own[job.KERNEL], address)
            started += status & 0xFFFFFFFF == 0
        call(own[job.KERNEL], address, 0, 0, 0)
        for i in range(started):
            call(script[JOIN_THREAD], words(helpers)[i], 0, 0, 0)
    return 0
