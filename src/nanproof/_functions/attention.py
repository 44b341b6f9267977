"""Scaled dot-product attention."""

import math
from typing import Literal

from nanproof._calls.arguments import (
    Call,
    broadcast_shape,
    check_broadcasts_to,
    check_choice,
    check_flag,
    is_number,
    same_size,
)
from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend
from nanproof._core.op import Task, with_rank
from nanproof._core.typing import Array, ArrayLike, Shape
from nanproof._formulas.guards import hold_infinite, zero_unless_nan
from nanproof._functions.softmax import softmax


@public
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    where: ArrayLike = None,
    bias: ArrayLike = None,
    scale: ArrayLike = None,
    causal: bool | Literal["lower_right", "upper_left"] = False,
    return_weights: bool = False,
) -> Array:
    """Compute ``softmax(scale * query @ key.T + bias) @ value``.

    A query with no key gives zeros. A key that no query may see is excluded, with its value, so
    padding may hold anything. A query with infinite entries attends to its best keys alone.

    Parameters
    ----------
    query : array_like, shape (..., queries, features)
    key : array_like, shape (..., keys, features)
    value : array_like, shape (..., keys, value_features)
        The leading axes broadcast; heads come before length.
    where : array_like of bool, optional
        Broadcasts to (..., queries, keys); true where the query may see the key.
    bias : array_like, optional
        Broadcasts likewise, and is added to the scores. `-inf` excludes, as `where` does.
    scale : number or 0-d array, optional
        Defaults to ``1 / sqrt(features)``.
    causal : bool, "lower_right" or "upper_left"
        Hide later keys. True needs equal lengths. Otherwise say which corner the diagonal
        meets: ``"lower_right"`` if earlier keys are cached.
    return_weights : bool
        Return the pair (output, weights).
    """
    call = Call({"query": query, "key": key, "value": value}, where=where, bias=bias, scale=scale)
    b = call.backend
    q, k, v = call.floats("query"), call.floats("key"), call.floats("value")
    shape = _scores_shape(b.shape(q), b.shape(k), b.shape(v))
    offsets, factor = call.optional_floats("bias"), call.optional_floats("scale")
    if offsets is not None:
        if b.dtype_of(call.array("bias")) == "bool":
            raise TypeError("`bias` has dtype bool, but it is added; pass a mask as `where`.")
        check_broadcasts_to("bias", b.shape(offsets), shape)
    if factor is not None and b.shape(factor):
        raise ValueError(f"`scale` has shape {b.shape(factor)}; it must be a scalar.")
    if is_number(scale) and not -math.inf < scale < math.inf:
        raise ValueError(f"`scale` must be finite, got {scale}.")
    options = (_diagonal(causal, shape), check_flag("return_weights", return_weights))
    arrays = [q, k, v, call.mask(shape), offsets, factor]
    return b.run(Task(_attention, call.dtype, options=options), arrays)


def _scores_shape(q: Shape | None, k: Shape | None, v: Shape | None) -> Shape | None:
    if q is None or k is None or v is None:
        return None
    named = {"query": q, "key": k, "value": v}
    for name, shape in named.items():
        if len(shape) < 2:
            raise ValueError(f"`{name}` has shape {shape}; it needs (..., length, features).")
    if not same_size(q[-1], k[-1]):
        raise ValueError(
            f"`query` has shape {q} and `key` {k}; their last sizes, the features, must match."
        )
    if not same_size(k[-2], v[-2]):
        raise ValueError(
            f"`key` has shape {k} and `value` {v}; their second-last sizes, the lengths, "
            "must match."
        )
    batch = broadcast_shape({f"{name}.shape[:-2]": shape[:-2] for name, shape in named.items()})
    return (*(batch or ()), q[-2], k[-2])


def _diagonal(causal: object, shape: Shape | None) -> str | None:
    if isinstance(causal, str):
        check_choice("causal", causal, ("lower_right", "upper_left"))
        return causal
    if not check_flag("causal", causal):
        return None
    if shape is not None and not same_size(shape[-2], shape[-1]):
        raise ValueError(
            f"`causal` is True, but there are {shape[-2]} queries and {shape[-1]} keys. Pass "
            'causal="lower_right" if earlier keys are cached, or causal="upper_left".'
        )
    return "upper_left"


def _visible(
    b: Backend, q: Array, k: Array, mask: Array | None, bias: Array | None, diagonal: str | None
) -> Array | None:
    """True where a query may see a key; None if all may."""
    xp = b.xp
    parts = [] if mask is None else [mask]
    if bias is not None:
        parts.append(xp.not_equal(bias, -math.inf))
    if diagonal is not None:
        queries, keys = b.length(xp.matrix_transpose(q)), b.length(xp.matrix_transpose(k))
        if diagonal == "upper_left":
            parts.append(b.arange(keys, k) <= b.arange(queries, q)[:, None])
        else:
            # Distances from the end, so that no size needs to be known or cast.
            parts.append(xp.flip(b.arange(keys, k)) >= xp.flip(b.arange(queries, q))[:, None])
    visible = None
    for part in parts:
        visible = part if visible is None else visible & part
    return None if visible is None else with_rank(b, visible, 2)


def _attention(
    b: Backend,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    scale: Array | None,
    diagonal: str | None,
    return_weights: bool,
) -> Array:
    xp = b.xp
    visible = _visible(b, q, k, mask, bias, diagonal)
    if visible is not None:
        # A weight of 0 does not hide a NaN from a matrix product.
        seen = xp.any(visible, axis=-2)[..., None]
        k, v = xp.where(seen, k, 0.0), xp.where(seen, v, 0.0)
        q = xp.where(xp.any(visible, axis=-1, keepdims=True), q, 0.0)

    # An infinite query is the limit of its direction, which is a temperature of 0.
    infinite = xp.isinf(q)
    sharp = xp.any(infinite, axis=-1, keepdims=True)
    q = xp.where(sharp, xp.where(infinite, b.sign(b.constant(q)), zero_unless_nan(b, q)), q)
    if scale is None:
        scale = 1.0 / xp.sqrt(b.sum(xp.ones_like(q)))
    only_causal = mask is None and bias is None and diagonal == "upper_left"
    task = Task(_attend, b.dtype_of(q), options=(only_causal, return_weights))
    return b.run(task, [q * scale, k, v, sharp, visible, bias])


def _attend(
    b: Backend,
    q: Array,
    k: Array,
    v: Array,
    sharp: Array,
    visible: Array | None,
    bias: Array | None,
    only_causal: bool,  # lets a fused route skip the hidden half
    return_weights: bool,
) -> Array:
    xp = b.xp
    scores = b.matmul(q, xp.matrix_transpose(k))
    if bias is not None:
        scores = scores + xp.where(sharp & xp.isfinite(bias), 0.0, bias)
    if visible is not None:
        scores, visible = b.broadcast_pair(scores, visible)
    temperature = with_rank(b, b.cast(~sharp, b.dtype_of(q)), len(b.shape(scores) or ()))
    weights = softmax(scores, where=visible, temperature=temperature)
    output = hold_infinite(b, b.matmul(weights, v))
    return (output, weights) if return_weights else output
