"""Turn a definition into expected values and derivatives, each with its unit of error."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .._dtypes import Array, FloatType
from . import tape
from .context import MARGIN, Context, UnspecifiedError
from .tape import NO_TERMS, Input, Number, Real, Sweep, Terms, mp

_SMALLEST = 5e-324
_LARGEST = float(np.finfo(np.float64).max)


class Leeway(IntEnum):
    """What a derivative may be, other than accurate, near the top of the dtype's range."""

    NONE = 0
    INFINITE = 1
    INFINITE_OR_NAN = 2


class Exact(NamedTuple):
    """An exact array, and for each entry `eps` times the scale that the rules measure it on.

    A unit of 0 asks for equality, an infinite one for anything but NaN, and NaN for nothing.
    """

    value: Array
    unit: Array
    leeway: Array

    @classmethod
    def of(cls, value: ArrayLike, unit: ArrayLike) -> "Exact":
        shape = np.shape(value)
        return cls(np.asarray(value), np.full(shape, unit), np.full(shape, Leeway.NONE))


@dataclass
class Answer:
    """All that the oracle knows of one sample. A quantity has one array for each of its parts."""

    quantities: dict[str, list[Exact]] = field(default_factory=dict)
    value_convention: str = ""
    slope_convention: str = ""


@dataclass(frozen=True)
class Question:
    """One sample: a row, an entry or a head, with the directions to differentiate it along."""

    arrays: Mapping[str, Array]
    options: Mapping[str, Any]
    cotangent: Array
    tangents: Mapping[str, Array]
    dtype: FloatType
    result_dtype: FloatType
    counts: Sequence[int] | None = None


def _precision(arrays: Collection[Array]) -> int:
    """Allow enough bits to square the ratio of any two inputs and still see it beside 1."""
    exponents = [np.frexp(array[np.isfinite(array)])[1] for array in arrays]
    reach = max((int(np.abs(each).max(initial=0)) for each in exponents), default=0)
    return 128 + 64 * -(-reach // 16)


def _wrap(array: Array) -> Array:
    entries = [Input(x) if array.dtype.kind == "f" else x for x in array.ravel().tolist()]
    return np.array(entries, dtype=object).reshape(array.shape)


def _exact(shape: tuple[int, ...], pairs: Sequence[tuple[Real, Real]], eps: float) -> Exact:
    units = [
        min(max(float(eps * scale), _SMALLEST), _LARGEST) if scale else 0 for _, scale in pairs
    ]
    values = np.array([float(value) for value, _ in pairs], dtype=np.float64)
    return Exact.of(values.reshape(shape), np.array(units, dtype=np.float64).reshape(shape))


def _open(shape: tuple[int, ...], *, may_be_nan: bool = True) -> Exact:
    return Exact.of(np.zeros(shape), np.nan if may_be_nan else np.inf)


class WholeSample(ABC):
    """A definition that gives its derivatives and their units itself."""

    @abstractmethod
    def answer(self, question: Question, wanted: Collection[str]) -> Answer: ...


Definition: TypeAlias = Callable[..., Any] | WholeSample


def answer(definition: Definition, question: Question, wanted: Collection[str]) -> Answer:
    """Evaluate `definition` exactly, with those of its derivatives that are `wanted`."""
    if isinstance(definition, WholeSample):
        return definition.answer(question, wanted)
    with mp.workprec(_precision(question.arrays.values())):
        return _Evaluation(question).run(definition, wanted)


class _Evaluation:
    def __init__(self, question: Question) -> None:
        self.question = question
        self.context = Context(question.dtype, question.counts)
        self.inputs = {name: _wrap(array) for name, array in question.arrays.items()}

    def run(self, definition: Callable[..., Any], wanted: Collection[str]) -> Answer:
        question, shape = self.question, self.question.cotangent.shape
        arguments = {name: array.tolist() for name, array in self.inputs.items()}
        try:
            returned = definition(self.context, **arguments, **question.options)
        except UnspecifiedError as error:
            value = _open(shape, may_be_nan=error.may_be_nan)
            return Answer({"value": [value], **self._open_derivatives(wanted)})
        results = np.array(returned, dtype=object).reshape(shape)
        found = {"value": [self._values(results)]}
        if np.isnan(found["value"][0].value).any():
            found |= self._open_derivatives(wanted)
        elif question.tangents:
            found |= self._derivatives(self._without_overflows(results), wanted)
        self._make_loud(found, results)
        return Answer(found, self.context.value_convention, self.context.slope_convention)

    def _make_loud(self, found: dict[str, list[Exact]], results: Array) -> None:
        """Ask for the NaN derivatives of an overflow. Those of second order are left open."""
        inputs = [self.inputs[name] for name in self.question.tangents]
        for quantity in found.keys() - {"value"}:
            for part, numbers in enumerate([results] if quantity == "forward" else inputs):
                loud = np.reshape([x in self.context.loud for x in numbers.flat], numbers.shape)
                exact = Exact.of(np.nan, np.nan if quantity == "second" else 0.0)
                pairs = zip(exact, found[quantity][part], strict=True)
                parts = list(found[quantity])
                parts[part] = Exact(*(np.where(loud, new, old) for new, old in pairs))
                found[quantity] = parts

    def _values(self, results: Array) -> Exact:
        pairs = [
            (y.value, abs(y.value) + tape.sensitivity(y) if y.is_finite else 0)
            for y in results.flat
        ]
        exact = _exact(results.shape, pairs, self.question.result_dtype.eps)
        if self.question.counts is not None and results.ndim:
            # The second half repeats the first, where each entry moves on its own.
            half = len(results) // 2
            exact.unit[half:] = exact.unit[:half]
        return exact

    def _without_overflows(self, results: Array) -> Array:
        """Make a constant of each result that is too large for its dtype."""
        results, dtype = results.copy(), self.question.result_dtype
        for index, result in np.ndenumerate(results):
            if not result.is_finite:
                self.context.singular("an infinite result")
            elif abs(result.value) > dtype.max and np.isinf(dtype.round(float(result.value))):
                results[index] = self.context.singular("a result that overflows")
        return results

    def _open_derivatives(self, wanted: Collection[str]) -> dict[str, list[Exact]]:
        by_input = [_open(tangent.shape) for tangent in self.question.tangents.values()]
        forward = [_open(self.question.cotangent.shape)]
        found = {"reverse": by_input, "forward": forward, "second": by_input}
        return {name: parts for name, parts in found.items() if name in wanted and by_input}

    def _copies(self, array: Array) -> Sequence[int]:
        """Say how many entries of a long row each entry of `array` stands for."""
        counts = self.question.counts
        return counts if counts is not None and array.shape == (len(counts),) else [1] * array.size

    def _derivatives(self, results: Array, wanted: Collection[str]) -> dict[str, list[Exact]]:
        question = self.question
        order = tape.history(results.flat)
        seeds: Sweep = {}
        for y, weight, copies in zip(
            results.flat, question.cotangent.flat, self._copies(results), strict=True
        ):
            seeds[y] = seeds.get(y, NO_TERMS) + Terms.single(mp.mpf(float(weight)) * copies)
        gradients = tape.pull_back(order, seeds)
        terms = {"reverse": self._by_input(gradients)}
        if "forward" in wanted or "second" in wanted:
            directions = {
                x: Terms.single(mp.mpf(float(step)))
                for name, tangent in question.tangents.items()
                for x, step in zip(self.inputs[name].flat, tangent.flat, strict=True)
                if x.is_finite
            }
            tangents = tape.push_forward(order, directions)
            terms["forward"] = [[tangents.get(y, NO_TERMS) for y in results.flat]]
            terms["second"] = self._by_input(tape.pull_back_along(order, gradients, tangents))
        found = {name: self._rounded(name, parts) for name, parts in terms.items()}
        self._allow_for_overflow(terms, found)
        self._allow_for_underflow(found)
        return found

    def _by_input(self, sweep: Sweep) -> list[list[Terms]]:
        def entry(x: Number, copies: int) -> Terms:
            terms = sweep.get(x, NO_TERMS) if x.is_finite else NO_TERMS
            return terms if copies == 1 else terms * Terms.single(1 / mp.mpf(copies))

        arrays = [self.inputs[name] for name in self.question.tangents]
        return [list(map(entry, x.flat, self._copies(x))) for x in arrays]

    def _rounded(self, quantity: str, parts: list[list[Terms]]) -> list[Exact]:
        question = self.question
        forms, eps = list(question.tangents.values()), question.dtype.eps
        if quantity == "forward":
            forms, eps = [question.cotangent], question.result_dtype.eps
        return [
            _exact(form.shape, [(t.value, t.size + t.spread) for t in part], eps)
            for form, part in zip(forms, parts, strict=True)
        ]

    def _allow_for_overflow(
        self, terms: dict[str, list[list[Terms]]], found: dict[str, list[Exact]]
    ) -> None:
        """Give leeway where a step of the chain rule can overflow though their sum does not."""
        working = self.question.dtype.working
        ceiling = mp.mpf(working.max) / MARGIN
        for part, exact in zip(terms["reverse"], found["reverse"], strict=True):
            for index, entry in enumerate(part):
                if entry.size > ceiling:
                    cancels = abs(entry.value) < entry.size * (1 - working.eps)
                    leeway = Leeway.INFINITE_OR_NAN if cancels else Leeway.INFINITE
                    exact.leeway.flat[index] = leeway
        # A tangent that overflows spreads to its whole row.
        strained = False
        for quantity, parts in terms.items():
            strained = strained or any(entry.size > ceiling for part in parts for entry in part)
            for exact in found[quantity] if strained and quantity != "reverse" else ():
                exact.leeway[...] = Leeway.INFINITE_OR_NAN

    def _allow_for_underflow(self, found: dict[str, list[Exact]]) -> None:
        """Widen the units where a step of the chain rule can be flushed to zero."""
        floor = self.question.dtype.working.tiny * MARGIN
        sizes = [np.abs(self.question.arrays[name]) for name in self.question.tangents]
        faint = self.context.faint or any(((size > 0) & (size < floor)).any() for size in sizes)
        for quantity, parts in found.items():
            for exact in parts:
                np.maximum(exact.unit, floor / 64, out=exact.unit, where=exact.unit > 0)
                if faint and quantity == "reverse":
                    exact.unit[exact.unit > 0] = np.inf
                elif faint:
                    exact.unit[...] = np.nan
