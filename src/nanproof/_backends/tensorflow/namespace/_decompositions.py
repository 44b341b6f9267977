"""Factorisations of matrices, and what is computed from them. Halves are computed in float32."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import (
    as_inexact,
    asarray,
    promote_pair,
    without_halves,
)
from nanproof._backends.tensorflow.namespace._dtypes import INDEX, finfo
from nanproof._backends.tensorflow.namespace._elementwise import with_value
from nanproof._backends.tensorflow.namespace._shapes import broadcast_leading, size_along
from nanproof._core.typing import ArrayLike, Tensor


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _on_matrices(operation: Callable[[Tensor], Any], x: Tensor) -> Any:
    x = as_inexact(x)
    if x.shape.rank in (0, 1):
        raise ValueError(f"`x` must have at least two axes, got shape {x.shape}.")
    return without_halves(operation, x)


def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    lower = _on_matrices(tf.linalg.cholesky, x)
    return tf.linalg.adjoint(lower) if upper else lower


def det(x: Tensor, /) -> Tensor:
    return _on_matrices(tf.linalg.det, x)


def slogdet(x: Tensor, /) -> SlogdetResult:
    sign, logarithm = _on_matrices(tf.linalg.slogdet, x)
    return SlogdetResult(sign, tf.math.real(logarithm))


def inv(x: Tensor, /) -> Tensor:
    return _on_matrices(tf.linalg.inv, x)


def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    x1, x2 = map(as_inexact, promote_pair(x1, x2))
    if x2.shape.rank == 1:
        return solve(x1, x2[:, None])[..., 0]
    return without_halves(tf.linalg.solve, *broadcast_leading(x1, x2, kept=2))


def eig(x: Tensor, /) -> EigResult:
    return EigResult(*_on_matrices(tf.linalg.eig, x))


def eigvals(x: Tensor, /) -> Tensor:
    return eig(x).eigenvalues


def eigh(x: Tensor, /) -> EigResult:
    values, vectors = _on_matrices(tf.linalg.eigh, x)
    return EigResult(tf.math.real(values), vectors)


def eigvalsh(x: Tensor, /) -> Tensor:
    return tf.math.real(_on_matrices(tf.linalg.eigvalsh, x))


def _scaled_qr(x: Tensor, complete: bool) -> tuple[Tensor, Tensor]:
    """TensorFlow squares the entries, so bring the largest near 1, by an exact factor."""
    largest = tf.stop_gradient(tf.reduce_max(tf.abs(x), [-2, -1], keepdims=True))
    exponent = tf.round(tf.math.log(largest) / math.log(2))
    limit = finfo(x).maxexp - 2
    exponent = tf.where(tf.math.is_finite(exponent), tf.clip_by_value(exponent, -limit, limit), 0)
    two = tf.constant(2, exponent.dtype)
    q, r = tf.linalg.qr(x * tf.cast(two**-exponent, x.dtype), complete)
    return q, r * tf.cast(two**exponent, x.dtype)


def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"`mode` must be 'reduced' or 'complete', got {mode!r}.")
    return QRResult(*_on_matrices(lambda x: _scaled_qr(x, mode == "complete"), x))


def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVDResult:
    values, left, right = _on_matrices(lambda x: tf.linalg.svd(x, full_matrices), x)
    return SVDResult(left, values, tf.linalg.adjoint(right))


def svdvals(x: Tensor, /) -> Tensor:
    return _on_matrices(lambda x: tf.linalg.svd(x, compute_uv=False), x)


def _significant(values: Tensor, x: Tensor, rtol: ArrayLike) -> Tensor:
    """Which of the singular values of `x` are more than rounding error."""
    if rtol is None:
        longer_side = tf.maximum(size_along(x, -2), size_along(x, -1))
        rtol = tf.cast(longer_side, values.dtype) * finfo(values).eps
    return values > asarray(rtol, dtype=values.dtype)[..., None] * values[..., :1]


def matrix_rank(x: Tensor, /, *, rtol: ArrayLike = None) -> Tensor:
    x = as_inexact(x)
    return tf.reduce_sum(tf.cast(_significant(svdvals(x), x, rtol), INDEX), -1)


def _pinv_near(x: Tensor, left: Tensor, inverses: Tensor, right: Tensor) -> Tensor:
    """The pseudoinverse again, to second order in `x`, from constant factors of `x` itself.

    While the rank holds, pinv(x) = R (C* x R)^-1 C* for any bases C of its columns and R of its
    rows. Differentiating the factors would fail where singular values repeat, as the identity's do.
    """
    columns = tf.matmul(x, right * inverses, adjoint_b=True)
    rows = tf.matmul(x, left * tf.linalg.matrix_transpose(inverses), adjoint_a=True)
    core = inverses * tf.matmul(columns, x @ rows, adjoint_a=True)  # the identity, where kept
    change = core - tf.stop_gradient(core)
    solved = inverses * tf.linalg.adjoint(columns)
    return rows @ (solved - change @ (solved - change @ solved))


def _pinv(x: Tensor, rtol: ArrayLike) -> Tensor:
    left, values, right = svd(tf.stop_gradient(x), full_matrices=False)
    kept = _significant(values, x, rtol)
    inverses = tf.cast(kept, values.dtype) / tf.where(kept, values, tf.ones_like(values))
    inverses = tf.cast(inverses, x.dtype)[..., None]
    value = tf.matmul(inverses * right, left, adjoint_a=True, adjoint_b=True)
    return with_value(_pinv_near(x, left, inverses, right), value)


def pinv(x: Tensor, /, *, rtol: ArrayLike = None) -> Tensor:
    return _on_matrices(lambda x: _pinv(x, rtol), x)
