"""Entropies and divergences, in nats."""

import math
from typing import Literal

from nanproof._calls.arguments import Call, check_axes, check_choice, check_flag
from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend
from nanproof._core.op import map_rows
from nanproof._core.series import exp_remainder
from nanproof._core.typing import Array, ArrayLike, Axis
from nanproof._formulas.categorical import Categorical, Totals
from nanproof._formulas.guards import (
    division_headroom,
    growth,
    hold,
    hold_infinite,
    is_zero,
    log_ratio,
    with_value,
    zero_unless_nan,
)
from nanproof._functions.logarithms import x_log_x
from nanproof._functions.softmax import over_logits


@public
def entropy(
    probs: ArrayLike, axis: Axis = -1, *, where: ArrayLike = None, keepdims: bool = False
) -> Array:
    """Compute ``-sum(xlogx(probs))``. A probability of 0 adds nothing and gets gradient 0.

    Parameters
    ----------
    probs : array_like
        Taken as given, not renormalised.
    axis, where, keepdims
        As in `logsumexp`.
    """
    call = Call({"probs": probs}, where=where)
    p = call.floats("probs")
    shape = call.backend.shape(p)
    axes, keep = check_axes(axis, shape), check_flag("keepdims", keepdims)
    return map_rows(call.backend, _entropy, call.working, [p, call.mask(shape)], axes, keep)


@public
def entropy_from_logits(
    logits: ArrayLike,
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    keepdims: bool = False,
) -> Array:
    """Compute the entropy of ``softmax(logits)``. It is never negative, and 0 for an empty row.

    Parameters
    ----------
    logits : array_like
    axis, where, temperature, keepdims
        As in `softmax` and `logsumexp`.
    """
    keep = check_flag("keepdims", keepdims)
    return over_logits(_entropy_from_logits, "logits", logits, axis, where, temperature, keep, True)


@public
def kl_divergence(
    p: ArrayLike, q: ArrayLike, axis: Axis = -1, *, where: ArrayLike = None, keepdims: bool = False
) -> Array:
    """Compute ``sum(p * log(p / q))``: `+inf` if `q` is 0 anywhere that `p` is not.

    Parameters
    ----------
    p, q : array_like
        Probabilities, taken as given. They broadcast against each other.
    axis, where, keepdims
        As in `logsumexp`.
    """
    call = Call({"p": p, "q": q}, where=where)
    pair = call.pair("p", "q")
    shape = call.backend.shape(pair[0])
    axes, keep = check_axes(axis, shape), check_flag("keepdims", keepdims)
    arrays = [*pair, call.mask(shape)]
    return map_rows(call.backend, _kl_divergence, call.working, arrays, axes, keep)


@public
def kl_divergence_from_logits(
    p_logits: ArrayLike,
    q_logits: ArrayLike,
    axis: Axis = -1,
    *,
    where: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    keepdims: bool = False,
) -> Array:
    """Compute ``KL(softmax(p_logits) || softmax(q_logits))``.

    It is never negative, is exactly 0 for equal rows, and stays accurate for close ones.

    Parameters
    ----------
    p_logits, q_logits : array_like
        They broadcast against each other.
    axis, where, temperature, keepdims
        As in `softmax` and `logsumexp`; they apply to both.
    """
    call = Call({"p_logits": p_logits, "q_logits": q_logits}, where=where, temperature=temperature)
    pair = call.pair("p_logits", "q_logits")
    shape = call.backend.shape(pair[0])
    axes, keep = check_axes(axis, shape), check_flag("keepdims", keepdims)
    arrays = [*pair, call.mask(shape), call.temperature(shape, axes)]
    return map_rows(call.backend, _kl_divergence_from_logits, call.working, arrays, axes, keep)


@public
def weight_entropy(
    w: ArrayLike,
    axis: Axis = None,
    *,
    mode: Literal["normalized_abs", "abs", "positive", "softmax"] = "normalized_abs",
) -> Array:
    """Compute an entropy of weights, which may be zero or negative.

    Parameters
    ----------
    w : array_like
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    mode : {"normalized_abs", "abs", "positive", "softmax"}
        ``"normalized_abs"``: the entropy of ``abs(w) / sum(abs(w))``; bounded, scale-free, and 0
        for all zeros. ``"abs"``: ``-sum(xlogx(abs(w)))``; unbounded below. ``"positive"``:
        ``-sum(xlogx(w))`` over ``w > 0``; unbounded below. ``"softmax"``:
        ``entropy_from_logits(w)``.
    """
    check_choice("mode", mode, WEIGHT_ENTROPY_MODES)
    if mode == "softmax":
        return over_logits(_entropy_from_logits, "w", w, axis, None, 1.0, False, True)
    call = Call({"w": w})
    weights = call.floats("w")
    axes = check_axes(axis, call.backend.shape(weights))
    return map_rows(call.backend, _WEIGHT_ENTROPIES[mode], call.working, [weights], axes, False)


def _entropy(b: Backend, probs: Array, mask: Array | None) -> Array:
    p = probs if mask is None else b.xp.where(mask, probs, 0.0)
    return hold_infinite(b, 0.0 - b.sum(x_log_x(b, p)))


def _entropy_from_logits(
    b: Backend, logits: Array, mask: Array | None, temperature: Array | None
) -> Array:
    return Categorical(b, logits, mask, temperature).entropy()


def _kl_divergence(b: Backend, p: Array, q: Array, mask: Array | None) -> Array:
    xp = b.xp
    if mask is not None:
        p, q = xp.where(mask, p, 0.0), xp.where(mask, q, 0.0)
    invalid = ~((p >= 0) & (q >= 0)) | (xp.isinf(p) & xp.isinf(q))
    absent, forbidden = is_zero(b, p), is_zero(b, q) | xp.isinf(p)
    fixed = invalid | absent | forbidden | xp.isinf(q)
    terms = xp.where(fixed, 0.0, p) * log_ratio(b, xp.where(fixed, 1.0, p), xp.where(fixed, 1.0, q))
    terms = xp.where(forbidden, math.inf, xp.where(xp.isinf(q), -math.inf, terms))
    return hold_infinite(b, b.sum(xp.where(invalid, math.nan, xp.where(absent, 0.0, terms))))


def _kl_divergence_from_logits(
    b: Backend, p_logits: Array, q_logits: Array, mask: Array | None, temperature: Array | None
) -> Array:
    """With `d = log(q / p)`, the sum of `p * (exp(d) - 1 - d)`, whose terms cannot cancel."""
    xp, dtype = b.xp, b.dtype_of(p_logits)
    p_rows = Categorical(b, p_logits, mask, temperature)
    q_rows = Categorical(b, q_logits, mask, temperature)
    p, q, both = p_rows.probs(), q_rows.probs(), ~(p_rows.dead | q_rows.dead)

    # Subtracting the log-probabilities would lose the digits in which close rows differ.
    gap = b.constant(q_rows.shifted - p_rows.shifted)
    small = both & (xp.abs(gap) <= 1)
    small_gap = xp.where(small, gap, 0.0)
    ratio = q_rows.totals.total / p_rows.totals.total
    excess = b.sum(
        xp.where(small, p * (small_gap + exp_remainder(small_gap, dtype)), q * ratio - p)
    )
    excess, ratio = b.constant(excess), b.constant(ratio)
    near = xp.abs(excess) < 0.25
    offset = xp.where(near, xp.log1p(xp.where(near, excess, 0.0)), xp.log(ratio))
    plain = xp.where(both, q_rows.log_probs(), 0.0) - xp.where(both, p_rows.log_probs(), 0.0)
    d = with_value(b, xp.where(both, gap - offset, 0.0), plain)
    d = hold(b, xp.equal(p, 0.0), d)  # its tangent may have overflowed

    small = both & (xp.abs(d) <= 1)
    terms = xp.where(small, p * exp_remainder(xp.where(small, d, 0.0), dtype), q - p * (1.0 + d))
    total = b.sum(terms)
    forbidden = xp.any(q_rows.dead & ~p_rows.dead, axis=-1, keepdims=True)
    nothing = zero_unless_nan(b, total)
    total = xp.where(p_rows.empty, nothing, xp.where(forbidden, nothing + math.inf, total))
    return hold_infinite(b, total)


def _magnitude(b: Backend, w: Array) -> Array:
    return b.xp.where(w < 0, -w, w)


def _abs_entropy(b: Backend, w: Array) -> Array:
    return _entropy(b, _magnitude(b, w), None)


def _positive_entropy(b: Backend, w: Array) -> Array:
    return _entropy(b, w, (w > 0) | b.xp.isnan(w))


def _normalized_entropy(b: Backend, w: Array) -> Array:
    xp = b.xp
    size = _magnitude(b, w)
    infinite = xp.isinf(size)
    shared = xp.where(infinite, 1.0, zero_unless_nan(b, size))
    size = xp.where(xp.any(infinite, axis=-1, keepdims=True), shared, size)
    size = size * division_headroom(b, b.max(b.constant(size)))

    is_top = b.one_at(b.argmax(b.constant(size)), size)
    top = b.sum(xp.where(is_top, size, 0.0))
    top = xp.where(is_zero(b, top), 1.0, top)
    peak, skipped = b.constant(top), is_top | is_zero(b, size)
    weights = b.divide(xp.where(skipped, 0.0, size), peak)
    logs = log_ratio(b, xp.where(skipped, peak, size), peak)
    return Totals(b, b.sum(weights), xp.log1p(growth(b, top))).entropy(b.sum(weights * logs))


_WEIGHT_ENTROPIES = {
    "normalized_abs": _normalized_entropy,
    "abs": _abs_entropy,
    "positive": _positive_entropy,
}
WEIGHT_ENTROPY_MODES = (*_WEIGHT_ENTROPIES, "softmax")
