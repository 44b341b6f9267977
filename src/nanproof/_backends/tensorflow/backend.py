"""TensorFlow's routes, in order."""

from collections.abc import Sequence

import tensorflow as tf

from nanproof._backends.tensorflow import graphs, internals, kernels, output_layer, unchecked
from nanproof._backends.tensorflow.operations import TensorFlowOperations
from nanproof._core.op import Task
from nanproof._core.routes import native, switched_off
from nanproof._core.typing import ArrayLike, Tensor


class TensorFlowBackend(TensorFlowOperations):
    routes = (kernels.run, graphs.run, native)
    in_chunks = staticmethod(output_layer.run)

    def run(self, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
        run = super().run
        if tf.executing_eagerly() or not internals.has_op_callbacks():
            return run(task, arrays)
        if switched_off() or graphs.needs_formula(arrays):
            return run(task, arrays)
        return unchecked.as_one_step(lambda *own: run(task, own), arrays)


TENSORFLOW = TensorFlowBackend()
