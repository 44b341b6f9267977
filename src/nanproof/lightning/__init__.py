"""A callback for Lightning that stops at the first bad step, and says why."""

from nanproof.lightning._watch import Watch

__all__ = ["Watch"]
