"""Definitions of the functions of matrices and rotations, whose errors are bounded in norms.

A definition looks at one input, and gives the function as it is near there. Its derivatives are
differences at a far higher precision, so they owe nothing to the library's closed forms.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from math import inf, nan
from typing import Any

import numpy as np

from .._dtypes import Array
from .context import MARGIN, UnspecifiedError
from .evaluate import Answer, Exact, Leeway, Question, WholeSample
from .tape import Real, mp

Matrix = Any  # an mpmath matrix

_BITS, _STEP = 320, 2.0**-90
_LARGEST_SIDE = 6


@dataclass
class Nearby:
    """A function near one input."""

    function: Callable[[Matrix], Matrix]
    #: Bounds on the norms of its value, and of its first three derivatives.
    norms: tuple[Real, Real, Real, Real]
    #: The share of its digits that the second derivative keeps.
    second_digits: float = 1.0
    #: Why the derivatives are a convention, if they are. The second is then left open.
    convention: str = ""


def _floats(matrix: Matrix, shape: tuple[int, ...]) -> Array:
    return np.array([[float(x) for x in row] for row in matrix.tolist()]).reshape(shape)


def _matrix(array: Array) -> Matrix:
    return mp.matrix(np.atleast_2d(array).tolist())


@dataclass
class InNorms(WholeSample):
    """`look` gives a `Nearby`, or else a result that is a constant or NaN."""

    look: Callable[..., Nearby | Exact]

    def answer(self, question: Question, wanted: Collection[str]) -> Answer:
        (array,), shape = question.arrays.values(), question.cotangent.shape
        if max(array.shape) > _LARGEST_SIDE:
            raise ValueError(f"the exact definition takes matrices of {_LARGEST_SIDE} rows at most")
        forms = {"value": shape, "reverse": array.shape, "forward": shape, "second": array.shape}
        found: Nearby | Exact = Exact.of(nan, 0)
        with mp.workprec(_BITS):
            try:
                if np.isfinite(array).all():
                    found = self.look(_matrix(array), question, **question.options)
            except UnspecifiedError as error:
                anything = nan if error.may_be_nan else inf
                return Answer({q: [Exact.of(np.zeros(forms[q]), anything)] for q in forms})
            if isinstance(found, Nearby):
                return _differentiated(found, array, question, wanted)
        slope = Exact.of(0.0, 0) if np.isinf(found.value).any() else Exact.of(nan, nan)
        parts = dict.fromkeys(forms, slope) | {"value": found}
        spread = {q: [Exact(*(np.broadcast_to(x, forms[q]) for x in parts[q]))] for q in forms}
        return Answer(spread, "a bad or singular matrix", "a bad or singular matrix")


def _differentiated(
    near: Nearby, array: Array, question: Question, wanted: Collection[str]
) -> Answer:
    point, dtype, shape = _matrix(array), question.dtype, question.cotangent.shape
    size, value = mp.mnorm(point, "f"), near.function(point)
    step, cotangent = mp.mpf(_STEP) * near.norms[1] / near.norms[2], _matrix(question.cotangent)
    tangent = _matrix(next(iter(question.tangents.values()), np.zeros(array.shape)))

    def gradient(at: Matrix) -> Matrix:
        found, before = mp.zeros(at.rows, at.cols), near.function(at)
        for index in np.ndindex(at.rows, at.cols):
            moved = at.copy()
            moved[index] += step
            change = near.function(moved) - before
            found[index] = mp.fdot(zip(change, cotangent, strict=True)) / step
        return found

    def exact(matrix: Matrix, form: tuple[int, ...], order: int, *directions: Matrix) -> Exact:
        digits = near.second_digits if order == 2 else 1
        scale = near.norms[order] + near.norms[order + 1] * size
        scale *= mp.fprod(mp.mnorm(each, "f") for each in directions)
        unit = min(scale * max(dtype.eps, dtype.working.eps**digits), mp.mpf(dtype.max))
        found = Exact.of(_floats(matrix, form), max(float(unit), dtype.working.tiny * 4))
        if order and scale > dtype.max / MARGIN:
            found.leeway[...] = Leeway.INFINITE_OR_NAN
        return found

    found = {"value": exact(value, shape, 0)}
    if "reverse" in wanted or "second" in wanted:
        found["reverse"] = exact(first := gradient(point), array.shape, 1, cotangent)
    if "forward" in wanted:
        found["forward"] = exact(
            (near.function(point + step * tangent) - value) / step, shape, 1, tangent
        )
    if "second" in wanted:
        second = (gradient(point + step * tangent) - first) / step
        found["second"] = exact(second, array.shape, 2, cotangent, tangent)
        if near.convention:
            found["second"].unit[...] = inf
    return Answer({name: [part] for name, part in found.items()}, "", near.convention)


def _rounding(a: Matrix, largest: Real, question: Question) -> Real:
    return largest * max(8, a.rows, a.cols) * question.dtype.working.eps


def _of_eigenvalues(function: Callable[[Real], Real], zeros: int, a: Matrix) -> Matrix:
    """Apply a function to the eigenvalues, and put 0 in place of the lowest few."""
    values, vectors = mp.eigsy((a + a.T) / 2)
    return (
        vectors
        * mp.diag([function(x) if n >= zeros else 0 for n, x in enumerate(values)])
        * vectors.T
    )


def _spectral(power: float, a: Matrix, question: Question) -> Nearby | Exact:
    """A power of 0 stands for the logarithm."""
    function = (lambda x: x**power) if power else mp.log
    values = list(mp.eigsy((a + a.T) / 2, eigvals_only=True))
    rounding = _rounding(a, max(map(abs, values)), question)
    lowest = max(rounding, mp.norm(values) * question.dtype.eps)
    if values[0] < -2 * lowest:
        return Exact.of(nan, 0)
    if values[0] < -lowest / 2 or any(rounding / 2 < x < 2 * rounding for x in values):
        raise UnspecifiedError(may_be_nan=values[0] < 0)
    zeros = sum(x <= rounding for x in values)
    if zeros and power <= 0:
        return _at_pole(a, zeros, inf if power else -inf)
    if zeros == len(values):
        raise UnspecifiedError
    least, slope = values[zeros], abs(power) or 1
    first = (2 if zeros else 1) * slope * least ** (power - 1)
    size = max(abs(function(x)) for x in values[zeros:])
    norms = size, first, first * (1 - power) / least, first * (1 - power) * (2 - power) / least**2
    convention = "an eigenvalue of 0" if zeros else ""
    return Nearby(
        partial(_of_eigenvalues, function, zeros), norms, 1 if power else 2 / 3, convention
    )


def _at_pole(a: Matrix, zeros: int, limit: float) -> Exact:
    """Ask for an infinity where the null space clearly reaches, and elsewhere for no NaN."""
    reach = _floats(mp.eye(a.rows) - _of_eigenvalues(lambda _: 1, zeros, a), (a.rows, a.rows))
    is_clear = np.abs(reach) > 0.01
    return Exact.of(
        np.where(is_clear, np.copysign(inf, reach * np.sign(limit)), 0), np.where(is_clear, 0, inf)
    )


def _nearest_orthogonal(a: Matrix, proper: bool) -> tuple[Matrix, list[Real]]:
    left, values, right = mp.svd_r(a)
    signs = [1] * len(values)
    if proper and mp.det(left * right) < 0:
        signs[-1] = -1
    return left * mp.diag(signs) * right, [s * x for s, x in zip(signs, values, strict=True)]


def _smooth(function: Callable[[Matrix], Matrix], size: Real, distance: Real) -> Nearby:
    """A function of about `size` that is smooth for `distance` around."""
    return Nearby(function, (size, size / distance, 2 * size / distance**2, 6 * size / distance**3))


def _polar(a: Matrix, question: Question, proper: bool = False) -> Nearby:
    values = _nearest_orthogonal(a, proper)[1]
    rounding = _rounding(a, values[0], question)
    sums = [(s + t) / 2 for s, t in combinations(values, 2)]
    distance = min(sums if proper and sums else map(abs, values))
    if distance <= 2 * rounding:
        raise UnspecifiedError  # several matrices are equally near
    return _smooth(lambda a: _nearest_orthogonal(a, proper)[0], 1, distance)


def _exponential(v: Matrix) -> Matrix:
    cross = mp.matrix([[0, -v[2], v[1]], [v[2], 0, -v[0]], [-v[1], v[0], 0]])
    angle = mp.norm(v)
    return mp.eye(3) + mp.sinc(angle) * cross + mp.sinc(angle / 2) ** 2 / 2 * cross * cross


def _rotation_matrix(v: Matrix, question: Question) -> Nearby:
    if mp.norm(v) * question.dtype.eps > 1:
        raise UnspecifiedError  # no digit of the angle is left
    return _smooth(_exponential, 1, mp.mpf(1))


def _logarithm(m: Matrix) -> Matrix:
    r = _nearest_orthogonal(m, proper=True)[0]
    sines = mp.matrix([[r[2, 1] - r[1, 2], r[0, 2] - r[2, 0], r[1, 0] - r[0, 1]]]) / 2
    return sines / mp.sinc(mp.atan2(mp.norm(sines), (r[0, 0] + r[1, 1] + r[2, 2] - 1) / 2))


def _rotation_vector(m: Matrix, question: Question) -> Nearby | Exact:
    rotation, values = _nearest_orthogonal(m, proper=True)
    volume = mp.fprod(values) / (mp.norm(values) ** 2 / 3) ** 1.5 if values[0] else 0
    if volume < 0.011:
        if volume > 0.009:
            raise UnspecifiedError(may_be_nan=True)
        return Exact.of(nan, 0)
    if mp.sqrt(abs(1 + sum(rotation[n, n] for n in range(3)))) < 64 * question.dtype.working.eps:
        raise UnspecifiedError  # a half turn has two vectors
    return _smooth(_logarithm, 1, (values[1] + values[2]) / 2)


matrix_sqrt, matrix_rsqrt, matrix_log = (InNorms(partial(_spectral, p)) for p in (0.5, -0.5, 0))
polar = InNorms(_polar)
rotation_matrix, rotation_vector = InNorms(_rotation_matrix), InNorms(_rotation_vector)
