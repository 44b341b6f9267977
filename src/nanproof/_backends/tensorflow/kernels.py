"""Run CPU kernels on eager TensorFlow tensors, with no copy either way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nanproof._backends.numpy import kernels as on_numpy
from nanproof._backends.tensorflow import internals
from nanproof._core.backend import Backend, is_python_number
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran, Refusal, choose, give_up
from nanproof._core.typing import ArrayLike, Tensor

# A result would land on the first CPU, so a tensor on another logical one takes the formula.
_LOCAL_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


class _Forward(NamedTuple):
    """What the backward pass needs of the forward one."""

    backend: Backend
    executable: Any
    kept: list[Tensor]  # the workspace, if that holds anything of use


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    """A task's value, recorded on any tape."""
    if not task.op.has_kernel:
        return None
    if refusal := _out_of_reach(arrays):
        return refusal
    wanted: tuple[int, ...] = ()
    if internals.could_record() and task.index_dtype is None:
        wanted = tuple(
            i for i, a in enumerate(arrays) if _is_tensor(a) and internals.is_on_a_tape([a])
        )
    key, inputs = _describe(arrays)
    executable = on_numpy.forward(task, key, keep=bool(wanted))
    if isinstance(executable, Refusal):
        return executable
    value, *workspace = _launch(executable, inputs)
    result = _adopt(value)
    if wanted:
        forward = _Forward(backend, executable, workspace if executable.plan.kept else [])

        def gradients(incoming: Tensor) -> Any:
            arguments = task, arrays, wanted, tf.convert_to_tensor(incoming)
            return choose("backward", (_gradients,), _formula_gradients, forward, *arguments)

        sources = [arrays[i] for i in wanted]
        internals.record_operation(f"nanproof_{task.op.name}", [result], sources, gradients)
    return Ran(result, "kernel", len(executable.plan.requests))


def _gradients(
    forward: _Forward,
    task: Task,
    arrays: Sequence[ArrayLike],
    wanted: tuple[int, ...],
    incoming: Tensor,
) -> Outcome:
    given = [*arrays, incoming]
    if refusal := _out_of_reach(given):
        return refusal
    if internals.is_on_a_tape(list(filter(_is_tensor, given))):
        return Refusal("the gradient is to be differentiated again")
    key, inputs = _describe(given)
    executable = on_numpy.backward(task, key, wanted, forward.executable)
    if isinstance(executable, Refusal):
        return executable
    found = zip(
        _launch(executable, inputs + forward.kept), (arrays[i] for i in wanted), strict=False
    )
    sum_to = forward.backend.sum_to
    gradients = [sum_to(_adopt(gradient), x.shape, x.dtype.name) for gradient, x in found]
    return Ran(gradients, "kernel", len(executable.plan.requests))


def _formula_gradients(
    forward: _Forward,
    task: Task,
    arrays: Sequence[ArrayLike],
    wanted: tuple[int, ...],
    incoming: Tensor,
) -> list[Tensor]:
    # An identity each keeps a tensor that was passed twice from being counted twice.
    own = [tf.identity(a) if _is_tensor(a) else a for a in arrays]
    with tf.GradientTape() as tape:
        tape.watch([own[i] for i in wanted])
        value = forward.backend.evaluate(task, own)
    return list(tape.gradient(value, [own[i] for i in wanted], incoming))


def _is_tensor(array: ArrayLike) -> bool:
    return array is not None and not is_python_number(array)


def _out_of_reach(arrays: Sequence[ArrayLike]) -> Refusal | None:
    """Why these are not just values in this process's memory, if they are not."""
    tensors = list(filter(_is_tensor, arrays))
    if not tf.executing_eagerly() or any(map(tf.is_symbolic_tensor, tensors)):
        return Refusal("a graph holds only TensorFlow's operations")
    if internals.MISSING:
        return give_up("TensorFlow has changed", f"it has no {internals.MISSING}")
    if any(tensor.backing_device != _LOCAL_CPU for tensor in tensors):
        return Refusal("a tensor is not on the first CPU")
    if internals.has_tangents(tensors):
        return Refusal("forward mode has to see the operations")
    return None


def _describe(arrays: Sequence[ArrayLike]) -> Any:
    return on_numpy.describe([internals.view(a) if _is_tensor(a) else a for a in arrays])


def _launch(executable: Any, inputs: list[Any]) -> list[Tensor]:
    limit = tf.config.threading.get_intra_op_parallelism_threads() if executable.is_threaded else 1
    return on_numpy.launch(executable, inputs, limit or None, align=True)


def _adopt(array: Tensor) -> Tensor:
    if array.dtype.name == "bfloat16":  # NumPy cannot export it
        return tf.bitcast(_adopt(array.view(np.uint16)), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
