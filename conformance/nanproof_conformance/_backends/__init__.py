"""A folder for each backend. It declares a `FRAMEWORK`, and its `runner` makes the calls."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pkgutil import iter_modules

from .._modes import Framework
from .base import Backend
from .library import Library

_FOLDERS = [module.name for module in iter_modules(__path__) if module.ispkg]


def declared() -> list[Framework]:
    found = [import_module(f"{__name__}.{folder}").FRAMEWORK for folder in _FOLDERS]
    return sorted(found, key=lambda framework: framework.column)


def load(name: str) -> Callable[[str, str], Backend]:
    """Import a framework, and return what makes its runner from a mode and a device."""
    if (module := name.replace("-", "_")) not in _FOLDERS:
        return partial(Library, module=import_module(module))
    runner: type[Backend] = import_module(f"{__name__}.{module}.runner").BACKEND
    return runner
