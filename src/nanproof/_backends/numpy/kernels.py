"""Run CPU kernels on NumPy arrays, and so on anything that can be viewed as one."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nanproof._core.dtypes import ITEM_SIZES
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran, Refusal
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._kernels.cpu import tiling
from nanproof._kernels.cpu.loader import load
from nanproof._kernels.plan import PLANS_KEPT, backward_plan, forward_plan
from nanproof._kernels.request import NUMBERS, Layout
from nanproof._kernels.threads import allowed_threads

_CACHE_LINE = 64
# Smaller results are not worth aligning for speed.
_ALIGNED_BYTES = 2**16


def run(backend: object, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if not task.op.has_kernel:
        return None
    described = describe(arrays)
    if described is None:
        return Refusal("an array is of a subclass, or not in native byte order")
    executable = forward(task, described[0], keep=False)
    if isinstance(executable, Refusal):
        return executable
    return Ran(launch(executable, described[1])[0], "kernel", len(executable.plan.requests))


def describe(arrays: Sequence[ArrayLike]) -> tuple[tuple[Any, ...], list[Any]] | None:
    """What plans depend on, and what each buffer is; None for arrays that no kernel can read."""
    key: list[Any] = []
    buffers = []
    for array in arrays:
        if array is None or type(array) in NUMBERS:
            key.append(NUMBERS.get(type(array)))
            buffers += [] if array is None else [array]
            continue
        plain = np.asarray(array) if isinstance(array, np.generic) else array
        if type(plain) is not np.ndarray or not plain.dtype.isnative:
            return None
        key.append((plain.dtype, plain.shape, plain.strides))
        buffers.append(plain)
    return tuple(key), buffers


def _layout(part: Any) -> Any:
    return part if part is None or isinstance(part, Layout) else Layout(part[0].name, *part[1:])


@functools.lru_cache(maxsize=PLANS_KEPT)
def forward(task: Task, key: tuple[Any, ...], *, keep: bool) -> Any:
    return load(forward_plan(task, list(map(_layout, key)), tiling.stretch, keep=keep))


@functools.lru_cache(maxsize=PLANS_KEPT)
def backward(task: Task, key: tuple[Any, ...], wanted: tuple[int, ...], kept_by: Any) -> Any:
    """The key ends with the incoming gradient's. `kept_by` is the executable of the value."""
    *layouts, incoming = map(_layout, key)
    plan = kept_by.plan if kept_by.plan.kept else None
    return load(
        backward_plan(task, layouts, tiling.stretch, incoming=incoming, wanted=wanted, forward=plan)
    )


def launch(
    executable: Any, inputs: list[Any], thread_limit: int | None = None, *, align: bool = False
) -> list[Tensor]:
    """The results, and the workspace if there is one."""
    outputs = [_empty(layout, align) for layout in executable.plan.outputs]
    buffers = [a if type(a) in NUMBERS else a.ctypes.data for a in (*inputs, *outputs)]
    executable.run(buffers, allowed_threads(thread_limit) if executable.is_threaded else 1)
    return outputs


def _empty(layout: Layout, align: bool) -> Tensor:
    size = math.prod(layout.shape) * ITEM_SIZES[layout.dtype]
    if size < _ALIGNED_BYTES and not align:
        return np.ndarray(layout.shape, layout.dtype, strides=layout.strides)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    offset = -memory.ctypes.data % _CACHE_LINE
    return np.ndarray(layout.shape, layout.dtype, memory, offset, layout.strides)
