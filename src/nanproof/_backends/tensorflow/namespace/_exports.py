"""The last step in making the namespace's functions public."""

from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any


def publish(namespace: Mapping[str, Any], names: Iterable[str]) -> None:
    """Name the functions that factories made, and have AutoGraph call all without rewriting."""
    for name in names:
        function = namespace[name]
        if isinstance(function, FunctionType):
            function.__name__ = function.__qualname__ = name
            function.__module__ = namespace["__name__"]
            vars(function)["autograph_info__"] = None
