"""Make one call on a backend, and turn whatever goes wrong into an outcome."""

import inspect
import traceback
from pathlib import Path
from typing import Any

import nanproof

from ._backends.base import Backend, BrokenPromiseError, Function, NotRunError
from ._calls import Call, Outcome


def _log_where(condition: Any, x: Any, fill: float) -> Any:
    return nanproof.apply_where(
        condition, lambda inside: nanproof.array_namespace(inside).log(inside), x, fill=fill
    )


def _native(backend: Backend, call: Call) -> Function:
    function = backend.natives().get(call.function)
    if function is None or call.checks != "eager":
        raise NotRunError("the framework has no such function")
    try:
        call.bind(inspect.signature(function).bind)(*call.arrays)
    except TypeError:
        raise NotRunError("the framework's function has no such option") from None
    return function


def attempt(backend: Backend, call: Call, function: Function | None = None) -> Outcome:
    """Make a call, of `function` or else of the one that it names, and catch what goes wrong."""
    try:
        if function is not None:
            return backend.run(call.bind(function), call)
        if backend.mode == "native":
            return backend.run(call.bind(_native(backend, call)), call)
        function = (
            _log_where if call.function == "apply_where" else getattr(nanproof, call.function)
        )
        with nanproof.checks(call.checks):
            return backend.run(call.bind(function), call)
    except NotRunError as reason:
        return Outcome(not_run=str(reason))
    except BrokenPromiseError as promise:
        return Outcome(fault=str(promise))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        return Outcome(fault=f"{type(error).__name__} at {place}: {str(error).strip()[:1000]}")
