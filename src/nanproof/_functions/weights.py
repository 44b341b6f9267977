"""Entropies of a model's weights, which may be zero or negative."""

from typing import Literal

from nanproof._calls.arguments import check_choice
from nanproof._calls.dispatch import public
from nanproof._calls.rows import over_rows
from nanproof._core.backend import Backend
from nanproof._core.op import op
from nanproof._core.typing import Array, ArrayT, Axis, Input
from nanproof._formulas import closed_forms
from nanproof._formulas.categorical import Totals
from nanproof._formulas.guards import (
    division_headroom,
    is_zero,
    log_ratio,
    relative_change,
    zero_unless_nan,
)
from nanproof._functions.information import _entropy, _entropy_from_logits


@public
def weight_entropy(
    w: Input[ArrayT],
    axis: Axis = None,
    *,
    mode: Literal["normalized_abs", "abs", "positive", "softmax"] = "normalized_abs",
) -> ArrayT:
    """Compute an entropy of weights. A weight of 0 gets gradient 0, but in ``"softmax"`` mode.

    Parameters
    ----------
    w : array_like
    axis : int, tuple of int or None
        The axes to reduce; None means all.
    mode : {"normalized_abs", "abs", "positive", "softmax"}
        ``"normalized_abs"``: the entropy of ``abs(w) / sum(abs(w))``; bounded, scale-free, 0 for
        all zeros, and ``log(k)`` with k infinite weights. ``"abs"``: ``-sum(xlogx(abs(w)))``;
        unbounded below. ``"positive"``: ``-sum(xlogx(w))`` over ``w > 0``; unbounded below.
        ``"softmax"``: ``entropy_from_logits(w)``.

    Returns
    -------
    array
        Of the shape of `w` less `axis`, and its dtype, or float32 for a half.

    Examples
    --------
    >>> nf.weight_entropy([[3.0, -3.0, 0.0], [0.0, 0.0, 0.0]], -1).round(4)
    array([0.6931, 0.    ])
    """
    check_choice("mode", mode, WEIGHT_ENTROPY_MODES)
    return over_rows(_MODES[mode], {"w": w}, axis, widen=True)


def _magnitude(backend: Backend, w: Array) -> Array:
    return backend.xp.where(w < 0, -w, w)


@op("reduction", closed_form=closed_forms.normalized_entropy, in_graphs=True)
def _normalized_entropy(backend: Backend, w: Array) -> Array:
    xp = backend.xp
    size = _magnitude(backend, w)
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


@op("reduction")
def _abs_entropy(backend: Backend, w: Array) -> Array:
    return backend.apply(_entropy, _magnitude(backend, w), None)


@op("reduction")
def _positive_entropy(backend: Backend, w: Array) -> Array:
    return backend.apply(_entropy, w, (w > 0) | backend.xp.isnan(w))


@op("reduction", composite=True)
def _softmax_entropy(backend: Backend, w: Array) -> Array:
    return backend.apply(_entropy_from_logits, w, None, None)


_MODES = {
    "normalized_abs": _normalized_entropy,
    "abs": _abs_entropy,
    "positive": _positive_entropy,
    "softmax": _softmax_entropy,
}
WEIGHT_ENTROPY_MODES = tuple(_MODES)
