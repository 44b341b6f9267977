"""Tell where a sum or a difference holds nothing but the rounding errors of its terms."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanproof._diagnosis.reading.arrays import framework_of, is_inexact, limits, to_numpy
from nanproof._diagnosis.tracking.operations import Flags, Operation
from nanproof._diagnosis.tracking.steps import Step, common_name

_ROUNDINGS = 8  # that the terms may have been through
# These round nothing.
_SELECTIONS = "abs|cat|clamp|concatenate|input|neg|pick|relu|stack|where"


def cancelled(operation: Operation, step: Step, values: NDArray[Any]) -> Flags:
    """Flag the entries of an operation's first result that cancellation made."""
    name, none = common_name(operation.primitive), np.zeros(values.shape, bool)
    if values.dtype.kind != "f":
        return none
    if name in ("add", "sub") and operation.elementwise and _may_hold_errors(step):
        terms = [operation.values(i) for i, x in enumerate(operation.operands) if _is_term(x)]
        size = np.max(np.broadcast_arrays(*(np.abs(to_numpy(x)) for x in terms[:2])), axis=0)
    elif name in ("matmul", "mean", "sum") and operation.replay:
        floats = (i for i, x in enumerate(operation.operands) if is_inexact(x))
        probes = {i: np.abs(to_numpy(operation.values(i))) for i in floats}
        size = to_numpy(operation.replay(probes)[0]) if (values <= 0).any() else np.array(0)
    else:
        return none
    eps = limits(operation.results[0])[3]
    return np.asarray((np.abs(values) <= _ROUNDINGS * eps * size) & (size > 0) & np.isfinite(size))


def _is_term(x: Any) -> bool:
    return framework_of(x) is not None or isinstance(x, int | float)


def _may_hold_errors(difference: Step) -> bool:
    """A difference of nearby numbers is exact, so any error was made before it.

    Two parts of one array have the same errors, and so has a row with its own mean or maximum.
    """
    terms = difference.inputs[:2]
    if len(set(terms)) < 2 or any(terms[0] in x.inputs for x in terms[1].made_as("mean|amax")):
        return False
    return any(map(_is_computed, terms))


def _is_computed(step: Step) -> bool:
    seen, pending = set(), [step]
    while pending:
        if (step := pending.pop()) not in seen and step.fill is None:
            if not step.is_a(_SELECTIONS):
                return True
            seen.add(step)
            pending += step.inputs
    return False
