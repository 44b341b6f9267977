"""Entropies of probabilities, counts and logits."""

import math

from nanproof._calls.arguments import check_flag, check_number
from nanproof._calls.repeats import repeatable
from nanproof._calls.rows import over_rows
from nanproof._core.backend import Backend
from nanproof._core.dtypes import LARGEST
from nanproof._core.op import op
from nanproof._core.typing import Array, ArrayLike, ArrayT, Axis, Input
from nanproof._formulas import closed_forms, lean_forms
from nanproof._formulas.categorical import Categorical, Totals
from nanproof._formulas.guards import (
    division_headroom,
    is_zero,
    log_ratio,
    magnitude,
    masked,
    product,
    relative_change,
    stop_at_infinity,
    zero_unless_nan,
)
from nanproof._functions.logarithms import _xlogx


@repeatable
def entropy(
    probs: Input[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    normalize: bool = False,
    base: float | None = None,
    keepdims: bool = False,
) -> ArrayT:
    """Compute ``-sum(probs * log(probs))`` along `axis`.

    A probability of 0 adds nothing and gets gradient 0. A negative one makes its row NaN.

    Parameters
    ----------
    probs : array_like
        Taken as given, unless `normalize` is true.
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    where : array_like of bool, optional
        Broadcasts to the input. An entry where it is false is excluded, and may hold anything.
    normalize : bool
        Divide each row by its sum first, as `scipy.stats.entropy` does, so that it may hold counts.
        A row of zeros then gives 0, and infinite counts share the mass.
    base : number, optional
        The base of the logarithm: 2 gives bits. By default the result is in nats.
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
    >>> print(nf.entropy([30, 10, 10, 10], normalize=True, base=2).round(4))
    1.7925
    """
    return over_rows(
        _entropy_of_counts if check_flag("normalize", normalize) else _entropy,
        {"probs": probs},
        axis,
        keepdims=check_flag("keepdims", keepdims),
        widen=True,
        numbers=[unit_of(base)],
        where=where,
    )


def unit_of(base: float | None) -> float | None:
    """What turns nats into the units of `base`."""
    if base is None:
        return None
    if check_number("base", base, 0, LARGEST["float64"]) in (0, 1):
        raise ValueError(f"`base` must be positive and not 1, got {base}.")
    return 1 / (math.log2(base) * math.log(2))  # torch.compile would fix the argument of `log`


def in_units(backend: Backend, nats: Array, unit: Array | None) -> Array:
    return nats if unit is None else product(backend, nats, unit)


@op("reduction")
def _entropy(backend: Backend, probs: Array, mask: Array | None, unit: Array | None) -> Array:
    return in_units(backend, backend.apply(_entropy_in_nats, masked(backend, probs, mask)), unit)


@op("reduction")
def _entropy_in_nats(backend: Backend, probs: Array) -> Array:
    return stop_at_infinity(backend, 0.0 - backend.sum(backend.apply(_xlogx, probs)))


@op("reduction")
def _entropy_of_counts(
    backend: Backend, counts: Array, mask: Array | None, unit: Array | None
) -> Array:
    counts = masked(backend, counts, mask)
    nats = backend.apply(_normalized_entropy, backend.xp.where(counts < 0, math.nan, counts))
    return in_units(backend, nats, unit)


@op(
    "reduction",
    closed_form=closed_forms.normalized_entropy,
    plain_form="probabilities.normalized_entropy",
)
def _normalized_entropy(backend: Backend, w: Array) -> Array:
    xp = backend.xp
    size = magnitude(backend, w)
    infinite = xp.isinf(size)
    shared = xp.where(infinite, 1.0, zero_unless_nan(backend, size))
    size = xp.where(backend.any(infinite), shared, size)
    size = size * division_headroom(backend, backend.max(backend.stop_gradient(size)))

    is_top = backend.one_at(backend.argmax(backend.stop_gradient(size)), size)
    top = backend.sum(xp.where(is_top, size, 0.0))
    top = xp.where(is_zero(backend, top), 1.0, top)
    peak, skipped = backend.stop_gradient(top), is_top | is_zero(backend, size)
    weights = backend.divide(xp.where(skipped, 0.0, size), peak)
    logs = log_ratio(backend, xp.where(skipped, peak, size), peak)
    return Totals(backend, backend.sum(weights), xp.log1p(relative_change(backend, top))).entropy(
        backend.sum(weights * logs)
    )


@repeatable
def entropy_from_logits(
    logits: Input[ArrayT],
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    keepdims: bool = False,
) -> ArrayT:
    """Compute ``entropy(softmax(logits / temperature))`` along `axis`.

    It is never negative. A row with nothing above `-inf` gives 0, with gradient 0. One with k
    entries that are `+inf` gives ``log(k)``, with a NaN gradient.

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
    lean_form=lean_forms.Entropy,
    plain_form="logits.entropy_from_logits",
)
def _entropy_from_logits(
    backend: Backend, logits: Array, mask: Array | None, temperature: Array | None
) -> Array:
    rows = Categorical(backend, logits, mask, temperature)
    return rows.entropy() + rows.alarm()
