"""The call that is explained, and what a run of it leaves behind."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from nanproof._diagnosis.reading.arrays import framework_of, is_inexact, is_scalar, unwrap
from nanproof._diagnosis.reading.contents import contents
from nanproof._diagnosis.reading.trees import Pairs, is_keras_layer, leaves, map_leaves
from nanproof._diagnosis.running.python_state import Bindings, objects_in

_LEAVES_SEARCHED = 10_000  # of each captured variable, which may be a whole data set


@dataclass
class Outcome:
    """The named arrays and numbers that a run gave."""

    result: Pairs
    loss: Any  # the part of the result to differentiate, or None
    gradients: Pairs = field(default_factory=list)
    updates: Pairs = field(default_factory=list)  # the state that it changed


@dataclass(frozen=True)
class Call:
    """A function and its arguments."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Outcome:
        """Call the function, and put back the arrays that it replaced with others."""
        bindings = Bindings(self.objects, self.fn)
        try:
            result = self.fn(*self.args, **self.kwargs)
            return Outcome(contents(result, "result"), loss_in(result), updates=bindings.updates())
        finally:
            bindings.restore()

    def arguments(self) -> Pairs:
        """Return the arguments under the names that the function has for them."""
        names: list[str] = []
        with suppress(TypeError, ValueError):  # built-in functions have no signature
            parameters = inspect.signature(getattr(self.fn, "forward", self.fn)).parameters
            names = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"args[{i}]" for i in range(len(names), len(self.args))]
        return [*zip(names, self.args, strict=False), *self.kwargs.items()]

    def leaves(self) -> Pairs:
        return [pair for name, argument in self.arguments() for pair in leaves(argument, name)]

    def float_arguments(self) -> Pairs:
        """Return the float arrays, or with no array the numbers, which otherwise are options."""
        given = self.leaves()
        arrays = [(name, x) for name, x in given if framework_of(x)]
        return [(name, x) for name, x in arrays or given if is_inexact(x)]

    def map(self, change: Callable[[str, Any], Any]) -> "Call":
        """Return the call with ``change(path, leaf)`` for each leaf of the arguments."""
        values = [map_leaves(change, x, name) for name, x in self.arguments()]
        if all(map(operator.is_, values, (*self.args, *self.kwargs.values()))):
            return self
        count = len(self.args)
        kwargs = dict(zip(self.kwargs, values[count:], strict=True))
        return Call(self.fn, tuple(values[:count]), kwargs)

    def captured(self) -> Pairs:
        """Return the arrays that the function holds, closes over or names as globals."""
        return [
            (path.lstrip("."), leaf)
            for name, value in _variables(self.fn)
            for path, leaf in islice(leaves(value, name), _LEAVES_SEARCHED)
            if framework_of(unwrap(leaf)) and is_inexact(unwrap(leaf))
        ]

    @functools.cached_property
    def objects(self) -> Pairs:
        """What the function can reach through its arguments and its variables."""
        return objects_in([*self.arguments(), *_variables(self.fn)])


def _variables(fn: Any) -> Iterator[tuple[str, Any]]:
    yield "", fn  # it may be a model
    if isinstance(fn, functools.partial):
        yield from Call(fn.func, fn.args, fn.keywords).arguments()
        yield from _variables(fn.func)
    elif inspect.ismethod(fn):
        # A Keras weight's path starts with its model's name.
        yield "" if is_keras_layer(fn.__self__) else "self", fn.__self__
        yield from ((f"self.{k}", v) for k, v in getattr(fn.__self__, "__dict__", {}).items())
    elif inspect.isfunction(fn := inspect.unwrap(fn)):
        with suppress(ValueError):  # a closed-over variable that has no value yet
            scope = inspect.getclosurevars(fn)
            yield from {**scope.globals, **scope.nonlocals}.items()


def loss_in(result: Any) -> Any:
    """Return the scalar result, or its part named "loss", or a tuple's first or only scalar."""
    if framework_of(result):
        return result if is_scalar(result) else None
    if isinstance(result, Mapping):
        named = result["loss"] if "loss" in result else None  # noqa: SIM401
    else:
        named = getattr(result, "loss", None)
    if is_scalar(named):
        return named
    if not isinstance(result, tuple | list) or len(result) < 2:
        return None
    scalars = [x for x in result if is_scalar(x)]
    return scalars[0] if len(scalars) == 1 or is_scalar(result[0]) else None
