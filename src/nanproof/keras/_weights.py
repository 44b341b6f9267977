"""A regularizer and a constraint."""

from typing import Any, Literal, Self

import keras

import nanproof as nf
from nanproof._calls.arguments import check_choice
from nanproof._core.typing import Axis
from nanproof._functions.weights import WEIGHT_ENTROPY_MODES
from nanproof.keras._config import axes, finite_number, register
from nanproof.keras._variables import Adjustable, adjustable, current, to_config, with_variable


@register
class EntropyRegularizer(keras.regularizers.Regularizer):  # type: ignore[misc]
    """The penalty ``strength * sum(weight_entropy(w, axis, mode=mode))``.

    The value and the gradient stay finite while weights pass through zero and go negative.
    It serves as a kernel, bias or activity regularizer, and as the ``regularizer`` of
    ``tf.compat.v1.get_variable``.

    Parameters
    ----------
    strength : float, keras.Variable or tf.Variable
        A finite factor. A positive one concentrates the weights; a negative one spreads them.
        A scalar variable is read at every step.
    mode : {"normalized_abs", "abs", "positive", "softmax"}
        How weights become a distribution; see `nanproof.weight_entropy`. ``"abs"`` and
        ``"positive"`` are unbounded below.
    axis : int, tuple of int or None
        The axes of one distribution; None takes the whole tensor as one. Give an activity
        regularizer ``axis=-1``: each sample then has its own entropy, Keras divides their sum
        by the batch size, and the penalty does not depend on that size.
    """

    def __init__(
        self,
        strength: Adjustable = 0.01,
        *,
        mode: Literal["normalized_abs", "abs", "positive", "softmax"] = "normalized_abs",
        axis: Axis = None,
    ) -> None:
        check_choice("mode", mode, WEIGHT_ENTROPY_MODES)
        self.strength = adjustable("strength", strength, finite_number)
        self.mode = mode
        self.axis = axes(axis)

    def __call__(self, x: Any) -> Any:
        """Return the penalty, a scalar of the framework of `x`; float32 if `x` is a half."""
        entropies = nf.weight_entropy(x, self.axis, mode=self.mode)
        # Not keras.ops: a v1 variable is TensorFlow's whichever backend Keras has.
        total = nf.array_namespace(entropies).sum(entropies)
        return nf.multiply_no_nan(total, current(self.strength))

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {"strength": to_config(self.strength), "mode": self.mode, "axis": self.axis}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Return the regularizer that `get_config` described."""
        return cls(**with_variable(config, "strength"))


@register
class ReplaceNaN(keras.constraints.Constraint):  # type: ignore[misc]
    """A constraint that replaces each NaN in a variable after every optimizer update.

    It repairs the variable alone. An optimizer with momentum keeps a NaN gradient in its own
    state, and that entry is then reset to `value` at every step.

    Parameters
    ----------
    value : float
        A finite replacement.
    """

    def __init__(self, value: float = 0.0) -> None:
        self.value = finite_number("value", value)

    def __call__(self, w: Any) -> Any:
        """Return `w` with `value` in place of each NaN."""
        return nf.replace_nan(w, self.value)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {"value": self.value}
