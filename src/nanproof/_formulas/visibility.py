"""Which keys a query may see, for the attention formula and its fused route alike."""

import math

from nanproof._core.backend import Backend
from nanproof._core.typing import Array


def with_query_heads(backend: Backend, x: Array, q: Array) -> Array:
    """Keys or values with a head for each of the query's. Consecutive query heads share one."""
    xp, own, wanted = backend.xp, backend.shape(x), backend.shape(q)
    if own is None or wanted is None or min(len(own), len(wanted)) < 3:
        return x
    if 1 in (own[-3], wanted[-3]) or (own[-3] is not None and own[-3] == wanted[-3]):
        return x
    *batch, heads, length, features = backend.sizes(x)
    query_heads = backend.sizes(q)[-3]
    if None in (own[-3], wanted[-3]):  # they may turn out to broadcast
        group = xp.maximum(query_heads // xp.maximum(xp.asarray(heads, dtype=xp.int32), 1), 1)
    else:
        group = query_heads // heads
    repeated = xp.broadcast_to(backend.with_axis(x, -3), (*batch, heads, group, length, features))
    return xp.reshape(repeated, (*batch, heads * group, length, features))


def visible_keys(
    backend: Backend,
    q: Array,
    k: Array,
    mask: Array | None,
    bias: Array | None,
    diagonal: str | None,
) -> Array | None:
    """True where a query may see a key; None if all may."""
    xp = backend.xp
    parts = [] if mask is None else [mask]
    if bias is not None:
        parts.append(xp.not_equal(bias, -math.inf))
    if diagonal is not None:
        queries, keys = (
            backend.length(xp.matrix_transpose(q)),
            backend.length(xp.matrix_transpose(k)),
        )
        if diagonal == "upper_left":
            parts.append(backend.arange(keys, k) <= backend.arange(queries, q)[:, None])
        else:
            # Distances from the end, so that no size needs to be known or cast.
            parts.append(
                xp.flip(backend.arange(keys, k)) >= xp.flip(backend.arange(queries, q))[:, None]
            )
    visible = None
    for part in parts:
        visible = part if visible is None else visible & part
    return None if visible is None else backend.with_leading_axes(visible, 2)


def without_unseen(
    backend: Backend, q: Array, k: Array, v: Array, visible: Array
) -> tuple[Array, Array, Array]:
    """Zeros for whatever takes no part: a weight of 0 does not hide a NaN from a matrix product."""
    xp = backend.xp
    seen = xp.any(visible, axis=-2)[..., None]
    return xp.where(backend.any(visible), q, 0.0), xp.where(seen, k, 0.0), xp.where(seen, v, 0.0)


def simplest_diagonal(diagonal: str | None, queries: int, keys: int) -> str | None:
    if diagonal == "lower_right" and queries in (1, keys):
        return None if queries == 1 else "upper_left"
    return diagonal
