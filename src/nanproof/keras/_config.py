"""Registration, and checks that turn constructor arguments into values that JSON can hold."""

import math
from numbers import Real
from typing import TypeVar

import keras

from nanproof._calls.arguments import check_integer
from nanproof._core.typing import Axis

_Class = TypeVar("_Class", bound=type)


def register(cls: _Class) -> _Class:
    """Register a class for serialisation as ``nanproof>Name``, which saved files rely on."""
    keras.saving.register_keras_serializable(package="nanproof")(cls)
    return cls


def finite_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`{name}` must be a finite number, got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"`{name}` must be a finite number, got {value!r}.")
    return float(value)


def axes(axis: object) -> Axis:
    """Check an axis argument. JSON gives a tuple back as a list."""
    if isinstance(axis, tuple | list):
        return tuple(check_integer("axis", entry) for entry in axis)
    return None if axis is None else check_integer("axis", axis)
