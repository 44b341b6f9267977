"""Reductions, running totals and differences."""

import math
from collections.abc import Callable

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._arithmetic import may_drop_nan
from nanproof._backends.tensorflow.namespace._conversion import (
    as_inexact,
    as_tensor,
    astype,
    without_halves,
    without_rare_integers,
)
from nanproof._backends.tensorflow.namespace._dtypes import DEFAULTS, DType
from nanproof._backends.tensorflow.namespace._elementwise import by_parts, root, squared_magnitude
from nanproof._backends.tensorflow.namespace._logic import isfinite
from nanproof._backends.tensorflow.namespace._manipulation import concat
from nanproof._backends.tensorflow.namespace._shapes import (
    as_tuple,
    normalize_axes,
    rank_of,
    size_along,
    sizes_of,
)
from nanproof._core.typing import Axis, Tensor


def _for_totals(x: Tensor, dtype: DType) -> Tensor:
    """`x` in the dtype of its sums and products: integers are as wide as the default."""
    x = as_tensor(x)
    if dtype is not None:
        return astype(x, dtype)
    if x.dtype.is_floating or x.dtype.is_complex:
        return x
    return tf.cast(x, tf.uint64 if x.dtype.is_unsigned else DEFAULTS[int])


def _converted(x: Tensor, dtype: DType) -> Tensor:
    return as_tensor(x) if dtype is None else astype(x, dtype)


def _reduction(
    operation: Callable[[Tensor, Axis, bool], Tensor],
    prepare: Callable[[Tensor, DType], Tensor] = _converted,
) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, /, *, axis: Axis = None, dtype: DType = None, keepdims: bool = False
    ) -> Tensor:
        return operation(prepare(x, dtype), axis, keepdims)

    return reduce


def _accumulating(operation: Callable[..., Tensor]) -> Callable[[Tensor, Axis, bool], Tensor]:
    return lambda x, axis, keepdims: without_halves(lambda x: operation(x, axis, keepdims), x)


def _extreme(operation: Callable[..., Tensor]) -> Callable[[Tensor, Axis, bool], Tensor]:
    def keeping_nan(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
        result = operation(x, axis, keepdims)
        if not may_drop_nan(x):
            return result
        has_nan = tf.reduce_any(tf.math.is_nan(x), axis, keepdims)
        return tf.where(has_nan, tf.constant(math.nan, x.dtype), result)

    return keeping_nan


def _as_truth(x: Tensor, dtype: DType) -> Tensor:
    return astype(_converted(x, dtype), tf.bool)


def _mean(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    if x.dtype.is_complex:  # TensorFlow's complex mean of nothing is 0
        return by_parts(lambda part: _mean(part, axis, keepdims), x)
    return tf.reduce_mean(x, axis, keepdims)


sum = _reduction(_accumulating(tf.reduce_sum), _for_totals)
prod = _reduction(_accumulating(tf.reduce_prod), _for_totals)
mean = _reduction(_accumulating(_mean), lambda x, dtype: as_inexact(_converted(x, dtype)))
max, min = _reduction(_extreme(tf.reduce_max)), _reduction(_extreme(tf.reduce_min))
any, all = _reduction(tf.reduce_any, _as_truth), _reduction(tf.reduce_all, _as_truth)


def _variance(x: Tensor, axis: Axis, correction: float, keepdims: bool) -> Tensor:
    deviations = x - tf.reduce_mean(x, axis, keepdims=True)
    squares = tf.reduce_sum(squared_magnitude(deviations), axis, keepdims)
    sizes = [tf.size(x, tf.int64)] if axis is None else [size_along(x, i) for i in as_tuple(axis)]
    freedom = tf.cast(math.prod(sizes), squares.dtype) - correction
    return squares / tf.where(freedom > 0, freedom, tf.constant(math.nan, squares.dtype))


def var(
    x: Tensor, /, *, axis: Axis = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    return without_halves(lambda x: _variance(x, axis, correction, keepdims), as_inexact(x))


def std(
    x: Tensor, /, *, axis: Axis = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    return without_halves(lambda x: root(_variance(x, axis, correction, keepdims)), as_inexact(x))


def _running_product(x: Tensor, axis: int) -> Tensor:
    if x.dtype.is_integer:
        return tf.math.cumprod(x, axis)
    # A gradient that divides by each factor misses the slope of the first 0, which is the product
    # of the others. So that factor is a constant here, and a term of value 0 supplies its slope.
    zero = tf.equal(x, 0)
    first_zero = zero & tf.equal(tf.cumsum(tf.cast(zero, tf.int32), axis), 1)
    product = tf.math.cumprod(tf.where(first_zero, tf.stop_gradient(x), x), axis)
    nothing = tf.zeros_like(x)
    others = tf.math.cumprod(tf.where(first_zero, tf.ones_like(x), x), axis)
    factor = tf.cumsum(tf.where(first_zero, x, nothing), axis)
    return product + factor * tf.where(isfinite(others), others, nothing)


def _cumulative(operation: Callable[[Tensor, int], Tensor], initial: int) -> Callable[..., Tensor]:
    def accumulate(
        x: Tensor, /, *, axis: int | None = None, dtype: DType = None, include_initial: bool = False
    ) -> Tensor:
        x, along = _for_totals(x, dtype), axis or 0
        if include_initial:
            sizes = sizes_of(x)
            sizes[along] = 1
            x = tf.concat([tf.fill(sizes, tf.constant(initial, x.dtype)), x], along)
        widened = without_rare_integers if x.dtype.is_integer else without_halves
        return widened(lambda x: operation(x, along), x)

    return accumulate


cumulative_sum, cumulative_prod = _cumulative(tf.cumsum, 0), _cumulative(_running_product, 1)


def diff(
    x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Tensor = None, append: Tensor = None
) -> Tensor:
    if n < 0:
        raise ValueError(f"`n` must be at least 0, got {n}.")
    x = concat([part for part in (prepend, x, append) if part is not None], axis=axis)
    if axis >= 0:
        axis = normalize_axes(axis, rank_of(x))[0] - rank_of(x)
    later_axes = [slice(None)] * (-1 - axis)
    for _ in range(n):
        x = x[..., 1:, *later_axes] - x[..., :-1, *later_axes]
    return x
