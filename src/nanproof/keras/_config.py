"""Registration, and checks that turn constructor arguments into values that JSON can hold."""

import inspect
import math
from numbers import Real
from typing import TypeVar

import keras

import nanproof as nf
from nanproof._calls.arguments import check_integer
from nanproof._core.typing import Axis

_Named = TypeVar("_Named")


def register(named: _Named) -> _Named:
    """Register a class or a function as ``nanproof>Name``, which saved files rely on."""
    keras.saving.register_keras_serializable(package="nanproof")(named)
    return named


def register_functions() -> None:
    """Register each numeric function, for use as an activation or in a `Lambda`."""
    for _, function in inspect.getmembers(nf, inspect.isfunction):
        if function.__module__.startswith("nanproof._functions."):
            register(function)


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
