"""`explain`."""

import importlib
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from .._core import routes
from .arrays import framework_of, is_scalar, stored_values, unwrap
from .causes import Cause
from .provenance import Provenance
from .report import Explanation, Findings, conclude
from .sites import Site, describe, find_site, stack
from .tracer import Call, Gradients, NeedsPlainArguments, Tracer
from .trees import leaves

_DIFFERENTIABLE = ("torch", "tensorflow", "jax")


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run a function, and name the line where a NaN in its result or gradient was born.

    If the result is a scalar, its gradient is taken too, with respect to the float arguments and
    the parameters that `fn` uses. Only non-finite values that reach the result or a gradient are
    followed. An infinity that was written as a mask is not a fault; an overflow is.

    Compiled functions inside `fn` run one operation at a time. Arguments, parameters, buffers,
    stored gradients and settings are left as they were.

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
        operands, the chain from infinity to NaN, and the function that cures it.

    Raises
    ------
    Exception
        Whatever `fn` raises. What had been found by then is added as a note, which tracebacks
        show, and as the exception's ``explanation`` attribute.

    See Also
    --------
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


def _investigate(
    call: Call, site: Site, notes: list[str], *, differentiate_arguments: bool = True
) -> Explanation:
    provenance = Provenance()
    captured = [(name, unwrap(x)) for name, x in call.captured()]
    tracers = {
        framework: _make_tracer(framework, provenance, differentiate_arguments)
        for framework in _frameworks([unwrap(x) for _, x in call.leaves()], captured)
    }
    with ExitStack() as cleanup:
        cleanup.callback(provenance.shadow.clear)
        cleanup.enter_context(routes.suspended())
        cleanup.enter_context(_python_generators_restored())
        for tracer in tracers.values():
            call = tracer.prepare(call)
            cleanup.callback(tracer.restore)
        provenance.name_inputs(call.leaves(), are_data=True)
        provenance.name_inputs(captured, are_data=False)
        try:
            result, gradients = _trace(call, tracers, notes)
        except Exception as error:
            if differentiate_arguments and any(t.is_obstacle(error) for t in tracers.values()):
                raise NeedsPlainArguments(error) from error
            _annotate(error, provenance, call, site)
            raise
        # Before the state is restored, since the result may be a parameter or its gradient.
        findings = Findings(
            _causes(provenance, result, site),
            [(name, _causes(provenance, gradient, site)) for name, gradient in gradients],
            notes,
        )
    return conclude(findings)


def _frameworks(arguments: list[Any], captured: list[tuple[str, Any]]) -> list[str]:
    """Return the frameworks to trace: those in sight, or else all that have been imported."""
    given = {framework_of(x) for x in arguments}
    if found := [name for name in _DIFFERENTIABLE if name in given]:
        return found
    held = {framework_of(x) for _, x in captured}
    if found := [name for name in _DIFFERENTIABLE if name in held]:
        return [*found, "numpy"] if "numpy" in given else found
    return [*(name for name in _DIFFERENTIABLE if sys.modules.get(name)), "numpy"]


def _make_tracer(framework: str, provenance: Provenance, differentiate_arguments: bool) -> Tracer:
    module = importlib.import_module(f"{__package__}.{framework}_tracer")
    tracer: Tracer = module.TRACER(provenance, differentiate_arguments)
    return tracer


def _trace(call: Call, tracers: dict[str, Tracer], notes: list[str]) -> tuple[Any, Gradients]:
    with ExitStack() as active:
        for tracer in tracers.values():
            active.enter_context(tracer.tracing())
        # Only JAX has to wrap the call to differentiate it.
        result = tracers.get("jax", next(iter(tracers.values()))).run(call)
        owner = tracers.get(framework_of(result) or "")
        if owner is not None and is_scalar(result):
            return result, owner.gradients(call, result)
        gradients = [pair for tracer in tracers.values() for pair in tracer.own_gradients()]
    if not gradients and any(framework_of(x) in _DIFFERENTIABLE for _, x in leaves(result)):
        notes.append("The result is not a float scalar, so no gradient was taken.")
    return result, gradients


def _causes(provenance: Provenance, tree: Any, site: Site) -> list[Cause]:
    arrays = (stored_values(unwrap(leaf)) for _, leaf in leaves(tree))
    return [cause for x in arrays for cause in provenance.causes_in(x, site)]


def _annotate(error: Exception, provenance: Provenance, call: Call, site: Site) -> None:
    fault = provenance.latest_fault
    causes = [fault] if fault else _causes(provenance, [x for _, x in call.leaves()], site)
    report = conclude(Findings(causes, [], []), target="the values before this exception")
    error.add_note(f"nanproof.explain: {report}")
    error.__dict__["explanation"] = report


@contextmanager
def _python_generators_restored() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
