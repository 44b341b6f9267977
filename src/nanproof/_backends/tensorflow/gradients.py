"""Give tensors of a graph a gradient of our own."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nanproof._core.typing import Tensor


def is_float(argument: object) -> bool:
    return isinstance(argument, tf.Tensor) and argument.dtype.is_floating


def with_gradients(
    values: list[Tensor], inputs: list[Tensor], gradients: Callable[..., list[Any]]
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


def _own(argument: Any) -> Any:
    """An identity each keeps a tensor that was passed twice from being counted twice."""
    return tf.identity(argument) if is_float(argument) else argument


def pulled_back(
    function: Callable[..., Any], positions: Sequence[int]
) -> Callable[..., list[Tensor]]:
    """From a function's arguments and its result's gradient, to the gradients at `positions`.

    It uses `tf.gradients`, since no tape records while a whole function's gradient is being built.
    """

    def gradients(*given: Any) -> list[Tensor]:
        *arguments, incoming = tf.nest.map_structure(_own, given)
        sources = [arguments[i] for i in positions]
        found = tf.gradients(
            tf.nest.flatten(function(*arguments)),
            sources,
            tf.nest.flatten(incoming),
            stop_gradients=[*sources, *tf.nest.flatten(incoming)],
            unconnected_gradients="zero",
        )
        return list(map(tf.convert_to_tensor, found))

    return gradients
