"""NumPy, which also serves numbers and lists."""

from collections.abc import Sequence
from typing import Any

import array_api_compat.numpy
import numpy as np

from nanproof._backends.numpy import kernels, output_layer
from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.routes import native
from nanproof._core.typing import ArrayLike, Shape, Tensor

# `dtype.name` takes microseconds.
_COMMON_FLOATS = {np.dtype(name): name for name in ("float32", "float64")}
_COMMON_DTYPES = _COMMON_FLOATS | {np.dtype(name): name for name in ("bool", "int64")}


class NumpyBackend(Backend):
    name = "numpy"
    xp = array_api_compat.numpy
    routes = (kernels.run, native)
    in_chunks = staticmethod(output_layer.run)

    def dense(self, name: str, array: Tensor) -> Tensor:
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def plain_float(self, value: ArrayLike) -> str | None:
        return _COMMON_FLOATS.get(value.dtype) if type(value) is np.ndarray and value.ndim else None

    def is_plain(self, value: ArrayLike, dtype: str, shape: Shape) -> bool:
        plain = type(value) is np.ndarray and _COMMON_DTYPES.get(value.dtype) == dtype
        return plain and value.shape == shape

    def from_numpy(self, array: Any, like: Tensor) -> Tensor:
        return array

    def finish(self, result: Tensor) -> Tensor:
        return result[()] if result.ndim == 0 else result

    def evaluate(self, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
        with np.errstate(all="ignore"):
            return super().evaluate(task, arrays)

    def dtype_of(self, array: Tensor) -> str:
        return _COMMON_DTYPES.get(array.dtype) or str(array.dtype.name)

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.astype(dtype, copy=False)

    def contiguous(self, array: Tensor) -> Tensor:
        return array.astype(array.dtype, order="C", copy=False)

    def arange(self, count: Any, like: Tensor) -> Tensor:
        return np.arange(count)

    def sum(self, array: Tensor) -> Tensor:
        # NumPy sums pairwise only along the axis that is contiguous in memory.
        return np.sum(self.contiguous(array), axis=-1, keepdims=True)

    def pick(self, array: Tensor, index: Tensor) -> Tensor:
        return np.take_along_axis(array, index, axis=-1) if array.shape[-1] else self.sum(array)

    def scatter_sum(self, array: Tensor, index: Tensor, count: int) -> Tensor:
        sums = np.zeros((*array.shape[:-1], count), array.dtype)
        np.add.at(sums, (..., index), array)  # type: ignore[arg-type]
        return sums

    def scatter_max(self, array: Tensor, index: Tensor, count: int) -> Tensor:
        largest = np.full((*array.shape[:-1], count), array.min(initial=0))
        np.maximum.at(largest, (..., index), array)  # type: ignore[arg-type]
        return largest


NUMPY = NumpyBackend()
