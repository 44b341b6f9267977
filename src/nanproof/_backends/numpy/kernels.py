"""Run CPU kernels on NumPy arrays, and so on anything that can be viewed as one."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nanproof import _kernels
from nanproof._core.typing import Array

if TYPE_CHECKING:
    from nanproof._core.op import Task

_CACHE_LINE = 64
# Smaller results are not worth aligning for speed.
_ALIGNED_BYTES = 2**16


def value(
    task: Task,
    arrays: Sequence[Array | None],
    thread_limit: int | None = None,
    always_align: bool = False,
) -> Array | None:
    """A task's value; None if no kernel serves."""
    if task.name in _kernels.PROGRAMS:
        results = run(task, arrays, None, thread_limit, always_align)
        return None if results is None else results[0]
    if task.name in _kernels.SAMPLERS:
        from nanproof._backends.numpy import sampler as numpy_sampler

        return numpy_sampler.run(task, arrays, thread_limit)
    return None


def run(
    task: Task,
    arrays: Sequence[Array | None],
    wanted: tuple[int, ...] | None = None,
    thread_limit: int | None = None,
    always_align: bool = False,
) -> list[Array] | None:
    """A program's value, or the `wanted` gradients; None if no kernel serves."""
    arrays = [np.asarray(a) if isinstance(a, np.generic) else a for a in arrays]
    key: list[Any] = []
    addresses = []
    for array in arrays:
        if array is None:
            key.append(None)
            continue
        if type(array) is not np.ndarray:
            return None
        key.append((array.dtype, array.shape, array.strides))
        addresses.append(array.ctypes.data)
    plan = _plan(task, tuple(key), wanted)
    if plan is None:
        return None
    results = [empty(layout.shape, layout.dtype, always_align) for layout in plan.results]
    addresses += [result.ctypes.data for result in results]
    plan.launch(addresses, lambda *job: _kernels.cpu_kernels().on_own_threads(thread_limit, *job))
    return results


@functools.lru_cache(maxsize=_kernels.PLANS_KEPT)
def _plan(task: Task, key: tuple[Any, ...], wanted: tuple[int, ...] | None) -> _kernels.Plan | None:
    if any(part is not None and not part[0].isnative for part in key):
        return None
    layouts = [None if part is None else _kernels.Layout(part[0].name, *part[1:]) for part in key]
    return _kernels.make_plan(_kernels.cpu_kernels(), task, tuple(layouts), wanted)


def empty(shape: tuple[int, ...], dtype: str, always_align: bool) -> Array:
    size = math.prod(shape) * _kernels.ITEM_SIZES[dtype]
    if size < _ALIGNED_BYTES and not always_align:
        return np.empty(shape, dtype)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)
