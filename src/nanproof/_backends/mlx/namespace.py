"""`mlx.core`, with the array API standard's meaning where nanproof relies on it."""

import builtins
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from nanproof._core.typing import ArrayLike, Tensor

bool = mx.bool_


def __getattr__(name: str) -> Any:
    return getattr(mx, name)


def where(condition: Tensor, x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """MLX's own derivative multiplies by the mask, so a NaN would reach the side not taken."""
    dtype = mx.where(condition, x1, x2).dtype
    if not mx.issubdtype(dtype, mx.floating):
        return mx.stop_gradient(mx.where(condition, x1, x2))
    sides = [x.astype(dtype) if isinstance(x, mx.array) else mx.array(x, dtype) for x in (x1, x2)]
    return _select(*mx.broadcast_arrays(mx.stop_gradient(condition), *sides))


def _select_back(primals: Sequence[Tensor], cotangent: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    condition = primals[0]
    return mx.zeros_like(condition), where(condition, cotangent, 0), where(condition, 0, cotangent)


def _select_along(primals: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> Tensor:
    pairs = zip(primals[1:], tangents[1:], strict=True)
    return where(primals[0], *(mx.zeros_like(x) if step is None else step for x, step in pairs))


_select = mx.custom_function(lambda condition, x1, x2: mx.where(condition, x1, x2))
_select.vjp(_select_back)
_select.jvp(_select_along)


def argsort(
    x: Tensor, /, *, axis: int = -1, descending: builtins.bool = False, stable: builtins.bool = True
) -> Tensor:
    """MLX's sort is always stable. Its indices are unsigned, and it would differentiate them."""
    x = mx.stop_gradient(x)
    if not descending:
        return mx.argsort(x, axis).astype(mx.int64)
    return x.shape[axis] - 1 - mx.flip(argsort(mx.flip(x, axis), axis=axis), axis)


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: builtins.bool = False) -> Tensor:
    if not x.size:  # MLX refuses even where only the other axes are empty
        return mx.sum(x, axis, keepdims).astype(mx.int64)
    return mx.argmax(mx.stop_gradient(x), axis, keepdims).astype(mx.int64)


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    return mx.take(x, mx.stop_gradient(indices), axis)


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    return mx.take_along_axis(x, mx.stop_gradient(indices), axis)
