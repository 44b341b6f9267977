"""Fused kernels: buffers in, buffers out. Nothing heavy is imported until one is needed."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from nanproof._core.op import Task

# The tasks that `programs` has a function for, and how many leading operands get a gradient.
PROGRAMS = {
    "softmax": 1,
    "log_softmax": 1,
    "logsumexp": 1,
    "entropy_from_logits": 1,
    "kl_divergence_from_logits": 2,
    "cross_entropy": 1,
    "target_mass": 0,
    "entropy": 1,
    "kl_divergence": 2,
    "x_log_x": 1,
    "replace_nan": 1,
    "nan_to_num": 1,
}
# Those with an axis that give a value for each entry, not one for each row.
ENTRY_VALUED = ("softmax", "log_softmax")
# The tasks that `cpu.sampler` serves.
SAMPLERS = frozenset({"sample", "filter_logits"})
TASKS = SAMPLERS | set(PROGRAMS)

ITEM_SIZES = {
    "bool": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "int32": 4,
    "int64": 8,
}
PLANS_KEPT = 1024

_FIRST_PROCESS = os.getpid()


class _State(threading.local):
    suspended = False


state = _State()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Run formulas alone on this thread, for code that has to see every operation."""
    outer, state.suspended = state.suspended, True
    try:
        yield
    finally:
        state.suspended = outer


def may_be_forked() -> bool:
    """Whether a thread pool that predates this process may have lost its threads."""
    workers = sys.modules.get("multiprocessing")
    return os.getpid() != _FIRST_PROCESS or (
        workers is not None and workers.parent_process() is not None
    )


@functools.cache
def setting() -> str:
    """`NANPROOF_KERNELS`, read once."""
    value = os.environ.get("NANPROOF_KERNELS", "").strip().lower() or "on"
    if value not in ("on", "off", "triton"):
        raise ValueError(f"NANPROOF_KERNELS is {value!r}; it must be 'on', 'off' or 'triton'.")
    return value


@functools.cache
def cpu_kernels() -> Any:
    """The package of CPU kernels, or None if they are off or cannot run."""
    if setting() == "off":
        return None
    try:
        numba = importlib.import_module("numba")
    except Exception as error:  # a broken install fails in many ways
        message = f"nanproof runs its slower formulas, because numba failed to import: {error}"
        warnings.warn(message, stacklevel=2)
        return None
    return None if numba.config.DISABLE_JIT else importlib.import_module("nanproof._kernels.cpu")


class Layout(NamedTuple):
    """All that a kernel needs to know of an array, but its address."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes


class Plan(NamedTuple):
    """A kernel for arrays of certain layouts."""

    results: tuple[Layout, ...]  # for the caller to allocate
    launch: Callable[..., None]  # takes the inputs, then the results


def make_plan(
    kernels: Any,
    task: Task,
    layouts: tuple[Layout | None, ...],
    wanted: tuple[int, ...] | None = None,
) -> Plan | None:
    """The plan for `make_request`, from a package of kernels; None if the formula has to run."""
    from nanproof._kernels.request import make_request

    request = None if kernels is None else make_request(task, layouts, wanted)
    launch = None if request is None else kernels.prepare(request, task.axis is None)
    return None if request is None or launch is None else Plan(request.results, launch)
