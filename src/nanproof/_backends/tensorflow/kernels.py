"""Run CPU kernels on eager TensorFlow tensors, with no copy either way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, record

from nanproof import _kernels
from nanproof._backends.numpy import kernels as numpy_kernels
from nanproof._core.typing import Array

if TYPE_CHECKING:
    from nanproof._core.backend import Backend
    from nanproof._core.op import Task


def run(b: Backend, task: Task, tensors: Sequence[Array | None]) -> Array | None:
    """A task's value, recorded on any tape; None if no kernel serves."""
    given = {i: t for i, t in enumerate(tensors) if t is not None}
    if not are_plain(list(given.values())):
        return None
    value = numpy_kernels.value(task, _views(tensors), _thread_limit(), always_align=True)
    if value is None:
        return None
    result = _adopt(value)
    if not record.could_possibly_record() or not result.dtype.is_floating:
        return result
    wanted = tuple(i for i, t in given.items() if record.should_record_backprop([t]))
    if wanted:
        record.record_operation_backprop_only(
            f"nanproof_{task.name}",
            [result],
            [given[i] for i in wanted],
            lambda incoming: _gradients(b, task, tensors, wanted, tf.convert_to_tensor(incoming)),
        )
    return result


def are_plain(tensors: list[Array]) -> bool:
    """Whether these are values in this process's memory that forward mode is not following."""
    if _kernels.state.suspended or not tf.executing_eagerly():
        return False
    for tensor in tensors:
        if tf.is_symbolic_tensor(tensor) or not _is_local_cpu(tensor.backing_device):
            return False
    return not has_tangents(tensors)


def has_tangents(tensors: list[Array]) -> bool:
    """Forward mode can ignore a custom gradient, and differentiate what is inside."""
    return bool(record.could_possibly_record() and forwardprop_util.pack_tangents(tensors)[1])


def _is_local_cpu(device: str) -> bool:
    # A result would land on the first CPU, so a tensor on another logical one takes the formula.
    return device == "/job:localhost/replica:0/task:0/device:CPU:0"


def _thread_limit() -> int | None:
    return tf.config.threading.get_intra_op_parallelism_threads() or None


def _views(tensors: Sequence[Array | None]) -> list[Array | None]:
    return [t if t is None else np.asarray(t._numpy()) for t in tensors]


def _adopt(array: Array) -> Array:
    if array.dtype.name == "bfloat16":  # NumPy cannot export it
        return tf.bitcast(_adopt(array.view(np.uint16)), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def _gradients(
    b: Backend,
    task: Task,
    tensors: Sequence[Array | None],
    wanted: tuple[int, ...],
    incoming: Array,
) -> list[Array]:
    given = [incoming, *(t for t in tensors if t is not None)]
    if (
        task.name in _kernels.PROGRAMS
        and are_plain(given)
        and not record.should_record_backprop(given)
    ):
        found = numpy_kernels.run(task, _views([*tensors, incoming]), wanted, _thread_limit(), True)
        if found is not None:
            return [_adopt(gradient) for gradient in found]
    return _formula_gradients(b, task, tensors, wanted, incoming)


def _formula_gradients(
    b: Backend,
    task: Task,
    tensors: Sequence[Array | None],
    wanted: tuple[int, ...],
    incoming: Array,
) -> list[Array]:
    # An identity each keeps a tensor that was passed twice from being counted twice.
    own = [t if t is None else tf.identity(t) for t in tensors]
    with tf.GradientTape() as tape:
        tape.watch([own[i] for i in wanted])
        value = task.evaluate(b, *own)
    return list(tape.gradient(value, [own[i] for i in wanted], incoming))
