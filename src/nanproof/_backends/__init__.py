"""A folder for each framework, which bears the name of the framework's package."""

import functools
from importlib import import_module
from pkgutil import iter_modules

from nanproof._core.backend import Backend


@functools.cache
def in_folder(kind: type) -> Backend | None:
    """The backend for a type of array, from the folder that is named after its package."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    for module in iter_modules(__path__):
        if module.ispkg and module.name in packages:
            backend: Backend | None = getattr(
                import_module(f"{__name__}.{module.name}.backend"), "BACKEND", None
            )
            return backend
    return None
