"""A user's function, with its arguments and its results, and where it is to run."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _backends
from .._backends.base import Backend, Function
from .._calls import Call
from .._dtypes import FLOAT_TYPES, Array
from .._matrix import FRAMEWORKS, framework_named
from .._modes import Framework, Mode


@dataclass(frozen=True)
class Place:
    """One backend in one mode, on the CPU of this process."""

    framework: Framework
    mode: Mode

    @property
    def name(self) -> str:
        return f"{self.framework.name}/{self.mode.name}"

    @property
    def has_gradients(self) -> bool:
        return "reverse" in self.mode.quantities

    def runner(self) -> Backend:
        """Return a new one, since a runner keeps what it compiled for the last function."""
        return _backends.load(self.framework.name)(self.mode.name, "cpu")


def _usable(framework: Framework) -> list[Mode]:
    return [mode for mode in framework.modes if mode.takes_any_function]


def _names(argument: str, given: Sequence[str]) -> Sequence[str]:
    if isinstance(given, str):
        raise TypeError(f"`{argument}` takes a sequence of names, such as [{given!r}]")
    return given


def _unknown(argument: str, name: str, choices: object) -> ValueError:
    return ValueError(f"`{argument}` has the unknown name {name!r}; choose from {choices}")


def _frameworks(backends: Sequence[str] | None) -> Iterator[Framework]:
    if backends is None:
        yield from (each for each in FRAMEWORKS.values() if each.for_users and each.is_installed)
    for name in _names("backends", backends or ()):
        if (framework := framework_named(name)) is None:
            raise _unknown("backends", name, f"{list(FRAMEWORKS)}, or an installed array library")
        if not framework.is_installed:
            raise ValueError(f"`backends` names {name!r}, which is not installed")
        yield framework


def places(backends: Sequence[str] | None, modes: Sequence[str] | None) -> list[Place]:
    known = list({mode.name: None for each in FRAMEWORKS.values() for mode in _usable(each)})
    for name in _names("modes", modes or ()):
        if name not in known:
            raise _unknown("modes", name, known)
    frameworks = {framework.name: framework for framework in _frameworks(backends)}
    found = [
        Place(framework, mode)
        for framework in sorted(frameworks.values(), key=lambda each: each.column)
        for mode in _usable(framework)
        if modes is None or mode.name in modes
    ]
    if not found:
        own = {name: [mode.name for mode in _usable(each)] for name, each in frameworks.items()}
        raise ValueError(f"no installed backend runs {backends=} and {modes=}; they have {own}")
    return found


def owner_of(given: object) -> Place | None:
    """Return the framework that an array belongs to, unless that is NumPy."""
    for framework in FRAMEWORKS.values():
        if framework.name != "numpy" and framework.module in sys.modules:
            place = Place(framework, framework.modes[0])
            if isinstance(given, place.runner().array_type):
                return place
    return None


def on_host(given: Any) -> Array:
    owner = owner_of(given)
    return np.asarray(given) if owner is None else owner.runner().to_numpy(given)


def is_array(given: object) -> bool:
    return isinstance(given, np.ndarray) or owner_of(given) is not None


def call_of(label: str, positional: Sequence[Any], keywords: Mapping[str, Any], dtype: str) -> Call:
    """Return the call for a value. The arrays that go by position are named after `label`."""
    if dtype not in FLOAT_TYPES:
        raise _unknown("dtype", dtype, list(FLOAT_TYPES))
    if not positional:
        raise TypeError(f"`{label}` is empty; pass at least one array for `fn`")
    named = {f"{label}[{n}]": given for n, given in enumerate(positional)}
    arrays = {}
    for name, given in {**named, **keywords}.items():
        array = on_host(given)
        if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
            raise TypeError(f"{name} has dtype {array.dtype}; pass real numbers or booleans")
        arrays[name] = array if array.dtype.kind in "iub" else FLOAT_TYPES[dtype].round(array)
    return Call("fn", dtype, arrays, {}, tuple(named), ("value",), np.zeros(()), {})


def floats_of(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name: x for name, x in arrays.items() if x.dtype.kind == "f"}


class Results:
    """Takes apart a function that may return several arrays. Its first run shows which."""

    def __init__(self, fn: Function, options: Mapping[str, Any]) -> None:
        if not callable(fn):
            raise TypeError(f"`fn` must be callable, not {type(fn).__name__}")
        self._fn, self._options = fn, options
        self._paths: list[str] = []

    def __iter__(self) -> Iterator[Function]:
        yield self._only(0)
        yield from map(self._only, range(1, len(self._paths)))

    def label(self, index: int) -> str:
        return f", result{self._paths[index]}" if len(self._paths) > 1 else ""

    def _only(self, index: int) -> Function:
        def only(*arrays: Any, **keywords: Any) -> Any:
            found = dict(_leaves(self._fn(*arrays, **keywords, **self._options), ""))
            self._paths = self._paths or list(found)
            if len(found) != len(self._paths):
                raise ValueError(f"`fn` gave {len(found)} results, but {len(self._paths)} before")
            return found[self._paths[index]]

        return only


def _leaves(result: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(result, Mapping | tuple | list) and result:
        for key, part in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _leaves(part, f"{path}[{key!r}]")
    else:
        yield path, result


def split_keywords(kwargs: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keyword arguments that are arrays, and the others."""
    arrays = {name: x for name, x in (kwargs or {}).items() if is_array(x)}
    return arrays, {name: x for name, x in (kwargs or {}).items() if name not in arrays}


def name_of(fn: Function) -> str:
    return str(getattr(getattr(fn, "func", fn), "__name__", "fn"))
