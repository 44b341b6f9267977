"""`watch`, and the watcher that the trainers' callbacks share with it."""

import functools
import math
import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, ParamSpec, TypeVar

import numpy as np

from nanproof._diagnosis.explain import explain_step, is_explaining
from nanproof._diagnosis.reading.arrays import (
    framework_of,
    gained_faults,
    is_donated,
    is_inexact,
    is_scalar,
    is_traced,
    to_numpy,
)
from nanproof._diagnosis.reading.readings import are_finite, sizes_of
from nanproof._diagnosis.reading.trees import Pairs, leaves
from nanproof._diagnosis.reporting.report import Explanation
from nanproof._diagnosis.running.call import Call, loss_in
from nanproof._diagnosis.running.frameworks import frameworks_of, load
from nanproof._diagnosis.watching import alarm
from nanproof._diagnosis.watching.guard import DONATED, Guard, Judge, Reading

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
GuardMaker = Callable[[Call, Judge], Guard]

_READINGS_KEPT = 100
# From the usual first scale of 2**16, a scaler gets here by skipping 25 steps.
_LOWEST_SCALE = 2.0**-8
_LOSS, _NORM = re.compile(r"\bloss\W*$"), re.compile(r"\bgrad(ient)?_norm\W*$")
_SCALE = re.compile(r"\b(dynamic|loss)_scale(\W+scale)?\W*$")
_UNKEPT = "the step depends on something that was not put back, such as an iterator or tf.random."
_RESTORED = "The weights and the optimizer's state are as they were before this step."


def watch(step: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Return `step`, made to stop at the first loss or gradient that is not finite, and say why.

    That step is undone, and run again under `explain` with the same batch and random state. A
    healthy run gives the same bits as without the watcher. A step that a loss scaler skips, with a
    finite loss, is routine until the scale has collapsed.

    Parameters
    ----------
    step : callable
        One whole training step, with its update, on torch, JAX, TensorFlow or NumPy. It may be
        compiled, but the watcher must not be. Pass it the batch, and on any framework but torch
        have it return the loss.

    Returns
    -------
    callable
        With the signature of `step`. It raises `NonFiniteError`, and may then be called again.

    See Also
    --------
    explain : Name the line for a call that is known to fail.

    Examples
    --------
    >>> import numpy as np
    >>> import nanproof as nf
    >>> @nf.watch
    ... def step(weights, batch):
    ...     return weights + 0.1 / weights, -np.log(weights * batch).sum()
    >>> weights = np.ones(2)
    >>> try:
    ...     for batch in np.array([[1.0, 2.0], [3.0, 0.0]]):
    ...         with np.errstate(divide="ignore"):
    ...             weights, loss = step(weights, batch)
    ... except nf.NonFiniteError as error:
    ...     print(error.step, error.explanation.op)
    1 log
    """
    if not callable(step):
        raise TypeError(f"`step` must be callable, not {type(step).__name__}; write watch(step).")
    watcher = Watcher()

    @functools.wraps(step, updated=())
    def watched(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        result: _Result = watcher.run(Call(step, args, kwargs))
        return result

    return watched


class _Stop(BaseException):
    """Leaves a step before its update. The step's own `except Exception` must not catch it."""


class Watcher:
    """Watches one run, with the guards that are named, or those of the first call's frameworks."""

    def __init__(self, *makers: str | GuardMaker) -> None:
        self.step = 0  # the next one's number
        self.guards: list[Guard] = []
        self._makers = makers
        self._history: deque[Reading] = deque(maxlen=_READINGS_KEPT)
        self._ignored: set[str] = set()  # the state that holds a deliberate infinity or NaN
        self._is_first = True

    def run(self, call: Call, replay: Call | None = None, part: str = "") -> Any:
        """Make one step. `replay` is what to explain, if that is not the call itself."""
        if is_explaining():
            return call.fn(*call.args, **call.kwargs)
        self.begin(call)
        try:
            try:
                with ExitStack() as stack:
                    for guard in self.guards:
                        stack.enter_context(guard.watching())
                    result = call.fn(*call.args, **call.kwargs)
                if not any(guard.has_judged for guard in self.guards):
                    self._judge(self._read(call, result))
            except _Stop as stop:
                (reading,) = stop.args
            else:
                return result
            raise self.error(reading, call, replay or call, part)
        finally:
            self.end()

    def begin(self, call: Call) -> None:
        if not self.guards:
            wanted = self._makers or dict.fromkeys(["numpy", *frameworks_of(call)])
            makers = [load(x, "guard").GUARD if isinstance(x, str) else x for x in wanted]
            self.guards = [make(call, self._judge) for make in makers]
        for guard in self.guards:
            guard.save(call)

    def end(self, steps: int = 1) -> None:
        self.step, self._is_first = self.step + steps, False
        for guard in self.guards:
            guard.release()

    def accepts(self, reading: Reading) -> bool:
        """Tell whether the run may go on, and if so remember the reading."""
        is_routine = reading.is_scaled_gradient and (reading.scale or 0) >= _LOWEST_SCALE
        is_bad = reading.is_bad_elsewhere or not math.isfinite(reading.loss or 0)
        if is_bad or ((reading.spoiled or reading.is_scaled_gradient) and not is_routine):
            return False
        self._history.append(reading)
        return True

    def _judge(self, reading: Reading) -> None:
        if not self.accepts(reading):
            raise _Stop(reading)

    def _read(self, call: Call, result: Any) -> Reading:
        given = [x for _, x in call.leaves() if framework_of(x)]
        forms = {_form(x) for x in given}
        # What has the form of an argument is taken for the new state, and the rest for metrics.
        state = [(name, x) for name, x in leaves(result, "result") if _form(x) in forms]
        state += [pair for guard in self.guards for pair in guard.updates()]

        def earlier(name: str, x: Any) -> list[Any]:
            known = [old for guard in self.guards if (old := guard.before(name)) is not None]
            return known or [old for old in given if _form(old) == _form(x)]

        return self.read_state(result, state, earlier)

    def read_state(
        self, result: Any, state: Pairs, earlier: Callable[[str, Any], list[Any]]
    ) -> Reading:
        """Read a step that has ended. A bad gradient shows in the state that it went into.

        `earlier` gives the arrays that one of those may have been before the step.
        """
        for name, x in leaves(result, "result"):
            if hasattr(x, "__array_namespace__") and not framework_of(x):
                raise TypeError(
                    f"The step's {name} is an array of {type(x).__module__}, but the watcher reads "
                    "only those of torch, JAX, TensorFlow and NumPy. Return float(loss) instead."
                )
        returned = [(name, x) for name, x in leaves(result, "result") if is_inexact(x)]
        if any(is_traced(x) for _, x in returned):
            raise TypeError("The watcher is being compiled; write watch(jit(step)), in that order.")
        state = [(name, x) for name, x in state if name not in self._ignored and is_inexact(x)]
        loss = result if isinstance(result, float) else loss_in(result)
        loss = _scalar_named(_LOSS, returned) if loss is None else loss
        figures = [loss, _scalar_named(_NORM, returned), _scalar_named(_SCALE, returned + state)]

        arrays = [x for _, x in state]
        sizes = sizes_of([*arrays, *(x for x in figures if x is not None)])
        finite, others = are_finite(arrays, sizes[: len(arrays)]), iter(sizes[len(arrays) :])
        loss, norm, scale = (None if x is None else next(others) for x in figures)
        bad = [pair for pair, is_finite in zip(state, finite, strict=True) if not is_finite]
        if scale is not None:  # a metric may show the gradient of a step that was skipped
            bad = [(name, x) for name, x in bad if not _NORM.search(name)]
        spoiled = [name for name, x in bad if self._is_new_fault(x, earlier(name, x))]
        if math.isfinite(loss or 0) and not spoiled:
            self._ignored |= {name for name, _ in bad}
        last_scale = self._history[-1].scale if self._history else None
        was_skipped = scale is not None and scale < (last_scale or 0) and not spoiled
        return Reading(loss, norm, spoiled[0] if spoiled else "", scale, was_skipped)

    def _is_new_fault(self, x: Any, olds: Sequence[Any]) -> bool:
        """State may hold a mask, or a best loss of infinity, from the start."""
        if any(map(is_donated, olds)):
            return not self._is_first or bool(np.isnan(to_numpy(x)).any())
        return all(np.shape(old) != np.shape(x) or gained_faults(old, x) for old in olds)

    def error(
        self, reading: Reading, call: Call, replay: Call, part: str = ""
    ) -> alarm.NonFiniteError:
        """Undo the step that has begun, and explain it."""
        gone = " ".join(filter(None, [guard.restore() for guard in self.guards]))
        given = [x for _, x in replay.leaves() if framework_of(x)]
        if any(map(is_donated, given)):
            gone = DONATED
            advice = "To have its line named, run again with no donation."
            report = Explanation(ok=False, _text=f"The step could not be replayed. {advice}")
        else:
            report = self._replayed(replay, reading)
        where = ""
        for guard in self.guards:
            reading, report, place = guard.agree(reading, report)
            where += place
        if report._is_in_state:
            cause = "An earlier update" if self._history else "Something before the replay"
            gone = f"{cause} spoiled that array, so the state before the fault is gone."
        batch_sizes = {x.shape[0] for x in given if len(x.shape) and not hasattr(x, "trainable")}
        part = f", {part or reading.part}" if part or reading.part else ""
        lines = [f"Step {self.step}{part}{where}: {alarm.symptom(reading)}.", "", str(report), ""]
        lines += alarm.rows_at_fault(report, batch_sizes) + alarm.trends(self._history)
        error = alarm.NonFiniteError("\n".join([*lines, gone or _RESTORED]))
        error.step, error.explanation = self.step, report
        error.arguments, error.keywords = call.args, call.kwargs
        return error

    def _replayed(self, replay: Call, reading: Reading) -> Explanation:
        once = any(guard.is_in_lockstep for guard in self.guards)
        with ExitStack() as stack:
            for guard in self.guards:
                stack.callback(guard.restore)
                stack.enter_context(guard.replaying())
            try:
                report = explain_step(replay, just_once=once, is_skipped=reading.is_scaled_gradient)
            except Exception as error:
                found: Explanation | None = getattr(error, "explanation", None)
                raised = (
                    f"The replay raised {type(error).__name__}: {error}\n"
                    f"Compiled code gives NaN for a bad value. If that is not the cause, {_UNKEPT}"
                )
                report = found if found and not found.ok else Explanation(ok=False, _text=raised)
        if not report.ok:
            return report
        text = f"The replay names no line. Unless the loss is infinite on purpose, {_UNKEPT}"
        return Explanation(ok=False, _text=f"{text}\n{report}")


def _form(x: Any) -> tuple[object, ...]:
    return tuple(getattr(x, "shape", ())), str(getattr(x, "dtype", float))


def _scalar_named(pattern: re.Pattern[str], named: Pairs) -> Any:
    scalars = ((name, x) for name, x in named if isinstance(x, float) or is_scalar(x))
    return next((x for name, x in scalars if pattern.search(name)), None)
