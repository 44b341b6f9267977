"""Check your own function on every installed backend and mode."""

from nanproof_conformance import assert_accurate, assert_conformant

__all__ = ["assert_accurate", "assert_conformant"]
