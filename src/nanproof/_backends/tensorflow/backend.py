"""TensorFlow's routes, in order."""

from nanproof._backends.tensorflow import graphs, kernels
from nanproof._backends.tensorflow.operations import TensorFlowOperations


class TensorFlowBackend(TensorFlowOperations):
    routes = (kernels.run, graphs.run)


TENSORFLOW = TensorFlowBackend()
