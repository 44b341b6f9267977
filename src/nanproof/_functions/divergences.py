"""Divergences between distributions, accurate when they are close."""

import math

from nanproof._calls import late_shapes
from nanproof._calls.arguments import Arguments, check_flag, check_number
from nanproof._calls.repeats import repeatable
from nanproof._calls.rows import over_rows
from nanproof._core.backend import Backend
from nanproof._core.op import Task, op
from nanproof._core.series import exp_remainder
from nanproof._core.typing import Array, ArrayLike, ArrayT, Axis, MixedInput
from nanproof._formulas import closed_forms
from nanproof._formulas.comparison import of_counts, of_logits
from nanproof._formulas.guards import is_zero, log_ratio, masked, stop_at_infinity
from nanproof._functions.entropies import in_units, unit_of


@repeatable
def kl_divergence(
    p: MixedInput[ArrayT],
    q: MixedInput[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    normalize: bool = False,
    base: float | None = None,
    keepdims: bool = False,
) -> ArrayT:
    """Compute ``sum(p * log(p / q))`` along `axis`.

    An entry where `p` is 0 adds nothing and gets gradient 0. The result is `+inf` if `q` is 0
    anywhere that `p` is not, and NaN if either has a negative entry.

    Parameters
    ----------
    p, q : array_like
        Probabilities, taken as given unless `normalize` is true. They broadcast together.
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    normalize : bool
        Divide each row by its sum first, as `scipy.stats.entropy` does, so that it may hold counts.
        The result is then 0 if `p` is all zeros, and infinite counts share the mass.
    base : number, optional
        The base of the logarithm: 2 gives bits. By default the result is in nats.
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
    return over_rows(
        _kl_divergence_of_counts if check_flag("normalize", normalize) else _kl_divergence,
        {"p": p, "q": q},
        axis,
        keepdims=check_flag("keepdims", keepdims),
        widen=True,
        numbers=[unit_of(base)],
        where=where,
    )


@op("reduction")
def _kl_divergence_of_counts(
    backend: Backend, p: Array, q: Array, mask: Array | None, unit: Array | None
) -> Array:
    rows = of_counts(backend, masked(backend, p, mask), masked(backend, q, mask))
    return in_units(backend, rows.kullback_leibler(), unit)


@op("reduction", plain_form="probabilities.kl_divergence")
def _kl_divergence(
    backend: Backend, p: Array, q: Array, mask: Array | None, unit: Array | None
) -> Array:
    xp, p, q = backend.xp, masked(backend, p, mask), masked(backend, q, mask)
    invalid = ~((p >= 0) & (q >= 0)) | (xp.isinf(p) & xp.isinf(q))
    absent, forbidden = is_zero(backend, p), is_zero(backend, q) | xp.isinf(p)
    fixed = invalid | absent | forbidden | xp.isinf(q)
    terms = xp.where(fixed, 0.0, p) * log_ratio(
        backend, xp.where(fixed, 1.0, p), xp.where(fixed, 1.0, q)
    )
    terms = xp.where(forbidden, math.inf, xp.where(xp.isinf(q), -math.inf, terms))
    nats = backend.sum(xp.where(invalid, math.nan, xp.where(absent, 0.0, terms)))
    return in_units(backend, stop_at_infinity(backend, nats), unit)


@repeatable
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
    A logit of `+inf` is an overflow, and makes its row NaN.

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


@op(
    "reduction",
    closed_form=closed_forms.kl_divergence_from_logits,
    plain_form="logits.kl_divergence_from_logits",
)
def _kl_divergence_from_logits(
    backend: Backend,
    p_logits: Array,
    q_logits: Array,
    mask: Array | None,
    temperature: Array | None,
) -> Array:
    rows, overflow = of_logits(backend, p_logits, q_logits, mask, temperature)
    return rows.kullback_leibler() + overflow


@repeatable
def js_divergence_from_logits(
    p_logits: MixedInput[ArrayT],
    q_logits: MixedInput[ArrayT],
    axis: Axis = -1,
    *,
    beta: float = 0.5,
    where: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    keepdims: bool = False,
) -> ArrayT:
    """Compute ``beta * KL(p, m) + (1 - beta) * KL(q, m)`` of two softmaxes, along `axis`.

    This is the Jensen-Shannon divergence, with ``m = beta * p + (1 - beta) * q``. It is finite and
    never negative, is exactly 0 for equal rows, and stays accurate for close ones. It is 0 if
    either row has nothing above `-inf`. A logit of `+inf` is an overflow, and makes its row NaN.

    Parameters
    ----------
    p_logits, q_logits : array_like
        They broadcast against each other. `where` and `temperature` apply to both.
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    beta : number
        The share of `p` in the mixture, strictly between 0 and 1.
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

    References
    ----------
    Lin, "Divergence measures based on the Shannon entropy", IEEE Transactions on Information
    Theory 37, 1991.

    Examples
    --------
    >>> print(nf.js_divergence_from_logits([0.0, 1.0, -np.inf], [-np.inf, -np.inf, 0.0]).round(4))
    0.6931
    """
    share = check_number("beta", beta, 0, 1)
    if share == 0 or share == 1:
        raise ValueError(
            f"`beta` must be strictly between 0 and 1, got {beta}; at either end the divergence "
            "is 0, so use kl_divergence_from_logits there."
        )
    return over_rows(
        _js_divergence_from_logits,
        {"p_logits": p_logits, "q_logits": q_logits},
        axis,
        keepdims=check_flag("keepdims", keepdims),
        widen=True,
        numbers=[share, 1 - share],
        where=where,
        temperature=temperature,
    )


@op("reduction", closed_form=closed_forms.js_divergence_from_logits)
def _js_divergence_from_logits(
    backend: Backend,
    p_logits: Array,
    q_logits: Array,
    mask: Array | None,
    temperature: Array | None,
    p_share: Array,
    q_share: Array,
) -> Array:
    rows, overflow = of_logits(backend, p_logits, q_logits, mask, temperature)
    return rows.jensen_shannon(p_share, q_share) + overflow


@repeatable
def kl_estimate(
    log_p: MixedInput[ArrayT], log_q: MixedInput[ArrayT], *, where: ArrayLike = None
) -> ArrayT:
    """Compute ``exp(d) - 1 - d``, with ``d = log_q - log_p``, entry by entry.

    Its mean over draws from `p` estimates ``KL(p, q)``. It is never negative, and stays accurate
    when the two are close. It is 0 where both are `-inf`, and `+inf` where one is, with gradient 0.

    Parameters
    ----------
    log_p, log_q : array_like
        The log-probabilities of the same draws. They broadcast against each other.
    where : array_like of bool, optional
        Broadcasts to them. An entry where it is false gives 0, and may hold anything.

    Returns
    -------
    array
        Of the shape that they broadcast to, and their wider dtype, or float32 for halves.

    References
    ----------
    Schulman, "Approximating KL divergence", 2020: the estimator k3.

    Examples
    --------
    >>> nf.kl_estimate([0.0, np.nan], [-1e-10, -np.inf], where=[True, False])
    array([5.e-21, 0.e+00])
    """
    given = Arguments({"log_p": log_p, "log_q": log_q}, where=where)
    backend, (first, second) = given.backend, given.broadcast("log_p", "log_q")
    first = given.checked_when_run(first, late_shapes.of_rows, ())
    arrays = [first, second, given.mask(backend.shape(first))]
    result: ArrayT = backend.finish(backend.run(Task(_kl_estimate, given.working), arrays))
    return result


@op("elementwise", plain_form="elementwise.kl_estimate")
def _kl_estimate(backend: Backend, log_p: Array, log_q: Array, mask: Array | None) -> Array:
    xp = backend.xp
    possible = ~(xp.equal(log_p, -math.inf) & xp.equal(log_q, -math.inf))
    d = xp.where(possible if mask is None else possible & mask, log_q - log_p, 0.0)
    infinite = xp.isinf(d) | xp.isinf(xp.exp(backend.stop_gradient(d)))
    small, d = xp.abs(d) <= 1, xp.where(infinite, 0.0, d)
    series = exp_remainder(xp.where(small, d, 0.0), backend.dtype_of(d))
    return xp.where(infinite, math.inf, xp.where(small, series, xp.exp(d) - 1.0 - d))
