"""Rotations of space, by way of their unit quaternions `(w, x, y, z)`."""

import math

from nanproof._core.backend import Backend
from nanproof._core.series import ATAN, polynomial
from nanproof._core.typing import Array
from nanproof._formulas.lengths import Scaled
from nanproof._formulas.spectra import Tamed

# In the square of an angle of up to 1: the cosine of half of it, and that sine over the angle.
_COSINE = tuple((-0.25) ** k / math.factorial(2 * k) for k in range(9))
_SINE = tuple(0.5 * (-0.25) ** k / math.factorial(2 * k + 1) for k in range(9))
# A matrix of the size of a rotation needs this determinant, for the squarings to converge.
_FLATTEST, _SQUARINGS = 0.01, 9


def _columns(x: Array, count: int) -> list[Array]:
    return [x[..., i : i + 1] for i in range(count)]


def _stacked(backend: Backend, rows: list[list[Array]]) -> Array:
    return backend.xp.stack([backend.xp.concat(row, axis=-1) for row in rows], axis=-2)


def matrix_of(backend: Backend, v: Array) -> Array:
    xp, value = backend.xp, backend.stop_gradient(v)
    is_small = backend.sum(value * value) < 1.0
    small = xp.where(is_small, v, 0.0)
    square = backend.sum(small * small)
    large = xp.where(is_small, 1.0, v)
    axis = Scaled(backend, large).direction()
    half = backend.sum(0.5 * large * axis)
    w = xp.where(is_small, polynomial(square, _COSINE), xp.cos(half))
    x, y, z = _columns(
        xp.where(is_small, small * polynomial(square, _SINE), axis * xp.sin(half)), 3
    )
    rows = [
        [0.5 - (y * y + z * z), x * y - w * z, x * z + w * y],
        [x * y + w * z, 0.5 - (x * x + z * z), y * z - w * x],
        [x * z - w * y, y * z + w * x, 0.5 - (x * x + y * y)],
    ]
    return 2.0 * _stacked(backend, rows)


def quaternion_of(backend: Backend, m: Array) -> tuple[Array, Array]:
    """A multiple of the nearest rotation's quaternion, as `w >= 0` and the rest.

    It is the leading eigenvector of a symmetric matrix that is linear in `m` (Bar-Itzhack, 2000).
    Squaring that matrix finds it with the digits of a tiny angle, which `eigh` would lose.
    """
    xp, stop, tamed = backend.xp, backend.stop_gradient, Tamed(backend, m)
    m = tamed.value if tamed.step is None else tamed.value + tamed.relative(tamed.step)
    (a, b, c), (d, e, f), (g, h, i) = (_columns(m[..., row, :], 3) for row in range(3))
    size = xp.sqrt(backend.sum(backend.sum(tamed.value * tamed.value)[..., 0]) / 3.0)
    determinant = stop(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g))
    is_flat = backend.with_axis(determinant <= _FLATTEST * size * size * size, -1)
    rows = [
        [size + a + e + i, h - f, c - g, d - b],
        [h - f, size + a - e - i, b + d, c + g],
        [c - g, b + d, size - a + e - i, f + h],
        [d - b, c + g, f + h, size - a - e + i],
    ]
    outer = tamed.loud(_stacked(backend, rows), is_flat)
    for _ in range(_SQUARINGS):
        diagonal = xp.concat([outer[..., k, k : k + 1] for k in range(4)], axis=-1)
        outer = outer * backend.with_axis(1.0 / backend.sum(diagonal), -1)
        outer = backend.matmul(outer, outer)
    longest = backend.with_axis(backend.one_at(backend.argmax(stop(diagonal)), diagonal), -2)
    quaternion = backend.sum(xp.where(longest, outer, 0.0))[..., 0]
    quaternion = xp.where(quaternion[..., :1] < 0, -quaternion, quaternion)
    return quaternion[..., :1], quaternion[..., 1:]


def near_no_rotation(backend: Backend, tangents: Array) -> Array:
    """The rotation vector, from the axis times a tangent of half the angle that is at most 0.2."""
    return (
        2.0
        * tangents
        * polynomial(backend.sum(tangents * tangents), ATAN[backend.dtype_of(tangents)])
    )
