"""Multiple-precision numbers that record how they were made, so they can be differentiated.

The chain rule writes a derivative as a sum of products. The sweeps here return that sum, and
with it the two things that the error bound needs: the summed magnitudes of its terms, and how
far those terms move when each input moves by its own size.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from mpmath import MPContext

Real: TypeAlias = Any  # an mpmath float

mp = MPContext()  # our own, so that the caller's precision is left alone
ZERO = mp.mpf(0)
_NEGLIGIBLE = mp.exp(-100_000)
_serials = count()


class Terms:
    """A sum of terms: its value, their summed magnitudes, and their sensitivity to the inputs."""

    __slots__ = ("size", "spread", "value")

    def __init__(self, value: Real, size: Real, spread: Real) -> None:
        self.value, self.size, self.spread = value, size, spread

    @classmethod
    def single(cls, value: Real, spread: Real = ZERO) -> "Terms":
        return cls(value, abs(value), spread)

    def __add__(self, other: "Terms") -> "Terms":
        if self is NO_TERMS:
            return other
        if other is NO_TERMS:
            return self
        return Terms(self.value + other.value, self.size + other.size, self.spread + other.spread)

    def __mul__(self, other: "Terms") -> "Terms":
        if self is UNIT or other is NO_TERMS:
            return other
        spread = self.size * other.spread + self.spread * other.size
        return Terms(self.value * other.value, self.size * other.size, spread)


NO_TERMS = Terms.single(ZERO)
UNIT = Terms.single(mp.mpf(1))


class Edge(NamedTuple):
    """The slope of a number in `source`. That slope changes by `bend` per unit of `bent_by`."""

    source: "Number"
    slope: Terms
    bend: Terms = NO_TERMS
    bent_by: "Number | None" = None


class Number:
    """An exact value with its history. One with no history and no spread is a constant."""

    __slots__ = ("edges", "serial", "spread", "value")

    def __init__(self, value: Real, edges: Sequence[Edge] = ()) -> None:
        self.value = mp.mpf(value)
        self.edges = edges
        self.serial = next(_serials)
        self.spread: Real = ZERO
        for edge in edges:
            self.spread += edge.slope.size * edge.source.spread

    @property
    def is_nan(self) -> bool:
        return bool(mp.isnan(self.value))

    @property
    def is_finite(self) -> bool:
        return bool(mp.isfinite(self.value))

    def __add__(self, other: "Operand") -> "Number":
        if isinstance(other, Number):
            return Number(self.value + other.value, (Edge(self, UNIT), Edge(other, UNIT)))
        return Number(self.value + other, (Edge(self, UNIT),))

    def __mul__(self, other: "Operand") -> "Number":
        if not isinstance(other, Number):
            if other == 1:
                return self
            return Number(self.value * other, (Edge(self, Terms.single(mp.mpf(other))),))
        edges = [
            Edge(one, Terms.single(partner.value, partner.spread), UNIT, partner)
            for one, partner in ((self, other), (other, self))
        ]
        return Number(self.value * other.value, edges)

    def __neg__(self) -> "Number":
        return self * -1

    def __sub__(self, other: "Operand") -> "Number":
        return self + -other

    def __truediv__(self, other: "Operand") -> "Number":
        return self * (reciprocal(other) if isinstance(other, Number) else 1 / mp.mpf(other))

    def __abs__(self) -> "Number":
        return -self if self.value < 0 else self


class Input(Number):
    """An entry of an argument. `size` is its `u` in the bound on values."""

    __slots__ = ("has_minus_sign", "size")

    def __init__(self, value: float) -> None:
        super().__init__(value)
        self.has_minus_sign = math.copysign(1, value) < 0  # mpmath has no -0.0
        self.size = self.spread = abs(self.value) if self.is_finite else ZERO


Operand: TypeAlias = Number | float


def of_one(x: Number, value: Real, first: Real, second: Real, third: Real) -> Number:
    """Apply a function of one variable, given its value and three derivatives at `x`."""
    slope = Terms.single(first, abs(second) * x.spread)
    bend = Terms.single(second, abs(third) * x.spread)
    return Number(value, (Edge(x, slope, bend, x),))


def of_two(x: Number, y: Number, derivative: Callable[[int, int], Real]) -> Number:
    """Apply a function that is given by its derivatives, by their orders in `x` and in `y`."""

    def terms(i: int, j: int) -> Terms:
        spread = abs(derivative(i + 1, j)) * x.spread + abs(derivative(i, j + 1)) * y.spread
        return Terms.single(derivative(i, j), spread)

    mixed = terms(1, 1)
    edges = [Edge(x, terms(1, 0), terms(2, 0), x), Edge(y, terms(0, 1), terms(0, 2), y)]
    edges += [Edge(x, NO_TERMS, mixed, y), Edge(y, NO_TERMS, mixed, x)]
    return Number(derivative(0, 0), edges)


def exp_of(x: Real) -> Real:
    """Return `exp(x)`, but no less than `exp(-100000)`.

    No product with a few float64 numbers brings that back into their range, and mpmath is slow
    on smaller ones.
    """
    return _NEGLIGIBLE if x < -100_000 else mp.exp(x)


def exp(x: Number) -> Number:
    value = exp_of(x.value)
    return of_one(x, value, value, value, value)


def expm1(x: Number) -> Number:
    slope = exp_of(x.value)
    return of_one(x, slope - 1 if x.value < -1 else mp.expm1(x.value), slope, slope, slope)


def log(x: Number, *, excess: Real = None) -> Number:
    """Take the logarithm. `excess` is `x - 1`, for when that is too small for `x` to show."""
    inverse = 1 / x.value
    value = mp.log(x.value) if excess is None else mp.log1p(excess)
    return of_one(x, value, inverse, -(inverse**2), 2 * inverse**3)


def log1p(x: Number) -> Number:
    return log(x + 1, excess=x.value)


def reciprocal(x: Number) -> Number:
    value = 1 / x.value
    return of_one(x, value, -(value**2), 2 * value**3, -6 * value**4)


def sqrt(x: Number) -> Number:
    value = mp.sqrt(x.value)
    return of_one(x, value, 0.5 / value, -0.25 / value**3, 0.375 / value**5)


def atan(x: Number) -> Number:
    t = x.value
    slope = 1 / (1 + t * t)
    return of_one(x, mp.atan(t), slope, -2 * t * slope**2, (6 * t * t - 2) * slope**3)


def add_up(terms: Iterable[Number]) -> Number:
    edges = [Edge(term, UNIT) for term in terms]
    return Number(mp.fsum(edge.source.value for edge in edges), edges)


def history(results: Iterable[Number]) -> list[Number]:
    """List all that `results` were made from, each number after its sources."""
    seen = set(results)
    pending = list(seen)
    while pending:
        for edge in pending.pop().edges:
            if edge.source not in seen:
                seen.add(edge.source)
                pending.append(edge.source)
    return sorted(seen, key=lambda number: number.serial)


def sensitivity(result: Number) -> Real:
    """Return the sum over the inputs of `|u * d result / d input|`."""
    slopes = {result: UNIT.value}
    total = ZERO
    for number in reversed(history([result])):
        slope = slopes[number]
        if isinstance(number, Input):
            total += abs(slope) * number.size
        for edge in number.edges:
            step = slope if edge.slope is UNIT else slope * edge.slope.value
            slopes[edge.source] = slopes[edge.source] + step if edge.source in slopes else step
    return total


Sweep: TypeAlias = dict[Number, Terms]


def push_forward(order: list[Number], tangents: Sweep) -> Sweep:
    """Differentiate every number along the direction that `tangents` gives the inputs."""
    found = dict(tangents)
    for number in order:
        for edge in number.edges:
            step = edge.slope * found.get(edge.source, NO_TERMS)
            found[number] = found.get(number, NO_TERMS) + step
    return found


def pull_back(order: list[Number], cotangents: Sweep) -> Sweep:
    """Differentiate the sum of `cotangents` times their numbers by every number."""
    found = dict(cotangents)
    for number in reversed(order):
        for edge in number.edges:
            step = edge.slope * found.get(number, NO_TERMS)
            found[edge.source] = found.get(edge.source, NO_TERMS) + step
    return found


def pull_back_along(order: list[Number], gradients: Sweep, tangents: Sweep) -> Sweep:
    """Differentiate the gradients along the tangents: a Hessian-vector product."""
    sources: Sweep = {}
    for number in order:
        for edge in number.edges:
            if edge.bent_by in tangents and number in gradients:
                turn = edge.bend * tangents[edge.bent_by]
                if turn is not NO_TERMS:
                    step = turn * gradients[number]
                    sources[edge.source] = sources.get(edge.source, NO_TERMS) + step
    return pull_back(order, sources)
