"""Run the sampling kernels on NumPy arrays, a cache-sized chunk of rows at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nanproof import _kernels
from nanproof._backends.numpy import kernels as numpy_kernels
from nanproof._core.dtypes import working
from nanproof._core.op import Task
from nanproof._core.typing import Array
from nanproof._formulas import closed_forms as programs

_CHUNK_ENTRIES = 2**17


def run(
    task: Task, arrays: Sequence[Array | None], thread_limit: int | None = None
) -> Array | None:
    """The result of one of `_kernels.SAMPLERS`; None if no kernel serves."""
    if any(a is not None and type(a) is not np.ndarray for a in arrays):
        return None
    logits: Array = arrays[0]
    if logits.size == 0 or logits.shape[task.axis] >= 2**31:
        return None
    # Fails where the vector kernels are off, or cannot read this dtype.
    if _vector_kernel("masked_logits", task, [logits[(slice(1),) * logits.ndim], None], 1) is None:
        return None
    return (_sample if task.name == "sample" else _filter)(task, arrays, thread_limit)


def _sample(task: Task, arrays: Sequence[Array], limit: int | None) -> Array:
    from nanproof._kernels.cpu.sampler import draw_rows

    logits, mask, temperature, *options, key = arrays
    count, replacement = task.options
    filtered = not replacement or any(option is not None for option in options)
    kernel, filters = draw_rows(task.dtype, filtered, replacement), _filters(*options)
    draws, words = (
        numpy_kernels.empty((*logits.shape[:-1], count), "int64", True),
        key.astype(np.uint32),
    )

    def draw(first: int, threads: int, out: Array, x: Array, mask: Array, heat: Array) -> None:
        weights = _vector_kernel("class_weights", task, [x, mask, heat], threads)
        own = _vector_kernel("masked_logits", task, [x, mask], threads) if filtered else weights
        heat = np.ones(len(x)) if heat is None else heat[:, 0].astype(task.dtype).astype(float)
        kernel(own, weights, heat, filters, words, first, out)

    if count:
        _in_chunks(draw, draws, [logits, mask, temperature], limit)
    return draws


def _filter(task: Task, arrays: Sequence[Array], limit: int | None) -> Array:
    from nanproof._kernels.cpu.sampler import filter_rows

    kernel, filters = filter_rows(working(task.dtype)), _filters(*arrays[1:])
    result = numpy_kernels.empty(arrays[0].shape, task.dtype, always_align=True)

    def keep(first: int, threads: int, out: Array, x: Array) -> None:
        own = _vector_kernel("masked_logits", task, [x, None], threads)
        kernel(own, _vector_kernel("class_weights", task, [x, None, None], threads), filters)
        out[...] = own

    axis = task.axis or -1
    _in_chunks(keep, np.moveaxis(result, axis, -1), [np.moveaxis(arrays[0], axis, -1)], limit)
    return result


def _filters(top_k: Array | None, tail: Array | None, min_p: Array | None) -> Array:
    given = zip((top_k, tail, min_p), (math.inf, 0, 0), strict=True)
    return np.array([off if option is None else float(option) for option, off in given])


def _vector_kernel(name: str, task: Task, arrays: list[Array | None], threads: int) -> Array:
    own = Task(getattr(programs, name), working(task.dtype), -1)
    results = numpy_kernels.run(own, arrays, None, threads)
    return None if results is None else results[0]


def _in_chunks(
    work: Callable[..., None], out: Array, inputs: Sequence[Array | None], limit: int | None
) -> None:
    """Call `work(first_row, threads, out, *inputs)` on 2-d chunks that cover the rows."""
    kernels, lead = _kernels.cpu_kernels(), inputs[0]
    assert lead is not None
    arrays: list[Array] = [a if a is None else np.broadcast_to(a, lead.shape) for a in inputs]
    arrays.insert(0, out)
    with contextlib.suppress(ValueError):  # the rows lie at no one stride
        arrays = [a if a is None else np.reshape(a, (-1, a.shape[-1]), copy=False) for a in arrays]
    *outer, line, _ = arrays[0].shape
    height = max(1, _CHUNK_ENTRIES // max(lead.shape[-1], out.shape[-1]))
    chunks = [
        (n * line + start, (*index, slice(start, start + height)))
        for n, index in enumerate(np.ndindex(*outer))
        for start in range(0, line, height)
    ]
    threads, queue = kernels.allowed_threads(limit), iter(chunks)

    def drain() -> None:
        for first, rows in queue:
            parts: list[Any] = [a if a is None else a[rows] for a in arrays]
            work(first, threads if len(chunks) == 1 else 1, *parts)

    kernels.run_on_threads(drain, min(threads, len(chunks)))
