"""The few operations that tests need of every framework."""

import contextlib
import functools

import numpy as np
import pytest


class NumPy:
    name = "numpy"
    default_float, index_dtype = "float64", "int64"

    def __init__(self):
        self.module = pytest.importorskip(self.name)

    def array(self, values, dtype=None):
        """Floats are float32 unless `dtype` says otherwise."""
        values = np.array(values)
        return self.convert(values, dtype or self._usual(values))

    def _usual(self, values):
        return {"f": "float32", "i": self.index_dtype}.get(values.dtype.kind, values.dtype.name)

    def convert(self, values, dtype):
        return values.astype(_numpy_dtype(dtype))

    def numpy(self, array):
        values = np.asarray(array)
        return values.astype(np.float32) if values.dtype.name == "bfloat16" else values

    def dtype(self, array):
        return array.dtype.name

    def wide_floats(self):
        """A context in which there is float64."""
        return contextlib.nullcontext()


class Torch(NumPy):
    name, default_float = "torch", "float32"

    def convert(self, values, dtype):
        return self.module.from_numpy(values).to(getattr(self.module, dtype))

    def numpy(self, array):
        return (array.float() if self.dtype(array) == "bfloat16" else array).detach().numpy()

    def dtype(self, array):
        return str(array.dtype).removeprefix("torch.")

    def gradients(self, function, *arrays):
        leaves = [array.detach().requires_grad_() for array in arrays]
        return self.module.autograd.grad(function(*leaves).sum(), leaves)

    def compile(self, function):
        self.module.compiler.reset()
        return self.module.compile(function, fullgraph=True)


class Jax(NumPy):
    name, default_float, index_dtype = "jax", "float32", "int32"

    def convert(self, values, dtype):
        return self.module.numpy.asarray(super().convert(values, dtype))

    def gradients(self, function, *arrays):
        return self.module.grad(lambda arrays: function(*arrays).sum())(arrays)

    def compile(self, function):
        return self.module.jit(functools.partial(function))  # a new function, so traced anew

    def wide_floats(self):
        return self.module.enable_x64(True)


class TensorFlow(NumPy):
    name, default_float = "tensorflow", "float32"

    def convert(self, values, dtype):
        return self.module.constant(super().convert(values, dtype))

    def gradients(self, function, *arrays):
        with self.module.GradientTape() as tape:
            tape.watch(arrays)
            result = function(*arrays)
        return [
            self.module.convert_to_tensor(gradient) for gradient in tape.gradient(result, arrays)
        ]

    def compile(self, function):
        return self.module.function(function, jit_compile=True, autograph=False)


def _numpy_dtype(name):
    return pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else name


FRAMEWORKS = {kind.name: kind for kind in (NumPy, Torch, Jax, TensorFlow)}


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)
