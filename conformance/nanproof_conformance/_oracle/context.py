"""What a definition knows about the row that it is evaluating, and what it notes about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, nan
from typing import TypeAlias

from .._dtypes import FloatType
from .tape import Input, Number, add_up

Row: TypeAlias = Sequence[Input]
Mask: TypeAlias = Sequence[bool] | None

NAN = Number(nan)
INF = Number(inf)
NEG_INF = Number(-inf)
NOUGHT = Number(0)


class UnspecifiedError(Exception):
    """The rules allow more than one result for this row."""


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

    def count(self, index: int) -> int:
        return 1 if self.counts is None else self.counts[index]

    def total(self, terms: Mapping[int, Number]) -> Number:
        """Sum over a row, given the terms by their index."""
        return add_up(term * self.count(index) for index, term in terms.items())

    def by_convention(self, reason: str, value: Number = NOUGHT) -> Number:
        """Note that the value is a convention, and return it."""
        self.value_convention = self.slope_convention = reason
        return value

    def singular(self, reason: str, value: Number = NOUGHT) -> Number:
        """Note that the value has no derivative, and return it."""
        self.slope_convention = reason
        return value


def kept(row: Row, where: Mask = None) -> dict[int, Input]:
    """Return the entries that exist, by their index."""
    return {index: entry for index, entry in enumerate(row) if where is None or where[index]}
