"""Softplus and the functions made of it, accurate in both tails."""

import math

from nanproof._calls.repeats import repeatable
from nanproof._calls.rows import elementwise
from nanproof._core.backend import Backend
from nanproof._core.op import op
from nanproof._core.series import cosh_remainder
from nanproof._core.typing import Array, ArrayT, Input
from nanproof._formulas.guards import log, stop_at_infinity, stop_where
from nanproof._functions.logarithms import _log1mexp, _log1p_exp

# Below this, softplus is exp to the precision of float64.
_LEFT_TAIL = -37.0


@repeatable
def softplus(x: Input[ArrayT]) -> ArrayT:
    """Compute ``log(1 + exp(x))``.

    It tends to ``exp(x)`` on the left and to `x` on the right, and neither overflows nor rounds to
    0 on the way. An infinite `x` gets gradient 0.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    References
    ----------
    Mächler, "Accurately computing ``log(1 - exp(-|a|))``", vignette of the R package Rmpfr, 2012.

    Examples
    --------
    >>> nf.softplus([-50.0, 1000.0])
    array([1.92874985e-22, 1.00000000e+03])
    """
    return elementwise(_softplus, x=x)


def softplus_excess(backend: Backend, x: Array) -> Array:
    """`softplus(x) - where(x > 0, x, 0)`. Both parts take one side at 0, so their slopes add up."""
    return backend.apply(_log1p_exp, backend.xp.where(x > 0, -x, x))


@op("elementwise", plain_form="elementwise.softplus")
def _softplus(backend: Backend, x: Array) -> Array:
    xp = backend.xp
    return stop_where(backend, xp.isinf(x), xp.where(x > 0, x, 0.0) + softplus_excess(backend, x))


@repeatable
def log_sigmoid(x: Input[ArrayT]) -> ArrayT:
    """Compute ``-log(1 + exp(-x))``, the logarithm of the logistic function.

    It is ``-softplus(-x)``, and as accurate in both tails. An infinite `x` gets gradient 0.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    Examples
    --------
    >>> nf.log_sigmoid([-1000.0, 50.0])
    array([-1.00000000e+03, -1.92874985e-22])
    """
    return elementwise(_log_sigmoid, x=x)


@op("elementwise")
def _log_sigmoid(backend: Backend, x: Array) -> Array:
    return 0.0 - backend.apply(_softplus, -x)


@repeatable
def log_softplus(x: Input[ArrayT]) -> ArrayT:
    """Compute ``log(softplus(x))``, as for the logarithm of a learned scale.

    It tends to `x` on the left, where softplus itself underflows. An infinite `x` gets gradient 0.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    Examples
    --------
    >>> nf.log_softplus([-1000.0, 0.0]).round(4)
    array([-1.000e+03, -3.665e-01])
    """
    return elementwise(_log_softplus, x=x)


@op("elementwise", plain_form="elementwise.log_softplus")
def _log_softplus(backend: Backend, x: Array) -> Array:
    xp = backend.xp
    itself = (x < _LEFT_TAIL) | xp.isinf(x)
    logarithm = log(backend, backend.apply(_softplus, xp.where(itself, 0.0, x)))
    return xp.where(itself, stop_at_infinity(backend, x), logarithm)


@repeatable
def inverse_softplus(x: Input[ArrayT]) -> ArrayT:
    """Compute ``log(exp(x) - 1)``, whose softplus is `x`.

    It is `-inf` at 0 and `+inf` at `+inf`, with gradient 0 at both, and NaN below 0.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    Examples
    --------
    >>> nf.inverse_softplus([1e-30, 1000.0]).round(4)
    array([ -69.0776, 1000.    ])
    """
    return elementwise(_inverse_softplus, x=x)


@op("elementwise", plain_form="elementwise.inverse_softplus")
def _inverse_softplus(backend: Backend, x: Array) -> Array:
    return stop_at_infinity(backend, x + backend.apply(_log1mexp, -x))


@repeatable
def log_cosh(x: Input[ArrayT]) -> ArrayT:
    """Compute ``log(cosh(x))``. The logarithm of the slope of tanh is ``-2 * log_cosh(x)``.

    It tends to ``x * x / 2`` near 0 and to ``abs(x) - log(2)`` far from it, and neither rounds to
    0 nor overflows on the way. An infinite `x` gets gradient 0.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    Examples
    --------
    >>> nf.log_cosh([1e-10, -1000.0])
    array([5.00000000e-21, 9.99306853e+02])
    """
    return elementwise(_log_cosh, x=x)


@op("elementwise", plain_form="elementwise.log_cosh")
def _log_cosh(backend: Backend, x: Array) -> Array:
    xp = backend.xp
    size = xp.abs(stop_at_infinity(backend, x))
    near = size < 1
    series = cosh_remainder(xp.where(near, x, 0.0), backend.dtype_of(x))
    curved = xp.log1p(xp.where(near, series, xp.exp(-2.0 * size)))
    return stop_at_infinity(backend, curved + xp.where(near, 0.0, size - math.log(2)))
