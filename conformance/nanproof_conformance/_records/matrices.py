"""The records of the functions of matrices and rotations, and their inputs."""

from dataclasses import replace
from functools import partial
from math import inf, nan, pi

import numpy as np

from .._dtypes import Array
from .._inputs import SIGNAL, Domain, Shape, Source
from .._oracle import matrices
from .record import Record, Variant


def _orthogonal(source: Source, count: int, size: int) -> Array:
    """A third of them are the identity, so that the values that are drawn come out exactly."""
    drawn = np.linalg.qr(source.normal((count, size, size)))[0]
    return np.where(source.chance(0.3, (count, 1, 1)), np.eye(size), drawn)


def _values(source: Source, count: int, size: int) -> Array:
    """Draw eigenvalues or singular values: spread out, repeated, nearly repeated, 0 or negative."""
    digits = source.dtype.digits
    values = np.exp2(
        -source.rng.random((count, size)) * source.rng.uniform(1, 0.6 * digits, (count, 1))
    )
    gaps = source.chance(0.6, values.shape) * source.powers(-digits, -2, values.shape)
    values = np.where(source.chance(0.5, values.shape), values[:, :1] * (1 + gaps), values)
    values[:, -1] *= source.rng.choice([1, 0, -1], count, p=[0.8, 0.1, 0.1])
    return values


def _finished(source: Source, arrays: Array) -> Array:
    """Scale some across the exponent range, and spoil the last two."""
    top, each = 0.9 * source.dtype.max_exponent, (len(arrays), *[1] * (arrays.ndim - 1))
    arrays = arrays * np.where(source.chance(0.3, each), source.powers(-top, top, each), 1)
    arrays[-1].flat[-1], arrays[-2].flat[0] = nan, inf
    return source.dtype.flush(arrays)


def _covariances(source: Source, shape: Shape) -> Array:
    count, size, _ = shape
    vectors, skew = (
        _orthogonal(source, count, size),
        source.normal(shape) * source.chance(0.2, (count, 1, 1)),
    )
    symmetric = vectors * _values(source, count, size)[:, None] @ vectors.mT
    return _finished(source, symmetric + (skew - skew.mT) / 16)


def _general(source: Source, shape: Shape) -> Array:
    count, size = shape[0], min(shape[1:])
    left, right = (_orthogonal(source, count, side)[..., :size] for side in shape[1:])
    return _finished(source, left * _values(source, count, size)[:, None] @ right.mT)


def _turns(source: Source, count: int) -> Array:
    """Draw rotation vectors: 0, tiny, ordinary, and near a half turn."""
    axes, each = _orthogonal(source, count, 3)[:, 0], (count, 1)
    small = source.powers(-source.dtype.digits, 0, each)
    angles = np.choose(
        source.rng.integers(0, 4, each),
        [small, small**4, pi - small, source.rng.uniform(0, pi, each)],
    )
    angles[0] = 0
    return np.asarray(axes * angles)


def _vectors(source: Source, shape: Shape) -> Array:
    return _finished(source, _turns(source, shape[0]))


def _rotations(source: Source, shape: Shape) -> Array:
    """Some have drifted, and some mirror."""
    turns, each = _turns(source, shape[0]), (shape[0], 1, 1)
    cross, angles = (
        np.cross(np.eye(3), turns[:, None]),
        np.linalg.norm(turns, axis=1).reshape(each) / pi,
    )
    exact = np.eye(3) + np.sinc(angles) * cross + np.sinc(angles / 2) ** 2 / 2 * cross @ cross
    drift = source.normal(shape) * source.chance(0.3, each) * source.powers(-8, -1, each)
    return _finished(source, (exact + drift) * (1 - 2 * source.chance(0.05, each)))


def _variant(name: str, operand: str, kind: Domain, shape: Shape, **options: bool) -> Variant:
    return Variant(name, options, draw=lambda source, n: {operand: kind.wide(source, (n, *shape))})


_COVARIANCE, _GENERAL, _VECTOR, _ROTATION = (
    replace(SIGNAL, wide=draw) for draw in (_covariances, _general, _vectors, _rotations)
)
_SPECTRAL = (_variant("plain", "a", _COVARIANCE, (3, 3)),)
_of_matrices = partial(Record, form="head", result=lambda shape: shape)
_spectral = partial(_of_matrices, operands={"a": _COVARIANCE}, variants=_SPECTRAL)

RECORDS = (
    _spectral("matrix_sqrt", matrices.matrix_sqrt),
    _spectral("matrix_rsqrt", matrices.matrix_rsqrt),
    _spectral("matrix_log", matrices.matrix_log),
    _of_matrices(
        "polar",
        matrices.polar,
        operands={"a": _GENERAL},
        variants=(
            _variant("plain", "a", _GENERAL, (3, 3)),
            _variant("proper", "a", _GENERAL, (3, 3), proper=True),
            _variant("tall", "a", _GENERAL, (3, 2)),
            _variant("wide", "a", _GENERAL, (2, 3)),
        ),
    ),
    _of_matrices(
        "rotation_matrix",
        matrices.rotation_matrix,
        operands={"v": _VECTOR},
        variants=(_variant("plain", "v", _VECTOR, (3,)),),
        rank=1,
        result=lambda shape: (*shape, 3),
    ),
    _of_matrices(
        "rotation_vector",
        matrices.rotation_vector,
        operands={"m": _ROTATION},
        variants=(_variant("plain", "m", _ROTATION, (3, 3)),),
        result=lambda shape: shape[:-1],
    ),
)
