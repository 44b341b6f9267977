"""Functions of matrices whose gradients hold at repeated eigenvalues and singular values."""

from nanproof._calls.arguments import check_flag
from nanproof._calls.dispatch import public
from nanproof._calls.matrices import over_last_axes
from nanproof._core.backend import Backend
from nanproof._core.op import op
from nanproof._core.typing import Array, ArrayT, Input
from nanproof._formulas import spectra

_SQUARE = ("n", "n")

_decomposing = op("other", native=lambda backend: backend.to_first_order)


@public
def matrix_sqrt(a: Input[ArrayT]) -> ArrayT:
    """Compute the symmetric square root of ``(a + a.T) / 2``, over the last two axes.

    The gradient is the true one at repeated eigenvalues. An eigenvalue within rounding of 0 counts
    as 0, and the gradient within its eigenspace is 0. A matrix that has a clearly negative
    eigenvalue, or is not finite, gives NaN and spoils no other.

    Returns
    -------
    array
        Of the shape and dtype of `a`, and symmetric.

    Examples
    --------
    >>> nf.matrix_sqrt([[5.0, 4.0], [4.0, 5.0]]).round(4)
    array([[2., 1.],
           [1., 2.]])
    """
    return over_last_axes(_matrix_sqrt, "a", a, _SQUARE)


@_decomposing
def _matrix_sqrt(backend: Backend, a: Array, dtype: str) -> Array:
    return spectra.square_root(backend, spectra.Spectrum(backend, a, dtype))


@public
def matrix_rsqrt(a: Input[ArrayT]) -> ArrayT:
    """Compute the inverse of `matrix_sqrt`, which whitens data whose covariance is `a`.

    The gradient is the true one at repeated eigenvalues. An eigenvalue within rounding of 0 makes
    the entries that it reaches infinite, and the gradient 0. A matrix that has a clearly negative
    eigenvalue, or is not finite, gives NaN and spoils no other.

    Returns
    -------
    array
        Of the shape and dtype of `a`, and symmetric.

    Examples
    --------
    >>> nf.matrix_rsqrt([[4.0, 0.0], [0.0, 0.0]])
    array([[0.5, 0. ],
           [0. , inf]])
    """
    return over_last_axes(_matrix_rsqrt, "a", a, _SQUARE)


@_decomposing
def _matrix_rsqrt(backend: Backend, a: Array, dtype: str) -> Array:
    return spectra.inverse_square_root(backend, spectra.Spectrum(backend, a, dtype))


@public
def matrix_log(a: Input[ArrayT]) -> ArrayT:
    """Compute the symmetric logarithm of ``(a + a.T) / 2``, over the last two axes.

    The gradient is the true one at repeated eigenvalues. An eigenvalue within rounding of 0 makes
    the entries that it reaches infinite, and the gradient 0. A matrix that has a clearly negative
    eigenvalue, or is not finite, gives NaN and spoils no other.

    Returns
    -------
    array
        Of the shape and dtype of `a`, and symmetric.

    Examples
    --------
    >>> nf.matrix_log([[2.0, 1.0], [1.0, 2.0]]).round(4)
    array([[0.5493, 0.5493],
           [0.5493, 0.5493]])
    """
    return over_last_axes(_matrix_log, "a", a, _SQUARE)


@_decomposing
def _matrix_log(backend: Backend, a: Array, dtype: str) -> Array:
    return spectra.logarithm(backend, spectra.Spectrum(backend, a, dtype))


@public
def polar(a: Input[ArrayT], *, proper: bool = False) -> ArrayT:
    """Compute the orthogonal matrix that is nearest to `a`, over the last two axes.

    It is ``U @ Vh`` of the singular value decomposition, with the true gradient at repeated
    singular values. Where several matrices are equally near it is one of them, and the gradient
    among those is 0. A matrix that is not finite gives NaN and spoils no other.

    Parameters
    ----------
    a : array_like
        If it is not square, the result has orthonormal columns or rows.
    proper : bool
        Return the nearest rotation, whose determinant is +1. `a` then has to be square.

    Returns
    -------
    array
        Of the shape and dtype of `a`.

    References
    ----------
    Higham, "Functions of matrices: theory and computation", 2008, chapter 8.

    Examples
    --------
    >>> print(np.allclose(nf.polar([[0.0, -2.0], [3.0, 0.0]]), [[0, -1], [1, 0]]))
    True
    """
    proper = check_flag("proper", proper)
    return over_last_axes(_polar, "a", a, _SQUARE if proper else ("m", "n"), proper)


@op("other")
def _polar(backend: Backend, a: Array, dtype: str, proper: bool) -> Array:
    xp, (rows, columns) = backend.xp, backend.sizes(a)[-2:]
    is_tall = proper or rows >= columns

    def of_wide() -> Array:
        factor = spectra.orthogonal_factor(backend, xp.matrix_transpose(a), proper=False)
        return xp.matrix_transpose(factor)

    if not proper and None in (backend.shape(a) or ())[-2:]:  # a graph learns it only when it runs
        return xp.where(
            rows >= columns, spectra.orthogonal_factor(backend, a, proper=False), of_wide()
        )
    return spectra.orthogonal_factor(backend, a, proper=proper) if is_tall else of_wide()
