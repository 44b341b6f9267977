"""Find NaNs and infinities, and the line that made them.

A tracer in each framework's folder hands every operation to `tracking`, which gives each non-finite
entry a label that names its cause. `reporting` reads the labels of the result and the gradients.
A guard in each framework's folder lets `watching` read a step, undo it, and hand it to `explain`.
"""

from nanproof._diagnosis.explain import explain
from nanproof._diagnosis.finite import check_finite
from nanproof._diagnosis.reporting.report import Explanation
from nanproof._diagnosis.watching.alarm import NonFiniteError
from nanproof._diagnosis.watching.watch import watch

__all__ = ["Explanation", "NonFiniteError", "check_finite", "explain", "watch"]
