"""Give tensors of a graph a gradient of our own."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nanproof._core.typing import Tensor


def with_gradients(
    values: list[Tensor], inputs: list[Tensor], gradients: Callable[..., list[Tensor]]
) -> list[Tensor]:
    """`values` come in as arguments, or TensorFlow would want gradients of v1 variables."""

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def attach(*arrays: Tensor) -> Any:
        def backward(*incoming: Tensor) -> list[Tensor | None]:
            pairs = zip(incoming, values, strict=True)
            seeds = [tf.zeros_like(y) if g is None else tf.convert_to_tensor(g) for g, y in pairs]
            return [*[None] * len(values), *gradients(*seeds)]

        return [tf.identity(value) for value in arrays[: len(values)]], backward

    return list(attach(*map(tf.stop_gradient, values), *inputs))
