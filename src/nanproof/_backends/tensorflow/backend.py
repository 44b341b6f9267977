"""TensorFlow's routes, in order."""

from nanproof._backends.tensorflow import graphs, kernels, output_layer
from nanproof._backends.tensorflow.operations import TensorFlowOperations
from nanproof._core.routes import native


class TensorFlowBackend(TensorFlowOperations):
    routes = (kernels.run, graphs.run, native)
    in_chunks = staticmethod(output_layer.run)


TENSORFLOW = TensorFlowBackend()
