"""Undo what a function does to Python's and NumPy's side of its state."""

import functools
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from nanproof._diagnosis.reading.arrays import framework_of, gained_faults, is_inexact
from nanproof._diagnosis.reading.contents import contents
from nanproof._diagnosis.reading.trees import Pairs, leaves
from nanproof._diagnosis.sites import owner_of

# What a function can reach may be a whole data set.
_OBJECTS_SEARCHED = 10_000
_PARTS_SEARCHED = 1_000
_BYTES_SAVED = 2**28
_ABSENT = object()
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def objects_in(roots: Pairs) -> Pairs:
    """Return the roots and what they hold, each once, the nearest first."""
    found: dict[int, tuple[str, Any]] = {}
    pending = deque(roots)
    while pending and len(found) < _OBJECTS_SEARCHED:
        path, x = pending.popleft()
        if id(x) not in found and _is_worth_keeping(x):
            found[id(x)] = path.lstrip("."), x
            parts = islice(_slots(x), _PARTS_SEARCHED)
            pending += ((path + _step(x, key), part) for key, part in parts)
    return list(found.values())


def _is_worth_keeping(x: Any) -> bool:
    if isinstance(x, dict | list | tuple):
        # A proxy, as TensorFlow wraps containers in, only claims to be one.
        return issubclass(type(x), dict | list | tuple) and len(x) > 0
    return not isinstance(x, str | int | float | None)


def _slots(x: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(x, dict):
        return dict.items(x)
    if isinstance(x, list | tuple):
        return enumerate(x)
    cls: type = type(x)
    return vars(x).items() if _is_open(cls) and hasattr(x, "__dict__") else ()


def _step(holder: Any, key: Any) -> str:
    return f"[{key!r}]" if isinstance(holder, dict | list | tuple) else f".{key}"


@functools.lru_cache(maxsize=1024)
def _is_open(cls: type) -> bool:
    """Tell whether the attributes of a class's objects are no framework's private matter."""
    torch = sys.modules.get("torch")
    if cls is SimpleNamespace or (torch and issubclass(cls, torch.nn.Module)):
        return True
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    if issubclass(cls, type) or packages & {"keras", "pandas", "tensorflow", "xarray"}:
        return False
    filename = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_standard = filename is None and cls.__module__ in sys.stdlib_module_names
    return not is_standard and owner_of(filename or "") in ("user", "library")


class Bindings:
    """Which array each variable, attribute and entry holds, as `self.w = self.w - step` changes."""

    def __init__(self, objects: Pairs, fn: Any) -> None:
        self._older = {id(x): x for _, x in objects}
        self._holders = [
            (path, x, dict(_slots(x)))
            for path, x in objects
            if not isinstance(x, tuple) and _slots(x) and not _is_long(x)
        ]
        self._variables: list[tuple[str, Any, Callable[[], Any], Callable[[Any], None]]] = []
        while isinstance(fn, functools.partial):
            fn = fn.func
        if inspect.isfunction(fn := inspect.unwrap(fn)):
            for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
                read = functools.partial(_cell_contents, cell)
                write = functools.partial(setattr, cell, "cell_contents")
                self._variables.append((name, read(), read, write))
            for name in fn.__globals__.keys() & fn.__code__.co_names:
                read = functools.partial(fn.__globals__.get, name)
                write = functools.partial(fn.__globals__.__setitem__, name)
                self._variables.append((name, read(), read, write))

    def updates(self) -> Pairs:
        """Return the new arrays that stand where others stood."""
        new = [(name, read()) for name, old, read, _ in self._variables if _is_rebound(old, read())]
        for path, holder, before in self._holders:
            new += [(path + _step(holder, key), x) for key, x in _rebound(holder, before)]
        found = [pair for name, x in new for pair in contents(x, name.lstrip("."))]
        return [(name, x) for name, x in found if id(x) not in self._older]

    def first_values(self) -> dict[str, Any]:
        """Return what stood there, under the same names as `updates` gives."""
        old = [(name, x) for name, x, read, _ in self._variables if _is_rebound(x, read())]
        for path, holder, before in self._holders:
            old += [(path + _step(holder, key), before[key]) for key, _ in _rebound(holder, before)]
        return dict(pair for name, x in old for pair in contents(x, name.lstrip(".")))

    def restore(self) -> None:
        for _, old, read, write in self._variables:
            if _is_rebound(old, read()):
                write(old)
        for _, holder, before in self._holders:
            # All of it, since a count or a position that goes with the array has changed too.
            if not _rebound(holder, before):
                continue
            if isinstance(holder, list):
                holder[:] = before.values()
                continue
            table = holder if isinstance(holder, dict) else holder.__dict__
            for key, old in before.items():
                table[key] = old


def _is_long(x: Any) -> bool:
    return isinstance(x, dict | list) and len(x) > _OBJECTS_SEARCHED


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has no value yet
        return _ABSENT


def _rebound(holder: Any, before: dict[Any, Any]) -> list[tuple[Any, Any]]:
    return [(key, x) for key, x in _slots(holder) if key in before and _is_rebound(before[key], x)]


def _is_rebound(old: Any, new: Any) -> bool:
    return new is not old and any(framework_of(x) for _, x in leaves(old))


class HostState:
    """The random generators of Python and NumPy, and the entries of the NumPy arrays in reach."""

    def __init__(self, objects: Pairs) -> None:
        self._resets = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),  # noqa: NPY002
        ]
        self._arrays: list[tuple[str, Any, Any]] = []
        room = _BYTES_SAVED
        for path, x in objects:
            if type(x) is random.Random:
                self._resets.append(functools.partial(x.setstate, x.getstate()))
            elif isinstance(x, np.random.RandomState):
                self._resets.append(functools.partial(x.set_state, x.get_state(legacy=False)))
            elif isinstance(x, np.random.Generator):
                bits = x.bit_generator
                self._resets.append(functools.partial(setattr, bits, "state", bits.state))
            elif isinstance(x, np.ndarray) and x.flags.writeable and x.nbytes <= room:
                room -= x.nbytes
                self._arrays.append((path, np.asarray(x), np.array(x)))

    def updates(self) -> Pairs:
        """Return the arrays that have been written a NaN or an infinity."""
        arrays = self._arrays
        return [(path, x) for path, x, old in arrays if is_inexact(x) and gained_faults(old, x)]

    def unchanged(self) -> Pairs:
        return [(path, x) for path, x, old in self._arrays if x.tobytes() == old.tobytes()]

    def restore(self) -> None:
        for reset in self._resets:
            reset()
        for _, x, old in self._arrays:
            if x.tobytes() != old.tobytes():
                x[...] = old


def subclasses(*bases: type) -> list[type]:
    classes = list(bases)
    for cls in classes:
        classes += type.__subclasses__(cls)
    return classes
