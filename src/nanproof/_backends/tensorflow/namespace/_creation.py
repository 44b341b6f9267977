"""New tensors. Every size may be a scalar tensor."""

import math
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import Device, as_tensor, asarray, placed
from nanproof._backends.tensorflow.namespace._dtypes import DEFAULTS, DType, result_type
from nanproof._backends.tensorflow.namespace._elementwise import Binary
from nanproof._backends.tensorflow.namespace._manipulation import broadcast_arrays
from nanproof._backends.tensorflow.namespace._shapes import Size, shape_vector, size_along
from nanproof._core.typing import ArrayLike, Tensor


def _range_length(start: ArrayLike, stop: ArrayLike, step: ArrayLike, whole: bool) -> Size:
    if any(tf.is_tensor(bound) for bound in (start, stop, step)):
        dtype = tf.int64 if whole else tf.float64
        start, stop, step = (asarray(bound, dtype=dtype) for bound in (start, stop, step))
        return tf.maximum(tf.cast(-((start - stop) // step), tf.int64), 0)
    if step == 0:
        raise ValueError("`step` must not be 0.")
    return len(range(start, stop, step)) if whole else max(math.ceil((stop - start) / step), 0)


def arange(
    start: ArrayLike,
    /,
    stop: ArrayLike = None,
    step: ArrayLike = 1,
    *,
    dtype: DType = None,
    device: Device = None,
) -> Tensor:
    if stop is None:
        start, stop = 0, start
    bounds = (start, stop, step)
    with placed(device):
        whole = all(as_tensor(bound).dtype.is_integer for bound in bounds)
        if dtype is None:
            given = [b.dtype for b in bounds if tf.is_tensor(b) and b.dtype.is_integer == whole]
            dtype = result_type(*given) if given else DEFAULTS[int if whole else float]
        # `tf.range` lacks most dtypes, refuses an empty range, and adds up its rounding errors.
        wide = tf.int64 if whole else tf.float64
        steps = tf.range(asarray(_range_length(start, stop, step, whole), dtype=tf.int64))
        first, stride = (asarray(as_tensor(b) if whole else b, dtype=wide) for b in (start, step))
        return tf.cast(first + stride * tf.cast(steps, wide), dtype)


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: DType = None,
    device: Device = None,
    endpoint: bool = True,
) -> Tensor:
    with np.errstate(all="ignore"):
        points = np.linspace(start + 0.0, stop + 0.0, num, endpoint=endpoint)
    if dtype is None:
        dtype = DEFAULTS[complex if np.iscomplexobj(points) else float]
    return asarray(points, dtype=dtype, device=device)


def full(
    shape: Any, fill_value: ArrayLike, *, dtype: DType = None, device: Device = None
) -> Tensor:
    with placed(device):
        return tf.fill(shape_vector(shape), asarray(fill_value, dtype=dtype))


def zeros(shape: Any, *, dtype: DType = None, device: Device = None) -> Tensor:
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Any, *, dtype: DType = None, device: Device = None) -> Tensor:
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: Any, *, dtype: DType = None, device: Device = None) -> Tensor:
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: Tensor, /, fill_value: ArrayLike, *, dtype: DType = None, device: Device = None
) -> Tensor:
    x = as_tensor(x)
    with placed(device):
        return tf.fill(tf.shape(x), asarray(fill_value, dtype=dtype or x.dtype))


def zeros_like(x: Tensor, /, *, dtype: DType = None, device: Device = None) -> Tensor:
    with placed(device):
        return tf.zeros_like(x, dtype)


def ones_like(x: Tensor, /, *, dtype: DType = None, device: Device = None) -> Tensor:
    with placed(device):
        return tf.ones_like(x, dtype)


def empty_like(x: Tensor, /, *, dtype: DType = None, device: Device = None) -> Tensor:
    return zeros_like(x, dtype=dtype, device=device)


def _beside_diagonal(compare: Binary, rows: Size, columns: Size, k: int) -> Tensor:
    """For each entry of a matrix, compare how far above the main diagonal it lies with `k`."""
    offsets = tf.range(tf.cast(columns, tf.int64)) - tf.range(tf.cast(rows, tf.int64))[:, None]
    return compare(offsets, min(max(k, tf.int64.min), tf.int64.max))


def eye(
    n_rows: Size, n_cols: Size = None, /, *, k: int = 0, dtype: DType = None, device: Device = None
) -> Tensor:
    with placed(device):
        diagonal = _beside_diagonal(tf.equal, n_rows, n_rows if n_cols is None else n_cols, k)
        return tf.cast(diagonal, dtype or DEFAULTS[float])


def _triangle(x: Tensor, compare: Binary, k: int) -> Tensor:
    x = as_tensor(x)
    kept = _beside_diagonal(compare, size_along(x, -2), size_along(x, -1), k)
    return tf.where(kept, x, tf.zeros((), x.dtype))


def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    return _triangle(x, tf.less_equal, k)


def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    return _triangle(x, tf.greater_equal, k)


def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"`indexing` must be 'xy' or 'ij', got {indexing!r}.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        tf.reshape(x, [size_along(x, 0) if i == axis else 1 for i in range(len(arrays))])
        for x, axis in zip(map(as_tensor, arrays), axes, strict=True)
    ]
    return broadcast_arrays(*lines)
