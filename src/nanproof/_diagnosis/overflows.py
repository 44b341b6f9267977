"""Keep the overflows that may have left a finite value wrong, as `x / inf` does."""

import numpy as np

from .causes import Cause, Kind
from .operations import Tainted

_KEPT = 256


class Overflows:
    """One that becomes -inf is left out unless it divides, since masks are often made that way."""

    def __init__(self) -> None:
        self._causes: dict[int, Cause] = {}  # by label
        self._masks: set[int] = set()
        self._divisors: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._causes)

    def add(self, label: int, cause: Cause) -> None:
        is_own = cause.site.function is None and not cause.backward
        if cause.kind is Kind.OVERFLOW and is_own and len(self._causes) < _KEPT:
            self._causes[label] = cause

    def note_result(self, result: Tainted) -> None:
        for label in (self._causes.keys() & result.distinct_labels()) - self._masks:
            if np.all(result.values.real[result.holding([label])] < 0):
                self._masks.add(label)

    def note_divisor(self, divisor: Tainted | None) -> None:
        self._divisors.update(divisor.distinct_labels() if divisor else ())

    def unmasked(self) -> list[Cause]:
        """Return the first of each line and operation."""
        found: dict[object, Cause] = {}
        for label, cause in self._causes.items():
            if label in self._divisors or label not in self._masks:
                found.setdefault((cause.site, cause.op), cause)
        return list(found.values())
