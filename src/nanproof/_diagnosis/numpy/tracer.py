"""Trace NumPy with an array subclass, and with its floating-point warnings where that is lost."""

import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanproof._diagnosis.reading.arrays import framework_of, is_inexact
from nanproof._diagnosis.reading.trees import leaves, map_leaves
from nanproof._diagnosis.running.call import Call
from nanproof._diagnosis.running.tracer import Tracer
from nanproof._diagnosis.sites import describe, find_site, operation_name, owner_of, stack
from nanproof._diagnosis.tracking.causes import Kind
from nanproof._diagnosis.tracking.operations import Operation
from nanproof._diagnosis.tracking.overflows import LOUD_FUNCTIONS, is_overflow

_WARNINGS = {"overflow": Kind.OVERFLOW, "divide by zero": Kind.POLE, "invalid value": Kind.INVALID}
_WRITERS = ("copyto", "fill", "fill_diagonal", "place", "put", "putmask", "setitem", "sort")
_active = threading.local()


class Traced(np.ndarray[Any, Any]):
    """An array that reports what is done with it, and is an ordinary one outside `explain`."""

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        is_call = method == "__call__"
        elementwise = is_call and ufunc.signature is None and "where" not in kwargs
        name = (
            {"add": "sum", "multiply": "prod"}.get(ufunc.__name__) if method == "reduce" else None
        )
        return _run(name or ufunc.__name__, getattr(ufunc, method), args, kwargs, elementwise)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        is_other_norm = func is np.linalg.norm and (*args[1:2], kwargs.get("ord"))[0] is not None
        return _run("p_norm" if is_other_norm else func.__name__, func, args, kwargs)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


def _traced_method(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return _run(name.strip("_"), getattr(np.ndarray, name), args, kwargs, name == "astype")

    return method


# These copy or write without going through either protocol.
for _name in (
    *("__getitem__", "__setitem__", "astype", "copy", "dot", "fill", "flatten", "ravel"),
    *("repeat", "reshape", "sort", "take"),
):
    setattr(Traced, _name, _traced_method(_name))


def _plain(_: str, x: Any) -> Any:
    return x.view(np.ndarray) if isinstance(x, Traced) else x


def _wrap(_: str, x: Any) -> Any:
    # A scalar becomes a 0-d array, or the trail would end at every sum.
    is_traceable = (type(x) is np.ndarray or isinstance(x, np.generic)) and is_inexact(x)
    return np.asarray(x).view(Traced) if is_traceable else x


def _replay(
    func: Any, arguments: Any, is_writer: bool, probes: dict[int, NDArray[Any]]
) -> list[Any]:
    counter = iter(range(sys.maxsize))

    def probed(_: str, x: Any) -> Any:
        probe = probes.get(next(counter))
        if probe is not None:
            return probe if isinstance(x, np.ndarray) else probe.item()
        return x.copy() if isinstance(x, np.ndarray) else x

    args, kwargs = map_leaves(probed, arguments)
    result = func(*args, **kwargs)
    return [args[0]] if is_writer else [x for _, x in leaves(result)]


def _run(name: str, func: Any, args: Any, kwargs: Any, elementwise: bool = False) -> Any:
    out = kwargs.get("out")
    args, kwargs = arguments = map_leaves(_plain, (tuple(args), dict(kwargs)))
    tracer: NumPyTracer | None = getattr(_active, "tracer", None)
    if tracer is None or tracer.whole_call is not None or tracer.is_busy:
        return func(*args, **kwargs)

    with tracer.busy():
        is_writer = name in _WRITERS and (name != "sort" or func is np.ndarray.sort)
        is_writer = is_writer or getattr(func, "__name__", "") == "at"
        written = [args[0]] if is_writer else [x for _, x in leaves(kwargs.get("out", ()))]
        name = operation_name(name)
        operation = Operation(name, name, find_site(describe(stack())), elementwise=elementwise)
        operation.is_differentiated = False
        operation.operands = [x for _, x in leaves(args if elementwise else arguments)]
        if written := [x for x in written if isinstance(x, np.ndarray)]:
            arguments = map_leaves(lambda _, x: x.copy() if _overlaps(x, written) else x, arguments)
            before = (x for _, x in leaves(arguments))
            operation.overwritten = dict(zip(range(len(operation.operands)), before, strict=False))
        try:
            result = func(*args, **kwargs)
        except Exception:
            tracer.provenance.record_failure(operation)
            raise
        if out is not None:
            result = out[0] if isinstance(out, tuple) and len(out) == 1 else out
        result = map_leaves(_wrap, result)
        results = written or [_plain("", x) for _, x in leaves(result)]
        operation.results = [
            None if not written and _overlaps(x, operation.operands) else x for x in results
        ]  # A view needs no labels of its own.
        operation.replay = functools.partial(_replay, func, arguments, is_writer)
        tracer.provenance.record(operation)
    return result


def _overlaps(x: Any, others: Any) -> bool:
    arrays = (other for other in others if isinstance(other, np.ndarray))
    return isinstance(x, np.ndarray) and any(np.may_share_memory(x, other) for other in arrays)


def _holds_overflow_that_counts(name: str, arguments: dict[str, Any]) -> bool:
    """Tell whether a NaN in the place of each overflow would reach a nanproof function's result."""
    overflows = {
        key: flags
        for key, x in arguments.items()
        if type(x) is np.ndarray and is_inexact(x) and (flags := is_overflow(name, x)).any()
    }
    if name not in LOUD_FUNCTIONS or not overflows:
        return False

    def nans(fill: float) -> int:
        changed = {key: np.where(flags, fill, arguments[key]) for key, flags in overflows.items()}
        result = getattr(sys.modules["nanproof"], name)(**arguments | changed)
        return sum(int(np.isnan(x).sum()) for _, x in leaves(result))

    with suppress(TypeError, ValueError):  # which the call itself is about to raise
        return nans(np.nan) > nans(1.0)
    return False


class NumPyTracer(Tracer):
    is_busy = False
    whole_call: tuple[FrameType, Operation] | None = None

    def prepare(self, call: Call) -> Call:
        def traced_copy(path: str, x: Any) -> Any:
            return _wrap(path, x.copy(order="K")) if type(x) is np.ndarray and is_inexact(x) else x

        return call.map(traced_copy)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        outer, _active.tracer = getattr(_active, "tracer", None), self
        self.provenance.traces_numpy = True
        can_watch_calls = sys.getprofile() is None
        try:
            with np.errstate(all="log", under="ignore", call=self):
                if can_watch_calls:
                    sys.setprofile(self._watch_calls)
                yield
        finally:
            if can_watch_calls:
                sys.setprofile(None)
            _active.tracer = outer

    @contextmanager
    def busy(self) -> Iterator[None]:
        watcher, self.is_busy = sys.getprofile(), True
        is_watching = watcher == self._watch_calls
        try:
            if is_watching:
                sys.setprofile(None)
            with np.errstate(all="ignore"):
                yield
        finally:
            self.is_busy = False
            if is_watching:
                sys.setprofile(watcher)

    def write(self, message: str) -> None:
        """Take a floating-point warning from an operation on arrays that are not traced."""
        found = re.match(r"Warning: (.*) encountered in (?:scalar )?(\S+)", message)
        if found and self.whole_call is None:
            site = find_site(describe(stack()))
            name, detail = operation_name(found[2]), f"NumPy reported {found[1]}"
            self.provenance.record_untraced(_WARNINGS[found[1]], name, site, detail)

    def _watch_calls(self, frame: FrameType, event: str, returned: Any) -> None:
        """Treat a call of a nanproof function, which drops the subclass, as one operation."""
        if event == "call" and self.whole_call is None:
            if owner_of(frame.f_code.co_filename) == "nanproof":
                site = find_site(describe(stack(frame)))
                arguments = {key: _plain("", x) for key, x in frame.f_locals.items()}
                name, operands = site.function or frame.f_code.co_name, list(arguments.values())
                site = replace(site, is_alarm=_holds_overflow_that_counts(name, arguments))
                self.whole_call = frame, Operation(name, name, site, operands, is_whole_call=True)
        elif event == "return" and self.whole_call and frame is self.whole_call[0]:
            operation, self.whole_call = self.whole_call[1], None
            operation.results = [_plain("", x) for _, x in leaves(returned)]
            if all(framework_of(x) in ("numpy", None) for x in operation.results):
                with np.errstate(all="ignore"):
                    self.provenance.record(operation)


TRACER = NumPyTracer
