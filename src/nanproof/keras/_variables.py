"""Options that may be a variable, and so change between steps."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import keras

# Keras has no public way to ask what a step takes as state, or to read a variable uncast.
from keras.src.backend.common import AutocastScope, global_state
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from nanproof._core.dtypes import FLOATS
from nanproof._core.typing import ArrayLike
from nanproof.keras._config import register

# A number, a keras.Variable or a tf.Variable.
Adjustable: TypeAlias = Any


def _is_variable(value: object) -> bool:
    tf = sys.modules.get("tensorflow")
    return isinstance(value, keras.Variable) or (tf is not None and isinstance(value, tf.Variable))


def _dtype_name(variable: Any) -> str:
    return str(getattr(variable.dtype, "name", variable.dtype)).removesuffix("_ref")


def adjustable(name: str, value: Any, check_number: Callable[[str, Any], float]) -> Adjustable:
    """Check an option that is a scalar float variable, or else a number."""
    if not _is_variable(value):
        return check_number(name, value)
    if _dtype_name(value) not in FLOATS:
        raise TypeError(f"`{name}` must be a float variable, got dtype {_dtype_name(value)}.")
    if value.shape != ():
        raise ValueError(f"`{name}` must be a scalar variable, got shape {value.shape}.")
    return value


def _is_frozen_by_jax(variable: Any) -> bool:
    """Whether the step being traced would take this variable for a constant."""
    scope = get_stateless_scope()
    if keras.backend.backend() != "jax" or scope is None or in_symbolic_scope():
        return False
    # In inference nothing reads a layer's penalty, and an export could not hold a reference.
    if global_state.get_global_attribute("current_call_ctx") and not scope.collect_losses:
        return False
    return scope.get_current_value(variable) is None


def current(option: Adjustable) -> ArrayLike:
    """The option's value in this step, not rounded by mixed precision."""
    if not isinstance(option, keras.Variable):
        return option
    if _is_frozen_by_jax(option):
        from nanproof.keras._jax_variables import followed

        return followed(option)
    with AutocastScope(None):
        return option.value


@register
class SavedVariable:
    """Stands for a variable in a config, and loads as the variable itself."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable

    def get_config(self) -> dict[str, Any]:
        return {
            "framework": "keras" if isinstance(self.variable, keras.Variable) else "tensorflow",
            "value": float(self.variable.numpy()),
            "dtype": _dtype_name(self.variable),
            "trainable": self.variable.trainable,
        }

    @staticmethod
    def from_config(config: dict[str, Any]) -> Adjustable:
        options = {"dtype": config["dtype"], "trainable": config["trainable"]}
        if config["framework"] == "keras":
            return keras.Variable(config["value"], **options)
        if keras.backend.backend() != "tensorflow":
            return config["value"]
        import tensorflow as tf

        return tf.Variable(config["value"], **options)


def to_config(option: Adjustable) -> Any:
    if not _is_variable(option):
        return option
    return {
        "class_name": SavedVariable.__name__,
        "registered_name": keras.saving.get_registered_name(SavedVariable),
        "config": SavedVariable(option).get_config(),
        # Keras loads each id once, so layers that shared the variable share it again.
        "shared_object_id": id(option),
    }


def with_variable(config: dict[str, Any], name: str) -> dict[str, Any]:
    """A config with what `to_config` made of one option turned back."""
    if not isinstance(config.get(name), dict):
        return config
    return {**config, name: keras.saving.deserialize_keras_object(config[name])}
