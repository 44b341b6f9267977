"""The four float formats, described without the help of any framework."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class FloatType:
    """A binary float format. Its numbers are held in float64 arrays, which lose nothing."""

    name: str
    digits: int
    max_exponent: int

    @property
    def eps(self) -> float:
        return 2.0 ** (1 - self.digits)

    @property
    def tiny(self) -> float:
        """The smallest normal number."""
        return 2.0 ** (1 - self.max_exponent)

    @property
    def max(self) -> float:
        return (2 - self.eps) * 2.0**self.max_exponent

    @property
    def working(self) -> "FloatType":
        """The format that numbers of this one are computed in."""
        return FLOAT32 if self.digits < FLOAT32.digits else self

    def round(self, values: ArrayLike) -> Array:
        """Round to nearest, ties to even. What is too large becomes infinite."""
        values = np.asarray(values, dtype=np.float64)
        with np.errstate(all="ignore"):
            last_place = np.maximum(np.frexp(values)[1], 2 - self.max_exponent) - self.digits
            rounded = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place)
        return np.asarray(np.where(abs(rounded) > self.max, np.copysign(np.inf, values), rounded))

    def flush(self, values: Array) -> Array:
        """Replace subnormal numbers by a zero of their sign."""
        return np.where(np.abs(values) < self.tiny, np.copysign(0.0, values), values)


FLOAT_TYPES = {
    kind.name: kind
    for kind in (
        FloatType("float16", 11, 15),
        FloatType("bfloat16", 8, 127),
        FloatType("float32", 24, 127),
        FloatType("float64", 53, 1023),
    )
}
FLOAT32 = FLOAT_TYPES["float32"]
