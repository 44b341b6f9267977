"""Entropies and divergences, in nats."""

import math

from nanproof._calls.arguments import check_flag
from nanproof._calls.dispatch import public
from nanproof._calls.rows import over_rows
from nanproof._core.backend import Backend
from nanproof._core.op import op
from nanproof._core.series import exp_remainder
from nanproof._core.typing import Array, ArrayLike, ArrayT, Axis, Input, MixedInput
from nanproof._formulas import closed_forms, lean_forms
from nanproof._formulas.categorical import Categorical
from nanproof._formulas.guards import (
    is_zero,
    log_ratio,
    stop_at_infinity,
    stop_where,
    with_value,
    zero_unless_nan,
)
from nanproof._functions.logarithms import _xlogx


@public
def entropy(
    probs: Input[ArrayT], axis: Axis = -1, *, where: ArrayLike = None, keepdims: bool = False
) -> ArrayT:
    """Compute ``-sum(probs * log(probs))`` along `axis`.

    A probability of 0 adds nothing and gets gradient 0. A negative one makes its row NaN.

    Parameters
    ----------
    probs : array_like
        Taken as given, not renormalised.
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    keepdims : bool
        Keep the reduced axes, with size 1.

    Returns
    -------
    array
        Of the shape of `probs` less `axis`, and its dtype, or float32 for a half.

    Examples
    --------
    >>> nf.entropy([[0.5, 0.5, 0.0], [1.0, 0.0, 0.0]]).round(4)
    array([0.6931, 0.    ])
    """
    keepdims = check_flag("keepdims", keepdims)
    return over_rows(_entropy, {"probs": probs}, axis, keepdims=keepdims, widen=True, where=where)


@op("reduction")
def _entropy(backend: Backend, probs: Array, mask: Array | None) -> Array:
    p = probs if mask is None else backend.xp.where(mask, probs, 0.0)
    return stop_at_infinity(backend, 0.0 - backend.sum(backend.apply(_xlogx, p)))


@public
def entropy_from_logits(
    logits: Input[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    keepdims: bool = False,
) -> ArrayT:
    """Compute ``entropy(softmax(logits / temperature))`` along `axis`.

    It is never negative. A row with nothing above `-inf` gives 0, and one with k entries that are
    `+inf` gives ``log(k)``, both with gradient 0.

    Parameters
    ----------
    logits : array_like
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    temperature : number or array_like
        At least 0. An array has the input's rank, and size 1 along `axis`.
    keepdims : bool
        Keep the reduced axes, with size 1.

    Returns
    -------
    array
        Of the shape of `logits` less `axis`, and its dtype, or float32 for a half.

    Examples
    --------
    >>> nf.entropy_from_logits([[0.0, 0.0, -np.inf], [-np.inf] * 3]).round(4)
    array([0.6931, 0.    ])
    """
    return over_rows(
        _entropy_from_logits,
        {"logits": logits},
        axis,
        keepdims=check_flag("keepdims", keepdims),
        widen=True,
        where=where,
        temperature=temperature,
    )


@op(
    "reduction",
    closed_form=closed_forms.entropy_from_logits,
    in_graphs=True,
    lean_form=lean_forms.Entropy,
)
def _entropy_from_logits(
    backend: Backend, logits: Array, mask: Array | None, temperature: Array | None
) -> Array:
    return Categorical(backend, logits, mask, temperature).entropy()


@public
def kl_divergence(
    p: MixedInput[ArrayT],
    q: MixedInput[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    keepdims: bool = False,
) -> ArrayT:
    """Compute ``sum(p * log(p / q))`` along `axis`.

    An entry where `p` is 0 adds nothing and gets gradient 0. The result is `+inf` if `q` is 0
    anywhere that `p` is not, and NaN if either has a negative entry.

    Parameters
    ----------
    p, q : array_like
        Probabilities, taken as given. They broadcast against each other.
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    keepdims : bool
        Keep the reduced axes, with size 1.

    Returns
    -------
    array
        Of their shape less `axis`, and their wider dtype, or float32 for halves.

    Examples
    --------
    >>> nf.kl_divergence([[1.0, 0.0], [0.5, 0.5]], [[0.5, 0.0], [1.0, 0.0]]).round(4)
    array([0.6931,    inf])
    """
    keepdims, operands = check_flag("keepdims", keepdims), {"p": p, "q": q}
    return over_rows(_kl_divergence, operands, axis, keepdims=keepdims, widen=True, where=where)


@op("reduction")
def _kl_divergence(backend: Backend, p: Array, q: Array, mask: Array | None) -> Array:
    xp = backend.xp
    if mask is not None:
        p, q = xp.where(mask, p, 0.0), xp.where(mask, q, 0.0)
    invalid = ~((p >= 0) & (q >= 0)) | (xp.isinf(p) & xp.isinf(q))
    absent, forbidden = is_zero(backend, p), is_zero(backend, q) | xp.isinf(p)
    fixed = invalid | absent | forbidden | xp.isinf(q)
    terms = xp.where(fixed, 0.0, p) * log_ratio(
        backend, xp.where(fixed, 1.0, p), xp.where(fixed, 1.0, q)
    )
    terms = xp.where(forbidden, math.inf, xp.where(xp.isinf(q), -math.inf, terms))
    return stop_at_infinity(
        backend, backend.sum(xp.where(invalid, math.nan, xp.where(absent, 0.0, terms)))
    )


@public
def kl_divergence_from_logits(
    p_logits: MixedInput[ArrayT],
    q_logits: MixedInput[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    keepdims: bool = False,
) -> ArrayT:
    """Compute ``kl_divergence(softmax(p_logits), softmax(q_logits))`` along `axis`.

    It is never negative, is exactly 0 for equal rows, and stays accurate for close ones. It is 0
    if `p_logits` has nothing above `-inf`, and `+inf` if a class is `-inf` in `q_logits` alone.

    Parameters
    ----------
    p_logits, q_logits : array_like
        They broadcast against each other. `where` and `temperature` apply to both.
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    temperature : number or array_like
        At least 0. An array has the input's rank, and size 1 along `axis`.
    keepdims : bool
        Keep the reduced axes, with size 1.

    Returns
    -------
    array
        Of their shape less `axis`, and their wider dtype, or float32 for halves.

    Examples
    --------
    >>> print(f"{nf.kl_divergence_from_logits([0.0, 0.0, -np.inf], [0.0, 1e-10, -np.inf]):.3}")
    1.25e-21
    """
    return over_rows(
        _kl_divergence_from_logits,
        {"p_logits": p_logits, "q_logits": q_logits},
        axis,
        keepdims=check_flag("keepdims", keepdims),
        widen=True,
        where=where,
        temperature=temperature,
    )


@op("reduction", closed_form=closed_forms.kl_divergence_from_logits)
def _kl_divergence_from_logits(
    backend: Backend,
    p_logits: Array,
    q_logits: Array,
    mask: Array | None,
    temperature: Array | None,
) -> Array:
    """With `d = log(q / p)`, the sum of `p * (exp(d) - 1 - d)`, whose terms cannot cancel."""
    xp, dtype = backend.xp, backend.dtype_of(p_logits)
    p_rows = Categorical(backend, p_logits, mask, temperature)
    q_rows = Categorical(backend, q_logits, mask, temperature)
    p, q, both = p_rows.probs(), q_rows.probs(), ~(p_rows.dead | q_rows.dead)

    # Subtracting the log-probabilities would lose the digits in which close rows differ.
    gap = backend.stop_gradient(q_rows.shifted - p_rows.shifted)
    small = both & (xp.abs(gap) <= 1)
    small_gap = xp.where(small, gap, 0.0)
    ratio = q_rows.totals.total / p_rows.totals.total
    excess = backend.sum(
        xp.where(small, p * (small_gap + exp_remainder(small_gap, dtype)), q * ratio - p)
    )
    excess, ratio = backend.stop_gradient(excess), backend.stop_gradient(ratio)
    near = xp.abs(excess) < 0.25
    offset = xp.where(near, xp.log1p(xp.where(near, excess, 0.0)), xp.log(ratio))
    plain = xp.where(both, q_rows.log_probs(), 0.0) - xp.where(both, p_rows.log_probs(), 0.0)
    d = with_value(backend, xp.where(both, gap - offset, 0.0), plain)
    d = stop_where(backend, xp.equal(p, 0.0), d)  # its tangent may have overflowed

    small = both & (xp.abs(d) <= 1)
    terms = xp.where(small, p * exp_remainder(xp.where(small, d, 0.0), dtype), q - p * (1.0 + d))
    total = backend.sum(terms)
    forbidden = backend.any(q_rows.dead & ~p_rows.dead)
    nothing = zero_unless_nan(backend, total)
    total = xp.where(p_rows.empty, nothing, xp.where(forbidden, nothing + math.inf, total))
    return stop_at_infinity(backend, total)
