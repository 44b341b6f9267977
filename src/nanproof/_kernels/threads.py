"""How many threads the user allows."""

import os
import sys

_FIRST_PROCESS = os.getpid()


def may_be_forked() -> bool:
    """Whether a thread pool that predates this process may have lost its threads."""
    workers = sys.modules.get("multiprocessing")
    return os.getpid() != _FIRST_PROCESS or (
        workers is not None and workers.parent_process() is not None
    )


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
