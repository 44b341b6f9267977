"""The softmax family over segments, such as the edges that meet at each node of a graph.

Each op has a twin that takes one segment as a row. The kernels sort the entries, and run that.
"""

import functools
import math
from typing import Any

from nanproof._calls.dispatch import public
from nanproof._calls.segment_ids import over_segments
from nanproof._core.backend import Backend
from nanproof._core.op import op
from nanproof._core.typing import Array, ArrayLike, ArrayT, Input
from nanproof._formulas.categorical import Categorical
from nanproof._formulas.segments import Segments, is_past
from nanproof._functions.softmax import _log_softmax, _logsumexp, _softmax
from nanproof._kernels.cpu.segment_plan import plan_segments


def _kept(mask: Array | None, ids: Array, count: Array | int) -> Array:
    inside = (ids >= 0) & (ids < count)
    return inside if mask is None else inside & mask


def _nan_if_past(
    backend: Backend, result: Array, mask: Array | None, ids: Array, count: Any
) -> Array:
    return backend.xp.where(is_past(mask, ids, count), math.nan, result)


def _categorical(
    backend: Backend, x: Array, mask: Array | None, ids: Array, count: Any
) -> Categorical:
    return Categorical(backend, x, _kept(mask, ids, count), rows=Segments(backend, ids, count))


@public
def segment_softmax(
    x: Input[ArrayT],
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    where: ArrayLike = None,
) -> ArrayT:
    """Compute the softmax of each segment: the entries along `axis` that share an id.

    Each segment is a row of logits, with the edges of `softmax`. Padding gets 0.

    Parameters
    ----------
    x : array_like
    segment_ids : array_like of int
        One for each entry along `axis`, in any order. A negative one marks padding, which is
        excluded.
    num_segments : int, optional
        By default one more than the largest id that is not excluded. Compiled code needs it.
    axis : int
        The axis that the ids divide: the first, as a graph's edges are.
    where : array_like of bool, optional
        Broadcasts to `x`. An entry where it is false is excluded, and may hold anything and have
        any id.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    Raises
    ------
    ValueError
        For an id that is fractional, or not below `num_segments`. Compiled code gives NaN there
        instead; see `checks`.

    Examples
    --------
    >>> nf.segment_softmax([900.0, -np.inf, 900.0, np.nan], [0, 1, 0, -1])
    array([0.5, 0. , 0.5, 0. ])
    """
    return over_segments(_segment_softmax, x, segment_ids, num_segments, axis, where)


@op("row")
def _softmax_of_one(backend: Backend, x: Array, mask: Array | None, ids: Array) -> Array:
    probs = backend.apply(_softmax, x, _kept(mask, ids, 1), None)
    return _nan_if_past(backend, probs, mask, ids, 1)


@op("row", planner=functools.partial(plan_segments, _softmax_of_one), sized=True)
def _segment_softmax(
    backend: Backend, x: Array, mask: Array | None, ids: Array, count: Any
) -> Array:
    rows = _categorical(backend, x, mask, ids, count)
    return _nan_if_past(backend, rows.loud_limit(rows.probs()), mask, ids, count)


@public
def segment_log_softmax(
    x: Input[ArrayT],
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    where: ArrayLike = None,
) -> ArrayT:
    """Compute the log-softmax of each segment: the entries along `axis` that share an id.

    Each segment is a row of logits, with the edges of `log_softmax`. Padding gets `-inf`.

    Parameters
    ----------
    x : array_like
    segment_ids : array_like of int
        One for each entry along `axis`, in any order. A negative one marks padding, which is
        excluded.
    num_segments : int, optional
        By default one more than the largest id that is not excluded. Compiled code needs it.
    axis : int
        The axis that the ids divide: the first, as a graph's edges are.
    where : array_like of bool, optional
        Broadcasts to `x`. An entry where it is false is excluded, and may hold anything and have
        any id.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    Raises
    ------
    ValueError
        For an id that is fractional, or not below `num_segments`. Compiled code gives NaN there
        instead; see `checks`.

    Examples
    --------
    >>> nf.segment_log_softmax([900.0, 5.0, 900.0, np.nan], [0, 1, 0, -1]).round(4)
    array([-0.6931,  0.    , -0.6931,    -inf])
    """
    return over_segments(_segment_log_softmax, x, segment_ids, num_segments, axis, where)


@op("row")
def _log_softmax_of_one(backend: Backend, x: Array, mask: Array | None, ids: Array) -> Array:
    log_probs = backend.apply(_log_softmax, x, _kept(mask, ids, 1), None)
    return _nan_if_past(backend, log_probs, mask, ids, 1)


@op("row", planner=functools.partial(plan_segments, _log_softmax_of_one), sized=True)
def _segment_log_softmax(
    backend: Backend, x: Array, mask: Array | None, ids: Array, count: Any
) -> Array:
    rows = _categorical(backend, x, mask, ids, count)
    return _nan_if_past(backend, rows.loud_limit(rows.log_probs()), mask, ids, count)


@public
def segment_logsumexp(
    x: Input[ArrayT],
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    where: ArrayLike = None,
) -> ArrayT:
    """Compute ``log(sum(exp(x)))`` of each segment: the entries along `axis` that share an id.

    Each segment is a row of logits, with the edges of `logsumexp`. One with no entry gives `-inf`.

    Parameters
    ----------
    x : array_like
    segment_ids : array_like of int
        One for each entry along `axis`, in any order. A negative one marks padding, which is
        excluded.
    num_segments : int, optional
        By default one more than the largest id that is not excluded. Compiled code needs it.
    axis : int
        The axis that the ids divide: the first, as a graph's edges are.
    where : array_like of bool, optional
        Broadcasts to `x`. An entry where it is false is excluded, and may hold anything and have
        any id.

    Returns
    -------
    array
        Of the dtype and shape of `x`, but with `num_segments` entries along `axis`.

    Raises
    ------
    ValueError
        For an id that is fractional, or not below `num_segments`. Compiled code gives NaN for
        the last segment instead; see `checks`.

    Examples
    --------
    >>> nf.segment_logsumexp([-500.0, 1.0, -500.0], [2, 0, 2]).round(4)
    array([   1.    ,      -inf, -499.3069])
    """
    return over_segments(_segment_logsumexp, x, segment_ids, num_segments, axis, where)


@op("reduction")
def _logsumexp_of_one(backend: Backend, x: Array, mask: Array | None, ids: Array) -> Array:
    return backend.apply(_logsumexp, *_with_bad_ids_as_nan(backend, x, mask, ids, 1))


@op("reduction", planner=functools.partial(plan_segments, _logsumexp_of_one), sized=True)
def _segment_logsumexp(
    backend: Backend, x: Array, mask: Array | None, ids: Array, count: Any
) -> Array:
    xp, segments = backend.xp, Segments(backend, ids, count)
    rows = Categorical(backend, *_with_bad_ids_as_nan(backend, x, mask, ids, count), rows=segments)
    is_top = segments.one_at(rows.top_index, x)
    value = segments.totals(xp.where(is_top, rows.log_normalizer() + rows.alarm(), 0.0))
    return xp.where(segments.totals(backend.cast(is_top, "float32")) > 0, value, -math.inf)


def _with_bad_ids_as_nan(
    backend: Backend, x: Array, mask: Array | None, ids: Array, count: Any
) -> tuple[Array, Array]:
    kept = _kept(mask, ids, count) | is_past(mask, ids, count)
    return _nan_if_past(backend, x, mask, ids, count), kept
