"""What the formulas need of MLX."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from nanproof._backends.mlx import namespace
from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._formulas.guards import stop_at_infinity

_BLOCK = 16
_LONG_ROW = 256


class MlxBackend(Backend):
    name = "mlx"
    xp: Any = namespace

    def evaluate(self, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
        """On the CPU, MLX adds one entry at a time, even in the sums of its own gradients."""
        is_long = task.axis is not None and arrays[0].shape[task.axis] > _LONG_ROW
        if not is_long or mx.default_device() != mx.cpu:
            return super().evaluate(task, arrays)
        wide = super().evaluate(task._replace(dtype="float64"), arrays)
        if self.dtype_of(wide) != "float64":
            return wide
        return stop_at_infinity(self, self.cast(wide, task.dtype))

    def from_numpy(self, array: Any, like: Tensor) -> Tensor:
        # Without a dtype, MLX narrows float64.
        return mx.array(array, dtype=getattr(namespace, array.dtype.name))

    def default_float(self) -> str:
        return "float32"

    def arange(self, count: Any, like: Tensor) -> Tensor:
        return mx.arange(count, dtype=mx.int64)

    def stop_gradient(self, array: Tensor) -> Tensor:
        return mx.stop_gradient(array)

    def sum(self, array: Tensor) -> Tensor:
        """As a tree, for the same reason."""
        while (length := array.shape[-1]) > _BLOCK:
            padded = mx.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -length % _BLOCK)])
            blocks = padded.shape[-1] // _BLOCK
            array = padded.reshape(*array.shape[:-1], blocks, _BLOCK).sum(-1)
        return super().sum(array)

    def sum_all(self, array: Tensor) -> Tensor:
        return self.sum(self.flatten(array))[0]

    def eigh(self, a: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = mx.linalg.eigh(a, stream=mx.cpu)
        return mx.stop_gradient(values), mx.stop_gradient(vectors)

    def svd(self, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        left, values, right = map(mx.stop_gradient, mx.linalg.svd(a, stream=mx.cpu))
        return left[..., : values.shape[-1]], values, right

    def determinant(self, a: Tensor) -> Tensor:
        return mx.linalg.det(a, stream=mx.cpu)

    def scatter_sum(self, array: Tensor, index: Tensor, count: int) -> Tensor:
        if not array.size:
            return mx.zeros((*array.shape[:-1], count), array.dtype)

        @mx.custom_function
        def scatter(array: Tensor, index: Tensor) -> Tensor:
            return mx.zeros((*array.shape[:-1], count), array.dtype).at[..., index].add(array)

        # MLX has no forward mode for a scatter.
        scatter.jvp(lambda primals, tangents: self.scatter_sum(tangents[0], primals[1], count))
        scatter.vjp(lambda primals, g, _: (self.gather(g, primals[1]), mx.zeros_like(primals[1])))
        return scatter(array, mx.stop_gradient(index))

    def scatter_max(self, array: Tensor, index: Tensor, count: int) -> Tensor:
        largest = mx.zeros((*array.shape[:-1], count), array.dtype)
        if not array.size:
            return largest
        array, index = mx.stop_gradient(array), mx.stop_gradient(index)
        return (largest + array.min()).at[..., index].maximum(array)

    def truth(self, flag: Tensor) -> bool | None:
        try:
            return bool(flag)
        except ValueError:  # under `compile` or `vmap`
            return None

    def fresh_key(self, like: Tensor, generator: Any) -> Tensor:
        return mx.random.randint(0, 2**16, (2,), mx.uint32) << 16 | mx.random.randint(
            0, 2**16, (2,), mx.uint32
        )

    def key_words(self, seed: ArrayLike) -> Tensor | None:
        is_key = isinstance(seed, mx.array) and seed.dtype == mx.uint32
        return seed if is_key and seed.shape[-2:] in ((2,), (1, 2)) else None


BACKEND = MlxBackend()
