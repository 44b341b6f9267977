"""What a definition knows about the row that it is evaluating, and what it notes about it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, isinf, nan
from typing import TypeAlias

from .._dtypes import FloatType
from .tape import Input, Number, add_up, history

Row: TypeAlias = Sequence[Input]
Mask: TypeAlias = Sequence[bool] | None

NAN = Number(nan)
INF = Number(inf)
NEG_INF = Number(-inf)
NOUGHT = Number(0)

#: A framework rounds each step of the chain rule, so a step that comes within this factor of
#: either end of the dtype's range may be lost.
MARGIN = 256


class UnspecifiedError(Exception):
    """The rules allow more than one result for this row, though NaN only if they say so."""

    def __init__(self, *, may_be_nan: bool = False) -> None:
        self.may_be_nan = may_be_nan


@dataclass
class Context:
    """One evaluation of a definition.

    A long row is given by its distinct entries, and `counts` says how often each occurs. The
    conventions are the rules that were applied where mathematics gives no answer: a framework
    that answers otherwise there is different, not wrong.
    """

    dtype: FloatType
    counts: Sequence[int] | None = None
    value_convention: str = ""
    slope_convention: str = ""
    #: Whether a derivative rests on a number at the very end of the dtype's range.
    faint: bool = False
    #: The inputs whose gradient an overflow makes NaN, and the results whose tangent it does.
    loud: set[Number] = field(default_factory=set)

    def count(self, index: int) -> int:
        return 1 if self.counts is None else self.counts[index]

    def total(self, terms: Mapping[int, Number]) -> Number:
        """Sum over a row, given the terms by their index."""
        return add_up(term * self.count(index) for index, term in terms.items())

    def probability(self, exact: Number) -> Number:
        """Allow for the loss of a subnormal probability, and of the terms that it multiplies."""
        working = self.dtype.working
        if exact.value >= working.tiny * MARGIN:
            return exact
        doubt = Input(1)
        doubt.spread /= 4 * working.eps
        doubt.size = doubt.spread if exact.value < working.tiny else 0
        return exact * doubt

    def divisor(self, exact: Number) -> Number:
        """Note that derivatives are divided by this number, and return it."""
        self.faint |= bool(0 < abs(exact.value) < self.dtype.working.tiny * MARGIN)
        return exact

    def result(self, exact: Number) -> Number:
        """Note a result that its allowed error may make infinite, and so a constant. Return it."""
        self.faint |= bool(abs(abs(exact.value) / self.dtype.max - 1) < 4 * self.dtype.working.eps)
        return exact

    def overflows(self, exact: Number) -> bool:
        return isinf(self.dtype.working.round(float(exact.value)))

    def alarm(self, result: Number, sources: Sequence[Number]) -> Number:
        """Return a result, with NaN derivatives if it has `sources` in an overflowed row."""
        if not sources:
            return result
        result = Number(result.value)
        self.loud.update([result, *(x for x in history(sources) if isinstance(x, Input))])
        return self.singular("an overflow", result)

    def by_convention(self, reason: str, value: Number = NOUGHT) -> Number:
        """Note that the value is a convention, and return it."""
        self.value_convention = self.slope_convention = reason
        return value

    def singular(self, reason: str, value: Number = NOUGHT) -> Number:
        """Note that the value has no derivative, and return it."""
        self.slope_convention = reason
        return value


def if_infinite(entries: Iterable[Number]) -> list[Number]:
    """Return all the entries of vectors if one of them is infinite, and else none."""
    entries = list(entries)
    return entries if any(abs(entry.value) == inf for entry in entries) else []


def kept(row: Row, where: Mask = None) -> dict[int, Input]:
    """Return the entries that exist, by their index."""
    return {index: entry for index, entry in enumerate(row) if where is None or where[index]}
