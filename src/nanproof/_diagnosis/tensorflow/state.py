"""Undo what a function does to TensorFlow's variables."""

import gc
from typing import Any

import tensorflow as tf

from nanproof._diagnosis.reading.arrays import is_inexact
from nanproof._diagnosis.running.python_state import subclasses
from nanproof._diagnosis.tensorflow import internals


def read(handle: Any, dtype: Any) -> Any:
    """Return a variable's value. It shares the buffer, which is copied only if it is written."""
    with internals.stop_recording():
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def live_variables() -> list[Any]:
    """Return every variable. The callback comes too late to save one that is being assigned."""
    classes = subclasses(internals.ResourceVariable)
    found = (x for x in gc.get_referrers(*classes) if type(x) in classes)
    return [x for x in found if internals.has_eager_handle(x)]


class Variables:
    """Every variable and its first value, by the id of its handle."""

    def __init__(self) -> None:
        self.live: dict[int, Any] = {}
        self.saved: dict[int, tuple[Any, Any]] = {}  # the handle, and its first value
        self.changed: set[int] = set()

    def save(self) -> None:
        for variable in live_variables():
            handle = variable.handle
            self.live[id(handle)] = variable
            try:
                self.saved.setdefault(id(handle), (handle, read(handle, variable.dtype)))
            except tf.errors.OpError:  # not initialised
                continue

    def find_changes(self) -> dict[int, Any]:
        """Return the values that differ from the first ones, after a run that nothing watched."""
        values = {key: self.value(key) for key, (_, x) in self.saved.items() if _has_numbers(x)}
        changes = {key: x for key, x in values.items() if not self.is_as_saved(key, x)}
        self.changed.update(changes)
        return changes

    def is_as_saved(self, key: int, new: Any) -> bool:
        old = self.saved[key][1]
        if not _has_numbers(old) or old.shape != new.shape:
            return False
        both_nan = tf.not_equal(old, old) & tf.not_equal(new, new)
        return bool(tf.reduce_all(tf.equal(old, new) | both_nan))

    def value(self, key: int) -> Any:
        handle, first = self.saved[key]
        return read(handle, first.dtype)

    def restore(self) -> None:
        for key in self.changed & self.saved.keys():
            handle, value = self.saved[key]
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _has_numbers(x: Any) -> bool:
    return bool(x.dtype.is_integer or x.dtype.is_bool or is_inexact(x))
