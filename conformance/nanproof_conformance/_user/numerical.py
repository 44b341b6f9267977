"""The truth about a function that has no exact definition: itself in float64, and its slopes there.

The slopes are differences. Their steps are shorter than the gap between two float32 numbers, so
they cross no kink but one at the point itself.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from .._attempt import attempt
from .._backends.base import Backend, Function
from .._calls import Call
from .._dtypes import FLOAT_TYPES, Array, FloatType
from .._oracle.context import MARGIN
from .._oracle.evaluate import Exact, Leeway
from .._records import LIMITS
from .subject import Place, floats_of

#: This many entries of an array are moved one at a time. The others are moved together.
_PROBED = 24
_JOINT_MOVES = 4
#: Two one-sided slopes that differ by this share belong to no smooth function.
_KINK = 0.01
#: The lengths of the two steps. That they are in no simple ratio tells a jump from a steep slope.
_BACK, _FORTH = 1.0, 2.703125
_NEIGHBOURS = 4
#: The roundings of its largest entry by which a decomposition may move a matrix.
_LOST_IN_NORMS = 32

Entry = tuple[str, int]


@dataclass
class Truth:
    """A result near one input. Arrays of two axes are (probed entries, entries of the result)."""

    arrays: Mapping[str, Array]
    value: Array
    #: `|f| + sum |x df/dx|`, for each entry of the result.
    scale: Array
    slopes: Array
    #: How far the slopes on the two sides differ; infinite at a kink or the edge of the domain.
    doubts: Array
    #: The size of each probed entry, or for a 0 that of its smallest neighbour.
    sizes: Array
    #: True where the result is NaN only because of a 0, beside which it has a limit.
    has_limit: Array
    #: The truths at inputs that differ by a rounding, once they have been asked for.
    neighbours: "list[Truth] | None" = None


class Numerical:
    """Evaluates a function on one backend, in one dtype."""

    def __init__(self, runner: Backend, function: Function, example: Call, dtype: str) -> None:
        self._runner, self._function = runner, function
        self._call = replace(example, dtype=dtype, quantities=("value",), tangents={})
        self._dtype = FLOAT_TYPES[dtype]
        self._step = 2.0 ** -(self._dtype.digits // 2)
        rng = np.random.default_rng(0)
        self._probed: list[Entry] = []
        for name, x in floats_of(example.arrays).items():
            # Special values go first in an array.
            order = [*range(min(x.size, _PROBED // 3)), *rng.permutation(x.size)[:_PROBED].tolist()]
            self._probed += [(name, index) for index in [*dict.fromkeys(order)][:_PROBED]]
        #: Which results have been seen to move with which entries.
        self._depends = np.zeros((1, 1), bool)
        self.gives_floats = False

    @classmethod
    def on_any(
        cls, places: Iterable[Place], function: Function, example: Call, dtype: str
    ) -> "Numerical | None":
        """Return the first backend on which the function really computes in `dtype`."""
        for framework in {place.framework.name: place.framework for place in places}.values():
            runner = Place(framework, framework.modes[0]).runner()
            if (found := cls(runner, function, example, dtype))._resolves_its_steps():
                return found
        return None

    def _resolves_its_steps(self) -> bool:
        arrays = self._call.arrays
        if (value := self.value(arrays)) is None:
            return False

        def moves(step: float) -> bool:
            rng = np.random.default_rng(0)
            moved = {n: x * (1 + step * rng.random(x.shape)) for n, x in floats_of(arrays).items()}
            found = self.value({**arrays, **moved})
            return found is not None and not np.allclose(found, value, 0, 0, equal_nan=True)

        # A result that is rounded to a narrower dtype on the way sees only the longer step.
        return moves(self._step / 2**10 if self._dtype.digits > 24 else self._step) or not moves(
            2**-10
        )

    def value(self, arrays: Mapping[str, Array]) -> Array | None:
        """Return the result, or None if the function refuses the input."""
        if self._dtype.name != "float64":
            arrays = {**arrays, **{n: self._dtype.round(x) for n, x in floats_of(arrays).items()}}
        call = replace(self._call, arrays={name: np.asarray(x) for name, x in arrays.items()})
        outcome = attempt(self._runner, call, self._function)
        if not outcome.arrays:
            return None
        self.gives_floats = outcome.dtypes["value"][0] in FLOAT_TYPES
        return outcome.arrays["value"][0].astype(np.float64)

    def _change(self, arrays: Mapping[str, Array], value: Array, name: str, step: Array) -> Array:
        moved = self.value({**arrays, name: arrays[name] + step})
        is_lost = moved is None or moved.shape != value.shape
        return np.full(value.size, np.nan) if is_lost else np.ravel(moved - value)

    def at(self, arrays: Mapping[str, Array]) -> Truth | None:
        if (value := self.value(arrays)) is None:
            return None
        sizes = np.array([_size(arrays[name], index) for name, index in self._probed])
        sides = np.zeros((2, len(sizes), value.size))
        with np.errstate(all="ignore"):
            for n, (name, index) in enumerate(self._probed):
                for side, length in enumerate(np.array([-_BACK, _FORTH]) * self._step * sizes[n]):
                    step = np.zeros_like(arrays[name])
                    step.flat[index] = length
                    sides[side, n] = self._change(arrays, value, name, step) / length
            left, right = sides
            slopes, doubts = (
                (_FORTH * left + _BACK * right) / (_BACK + _FORTH),
                np.abs(right - left),
            )
            steepest = np.nan_to_num(np.fmax(np.abs(left), np.abs(right)), posinf=0)
            own = np.array([abs(arrays[name].flat[index]) for name, index in self._probed])
            scale = np.abs(value.ravel()) + np.where(np.isfinite(own), own, 0) @ steepest
            scale += self._of_the_rest(arrays, value)
            noise = 8 * self._dtype.eps * scale / (self._step * sizes[:, None])
            is_smooth = np.isfinite(slopes) & (doubts <= _KINK * np.abs(slopes) + noise)
        self._depends = self._depends | (steepest > 0)
        slopes, doubts = np.where(is_smooth, slopes, 0), np.where(is_smooth, doubts, np.inf)
        scale = np.where(np.isfinite(value.ravel()), scale, 0).reshape(value.shape)
        return Truth(arrays, value, scale, slopes, doubts, sizes, self._has_limit(arrays, value))

    def _of_the_rest(self, arrays: Mapping[str, Array], value: Array) -> Array:
        """Bound `sum |x df/dx|` over the entries that are not probed, from random moves of all."""
        rng, total = np.random.default_rng(0), np.zeros(value.size)
        for name, x in floats_of(arrays).items():
            if x.size > _PROBED:
                steps = np.nan_to_num(x, posinf=0, neginf=0) * self._step
                changes = [
                    self._change(arrays, value, name, steps * rng.choice([-1, 1], x.shape))
                    for _ in range(_JOINT_MOVES)
                ]
                largest = np.nan_to_num(np.abs(changes), posinf=0).max(axis=0)
                total += largest / self._step * np.sqrt(x.size)
        return total

    def _has_limit(self, arrays: Mapping[str, Array], value: Array) -> Array:
        """`w * log(w)` is NaN at 0 in float64 too."""
        floats, none = floats_of(arrays), np.zeros(value.shape, bool)
        if not (np.isnan(value).any() and all(np.isfinite(x).all() for x in floats.values())):
            return none
        near, nearer = (
            self.value({**arrays, **{n: np.where(x == 0, tiny, x) for n, x in floats.items()}})
            for tiny in (self._dtype.tiny**0.4, self._dtype.tiny**0.45)
        )
        if near is None or nearer is None or not near.shape == nearer.shape == value.shape:
            return none
        return np.asarray(np.isnan(value) & np.isfinite(near) & np.isclose(near, nearer))

    def expected(self, truth: Truth, dtype: FloatType, cotangent: Array | None) -> list[Exact]:
        """Return the value, and with a cotangent the gradient by each float array."""
        with np.errstate(all="ignore"):
            gradients = [] if cotangent is None else self._gradients(truth, dtype, cotangent)
            return [self._value(truth, dtype), *gradients]

    def widened(self, truth: Truth, dtype: FloatType, cotangent: Array | None) -> list[Exact]:
        """As `expected`, allowing too for how all of it moves when the inputs are rounded anew.

        That is the costly part of the bound, and matters only where a result is ill-conditioned.
        """
        in_norms = self._maps_whole_matrices(truth)
        if truth.neighbours is None:
            moved = _rounded_anew(floats_of(truth.arrays), dtype, in_norms=in_norms)
            found = (self.at({**truth.arrays, **arrays}) for arrays in moved)
            truth.neighbours = [x for x in found if x and x.value.shape == truth.value.shape]
        own = self.expected(truth, dtype, cotangent)
        for neighbour in truth.neighbours:
            for exact, other in zip(own, self.expected(neighbour, dtype, cotangent), strict=True):
                with np.errstate(all="ignore"):
                    move = np.where(np.isinf(other.unit), np.inf, np.abs(other.value - exact.value))
                exact.unit[...] += np.where(np.isnan(move), 0, move) / _NEIGHBOURS
        return _in_norms(own, truth.neighbours) if in_norms else own

    def _maps_whole_matrices(self, truth: Truth) -> bool:
        """Tell whether each entry of a matrix moves all of a result that has the same shape."""
        shape = truth.value.shape
        if len(shape) < 2 or 1 in shape[-2:]:
            return False
        matrix = np.arange(truth.value.size) // (shape[-1] * shape[-2])
        return all(
            truth.arrays[name].shape == shape and moves[matrix == matrix[index]].all()
            for (name, index), moves in zip(self._probed, self._depends, strict=True)
        )

    def _floor(self, truth: Truth, dtype: FloatType) -> Array:
        """A step may underflow, and then be multiplied: by a constant, or by another entry."""
        sizes = [np.abs(x[np.isfinite(x)]).max(initial=0) for x in floats_of(truth.arrays).values()]
        is_mixed = self._depends.sum(axis=0) > 1
        return np.asarray(
            dtype.working.tiny * np.maximum(MARGIN, 8 * is_mixed * max(sizes, default=0))
        )

    def _value(self, truth: Truth, dtype: FloatType) -> Exact:
        floor = self._floor(truth, dtype).reshape(truth.value.shape)
        unit = dtype.eps * np.minimum(truth.scale, np.finfo(float).max) + floor / LIMITS["value"]
        unit = np.where(np.isfinite(truth.value), unit, np.where(truth.has_limit, np.inf, np.nan))
        return Exact.of(np.where(truth.has_limit, 0, truth.value.clip(-dtype.max, dtype.max)), unit)

    def _gradients(self, truth: Truth, dtype: FloatType, cotangent: Array) -> list[Exact]:
        """Where no slope is known, a gradient may be anything but NaN.

        The terms of the closed form are not known either. So a gradient times its entry is held
        to the scale of the results that depend on that entry.
        """
        floats, weights = floats_of(truth.arrays), np.abs(cotangent.ravel())
        found = {name: Exact.of(np.zeros(x.shape), np.inf) for name, x in floats.items()}
        # An entry that has never moved a result may hide a slope beneath the last digit of any.
        moves = self._depends | ~self._depends.any(axis=1, keepdims=True)
        reach = np.where(moves, truth.scale.ravel(), 0) @ weights
        terms, eps = np.abs(truth.slopes) @ weights, max(dtype.eps, self._step)
        # Where a large entry has stopped mattering, terms of the result's own size cancel.
        is_saturated = terms * truth.sizes <= eps * reach
        reach /= np.where(is_saturated, np.minimum(truth.sizes, 1), truth.sizes)
        doubts = truth.doubts @ weights * (eps / self._step / 8)
        floor = self._floor(truth, dtype).max(initial=0) / LIMITS["value"]
        units, slopes = eps * (terms + reach) + doubts + floor, truth.slopes @ cotangent.ravel()
        for n, (name, index) in enumerate(self._probed):
            found[name].value.flat[index], found[name].unit.flat[index] = slopes[n], units[n]
        for name, x in floats.items():
            found[name].unit[np.isnan(x)] = np.inf
            found[name].unit[np.isinf(x)] = np.nan
            if terms.max(initial=0) > dtype.max / MARGIN:
                found[name].leeway[...] = Leeway.INFINITE_OR_NAN
        return list(found.values())


def _largest_of_each_matrix(x: Array) -> Array:
    return np.asarray(np.where(np.isfinite(x), np.abs(x), 0).max((-2, -1), keepdims=True))


def _rounded_anew(
    floats: Mapping[str, Array], dtype: FloatType, *, in_norms: bool
) -> Iterator[dict[str, Array]]:
    """Move each entry by a rounding of its own, or by what a decomposition loses of its matrix."""
    rng = np.random.default_rng(0)
    for _ in range(_NEIGHBOURS // 2):
        steps = {}
        for name, x in floats.items():
            size = _largest_of_each_matrix(x) * _LOST_IN_NORMS if in_norms else x
            steps[name] = np.where(np.isfinite(x), size, 0) * rng.uniform(-1, 1, x.shape)
        for sign in (-1, 1):
            yield {name: x + sign * dtype.eps * steps[name] for name, x in floats.items()}


def _in_norms(expected: list[Exact], neighbours: list[Truth]) -> list[Exact]:
    """Give each entry its matrix's largest unit. Within rounding of a NaN, anything will do."""
    is_lost = np.zeros(expected[0].value.shape[:-2], bool)
    for each in neighbours:
        is_lost = is_lost | ~np.isfinite(each.value).any((-2, -1))
    units = (np.maximum(exact.unit, _largest_of_each_matrix(exact.unit)) for exact in expected)
    return [
        exact._replace(unit=np.where(is_lost[..., None, None], np.nan, unit))
        for exact, unit in zip(expected, units, strict=True)
    ]


def _size(x: Array, index: int) -> float:
    if 0 < (own := abs(float(x.flat[index]))) < np.inf:
        return own
    return float(np.abs(x[np.isfinite(x) & (x != 0)]).min(initial=1))
