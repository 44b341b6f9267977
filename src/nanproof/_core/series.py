"""Power series, written on operators alone, so that formulas and kernels share them."""

import math
from collections.abc import Sequence

from nanproof._core.graph import ArrayOrNode

EXP_REMAINDER = {
    dtype: tuple(1 / math.factorial(k) for k in range(2, last + 1))
    for dtype, last in (("float32", 11), ("float64", 19))
}
# As many terms as `|x| <= 1/4` needs.
SHORT_EXP_REMAINDER = {
    "float32": EXP_REMAINDER["float32"][:5],
    "float64": EXP_REMAINDER["float64"][:11],
}
ATAN = {
    dtype: tuple((-1) ** k / (2 * k + 1) for k in range(terms))
    for dtype, terms in (("float32", 9), ("float64", 20))
}
_ATANH = {
    dtype: tuple(1 / (2 * k + 3) for k in range(terms))
    for dtype, terms in (("float32", 7), ("float64", 16))
}


def polynomial(x: ArrayOrNode, coefficients: Sequence[float]) -> ArrayOrNode:
    """Horner's rule, with the constant term first."""
    result = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result


def exp_remainder(x: ArrayOrNode, dtype: str) -> ArrayOrNode:
    """`exp(x) - 1 - x` for `|x| <= 1`, to the precision of `dtype`."""
    return x * x * polynomial(x, EXP_REMAINDER[dtype])


def expm1_near_zero(x: ArrayOrNode, dtype: str) -> ArrayOrNode:
    """`exp(x) - 1` for `|x| <= 1/4`, to the precision of `dtype`."""
    return x * polynomial(x, (1.0, *SHORT_EXP_REMAINDER[dtype]))


def cosh_remainder(x: ArrayOrNode, dtype: str) -> ArrayOrNode:
    """`cosh(x) - 1` for `|x| <= 1`, to the precision of `dtype`."""
    return x * x * polynomial(x * x, EXP_REMAINDER[dtype][::2])


def atan_near_zero(x: ArrayOrNode, dtype: str) -> ArrayOrNode:
    """`atan(x)` for `|x| <= tan(pi / 8)`, to the precision of `dtype`."""
    return x * polynomial(x * x, ATAN[dtype])


def log1p_up_to_one(x: ArrayOrNode, dtype: str) -> ArrayOrNode:
    """`log(1 + x)` for `0 <= x <= 1`, as `2 atanh(s)`. `2 s = x - s x` keeps `x` exact."""
    s = x / (2.0 + x)
    square = s * s
    return x - s * (x - 2.0 * square * polynomial(square, _ATANH[dtype]))
