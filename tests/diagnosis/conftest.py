"""The same small set of operations on each framework, and a check of the blamed line."""

import gc
import inspect
from types import SimpleNamespace

import numpy as np
import pytest


def operations_of(name):
    module = pytest.importorskip(name)
    if name == "tensorflow":
        shared, array = module.math, module.constant
        own = {"sum": module.reduce_sum, "where": module.where, "softmax": module.nn.softmax}
        own |= {"log_softmax": module.nn.log_softmax, "concat": module.concat}
        own |= {"transpose": module.transpose, "matmul": module.matmul}
        own |= {"cast": module.cast, "float16": module.float16, "bfloat16": module.bfloat16}
        own |= {"max": module.reduce_max, "mean": module.reduce_mean}
    elif name == "torch":
        shared, array = module, module.tensor
        own = {"transpose": module.t, "max": module.amax, "cast": module.Tensor.to}
        own |= {"softmax": module.nn.Softmax(-1), "log_softmax": module.nn.LogSoftmax(-1)}
    elif name == "jax":
        shared, array = module.numpy, module.numpy.asarray
        own = {"softmax": module.nn.softmax, "log_softmax": module.nn.log_softmax}
        own |= {"cast": module.numpy.astype, "concat": module.numpy.concatenate}
    else:
        shared, array, own = np, np.array, {"cast": np.astype}

    def make(values):
        values = np.array(values)
        return array(values.astype(np.float32) if values.dtype.kind == "f" else values)

    names = "log exp sqrt sum mean max where concat transpose matmul float16 bfloat16"
    common = {key: getattr(shared, key, None) for key in names.split()}
    return SimpleNamespace(name=name, array=make, **common | own)


@pytest.fixture(autouse=True)
def _small_heap():
    """Hide older objects from the search for TensorFlow variables, which walks the heap."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=["torch", "jax", "tensorflow"])
def ops(request):
    """Each framework that has gradients."""
    return operations_of(request.param)


@pytest.fixture(params=["numpy", "torch", "jax", "tensorflow"])
def any_ops(request):
    return operations_of(request.param)


@pytest.fixture
def blames(request):
    """Assert that a report blames the running test's line that ends with "# fault"."""
    lines, first = inspect.getsourcelines(request.function)

    def check(report, phase, op=None):
        (marked,) = (first + i for i, line in enumerate(lines) if line.endswith("# fault\n"))
        found = report.ok, report.phase, report.filename, report.lineno
        assert found == (False, phase, str(request.path), marked), str(report)
        assert op is None or report.op == op, str(report)

    return check
