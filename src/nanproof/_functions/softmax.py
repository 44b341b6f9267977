"""Softmax, its logarithm and its normaliser."""

import functools
import math
from typing import Literal, overload

from nanproof._backends.numpy.backend import NUMPY
from nanproof._calls.arguments import check_flag
from nanproof._calls.dispatch import backend_of
from nanproof._calls.repeats import repeatable
from nanproof._calls.rows import over_rows
from nanproof._core.backend import Backend
from nanproof._core.op import Op, op
from nanproof._core.typing import Array, ArrayLike, ArrayT, Axis, Input, Tensor
from nanproof._formulas import closed_forms, lean_forms
from nanproof._formulas.categorical import Categorical
from nanproof._formulas.guards import masked
from nanproof._formulas.signed_sums import SignedSum


@repeatable
def softmax(
    x: Input[ArrayT], axis: Axis = -1, *, where: ArrayLike = None, temperature: ArrayLike = 1.0
) -> ArrayT:
    """Compute ``exp(x / temperature)``, normalised to sum to 1 along `axis`.

    An entry that is `-inf` or excluded gets 0, with gradient 0, and so does all of a row with
    nothing else. Entries that are `+inf` share the mass, and make their row's gradient NaN.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to normalise over; None means all.
    where : array_like of bool, optional
        Broadcasts to `x`. An entry where it is false is excluded, and may hold anything.
    temperature : number or array_like
        At least 0. An array has the rank of `x`, and size 1 along `axis`. At 0 the largest
        entries share the mass.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    References
    ----------
    Blanchard, Higham and Higham, "Accurately computing the log-sum-exp and softmax functions",
    IMA Journal of Numerical Analysis 41, 2021.

    Examples
    --------
    >>> nf.softmax([[0.0, 0.0], [np.inf, 3.0], [-np.inf, -np.inf]])
    array([[0.5, 0.5],
           [1. , 0. ],
           [0. , 0. ]])
    """
    return over_rows(_softmax, {"x": x}, axis, where=where, temperature=temperature)


@op(
    "row",
    closed_form=closed_forms.softmax,
    lean_form=lean_forms.Softmax,
    plain_form="logits.softmax",
)
def _softmax(backend: Backend, x: Array, mask: Array | None, temperature: Array | None) -> Array:
    rows = Categorical(backend, x, mask, temperature)
    return rows.loud_limit(rows.probs())


@op(
    "row",
    closed_form=functools.partial(closed_forms.softmax, strict=True),
    lean_form=lean_forms.StrictSoftmax,
    plain_form="logits.softmax",
)
def _strict_softmax(
    backend: Backend, x: Array, mask: Array | None, temperature: Array | None
) -> Array:
    """A row that holds `+inf` is NaN."""
    rows = Categorical(backend, x, mask, temperature)
    return masked(backend, rows.nan_if_overflowed(rows.probs()), mask)


@repeatable
def log_softmax(
    x: Input[ArrayT], axis: Axis = -1, *, where: ArrayLike = None, temperature: ArrayLike = 1.0
) -> ArrayT:
    """Compute ``z - logsumexp(z)`` along `axis`, with ``z = x / temperature``.

    It is accurate even where the probability is nearly 0 or 1. An entry that is `-inf` or excluded
    gets `-inf`, and passes no gradient back. k entries that are `+inf` get ``-log(k)``, and make
    their row's gradient NaN.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to normalise over; None means all.
    where : array_like of bool, optional
        Broadcasts to `x`. An entry where it is false is excluded, and may hold anything.
    temperature : number or array_like
        At least 0. An array has the rank of `x`, and size 1 along `axis`.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    References
    ----------
    Blanchard, Higham and Higham, "Accurately computing the log-sum-exp and softmax functions",
    IMA Journal of Numerical Analysis 41, 2021.

    Examples
    --------
    >>> nf.log_softmax([0.0, -50.0, np.nan], where=[True, True, False])
    array([-1.92874985e-22, -5.00000000e+01,            -inf])
    """
    return over_rows(_log_softmax, {"x": x}, axis, where=where, temperature=temperature)


@op(
    "row",
    closed_form=closed_forms.log_softmax,
    lean_form=lean_forms.LogSoftmax,
    plain_form="logits.log_softmax",
)
def _log_softmax(
    backend: Backend, x: Array, mask: Array | None, temperature: Array | None
) -> Array:
    rows = Categorical(backend, x, mask, temperature)
    return rows.loud_limit(rows.log_probs())


@op(
    "row",
    closed_form=functools.partial(closed_forms.log_softmax, strict=True),
    lean_form=lean_forms.StrictLogSoftmax,
    plain_form="logits.log_softmax",
)
def _strict_log_softmax(
    backend: Backend, x: Array, mask: Array | None, temperature: Array | None
) -> Array:
    """A row that holds `+inf` is NaN."""
    rows = Categorical(backend, x, mask, temperature)
    return masked(backend, rows.nan_if_overflowed(rows.log_probs()), mask, -math.inf)


@overload
def logsumexp(
    x: Input[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    weights: ArrayLike = None,
    keepdims: bool = False,
    return_sign: Literal[False] = False,
) -> ArrayT: ...


@overload
def logsumexp(
    x: Input[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    weights: ArrayLike = None,
    keepdims: bool = False,
    return_sign: Literal[True],
) -> tuple[ArrayT, ArrayT]: ...


@repeatable
def logsumexp(
    x: Input[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    weights: ArrayLike = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """Compute ``log(sum(weights * exp(x)))`` along `axis`.

    A row with nothing above `-inf` gives `-inf`, with gradient 0. One with `+inf` gives that, with
    a NaN gradient.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    where : array_like of bool, optional
        Broadcasts to `x`. An entry where it is false is excluded, and may hold anything.
    weights : array_like, optional
        SciPy's ``b``. It broadcasts with `x`, may be negative, and is differentiable. An entry of
        weight 0 is excluded.
    keepdims : bool
        Keep the reduced axes, with size 1.
    return_sign : bool
        Return the logarithm of the sum's magnitude, and its sign. Otherwise a negative sum gives
        NaN.

    Returns
    -------
    array, or a pair of them
        Of the dtype of `x`, and its shape less `axis`. A sign is 1, -1, 0 or NaN, and a constant.

    References
    ----------
    Blanchard, Higham and Higham, "Accurately computing the log-sum-exp and softmax functions",
    IMA Journal of Numerical Analysis 41, 2021.

    Examples
    --------
    >>> nf.logsumexp([[1000.0, 1000.0], [-np.inf, -np.inf]]).round(4)
    array([1000.6931,      -inf])
    >>> [float(part) for part in nf.logsumexp([7.0, 7.0], weights=[1, -2], return_sign=True)]
    [7.0, -1.0]
    """
    keepdims, return_sign = check_flag("keepdims", keepdims), check_flag("return_sign", return_sign)

    def run(op: Op, **options: ArrayLike) -> ArrayT:
        return over_rows(op, {"x": x}, axis, keepdims=keepdims, where=where, **options)

    if weights is None:
        value = run(_logsumexp)
    else:
        value = run(_log_magnitude if return_sign else _weighted_logsumexp, weights=weights)
    if not return_sign:
        return value
    sign: Tensor = run(_sign_of_sum, weights=1.0 if weights is None else weights)
    sign = (backend_of(sign) or NUMPY).stop_gradient(sign)
    return value, sign


@op(
    "reduction",
    closed_form=closed_forms.logsumexp,
    lean_form=lean_forms.LogSumExp,
    plain_form="logits.logsumexp",
)
def _logsumexp(backend: Backend, x: Array, mask: Array | None) -> Array:
    rows = Categorical(backend, x, mask)
    return rows.log_normalizer() + rows.alarm()


@op("reduction")
def _weighted_logsumexp(backend: Backend, x: Array, mask: Array | None, weights: Array) -> Array:
    total = SignedSum(backend, x, mask, weights)
    return backend.xp.where(total.sign() < 0, math.nan, total.log_magnitude())


@op("reduction")
def _log_magnitude(backend: Backend, x: Array, mask: Array | None, weights: Array) -> Array:
    return SignedSum(backend, x, mask, weights).log_magnitude()


@op("reduction")
def _sign_of_sum(backend: Backend, x: Array, mask: Array | None, weights: Array) -> Array:
    return SignedSum(backend, x, mask, weights).sign()
