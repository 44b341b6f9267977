"""Functions of matrices, from a decomposition that is held constant.

A framework differentiates `eigh` and `svd` by dividing by the gaps between the values, though the
functions here are smooth where those close. So each is written as its value, plus the first two
terms of its expansion in a *step*: zeros that carry the derivatives of the matrix.
"""

import math
from collections.abc import Callable

from nanproof._core.backend import Backend
from nanproof._core.dtypes import EPS
from nanproof._core.typing import Array
from nanproof._formulas.guards import division_headroom, is_zero


def identity_like(backend: Backend, a: Array) -> Array:
    """True on the diagonal."""
    xp = backend.xp
    rows = backend.arange(backend.length(xp.matrix_transpose(a)), a)
    return xp.equal(rows[:, None], backend.arange(backend.length(a), a))


def over_matrices(backend: Backend, reduce: Callable[[Array], Array], a: Array) -> Array:
    """A reduction of rows, applied to whole matrices."""
    return reduce(backend.xp.matrix_transpose(reduce(a)))


class Tamed:
    """Matrices over their largest magnitude, and the identity in place of what is not finite.

    Attributes
    ----------
    value : a constant
    step : 0, with the derivatives of the matrices as they were given
    peak : the divisor, which is 1 for zeros
    """

    def __init__(self, backend: Backend, a: Array) -> None:
        xp, value = backend.xp, backend.stop_gradient(a)
        self._backend = backend
        self.is_bad = over_matrices(backend, backend.any, ~xp.isfinite(value))
        value = xp.where(
            self.is_bad, backend.cast(identity_like(backend, a), backend.dtype_of(a)), value
        )
        peak = over_matrices(backend, backend.max, xp.abs(value))
        self.peak = xp.where(is_zero(backend, peak), 1.0, peak)
        room = division_headroom(backend, self.peak)
        self.value = value * room / (self.peak * room)
        self.step = backend.change(a) if backend.may_move(a) else None

    def relative(self, step: Array) -> Array:
        """A step over `peak`."""
        room = division_headroom(self._backend, self.peak)
        return self._backend.divide(step * room, self.peak * room)

    def loud(self, result: Array, is_bad: Array | None = None) -> Array:
        """NaN in the bad matrices, and in their gradients."""
        xp, is_bad = self._backend.xp, self.is_bad if is_bad is None else self.is_bad | is_bad
        return result * xp.where(is_bad, math.nan, xp.ones_like(self.peak))

    def rounding(self, largest: Array | float) -> Array:
        """How far the decomposition may have moved a value of 0, given the largest."""
        backend = self._backend
        size = backend.sum(backend.xp.ones_like(self.value[..., :1, :]))
        return largest * backend.xp.where(size > 8, size, 8.0) * EPS[backend.dtype_of(size)]


def _over(backend: Backend, divisor: Array, is_kept: Array) -> Array:
    return backend.xp.where(is_kept, 1.0 / backend.xp.where(is_kept, divisor, 1.0), 0.0)


class Spectrum(Tamed):
    """The eigenvalues of tamed symmetric matrices, as a row, with 0 for those within rounding."""

    def __init__(self, backend: Backend, a: Array, dtype: str) -> None:
        super().__init__(backend, a)
        xp = backend.xp
        symmetric = 0.5 * (self.value + xp.matrix_transpose(self.value))
        values, self._vectors = backend.eigh(symmetric)
        values = backend.with_axis(values, -2)
        self._rounding = self.rounding(backend.max(xp.abs(values)))
        # Rounding the entries to a half moves an eigenvalue further than that.
        entries = xp.sqrt(backend.sum(values * values)) * EPS[dtype]
        self.is_negative = backend.any((values < -self._rounding) & (values < -entries))
        self.is_zero = values <= self._rounding
        self.values = xp.where(self.is_zero, 0.0, values)

    def step_in_basis(self) -> Array | None:
        if self.step is None:
            return None
        backend, xp = self._backend, self._backend.xp
        step = backend.matmul(self.step, self._vectors)
        step = backend.matmul(xp.matrix_transpose(self._vectors), step)
        return 0.5 * (step + xp.matrix_transpose(step))

    def matrix(self, values: Array, change: Array | None = None) -> Array:
        """The symmetric matrices with these eigenvalues, and `change` added in their basis."""
        backend, xp, vectors = self._backend, self._backend.xp, self._vectors
        left = vectors * values
        left = left if change is None else left + backend.matmul(vectors, change)
        product = backend.matmul(left, xp.matrix_transpose(0.5 * vectors))
        return product + xp.matrix_transpose(product)

    def at_pole(self, result: Array, limit: float) -> Array:
        """The limit of a function that is infinite at 0, as the eigenvalues of 0 are approached."""
        backend, xp = self._backend, self._backend.xp
        result = self.loud(result, self.is_negative)
        if backend.is_known_false(self.is_zero):
            return result
        null_space = self.matrix(backend.cast(self.is_zero, backend.dtype_of(self.values)))
        is_touched = (xp.abs(null_space) > self.rounding(1.0)) & ~self.is_negative
        limits = xp.where(null_space > 0, limit, -limit * xp.ones_like(null_space))
        return xp.where(is_touched, limits, result)

    def unless_singular(self, step: Array) -> Array:
        """A bad matrix keeps its step, through which its gradient becomes NaN."""
        backend = self._backend
        return backend.xp.where(backend.any(self.is_zero) & ~self.is_negative, 0.0, step)


def _root_change(
    backend: Backend, spectrum: Spectrum, roots: Array, step: Array
) -> tuple[Array, Array]:
    """The first term of the change of a square root, and the change itself."""
    sums = roots + backend.xp.matrix_transpose(roots)
    inverse = _over(backend, sums, sums > 0)
    first = step * inverse
    if not backend.has_second_derivatives:
        return first, first
    return first, first - backend.matmul(first, spectrum.relative(first)) * inverse


def square_root(backend: Backend, spectrum: Spectrum) -> Array:
    xp, change = backend.xp, None
    roots, unit = xp.sqrt(spectrum.values), xp.sqrt(spectrum.peak)
    if (step := spectrum.step_in_basis()) is not None:
        change = _root_change(backend, spectrum, roots, step)[1] * (1.0 / unit)
    return spectrum.loud(spectrum.matrix(roots * unit, change), spectrum.is_negative)


def inverse_square_root(backend: Backend, spectrum: Spectrum) -> Array:
    xp, change = backend.xp, None
    roots, unit = xp.sqrt(spectrum.values), 1.0 / xp.sqrt(spectrum.peak)
    inverses = _over(backend, roots, ~spectrum.is_zero)
    if (step := spectrum.step_in_basis()) is not None:
        first, change = _root_change(backend, spectrum, roots, spectrum.unless_singular(step))
        if backend.has_second_derivatives:
            change = change - backend.matmul(first * inverses, spectrum.relative(first))
        change = spectrum.relative(change * (inverses * xp.matrix_transpose(inverses))) * -unit
    return spectrum.at_pole(spectrum.matrix(inverses * unit, change), math.inf)


def _log_change(backend: Backend, values: Array, step: Array) -> Array:
    """The first two terms, from divided differences of the logarithm between the eigenvalues."""
    xp, own = backend.xp, backend.xp.matrix_transpose(values)
    gap = own - values
    size, low = xp.abs(gap), xp.where(gap < 0, own, values)
    slopes = xp.where(size > 0, xp.log1p(size / low) / xp.where(size > 0, size, 1.0), 1.0 / own)
    first = step * slopes
    if not backend.has_second_derivatives:
        return first
    # The second term sums over a third eigenvalue. It is a quotient of two products, unless that
    # would cancel, and the two eigenvalues may then count as one.
    is_apart = size > EPS[backend.dtype_of(gap)] ** (1 / 3) * low
    per_gap = _over(backend, gap, is_apart)
    near = (gap * (2 / 3 / values) - 0.5) * (1.0 / (values * values))
    bends = xp.where(is_apart, (1.0 / own - slopes) * per_gap, near)
    apart = backend.matmul(first, step) * (2.0 * per_gap)
    # The result is made symmetric, which adds each term's mirror image.
    return first + xp.where(is_apart, apart, backend.matmul(step * bends, step))


def logarithm(backend: Backend, spectrum: Spectrum) -> Array:
    xp, change = backend.xp, None
    values = xp.where(spectrum.is_zero, 1.0, spectrum.values)
    if (step := spectrum.step_in_basis()) is not None:
        change = _log_change(backend, values, spectrum.relative(spectrum.unless_singular(step)))
    logs = xp.log(values) + xp.log(spectrum.peak)
    return spectrum.at_pole(spectrum.matrix(logs, change), -math.inf)


def orthogonal_factor(backend: Backend, a: Array, *, proper: bool) -> Array:
    """For matrices with no more columns than rows."""
    xp, matmul, flip = backend.xp, backend.matmul, backend.xp.matrix_transpose
    tamed = Tamed(backend, a)
    left, values, right = backend.svd(tamed.value)
    values = backend.with_axis(values, -2)
    rounding = tamed.rounding(backend.max(values))
    if proper:  # the direction that matters least is turned round
        is_mirror = backend.determinant(matmul(left, right))[..., None, None] < 0
        is_last = xp.equal(xp.flip(backend.arange(backend.length(values), values)), 0)
        signs = xp.where(is_mirror & is_last, -1.0, xp.ones_like(values))
        left, values = left * signs, values * signs
    # LAPACK stops at a residual of up to 100 roundings, which one step of Newton's removes.
    residual, sums = matmul(flip(left), matmul(tamed.value, flip(right))), values + flip(values)
    is_stiff = sums > backend.max(values) * EPS[backend.dtype_of(values)] ** 0.25
    left = left + matmul(left, (residual - flip(residual)) * _over(backend, sums, is_stiff))
    if tamed.step is None:
        return tamed.loud(matmul(left, right))

    moved = matmul(tamed.relative(tamed.step), flip(right))
    inside, inverse = matmul(flip(left), moved), _over(backend, sums, sums > rounding)
    turn = (inside - flip(inside)) * inverse
    bend, bent, factor = 0.5 * matmul(turn, turn), -matmul(turn, inside), left
    shape = backend.shape(a)
    if shape is None or shape[-1] is None or shape[-1] != shape[-2]:
        rows = backend.sum(xp.ones_like(flip(left)[..., :1, :]))
        is_tall = rows > backend.sum(xp.ones_like(values))
        outside = moved - matmul(left, inside)
        per_value = _over(backend, values, is_tall & (values > rounding))
        tilt = outside * per_value
        bend, bent = bend - 0.5 * matmul(flip(tilt), tilt), bent + matmul(flip(tilt), outside)
        factor = factor + tilt + matmul(tilt, turn - inside * per_value)
    skewed = bend * values + bent
    factor = factor + matmul(left, turn + bend + (skewed - flip(skewed)) * inverse)
    return tamed.loud(matmul(factor, right))
