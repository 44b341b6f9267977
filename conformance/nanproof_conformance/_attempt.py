"""Make one call on a backend, and turn whatever goes wrong into an outcome."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ._backends.base import Backend, BrokenPromiseError, Function, NotRunError
from ._calls import Call, Outcome


@contextmanager
def _ours(call: Call) -> Iterator[Function]:
    """Give the function of nanproof that a call names, under the call's mode of checks."""
    import nanproof  # not at the top, since `attempt_saved` runs without it

    def log_where(condition: Any, x: Any, fill: float) -> Any:
        return nanproof.apply_where(
            condition, lambda inside: nanproof.array_namespace(inside).log(inside), x, fill=fill
        )

    function = log_where if call.function == "apply_where" else getattr(nanproof, call.function)
    with nanproof.checks(call.checks):
        yield call.bind(function)


def _native(backend: Backend, call: Call) -> Function:
    function = backend.natives().get(call.function)
    if function is None or call.checks != "eager":
        raise NotRunError("the framework has no such function")
    try:
        call.bind(inspect.signature(function).bind)(*call.arrays)
    except TypeError:
        raise NotRunError("the framework's function has no such option") from None
    return function


def _caught(action: Callable[[], Outcome]) -> Outcome:
    try:
        return action()
    except NotRunError as reason:
        return Outcome(not_run=str(reason))
    except BrokenPromiseError as promise:
        return Outcome(fault=str(promise))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        words = str(error).strip()[:1000].encode(errors="backslashreplace").decode()
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        return Outcome(fault=f"{type(error).__name__} at {place}: {words}")


def attempt(backend: Backend, call: Call, function: Function | None = None) -> Outcome:
    """Make a call, of `function` or else of the one that it names."""

    def run() -> Outcome:
        if function is not None:
            return backend.run(call.bind(function), call)
        if backend.mode == "native":
            return backend.run(call.bind(_native(backend, call)), call)
        with _ours(call) as ours:
            return backend.run(ours, call)

    return _caught(run)


def attempt_to_save(backend: Backend, call: Call, path: Path) -> Outcome:
    """Save the function that a call names. The outcome is empty unless that goes wrong."""

    def save() -> Outcome:
        with _ours(call) as ours, backend.scope(call):
            backend.save(ours, call, path)
        return Outcome()

    return _caught(save)


def attempt_saved(backend: Backend, call: Call, path: Path) -> Outcome:
    """Make a call of the function that another process saved for it."""
    return _caught(lambda: backend.run(backend.load(path), call))
