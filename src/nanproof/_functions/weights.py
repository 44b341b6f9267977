"""Entropies of a model's weights, which may be zero or negative."""

import functools
import math
from typing import Literal

from nanproof._calls.arguments import check_choice
from nanproof._calls.repeats import repeatable
from nanproof._calls.rows import over_rows
from nanproof._core.backend import Backend
from nanproof._core.op import Op, op
from nanproof._core.typing import Array, ArrayT, Axis, Input
from nanproof._formulas import closed_forms
from nanproof._formulas.guards import magnitude
from nanproof._formulas.overflow import alarm
from nanproof._functions.entropies import (
    _entropy_from_logits,
    _entropy_in_nats,
    _normalized_entropy,
)


@repeatable
def weight_entropy(
    w: Input[ArrayT],
    axis: Axis = None,
    *,
    mode: Literal["normalized_abs", "abs", "positive", "softmax"] = "normalized_abs",
) -> ArrayT:
    """Compute an entropy of weights. A weight of 0 gets gradient 0, but in ``"softmax"`` mode.

    An infinite weight that has mass is an overflow, and makes the gradient of its row NaN.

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


def _with_alarm(backend: Backend, entropy: Op, sizes: Array) -> Array:
    overflowed = backend.xp.equal(backend.max(backend.stop_gradient(sizes)), math.inf)
    return backend.apply(entropy, sizes) + alarm(backend, overflowed, backend.sum(sizes))


@op(
    "reduction",
    closed_form=functools.partial(closed_forms.normalized_entropy, slope_at_infinity=math.nan),
    plain_form="probabilities.normalized_entropy",
)
def _normalized_abs_entropy(backend: Backend, w: Array) -> Array:
    return _with_alarm(backend, _normalized_entropy, magnitude(backend, w))


@op("reduction")
def _abs_entropy(backend: Backend, w: Array) -> Array:
    return _with_alarm(backend, _entropy_in_nats, magnitude(backend, w))


@op("reduction")
def _positive_entropy(backend: Backend, w: Array) -> Array:
    return _with_alarm(backend, _entropy_in_nats, backend.xp.where(w <= 0, 0.0, w))


@op("reduction", composite=True)
def _softmax_entropy(backend: Backend, w: Array) -> Array:
    return backend.apply(_entropy_from_logits, w, None, None)


_MODES = {
    "normalized_abs": _normalized_abs_entropy,
    "abs": _abs_entropy,
    "positive": _positive_entropy,
    "softmax": _softmax_entropy,
}
WEIGHT_ENTROPY_MODES = tuple(_MODES)
