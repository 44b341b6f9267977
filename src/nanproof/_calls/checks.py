"""Value checks: when they run, and how a bad value is reported."""

import threading
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Literal, NamedTuple

import numpy as np

from nanproof._calls.arguments import check_choice
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS
from nanproof._core.typing import Array


# A thread-local, because torch.compile cannot trace a ContextVar.
class _State(threading.local):
    def __init__(self) -> None:
        self.mode = "eager"


_state = _State()


class checks:
    """Set when losses, segments and samplers check their input's values, inside a `with` block.

    Unchecked, a bad row's loss is NaN and its draw is -1. The mode belongs to the thread, and is
    read when a function is traced.

    Parameters
    ----------
    mode : {"eager", "off", "always"}
        ``"eager"``, the default, raises in eager code alone. ``"off"`` never raises, and so never
        waits for the device. ``"always"`` also adds assertions to compiled code.

    Examples
    --------
    >>> with nf.checks("off"):
    ...     nf.cross_entropy([[0.0, 0.0], [0.0, 0.0]], [1, 7], reduction="none").round(4)
    array([0.6931,    nan])
    """

    def __init__(self, mode: Literal["eager", "off", "always"]) -> None:
        check_choice("mode", mode, ("eager", "off", "always"))
        self._mode = mode
        self._outer: list[str] = []

    def __enter__(self) -> None:
        self._outer.append(_state.mode)
        _state.mode = self._mode

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _state.mode = self._outer.pop()


def may_wait() -> bool:
    """Whether a call may wait for the device, as it does to check values."""
    return _state.mode != "off"


class Fault(NamedTuple):
    """One way in which an argument's values can be wrong."""

    name: str
    cause: str
    bad: Array  # true where it is so
    values: Array | None = None  # shown in the error, if given; shaped like `bad`


def checked(
    backend: Backend,
    result: Array,
    symptom: Callable[[], bool | None],
    faults: Callable[[], Sequence[Fault]],
) -> Array:
    """`result`; raises for the first fault, as far as the mode and the backend allow.

    Every fault shows in `symptom`, which is cheap, so healthy eager code pays for nothing else.
    It is None where values are not known yet.
    """
    if _state.mode == "off":
        return result
    seen = symptom()
    if seen is False or (seen is None and _state.mode != "always"):
        return result
    for fault in faults():
        present = backend.xp.any(fault.bad)
        truth = backend.truth(present)
        if truth:
            raise ValueError(_describe(backend, fault))
        if truth is None:
            message = f"`{fault.name}` has a bad value: {fault.cause}."
            result = backend.assert_in_graph(result, ~present, message)
    return result


def first_index(backend: Backend, bad: Array) -> tuple[int, ...]:
    """The index of the first true entry of a concrete array."""
    flat = int(backend.first(backend.flatten(bad))[0])
    return tuple(int(i) for i in np.unravel_index(flat, tuple(bad.shape)))


def _describe(backend: Backend, fault: Fault) -> str:
    index = first_index(backend, fault.bad)
    place = f" at index {index[0] if len(index) == 1 else index}" if index else ""
    if fault.values is None:
        return f"`{fault.name}` has a bad row{place}: {fault.cause}."
    value = fault.values[index]
    if isinstance(value, np.generic):
        shown = str(int(value)) if value.dtype.kind in "biu" else f"{float(value):.9g}"
    elif backend.dtype_of(value) in FLOATS:
        shown = f"{float(backend.stop_gradient(value)):.9g}"
    else:
        shown = str(int(value))
    return f"`{fault.name}` has the value {shown}{place}: {fault.cause}."
