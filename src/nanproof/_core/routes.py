"""The one place that chooses how a task runs, and the record of what it chose."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from nanproof._core.op import Task

Direction: TypeAlias = Literal["forward", "backward"]


class Ran(NamedTuple):
    """A fast route's result. A route that leaves the choice for later has no name."""

    result: Any
    name: str
    launches: int = 0


class Refusal(NamedTuple):
    """Why a fast route cannot serve a task that it is meant for."""

    reason: str


# None comes from a route that was never meant for the task.
Outcome: TypeAlias = Ran | Refusal | None
FastRoute: TypeAlias = Callable[..., Outcome]

_SETTINGS = ("on", "off", "portable", "triton", "emulated")


class Route(NamedTuple):
    """How one step of a call ran, as `record_routes` reports it.

    Attributes
    ----------
    operation : str
        The step. Most functions are a single step of their own name.
    direction : {"forward", "backward"}
    name : {"kernel", "triton", "portable", "graph", "chunked", "native", "formula"}
        A fused CPU kernel, a Triton kernel, torch operations on blocks, a TensorFlow graph, an
        output layer in chunks, the framework's own fused operation, or plain array operations.
    reason : str
        Why no faster route was taken, or why `nanproof.torch` left the call to torch; else empty.
    launches : int
        The number of kernels launched.
    """

    operation: str
    direction: Direction
    name: str
    reason: str
    launches: int


class _State(threading.local):
    suspended = False


_state = _State()
# Shared by all threads, since a backward pass may run on one of the framework's.
_records: dict[int, list[Route]] = {}


def choose(
    direction: Direction,
    routes: Sequence[FastRoute],
    formula: Callable[..., Any],
    context: Any,
    task: Task,
    *arguments: Any,
) -> Any:
    """Run a task by the first of `routes` that serves, or else by `formula`.

    Each is called with `context`, which is usually the backend, then `task` and `arguments`.
    """
    reason = switched_off()
    if not reason:
        for route in routes:
            outcome = route(context, task, *arguments)
            if isinstance(outcome, Ran):
                note(task.op.name, direction, outcome.name, reason, outcome.launches)
                return outcome.result
            if outcome is not None:
                reason = reason or outcome.reason
    note(task.op.name, direction, "formula", reason or "it has no faster route here", 0)
    return formula(context, task, *arguments)


def native(backend: Any, task: Task, arrays: Sequence[Any]) -> Outcome:
    """The route to the framework's own operation, if the op declares one and the backend has it."""
    route = task.op.native and task.op.native(backend)
    return route(backend, task, arrays) if route else None


def note(operation: str, direction: Direction, name: str, reason: str, launches: int) -> None:
    if _records and name:
        for record in list(_records.values()):
            record.append(Route(operation, direction, name, reason, launches))


def is_recording() -> bool:
    return bool(_records)


@contextlib.contextmanager
def record_routes() -> Iterator[list[Route]]:
    """List the route that each call takes, and why, inside a `with` block.

    A route changes time, memory and rounding. The list takes in every thread's calls and
    backward passes. Code that JAX or TensorFlow compiles is listed when it is compiled, and not
    each time that it runs.

    Yields
    ------
    list of Route

    Examples
    --------
    >>> with nf.record_routes() as routes:
    ...     _ = nf.softmax(np.zeros((2, 3))), nf.softmax(np.zeros((0, 3)))
    >>> [(route.operation, route.name, route.reason) for route in routes]
    [('softmax', 'kernel', ''), ('softmax', 'formula', 'an array is empty')]
    """
    record: list[Route] = []
    _records[id(record)] = record
    try:
        yield record
    finally:
        del _records[id(record)]


@functools.cache
def setting() -> str:
    """`NANPROOF_KERNELS`, read once."""
    value = os.environ.get("NANPROOF_KERNELS", "").strip().lower() or "on"
    if value not in _SETTINGS:
        raise ValueError(f"NANPROOF_KERNELS is {value!r}; it must be one of {_SETTINGS}.")
    return value


def switched_off() -> str:
    """Why every fast route is off on this thread, or ""."""
    if _state.suspended:
        return "fast routes are suspended"
    return "NANPROOF_KERNELS is off" if setting() == "off" else ""


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Run formulas alone on this thread, for code that has to see every operation."""
    outer, _state.suspended = _state.suspended, True
    try:
        yield
    finally:
        _state.suspended = outer


_warned: set[str] = set()


def give_up(what: str, cause: object) -> Refusal:
    """Warn, once for each `what`, that a fast route is broken here."""
    reason = f"{what}: {cause}"
    if what not in _warned:
        _warned.add(what)
        warnings.warn(f"nanproof takes a slower route, because {reason}", stacklevel=2)
    return Refusal(reason)
