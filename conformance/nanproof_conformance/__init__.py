"""The conformance suite of nanproof. Run it with `nanproof conformance`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._cli import main
    from ._user.accurate import assert_accurate
    from ._user.conformant import assert_conformant

__all__ = ["assert_accurate", "assert_conformant", "main"]

_HOMES = {
    "assert_accurate": "._user.accurate",
    "assert_conformant": "._user.conformant",
    "main": "._cli",
}


def __getattr__(name: str) -> object:
    # Each imports nanproof, which a worker that loads saved functions has to do without.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
