"""Scaled dot-product attention."""

import math
from typing import Any, Literal, TypeAlias, overload

from nanproof._calls import late_shapes
from nanproof._calls.arguments import (
    Arguments,
    broadcast_shape,
    check_broadcasts_to,
    check_choice,
    check_flag,
    check_number,
    is_number,
    same_size,
)
from nanproof._calls.dispatch import public
from nanproof._calls.rows import over_rows
from nanproof._calls.seeds import seed_key
from nanproof._core.backend import Backend
from nanproof._core.op import Task, op
from nanproof._core.typing import Array, ArrayLike, ArrayT, MixedInput, Shape, Tensor
from nanproof._formulas.guards import stop_at_infinity, zero_unless_nan
from nanproof._formulas.overflow import nan_where
from nanproof._formulas.stream import dropout_numbers, kept_by_dropout
from nanproof._formulas.visibility import visible_keys, with_query_heads, without_unseen
from nanproof._functions.softmax import _strict_softmax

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
    dropout: float = ...,
    seed: ArrayLike = ...,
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
    dropout: float = ...,
    seed: ArrayLike = ...,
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
    dropout: float = ...,
    seed: ArrayLike = ...,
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
    dropout: float = 0.0,
    seed: ArrayLike = None,
    return_weights: bool = False,
) -> Tensor:
    """Compute ``softmax(scale * query @ key.T + bias) @ value``.

    A query with no key gives zeros. A key that no query may see is excluded, with its value, so
    padding may hold anything. A score of `+inf` or an infinite query is an overflow, and gives NaN.

    Parameters
    ----------
    query : array_like, shape (..., queries, features)
    key : array_like, shape (..., keys, features)
    value : array_like, shape (..., keys, value_features)
        The leading axes broadcast; heads come before length. `key` and `value` may have fewer heads
        than `query`, by a whole factor, and consecutive query heads then share one.
    where : array_like of bool, optional
        Broadcasts to (..., queries, keys); true where the query may see the key.
    bias : array_like, optional
        Broadcasts likewise, and is added to the scores. `-inf` excludes, as `where` does.
    scale : number or 0-d array, optional
        Defaults to ``1 / sqrt(features)``.
    causal : bool, "lower_right" or "upper_left"
        Hide later keys. True needs equal lengths. Otherwise say which corner the diagonal
        meets: ``"lower_right"`` if earlier keys are cached.
    dropout : float
        In [0, 1]. Each weight becomes 0 with this probability, and the others are divided by
        ``1 - dropout``.
    seed : int, 0-d integer array, key or generator, optional
        For `dropout`, as in `sample`. An integer drops the same weights on every backend.
    return_weights : bool
        Return the pair (output, weights), with the weights after dropout.

    Returns
    -------
    output : array, shape (..., queries, value_features)
    weights : array, shape (..., queries, keys)
        With `return_weights` only. Both have the widest dtype of `query`, `key` and `value`.

    References
    ----------
    Vaswani and others, "Attention is all you need", 2017. Ainslie and others, "GQA: training
    generalized multi-query transformer models from multi-head checkpoints", 2023.

    Examples
    --------
    >>> query, key, value = np.ones((2, 1)), [[1.0], [np.nan]], [[7.0], [np.nan]]
    >>> nf.attention(query, key, value, where=[[True, False], [False, False]])
    array([[7.],
           [0.]])
    """
    given = Arguments(
        {"query": query, "key": key, "value": value}, where=where, bias=bias, scale=scale, seed=seed
    )
    backend = given.backend
    is_square = not isinstance(causal, str) and check_flag("causal", causal)
    q = given.checked_when_run(given.floats("query"), late_shapes.of_attention, is_square)
    k, v = given.floats("key"), given.floats("value")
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
    rate = check_number("dropout", dropout, 0, 1)
    options = (_diagonal(causal, shape), check_flag("return_weights", return_weights))
    arrays = [q, k, v, given.mask(shape), offsets, factor]
    arrays += (
        [*seed_key(given, seed, q), *dropout_numbers(backend, rate, q)] if rate else [None] * 4
    )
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
    leading = {f"{name}.shape[:-2]": _leading(name, shape, q) for name, shape in named.items()}
    return (*(broadcast_shape(leading) or ()), q[-2], k[-2])


def _leading(name: str, shape: Shape, query: Shape) -> Shape:
    """The leading axes, once each head is repeated for its group of the query's."""
    if min(len(shape), len(query)) < 3 or query[-3] == 1 or shape[-3] in (0, 1):
        return shape[:-2]
    heads, wanted = shape[-3], query[-3]
    if heads is not None and wanted is not None and (wanted < heads or wanted % heads):
        raise ValueError(
            f"`query` has shape {query} and `{name}` {shape}; their third-last sizes, the heads, "
            f"must broadcast, or the query's must be a multiple of the {name}'s."
        )
    return (*shape[:-3], wanted)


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
    *settings: Any,
) -> Array | tuple[Array, Array]:
    xp, (*dropout, diagonal, return_weights) = backend.xp, settings
    key_0, key_1, least_kept, kept_scale = dropout
    k, v = with_query_heads(backend, k, q), with_query_heads(backend, v, q)
    visible = visible_keys(backend, q, k, mask, bias, diagonal)
    if visible is not None:
        q, k, v = without_unseen(backend, q, k, v, visible)

    # All the scores of an infinite query may be `-inf`, and would pass for masked.
    q = nan_where(backend, xp.isinf(q), q)
    if scale is None:
        scale = 1.0 / xp.sqrt(backend.sum(xp.ones_like(q)))
    scores = backend.matmul(q * scale, xp.matrix_transpose(k))
    if bias is not None:
        scores = scores + bias
    if visible is not None:
        scores, visible = backend.broadcast_pair(scores, visible)
    weights = over_rows(_strict_softmax, {"x": scores}, -1, where=visible, temperature=1.0)
    if least_kept is not None:
        kept = kept_by_dropout(backend, (key_0, key_1), least_kept, weights)
        weights = xp.where(kept, weights * kept_scale, zero_unless_nan(backend, weights))
    output = stop_at_infinity(backend, backend.matmul(weights, v))
    return (output, weights) if return_weights else output
