"""Scaled dot-product attention."""

import math
from typing import Literal, TypeAlias, overload

from nanproof._calls.arguments import (
    Arguments,
    broadcast_shape,
    check_broadcasts_to,
    check_choice,
    check_flag,
    is_number,
    same_size,
)
from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend
from nanproof._core.op import Task, op
from nanproof._core.typing import Array, ArrayLike, ArrayT, MixedInput, Shape
from nanproof._formulas.guards import stop_at_infinity, zero_unless_nan
from nanproof._formulas.visibility import visible_keys, without_unseen
from nanproof._functions.softmax import softmax

Causal: TypeAlias = bool | Literal["lower_right", "upper_left"]


@overload
def attention(
    query: MixedInput[ArrayT],
    key: MixedInput[ArrayT],
    value: MixedInput[ArrayT],
    *,
    where: ArrayLike = ...,
    bias: ArrayLike = ...,
    scale: ArrayLike = ...,
    causal: Causal = ...,
    return_weights: Literal[False] = ...,
) -> ArrayT: ...
@overload
def attention(
    query: MixedInput[ArrayT],
    key: MixedInput[ArrayT],
    value: MixedInput[ArrayT],
    *,
    where: ArrayLike = ...,
    bias: ArrayLike = ...,
    scale: ArrayLike = ...,
    causal: Causal = ...,
    return_weights: Literal[True],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention(
    query: MixedInput[ArrayT],
    key: MixedInput[ArrayT],
    value: MixedInput[ArrayT],
    *,
    where: ArrayLike = ...,
    bias: ArrayLike = ...,
    scale: ArrayLike = ...,
    causal: Causal = ...,
    return_weights: bool,
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
@public
def attention(
    query: MixedInput[ArrayT],
    key: MixedInput[ArrayT],
    value: MixedInput[ArrayT],
    *,
    where: ArrayLike = None,
    bias: ArrayLike = None,
    scale: ArrayLike = None,
    causal: Causal = False,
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

    Returns
    -------
    output : array, shape (..., queries, value_features)
    weights : array, shape (..., queries, keys)
        With `return_weights` only. Both have the widest dtype of `query`, `key` and `value`.

    References
    ----------
    Vaswani and others, "Attention is all you need", 2017.

    Examples
    --------
    >>> query, key, value = np.ones((2, 1)), [[1.0], [np.nan]], [[7.0], [np.nan]]
    >>> nf.attention(query, key, value, where=[[True, False], [False, False]])
    array([[7.],
           [0.]])
    """
    given = Arguments(
        {"query": query, "key": key, "value": value}, where=where, bias=bias, scale=scale
    )
    backend = given.backend
    q, k, v = given.floats("query"), given.floats("key"), given.floats("value")
    shape = _scores_shape(backend.shape(q), backend.shape(k), backend.shape(v))
    offsets = given.optional_floats("bias")
    factor = None if scale is None else given.number_or_floats("scale")
    if offsets is not None:
        if given.form("bias")[1] == "bool":
            raise TypeError("`bias` has dtype bool, but it is added; pass a mask as `where`.")
        check_broadcasts_to("bias", backend.shape(offsets), shape)
    if factor is not None and given.shape(factor):
        raise ValueError(f"`scale` has shape {given.shape(factor)}; it must be a scalar.")
    if is_number(scale) and not -math.inf < scale < math.inf:
        raise ValueError(f"`scale` must be finite, got {scale}.")
    options = (_diagonal(causal, shape), check_flag("return_weights", return_weights))
    arrays = [q, k, v, given.mask(shape), offsets, factor]
    return backend.run(Task(_attention, given.dtype, options=options), arrays)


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


@op("other", native=lambda backend: backend.fused_attention)
def _attention(
    backend: Backend,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    scale: Array | None,
    diagonal: str | None,
    return_weights: bool,
) -> Array:
    xp = backend.xp
    visible = visible_keys(backend, q, k, mask, bias, diagonal)
    if visible is not None:
        q, k, v = without_unseen(backend, q, k, v, visible)

    # An infinite query is the limit of its direction, which is a temperature of 0.
    infinite = xp.isinf(q)
    sharp = backend.any(infinite)
    direction = xp.where(
        infinite, backend.sign(backend.stop_gradient(q)), zero_unless_nan(backend, q)
    )
    q = xp.where(sharp, direction, q)
    if scale is None:
        scale = 1.0 / xp.sqrt(backend.sum(xp.ones_like(q)))
    scores = backend.matmul(q * scale, xp.matrix_transpose(k))
    if bias is not None:
        scores = scores + xp.where(sharp & xp.isfinite(bias), 0.0, bias)
    if visible is not None:
        scores, visible = backend.broadcast_pair(scores, visible)
    temperature = backend.cast(~sharp, backend.dtype_of(q))
    temperature = backend.with_leading_axes(temperature, len(backend.shape(scores) or ()))
    weights = softmax(scores, where=visible, temperature=temperature)
    output = stop_at_infinity(backend, backend.matmul(weights, v))
    return (output, weights) if return_weights else output
