"""What the outcomes of a user's function are held to, where there is no oracle."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ._calls import Outcome
from ._dtypes import FLOAT_TYPES, Array

#: The default tolerance, in units of the result's eps.
_EPS_ALLOWED = 64


@dataclass(frozen=True)
class Standard:
    """The options of `assert_conformant` that say what counts as a fault."""

    #: The names of the inputs that are differentiated by.
    varied: list[str]
    allow_nan: bool
    allow_infinite_gradients: bool
    rtol: float | None
    atol: float | None

    def complaints(self, outcomes: dict[str, Outcome]) -> Iterator[tuple[str, str]]:
        """Yield each target that is at fault, and how. The first of each array is its reference."""
        references: dict[str, tuple[str, Array, str]] = {}
        for target, outcome in outcomes.items():
            if outcome.fault:
                yield target, outcome.fault
            for quantity, label, got, dtype in self._parts(outcome):
                # The default integer differs by framework.
                kind = "integer" if got.dtype.kind in "iu" else dtype
                other, want, other_kind = references.setdefault(label, (target, got, kind))
                may_be_infinite = quantity == "value" or self.allow_infinite_gradients
                if not self.allow_nan and np.isnan(got).any():
                    yield target, f"{label} is NaN{_first(np.isnan(got))[1]}"
                elif not may_be_infinite and np.isinf(got).any():
                    yield target, f"{label} is infinite{_first(np.isinf(got))[1]}"
                elif (got.shape, kind) != (want.shape, other_kind):
                    forms = f"{kind} {got.shape}, but {other_kind} {want.shape}"
                    yield target, f"{label} is {forms} on {other}"
                elif (differs := self._differs(got, want, dtype)).any():
                    index, place = _first(differs)
                    values = f"{got[index]!s}, but {want[index]!s}"
                    yield target, f"{label} differs{place}: {values} on {other}"

    def _parts(self, outcome: Outcome) -> Iterator[tuple[str, str, Array, str]]:
        labels = {"value": ["the value"], "reverse": [f"the gradient by {x}" for x in self.varied]}
        for quantity, arrays in outcome.arrays.items():
            for part in zip(labels[quantity], arrays, outcome.dtypes[quantity], strict=True):
                yield quantity, *part

    def _differs(self, got: Array, want: Array, dtype: str) -> Array:
        if dtype not in FLOAT_TYPES:
            return np.asarray(got != want)
        got, want, kind = got.astype(np.float64), want.astype(np.float64), FLOAT_TYPES[dtype]
        rtol = _EPS_ALLOWED * kind.eps if self.rtol is None else self.rtol
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        atol = max(rtol * largest, kind.tiny) if self.atol is None else self.atol
        with np.errstate(all="ignore"):
            return np.asarray(~np.isclose(got, want, rtol, atol, equal_nan=True))


def _first(marked: Array) -> tuple[tuple[int, ...], str]:
    index = tuple(int(i) for i in np.argwhere(marked)[0])
    count = int(marked.sum())
    place = f" at {list(index)}" if index else ""
    return index, place + (f" and {count - 1} more" if count > 1 else "")
