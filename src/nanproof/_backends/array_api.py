"""Any other library that array-api-compat knows: CuPy, Dask, array-api-strict."""

from collections.abc import Callable, Sequence
from typing import Any

import array_api_compat
import numpy as np

from nanproof._backends import in_folder
from nanproof._backends.numpy.backend import NUMPY
from nanproof._core.backend import Backend
from nanproof._core.host import refuse
from nanproof._core.op import Task
from nanproof._core.typing import ArrayLike, Tensor


class _Required:
    """A library's namespace, which says so if it lacks a function."""

    def __init__(self, library: str, xp: Any) -> None:
        self._library, self._xp = library, xp

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._xp, name):
            raise TypeError(
                f"{self._library} has no `{name}`, which this call needs. nanproof follows the "
                "array API standard of 2024; upgrade the library, or convert the arrays to NumPy."
            )
        return getattr(self._xp, name)


class ArrayApiBackend(Backend):
    xp: Any

    def __init__(self, xp: Any) -> None:
        self.name = xp.__name__.removeprefix("array_api_compat.")
        self._namespace, self.xp = xp, _Required(self.name, xp)

    def namespace(self) -> Any:
        return self._namespace

    def evaluate(self, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
        with np.errstate(all="ignore"):
            return super().evaluate(task, arrays)

    def dense(self, name: str, array: Tensor) -> Tensor:
        if array_api_compat.is_pydata_sparse_array(array):
            refuse(name, "a sparse array")
        return array

    def from_numpy(self, array: Any, like: Tensor) -> Tensor:
        return self.xp.asarray(array, device=array_api_compat.device(like))

    def arange(self, count: Any, like: Tensor) -> Tensor:
        return self.xp.arange(count, device=array_api_compat.device(like))

    def sum(self, array: Tensor) -> Tensor:
        # The standard promises no order of summation, so a wide accumulator has to do.
        info = self.xp.__array_namespace_info__()
        if self.dtype_of(array) != "float32" or "float64" not in info.dtypes(
            device=array_api_compat.device(array)
        ):
            return super().sum(array)
        wide = self.xp.sum(array, axis=-1, keepdims=True, dtype=self.xp.float64)
        return self.cast(wide, "float32")

    def scatter_sum(self, array: Tensor, index: Tensor, count: int) -> Tensor:
        return self._by_numpy(NUMPY.scatter_sum, array, index, count)

    def scatter_max(self, array: Tensor, index: Tensor, count: int) -> Tensor:
        return self._by_numpy(NUMPY.scatter_max, array, index, count)

    def _by_numpy(
        self, scatter: Callable[..., Tensor], array: Tensor, index: Tensor, count: int
    ) -> Tensor:
        """The standard has no scatter."""
        on_host = [np.from_dlpack(each, device="cpu") for each in (array, index)]
        return self.from_numpy(scatter(*on_host, count), array)


class DaskBackend(ArrayApiBackend):
    """Dask, which stays lazy, and keeps to the chunks of its input."""

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.astype(dtype)  # the namespace has no float16

    def max(self, array: Tensor) -> Tensor:
        return self.sum(array) if 0 in array.shape else super().max(array)  # Dask would raise

    def one_at(self, index: Tensor, like: Tensor) -> Tensor:
        return self.xp.equal(self.xp.arange(like.shape[-1], chunks=like.chunks[-1:]), index)

    def take(self, array: Tensor, indices: Tensor) -> Tensor:
        from dask.array import blockwise

        batch = tuple(range(array.ndim - 1))
        pairs = (array, (*batch, -1), indices, (*batch, -2))
        return blockwise(
            np.take_along_axis,
            (*batch, -2),
            *pairs,
            axis=-1,
            concatenate=True,
            dtype=array.dtype,
        )

    def gather(self, array: Tensor, index: Tensor) -> Tensor:
        return self.take(array, self.xp.broadcast_to(index, (*array.shape[:-1], *index.shape)))

    def _by_numpy(
        self, scatter: Callable[..., Tensor], array: Tensor, index: Tensor, count: int
    ) -> Tensor:
        from dask.array import blockwise

        batch = tuple(range(array.ndim - 1))
        pairs = (array, (*batch, -1), index, (-1,), count, None)
        options = {"new_axes": {-2: count}, "concatenate": True, "dtype": array.dtype}
        return blockwise(scatter, (*batch, -2), *pairs, **options)

    def eigh(self, a: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = _by_matrix(NUMPY.eigh, "(n,n)->(n),(n,n)", a)
        return values, vectors

    def svd(self, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        left, values, right = _by_matrix(NUMPY.svd, "(m,n)->(m,n),(n),(n,n)", a)
        return left, values, right

    def determinant(self, a: Tensor) -> Tensor:
        return _by_matrix(NUMPY.determinant, "(n,n)->()", a)

    def truth(self, flag: Tensor) -> bool | None:
        return None


def _by_matrix(function: Callable[[Tensor], Any], signature: str, a: Tensor) -> Any:
    from dask.array import apply_gufunc

    return apply_gufunc(function, signature, a.rechunk({-2: -1, -1: -1}))


def array_api_backend(value: object) -> Backend | None:
    """The backend of `value`, or None if it is no array."""
    if not array_api_compat.is_array_api_obj(value):
        return None
    own_type: type = type(value)
    if own := in_folder(own_type):
        return own
    kind = DaskBackend if array_api_compat.is_dask_array(value) else ArrayApiBackend
    return kind(array_api_compat.array_namespace(value))
