"""Rotations of space, with gradients that hold at no rotation and at a half turn."""

from nanproof._calls.dispatch import public
from nanproof._calls.matrices import over_last_axes
from nanproof._core.backend import Backend
from nanproof._core.op import op
from nanproof._core.typing import Array, ArrayT, Input
from nanproof._formulas import rotations
from nanproof._functions.vectors import _atan2


@public
def rotation_matrix(v: Input[ArrayT]) -> ArrayT:
    """Compute the matrix of the rotation about the axis `v` by the angle ``norm(v)``, in radians.

    It is smooth at ``v == 0``, where the usual formula divides by the angle. A vector that is not
    finite gives NaN.

    Parameters
    ----------
    v : array_like
        Of shape (..., 3).

    Returns
    -------
    array
        Of shape (..., 3, 3) and the dtype of `v`. It rotates column vectors, by the right hand.

    Examples
    --------
    >>> (nf.rotation_matrix([0.0, 0.0, np.pi / 2]) @ [1.0, 0.0, 0.0]).round(4)
    array([0., 1., 0.])
    """
    return over_last_axes(_rotation_matrix, "v", v, (3,))


@op("other")
def _rotation_matrix(backend: Backend, v: Array, dtype: str) -> Array:
    return rotations.matrix_of(backend, v)


@public
def rotation_vector(m: Input[ArrayT]) -> ArrayT:
    """Compute the axis of a rotation times its angle, in [0, pi]. It undoes `rotation_matrix`.

    It is accurate, and has the true gradient, at no rotation and near a half turn. A half turn
    itself has two opposite vectors, and gives either. A matrix that has drifted stands for the
    nearest rotation. One that mirrors, is nearly singular or is not finite gives NaN.

    Parameters
    ----------
    m : array_like
        Of shape (..., 3, 3).

    Returns
    -------
    array
        Of shape (..., 3) and the dtype of `m`.

    References
    ----------
    Bar-Itzhack, "New method for extracting the quaternion from a rotation matrix", Journal of
    Guidance, Control, and Dynamics 23, 2000.

    Examples
    --------
    >>> nf.rotation_vector(nf.rotation_matrix([1e-20, 0.0, -2e-20]))
    array([ 1.e-20,  0.e+00, -2.e-20])
    """
    return over_last_axes(_rotation_vector, "m", m, (3, 3))


@op("other")
def _rotation_vector(backend: Backend, m: Array, dtype: str) -> Array:
    xp, (w, axis) = backend.xp, rotations.quaternion_of(backend, m)
    is_small = backend.sum(axis * axis) < 0.04 * w * w
    small = xp.where(is_small, axis, 0.0) / xp.where(is_small, w, 1.0)
    axis = xp.where(is_small, 1.0, axis)
    length = xp.sqrt(backend.sum(axis * axis))
    large = axis * (2.0 * backend.apply(_atan2, length, w) / length)
    return xp.where(is_small, rotations.near_no_rotation(backend, small), large)
