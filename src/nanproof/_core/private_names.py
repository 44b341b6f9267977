"""Look up a framework's private names, so that one which a release drops breaks no import."""

import pkgutil
from typing import Any


class PrivateNames:
    def __init__(self) -> None:
        self._missing: list[str] = []

    def __call__(self, path: str) -> Any:
        """What `module:attribute` names; None if it is gone."""
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            self._missing.append(path.replace(":", "."))
            return None

    def missing(self) -> str:
        return ", ".join(self._missing)
