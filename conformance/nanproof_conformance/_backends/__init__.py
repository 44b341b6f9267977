"""One module for each backend. None is imported until it is asked for."""

from importlib import import_module

from .base import Backend


def load(name: str) -> type[Backend]:
    """Import a backend, and its framework with it."""
    backend: type[Backend] = import_module(f"{__name__}.{name.replace('-', '_')}").BACKEND
    return backend
