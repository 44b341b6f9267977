"""`explain`."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from nanproof._diagnosis.reporting.report import (
    Explanation,
    Findings,
    Sighting,
    conclude,
    conclude_unlocated,
)
from nanproof._diagnosis.running.call import Call
from nanproof._diagnosis.running.frameworks import frameworks_of, load
from nanproof._diagnosis.running.runs import run_traced, run_untraced
from nanproof._diagnosis.running.tracer import NeedsPlainArguments, Tracer
from nanproof._diagnosis.sites import Site, describe, find_site, stack
from nanproof._diagnosis.tracking.provenance import Provenance


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run a function, and name the line where a NaN in its result or gradient was born.

    If the result is a scalar loss, or holds one as ``(loss, metrics)`` does, its gradient is taken
    too, with respect to the float arguments and the parameters that `fn` uses. Only non-finite
    values that reach the result, a gradient or the state that `fn` updates are followed. An
    infinity that was written as a mask is not a fault; an overflow is.

    Tracing switches compilers and fast paths off. So if it finds no fault, `fn` runs again
    untraced. Arguments, parameters, optimizers, schedulers and settings are left as they were.

    Parameters
    ----------
    fn : callable
        A function or model that uses torch, JAX, TensorFlow or, forward only, NumPy.
    *args, **kwargs
        Its arguments. Arrays may be nested in containers.

    Returns
    -------
    Explanation
        With `ok`, `phase`, `op`, `filename`, `lineno` and `parameters`. Printed, it gives the
        operands, the chain from infinity to NaN, and a cure if an exact one is known.

    Raises
    ------
    Exception
        Whatever `fn` raises. What had been found by then is added as a note, which tracebacks
        show, and as the exception's ``explanation`` attribute.

    See Also
    --------
    watch : Catch the first bad step of a run, and explain that.
    check_finite : List the arrays that are not finite.

    Examples
    --------
    >>> import numpy as np
    >>> import nanproof as nf
    >>> report = nf.explain(lambda p: np.sum(p * np.log(p)), np.array([0.0, 1.0]))
    >>> report.ok, report.phase, report.op
    (False, 'forward', 'log')
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be callable, not {type(fn).__name__}; write explain(f, x), not explain(f(x))"
        )
    call = Call(fn, args, kwargs)
    site = find_site(describe(stack(sys._getframe(1))))
    try:
        return _investigate(call, site, [])
    except NeedsPlainArguments as obstacle:
        reason = str(obstacle).partition("\n")[0]
    note = f"The gradient of the arguments was not taken: {reason}"
    return _investigate(call, site, [note], differentiate_arguments=False)


# AutoGraph then calls it as it is, and does not warn that it cannot rewrite it.
explain.autograph_info__ = None  # type: ignore[attr-defined]


def explain_step(call: Call, *, just_once: bool, is_skipped: bool) -> Explanation:
    """Explain a whole training step, which takes its own gradients.

    If a loss scaler skips it, its fault reaches nothing, and so the last one is blamed.
    """
    site = find_site(describe(stack()))
    options = {"confirm": not just_once, "blame_the_last": is_skipped}
    return _investigate(call, site, [], differentiate_arguments=False, **options)


_explaining = ContextVar("explaining", default=False)
is_explaining = _explaining.get


def _investigate(
    call: Call,
    site: Site,
    notes: list[str],
    *,
    differentiate_arguments: bool = True,
    confirm: bool = True,
    blame_the_last: bool = False,
) -> Explanation:
    with ExitStack() as cleanup, Provenance() as provenance:
        cleanup.callback(_explaining.reset, _explaining.set(True))
        tracers = {
            framework: _make_tracer(framework, provenance, differentiate_arguments)
            for framework in frameworks_of(call)
        }
        findings = run_traced(call, tracers, provenance, site)
        findings.notes += notes
        report = conclude(findings)
        # Another rank's gradient arrives with no label, and so does this one's, summed with it.
        is_from_a_rank = not (confirm or report._rows or report._is_in_state)
        is_lost = (report.ok and blame_the_last) or (report.phase == "input" and is_from_a_rank)
        if is_lost and (last := provenance.latest_made or provenance.latest_fault):
            report = conclude(Findings([], [("the step's parameters", [last])]))
        used = {name: tracer for name, tracer in tracers.items() if tracer.may_differ_untraced}
        return _confirm(call, used, findings, site) if confirm and report.ok and used else report


def _confirm(call: Call, tracers: dict[str, Tracer], findings: Findings, site: Site) -> Explanation:
    """Hold a traced run that found nothing against an untraced one."""
    sighting = None
    if spent := [name for name, x in call.leaves() if isinstance(x, Iterator)]:
        findings.notes.append(f"No untraced run was checked, since {spent[0]} is an iterator.")
    else:
        try:
            sighting = run_untraced(call, list(tracers.values()))
        except Exception as error:  # the first run may have used up what the function needs
            raised = f"{type(error).__name__}: {error}".partition("\n")[0]
            if re.search(r"\bnan\b", str(error), re.IGNORECASE):
                sighting = Sighting("forward", f"it raised {raised}")
            else:
                findings.notes.append(f"An untraced run could not be checked: {raised}")
    if sighting is None:
        return conclude(findings)
    return _locate_on_fast_paths(call, tracers, site) or conclude_unlocated(sighting)


def _locate_on_fast_paths(call: Call, tracers: dict[str, Tracer], site: Site) -> Explanation | None:
    with Provenance() as provenance:
        closer = {name: own for name, t in tracers.items() if (own := t.on_fast_paths(provenance))}
        if not closer:
            return None
        try:
            findings = run_traced(call, closer, provenance, site)
        except Exception as error:
            report: Explanation | None = getattr(error, "explanation", None)
        else:
            findings.notes = ["It shows only on a fast path, which counts as one operation."]
            report = conclude(findings)
        finally:
            for tracer in tracers.values():  # they saw more of what the function changes
                tracer.restore()
    return report if report and report.op else None


def _make_tracer(framework: str, provenance: Provenance, differentiate_arguments: bool) -> Tracer:
    tracer: Tracer = load(framework, "tracer").TRACER(provenance, differentiate_arguments)
    return tracer
