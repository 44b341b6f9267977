"""The conformance suite of nanproof. Run it with `nanproof conformance`."""

from ._cli import main
from ._user import assert_conformant

__all__ = ["assert_conformant", "main"]
