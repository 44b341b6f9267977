"""Keep a task's own steps from `tf.debugging.enable_check_numerics`, which sees its results.

A guard compares with infinity, and selects between a number and NaN, even on ordinary input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nanproof._backends.tensorflow import internals
from nanproof._backends.tensorflow.gradients import is_float, pulled_back, with_gradients
from nanproof._core.typing import Tensor


def as_one_step(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """`function(*arguments)`, of whose operations, and its gradients', no callback is told."""
    moving = [i for i, argument in enumerate(arguments) if is_float(argument)]
    with internals.without_op_callbacks():
        result = function(*(tf.stop_gradient(a) if is_float(a) else a for a in arguments))
    values = tf.nest.flatten(result)
    if not all(map(is_float, values)):
        return result

    def gradients(*incoming: Tensor) -> Any:
        def of_arguments(*given: Any) -> list[Tensor]:
            return pulled_back(function, moving)(*given[: len(arguments)], given[len(arguments) :])

        return as_one_step(of_arguments, [*arguments, *incoming])

    sources = [arguments[i] for i in moving]
    return tf.nest.pack_sequence_as(result, with_gradients(values, sources, gradients))
