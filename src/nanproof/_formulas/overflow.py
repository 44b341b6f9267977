"""Keep an overflow loud: a row that holds one has NaN derivatives, whatever its value.

That NaN is what makes a loss scaler skip the step.
"""

import math

from nanproof._core.backend import Backend
from nanproof._core.op import op
from nanproof._core.typing import Array
from nanproof._formulas import closed_forms


def alarm(backend: Backend, overflowed: Array, source: Array) -> Array:
    """0, to add to a result. Its derivatives by `source` are NaN where `overflowed`, and else 0.

    `source` is the sum of whatever is to get the NaN. Its value does not matter.
    """
    return backend.apply(_alarm, overflowed, source)


@op("elementwise", closed_form=closed_forms.alarm)
def _alarm(backend: Backend, overflowed: Array, source: Array) -> Array:
    xp = backend.xp
    source = xp.where(overflowed, source, 0.0)
    one = xp.ones_like(source)
    # In reverse mode, the 0 that a selection sends to its other side meets a NaN factor.
    zero = xp.where(overflowed, 0.0, source * xp.where(overflowed, math.nan, one))
    # In forward mode, a tangent of 0 meets an infinite one.
    return xp.where(overflowed, 1.0 / ((zero + 1.0) * xp.where(overflowed, math.inf, one)), 0.0)


def nan_where(backend: Backend, condition: Array, x: Array) -> Array:
    """`x`, and NaN where `condition` is true. Unlike a selection, it lets derivatives through."""
    return x + backend.xp.where(condition, math.nan, backend.xp.zeros_like(x))
