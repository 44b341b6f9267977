"""Guard a TensorFlow step, which changes its variables where nothing can stop it."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from nanproof._diagnosis.reading.arrays import all_finite
from nanproof._diagnosis.reading.readings import tensorflow_size
from nanproof._diagnosis.reading.trees import Pairs
from nanproof._diagnosis.running.call import Call
from nanproof._diagnosis.tensorflow.state import live_variables
from nanproof._diagnosis.watching.guard import Guard, Judge


class TensorFlowGuard(Guard):
    """A value that was read shares its variable's memory, and is copied only if that is written.

    Without `variables` it guards all that exist, since a step does not say which are its own.
    Those that `unread` returns are only put back.
    """

    def __init__(
        self,
        call: Call,
        judge: Judge,
        variables: Pairs | None = None,
        unread: Callable[[], list[Any]] = list,
    ) -> None:
        self._unread = unread
        self._variables: dict[str, Any] = {}
        self._saved: dict[str, Any] = {}
        self._initial: dict[str, Any] = {}  # of those that this step made
        self._floats: Pairs = []
        self._graphs: tuple[Any, Any] | None = None
        if variables is None:
            variables = [(x.name, x) for x in live_variables() if _has_a_value(x)]
        for name, variable in variables:
            self._add(name, variable)

    def _add(self, name: str, variable: Any) -> str:
        name = name.removesuffix(":0")
        while name in self._variables:
            name += "'"
        self._variables[name], self._graphs = variable, None
        return name

    def _compiled(self) -> tuple[Any, Any]:
        """One call for all the variables costs a fraction of one for each."""

        def values() -> list[Any]:
            return [tf.identity(x) for x in self._variables.values()]

        def sizes() -> Any:
            return tf.stack([tensorflow_size(tf.identity(x)) for _, x in self._floats])

        if self._graphs is None:
            unread = set(map(id, self._unread()))
            named = self._variables.items()
            self._floats = [(n, x) for n, x in named if x.dtype.is_floating and id(x) not in unread]
            compile_ = functools.partial(tf.function, autograph=False)
            self._graphs = compile_(values).get_concrete_function(), compile_(sizes)
        return self._graphs

    def save(self, call: Call) -> None:
        if tf.executing_eagerly():
            self._saved = dict(zip(self._variables, self._compiled()[0](), strict=True))

    @contextmanager
    def watching(self) -> Iterator[None]:
        made = []

        def create(next_creator: Callable[..., Any], **options: Any) -> Any:
            made.append((next_creator(**options), options.get("initial_value")))
            return made[-1][0]

        with tf.variable_creator_scope(create):
            yield
        self._initial = {self._add(x.name, x): initial for x, initial in made}

    def updates(self) -> Pairs:
        read, floats = self._compiled()[1], self._floats
        sizes = read().numpy().tolist() if floats else []
        return [
            (name, size if math.isfinite(size) else tf.identity(x))
            for (name, x), size in zip(floats, sizes, strict=True)
            if not math.isfinite(size) or x.shape.rank == 0
        ]

    def before(self, name: str) -> Any:
        return self._saved.get(name)

    def restore(self) -> str:
        for name, value in self._saved.items():
            self._variables[name].assign(value)
        gone = []
        for name, initial in self._initial.items():
            value, variable = initial() if callable(initial) else initial, self._variables[name]
            if not tf.is_symbolic_tensor(value):
                variable.assign(value)
            elif variable.dtype.is_floating and not all_finite(variable):
                gone.append(name)
        return f"This step made {', '.join(gone)}, whose first value is gone." if gone else ""

    def release(self) -> None:
        self._saved, self._initial = {}, {}


def _has_a_value(variable: Any) -> bool:
    try:
        tf.identity(variable)
    except tf.errors.OpError:
        return False
    return True


GUARD = TensorFlowGuard
