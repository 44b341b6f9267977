"""Run a call, traced or untraced, and leave everything as it was."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from nanproof._core import routes
from nanproof._diagnosis.reading.arrays import (
    all_finite,
    census,
    framework_of,
    is_inexact,
    stored_values,
    to_numpy,
    unwrap,
)
from nanproof._diagnosis.reading.contents import Unreadable, contents, is_labelled
from nanproof._diagnosis.reading.trees import Pairs, abridged
from nanproof._diagnosis.reporting.report import (
    NOT_POSITIVE_DEFINITE,
    Findings,
    Phase,
    Sighting,
    conclude,
)
from nanproof._diagnosis.running.call import Call, Outcome
from nanproof._diagnosis.running.python_state import HostState
from nanproof._diagnosis.running.tracer import NeedsPlainArguments, Tracer
from nanproof._diagnosis.sites import Site
from nanproof._diagnosis.tracking.causes import Cause
from nanproof._diagnosis.tracking.provenance import Provenance


def run_traced(
    call: Call, tracers: dict[str, Tracer], provenance: Provenance, site: Site
) -> Findings:
    """Return the causes of the non-finite entries that a traced run leaves."""
    call = _with_own_tables(call)
    _build_keras_optimizers(call)
    with ExitStack() as cleanup:
        cleanup.enter_context(routes.suspended())
        cleanup.callback(provenance.history.clear)
        for tracer in tracers.values():
            call = tracer.prepare(call)
            cleanup.callback(tracer.restore)
        objects = call.objects
        host = HostState(objects)
        cleanup.callback(host.restore)
        provenance.name_inputs(call.leaves(), role="data")
        provenance.name_inputs(call.captured(), role="constant")
        tables = [pair for name, x in objects if is_labelled(x) for pair in contents(x, name)]
        provenance.name_inputs(tables, role="data")
        try:
            outcome = _trace(call, tracers)
        except NeedsPlainArguments:
            raise
        except Exception as error:
            if any(t.differentiate_arguments and t.is_obstacle(error) for t in tracers.values()):
                raise NeedsPlainArguments(error) from error
            _annotate(error, provenance, call, site)
            raise

        def labelled(x: Any) -> Any:
            owner = tracers.get(framework_of(x) or "")
            return owner.value_of(x) if owner else x

        def causes(named: Pairs) -> list[tuple[str, list[Cause]]]:
            return [(name, provenance.causes_in(labelled(_values(x)), site)) for name, x in named]

        # Before the state is restored, since the result may be a parameter or its gradient.
        updates = [*outcome.updates, *(pair for t in tracers.values() for pair in t.updates())]
        findings = Findings(
            [cause for _, found in causes(outcome.result) for cause in found],
            causes(outcome.gradients),
            causes(updates),
            provenance.overflows.unmasked(),
            alarms=provenance.alarms,
            gaps=_gaps(call, replace(outcome, updates=updates), tracers),
        )
        # These come after it, or the inputs that they are would be blamed for what they gained.
        written = [(name, provenance.shadow.copy(x)) for name, x in host.updates()]
        host.restore()
        return replace(findings, updates=findings.updates + causes(written))


def _trace(call: Call, tracers: dict[str, Tracer]) -> Outcome:
    with ExitStack() as active:
        for tracer in tracers.values():
            active.enter_context(tracer.tracing())
        # Only JAX has to wrap the call to differentiate it.
        outcome = tracers.get("jax", next(iter(tracers.values()))).run(call)
        if owner := tracers.get(framework_of(outcome.loss) or ""):
            outcome.gradients = owner.gradients(call, outcome.loss)
    outcome.result += [pair for tracer in tracers.values() for pair in tracer.own_losses()]
    if not outcome.gradients:
        outcome.gradients = [pair for tracer in tracers.values() for pair in tracer.own_gradients()]
    return outcome


def _gaps(call: Call, outcome: Outcome, tracers: dict[str, Tracer]) -> list[str]:
    """Say what was not checked."""
    notes = [
        f"Not checked: {abridged(name)} {x.reason}."
        for name, x in outcome.result
        if isinstance(x, Unreadable)
    ]
    if outcome.gradients:
        owner = tracers.get(framework_of(outcome.loss) or "")
        return notes + (owner.unchecked(call) if owner else [])
    if any(framework_of(x) not in (None, "numpy") for _, x in outcome.updates):
        return [*notes, "No gradient was checked, except through the state that was updated."]
    if all(framework_of(x) in (None, "numpy") for _, x in outcome.result):
        return [*notes, "No gradient was taken, since the result holds no differentiable array."]
    if outcome.loss is None:
        return [*notes, "The result holds no scalar loss, so no gradient was taken."]
    return [*notes, "No gradient was taken: explain found no argument or parameter to vary."]


def _annotate(error: Exception, provenance: Provenance, call: Call, site: Site) -> None:
    given = (cause for _, x in call.leaves() for cause in provenance.causes_in(_values(x), site))
    causes = [provenance.latest_fault] if provenance.latest_fault else list(given)
    findings = Findings(causes, overflows=provenance.overflows.unmasked())
    if re.search("not positive.definite", str(error)) and not causes:
        findings.notes.append(NOT_POSITIVE_DEFINITE)
    report = conclude(findings, target="the values before this exception")
    error.add_note(f"nanproof.explain: {report}")
    error.__dict__["explanation"] = report


def run_untraced(call: Call, tracers: list[Tracer]) -> Sighting | None:
    """Return what the call spoils when it runs as it does for the user, with its fast paths."""
    # Differentiable arguments switch some fast paths off too, so they come second.
    for differentiate in (False, True):
        with _undone(call, tracers) as host:
            own = _with_own_tables(call)
            outcome = tracers[0].run_untraced(own, differentiate_arguments=differentiate)
            outcome.updates += [pair for tracer in tracers for pair in tracer.updates()]
            outcome.updates += host.updates()
            if sighting := _sighting(outcome):
                return sighting
        if outcome.loss is None or outcome.gradients or not tracers[0].differentiate_arguments:
            break
    return None


@contextmanager
def _undone(call: Call, tracers: list[Tracer]) -> Iterator[HostState]:
    host = HostState(call.objects)
    with ExitStack() as cleanup, np.errstate(all="ignore"):
        cleanup.callback(host.restore)
        for tracer in tracers:
            cleanup.callback(tracer.restore)
            cleanup.enter_context(tracer.untraced(call))
        yield host


def _sighting(outcome: Outcome) -> Sighting | None:
    """Return the first NaN, or else infinite gradient. Other infinities may be deliberate."""
    parts: dict[Phase, Pairs] = {
        "forward": outcome.result,
        "backward": outcome.gradients,
        "update": outcome.updates,
    }
    spoiled = {
        phase: [
            (name, to_numpy(values))
            for name, x in named
            if is_inexact(values := _values(x)) and not all_finite(values)
        ]
        for phase, named in parts.items()
    }
    for phase, named in spoiled.items():
        for name, values in named:
            if phase == "backward" or np.isnan(values).any():
                subject = f"the gradient of {name}" if phase == "backward" else name
                parameters = tuple(name for name, _ in spoiled["backward"])
                return Sighting(phase, f"{subject} holds {census(values)}", parameters)
    return None


def _values(x: Any) -> Any:
    return stored_values(unwrap(x))


def _build_keras_optimizers(call: Call) -> None:
    """State that a run made could not be put back."""
    keras = sys.modules.get("keras")
    for _, x in call.objects if keras else ():
        is_trained = keras and x is not call.fn and issubclass(type(x), keras.Model) and x.built
        optimizer = getattr(x, "optimizer", None) if is_trained else None
        if optimizer is not None and not optimizer.built:
            optimizer.build(x.trainable_variables)


def _with_own_tables(call: Call) -> Call:
    return call.map(lambda _, x: x.copy(deep=True) if is_labelled(x) else x)
