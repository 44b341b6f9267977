"""The factor of the focal loss."""

from nanproof._core.backend import Backend
from nanproof._core.typing import Array
from nanproof._formulas.guards import gated_product, is_zero, nan_if_bad, product, stop_where


def focused(backend: Backend, term: Array, log_complement: Array, gamma: Array) -> Array:
    """`term * (1 - p) ** gamma`, given `log(1 - p)`. As a power, its slope at `p = 1` is NaN."""
    exponent = gated_product(backend, log_complement, nan_if_bad(backend, gamma))
    # Where the factor is 1, the term may be so large that the gradient of the factor overflows.
    exponent = stop_where(backend, is_zero(backend, log_complement), exponent)
    return product(backend, term, backend.xp.exp(exponent))
