"""Softmax layers that exclude masked entries exactly."""

import functools
import sys
from typing import Any, Self

import keras

import nanproof as nf
from nanproof._calls.arguments import check_number
from nanproof._calls.rows import over_rows
from nanproof._core.typing import Axis
from nanproof._functions.softmax import _strict_log_softmax
from nanproof.keras._config import axes, register
from nanproof.keras._logits import with_logits
from nanproof.keras._masks import get_keras_mask, with_trailing_axes
from nanproof.keras._variables import Adjustable, adjustable, current, to_config, with_variable


def _check_temperature(name: str, value: object) -> float:
    return check_number(name, value, 0, sys.float_info.max)


def _logits(inputs: Any, axis: Axis, **options: Any) -> Any:
    """For a loss: after the mask and the temperature, and NaN in a row that has overflowed."""
    return over_rows(_strict_log_softmax, {"x": inputs}, axis, widen=True, **options)


class _SoftmaxLayer(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, axis: Axis = -1, *, temperature: Adjustable = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axes(axis)
        self.temperature = adjustable("temperature", temperature, _check_temperature)
        self.supports_masking = True

    def _where(self, inputs: Any, mask: Any) -> Any:
        """Line a sequence's mask up with the leading axes; any other mask just broadcasts."""
        if mask is None:
            return None
        mask = keras.ops.convert_to_tensor(mask)
        carried = get_keras_mask(inputs)
        if carried is not None and len(carried.shape) == len(mask.shape):
            return with_trailing_axes(mask, len(inputs.shape))
        return mask

    def _normalized(self, function: Any, inputs: Any, mask: Any) -> Any:
        options = {"where": self._where(inputs, mask), "temperature": current(self.temperature)}
        logits = functools.partial(_logits, inputs, self.axis, **options)
        return with_logits(function(inputs, self.axis, **options), logits)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        # A mask passed by hand picks classes; later layers would take it for one of time steps.
        return get_keras_mask(inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        temperature = to_config(self.temperature)
        return {**super().get_config(), "axis": self.axis, "temperature": temperature}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer: Self = super().from_config(with_variable(config, "temperature"))
        return layer


@register
class Softmax(_SoftmaxLayer):
    """`nanproof.softmax` as a layer: masked entries are 0, and so is a fully masked row.

    Call it as ``layer(logits, mask=None)``. `mask` is a bool or integer tensor that broadcasts
    to the logits, and true keeps. It defaults to the mask that the logits carry from a layer
    such as ``Embedding(mask_zero=True)``, which covers their leading axes and is passed on.

    Parameters
    ----------
    axis : int, tuple of int or None
        The axes to normalise over.
    temperature : float, keras.Variable or tf.Variable
        A finite number of at least 0 that divides the logits. A scalar variable is read at every
        step. A ``keras.Variable`` becomes a weight of the layer, and is learned if trainable.
    **kwargs
        Arguments of ``keras.layers.Layer``, such as ``name`` and ``dtype``.
    """

    def call(self, inputs: Any, mask: Any = None) -> Any:
        return self._normalized(nf.softmax, inputs, mask)


@register
class LogSoftmax(_SoftmaxLayer):
    """`nanproof.log_softmax` as a layer: masked entries are ``-inf``.

    It takes the same arguments and masks as `Softmax`.
    """

    def call(self, inputs: Any, mask: Any = None) -> Any:
        return self._normalized(nf.log_softmax, inputs, mask)
