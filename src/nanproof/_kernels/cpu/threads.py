"""Run one function on several threads.

Numba's own threading layers do not serve: one is unsafe after fork, one under concurrent calls,
and the third is not installed with it.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="nanproof")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def allowed_threads(framework_limit: int | None) -> int:
    """The lowest of the user's limits."""
    limits = [framework_limit or _variable("OMP_NUM_THREADS"), _variable("NUMBA_NUM_THREADS")]
    limits.append(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    # Asking Numba would start its threads, so only ask if the user has.
    layer = sys.modules.get("numba.np.ufunc.parallel")
    if layer is not None and getattr(layer, "_is_initialized", False):
        limits.append(layer.get_num_threads())
    return min((limit for limit in limits if limit), default=1)


def _variable(name: str) -> int | None:
    first = os.environ.get(name, "").partition(",")[0].strip()
    return int(first) if first.isdigit() else None


def run_on_threads(work: Callable[[], object], threads: int) -> None:
    """Call `work` here and on other threads. One call must be able to finish it all alone."""
    helpers = []
    with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
        for _ in range(threads - 1):
            helpers.append(_pool().submit(work))
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
