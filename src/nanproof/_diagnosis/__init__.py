"""Find NaNs and infinities, and the line that made them.

A tracer for each framework hands every operation to `provenance`, which gives each non-finite
entry a label that names its cause. `report` reads the labels of the result and the gradients.
"""

from .explain import explain
from .finite import check_finite
from .report import Explanation

__all__ = ["Explanation", "check_finite", "explain"]
