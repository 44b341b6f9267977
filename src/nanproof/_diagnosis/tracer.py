"""What the tracers of all frameworks have in common."""

import abc
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from .arrays import framework_of, is_inexact, unwrap
from .provenance import Provenance
from .trees import leaves, map_leaves

Gradients = list[tuple[str, Any]]

_LEAVES_SEARCHED = 10_000  # of each captured variable, which may be a whole data set


class NeedsPlainArguments(Exception):
    """The function fails if its arguments are differentiated."""


@dataclass(frozen=True)
class Call:
    """A function and its arguments."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.fn(*self.args, **self.kwargs)

    def arguments(self) -> list[tuple[str, Any]]:
        """Return the arguments under the names that the function has for them."""
        names: list[str] = []
        with suppress(TypeError, ValueError):  # built-in functions have no signature
            parameters = inspect.signature(getattr(self.fn, "forward", self.fn)).parameters
            names = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"args[{i}]" for i in range(len(names), len(self.args))]
        return [*zip(names, self.args, strict=False), *self.kwargs.items()]

    def leaves(self) -> list[tuple[str, Any]]:
        return [pair for name, argument in self.arguments() for pair in leaves(argument, name)]

    def float_arguments(self) -> list[tuple[str, Any]]:
        """Return the float arrays, or with no array the numbers, which otherwise are options."""
        given = self.leaves()
        arrays = [(name, x) for name, x in given if framework_of(x)]
        return [(name, x) for name, x in arrays or given if is_inexact(x)]

    def map(self, change: Callable[[str, Any], Any]) -> "Call":
        """Return the call with ``change(path, leaf)`` for each leaf of the arguments."""
        values = [map_leaves(change, x, name) for name, x in self.arguments()]
        count = len(self.args)
        kwargs = dict(zip(self.kwargs, values[count:], strict=True))
        return Call(self.fn, tuple(values[:count]), kwargs)

    def captured(self) -> list[tuple[str, Any]]:
        """Return the arrays that the function holds, closes over or names as globals."""
        return [
            (path.lstrip("."), leaf)
            for name, value in _variables(self.fn)
            for path, leaf in islice(leaves(value, name), _LEAVES_SEARCHED)
            if framework_of(unwrap(leaf)) and is_inexact(unwrap(leaf))
        ]


def _variables(fn: Any) -> Iterator[tuple[str, Any]]:
    yield "", fn  # it may be a model
    if isinstance(fn, functools.partial):
        yield from Call(fn.func, fn.args, fn.keywords).arguments()
        yield from _variables(fn.func)
    elif inspect.ismethod(fn):
        yield "self", fn.__self__
        yield from ((f"self.{k}", v) for k, v in getattr(fn.__self__, "__dict__", {}).items())
    elif inspect.isfunction(fn := inspect.unwrap(fn)):
        with suppress(ValueError):  # a closed-over variable that has no value yet
            scope = inspect.getclosurevars(fn)
            yield from {**scope.globals, **scope.nonlocals}.items()


class Tracer(abc.ABC):
    """Reports one framework's operations to a `Provenance`, and takes its gradients."""

    def __init__(self, provenance: Provenance, differentiate_arguments: bool) -> None:
        self.provenance = provenance
        self.differentiate_arguments = differentiate_arguments

    def prepare(self, call: Call) -> Call:
        """Return the call with arguments that can be traced and differentiated."""
        return call

    @abc.abstractmethod
    def tracing(self) -> AbstractContextManager[None]:
        """Trace within the block."""

    def run(self, call: Call) -> Any:
        return call()

    def gradients(self, call: Call, result: Any) -> Gradients:
        """Return the named gradients of a scalar result."""
        return []

    def own_gradients(self) -> Gradients:
        """Return the named gradients that the function stored itself."""
        return []

    def is_obstacle(self, error: Exception) -> bool:
        """Tell whether `error` only says that an argument cannot be differentiated."""
        return False

    def name_of(self, x: Any, default: str) -> str:
        named = self.provenance.shadow.named(x)
        return named.name if named else default

    def restore(self) -> None:  # noqa: B027
        """Undo what the function did to state that was there before it ran."""
