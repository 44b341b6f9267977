"""Undo what a function does to the variables of Flax's NNX modules, and of Keras."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import jax

from nanproof._diagnosis.reading.arrays import is_inexact
from nanproof._diagnosis.reading.trees import Pairs

_LOOPS = ("evaluate", "fit", "predict", "test_on_batch", "train_on_batch")


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_flax_object(x: Any) -> bool:
    """Tell whether `x` is an NNX module, optimizer or stream of keys."""
    return _nnx() is not None and issubclass(type(x), _nnx().Pytree)


def flax_variables(objects: Iterable[tuple[str, Any]]) -> Pairs:
    def is_variable(x: Any) -> bool:
        return isinstance(x, _nnx().Variable)

    found: dict[int, tuple[str, Any]] = {}
    for name, root in objects:
        for keys, x in jax.tree.leaves_with_path(root, is_variable) if is_flax_object(root) else ():
            if is_variable(x):
                found.setdefault(id(x), ((name + jax.tree_util.keystr(keys)).lstrip("."), x))
    return list(found.values())


class FlaxState:
    """The arrays that variables hold now. They cannot change, so nothing is copied."""

    def __init__(self, variables: Pairs) -> None:
        self._variables = variables
        self.first_values = {name: _value(x) for name, x in variables}

    def updates(self) -> Pairs:
        values = ((name, _value(x)) for name, x in self._variables)
        return [(name, x) for name, x in values if x is not self.first_values[name]]

    def parameters(self) -> dict[str, Any]:
        """Return the values that are trained."""
        trained = (name for name, x in self._variables if isinstance(x, _nnx().Param))
        return {name: x for name in trained if is_inexact(x := self.first_values[name])}

    @contextmanager
    def holding(self, values: dict[str, Any]) -> Iterator[Callable[[], Pairs]]:
        """Give variables these values in the block. What it yields lists their later updates."""
        for name, variable in self._variables:
            if name in values:
                variable.set_value(values[name])
        try:
            yield FlaxState(self._variables).updates
        finally:
            self.restore()

    def restore(self) -> None:
        for name, variable in self._variables:
            if _value(variable) is not self.first_values[name]:
                variable.set_value(self.first_values[name])


class KerasState:
    """As `FlaxState`. Keras's loops empty the variables, so no stateless scope can hold one."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}

    def save(self, variables: Iterable[Any]) -> Pairs:
        """Return the values that were not saved before."""
        new = {id(x): (x, x.value) for x in variables if id(x) not in self._saved}
        self._saved |= new
        return [(x.path, value) for x, value in new.values()]

    def updates(self) -> Pairs:
        return [(x.path, x.value) for x, value in self._saved.values() if x.value is not value]

    def restore(self) -> None:
        for variable, value in self._saved.values():
            variable.assign(value)


def model_in_a_loop(frames: Iterable[FrameType]) -> Any:
    """Return the Keras model whose `fit`, or the like, is running."""
    keras = sys.modules.get("keras")
    for frame in frames if keras else ():
        model = frame.f_locals.get("self") if frame.f_code.co_name in _LOOPS else None
        if keras and isinstance(model, keras.Model):
            return model
    return None


def _value(variable: Any) -> Any:
    value = variable.get_raw_value()
    return value[...] if isinstance(value, jax.Ref) else value
