"""Find NaNs and infinities, and the line that made them.

A tracer for each framework hands every operation to `provenance`, which gives each non-finite
entry a label that names its cause. `report` reads the labels of the result and the gradients.
A guard for each framework lets `watch` read a step, undo it, and hand it to `explain`.
"""

from .alarm import NonFiniteError
from .explain import explain
from .finite import check_finite
from .report import Explanation
from .watch import watch

__all__ = ["Explanation", "NonFiniteError", "check_finite", "explain", "watch"]
