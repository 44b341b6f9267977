"""Fused kernels: buffers in, buffers out. This module says whether they may run."""

import contextlib
import threading
from collections.abc import Iterator


class _State(threading.local):
    suspended = False


_state = _State()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Run formulas alone on this thread, for code that has to see every operation."""
    outer, _state.suspended = _state.suspended, True
    try:
        yield
    finally:
        _state.suspended = outer
