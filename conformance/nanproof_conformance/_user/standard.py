"""What `assert_conformant` holds the outcomes of a user's function to."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .._calls import Call, Outcome
from .._dtypes import FLOAT_TYPES, Array
from .._judge import errors_in_units
from .._modes import FIRST_ORDER
from .._oracle.evaluate import Exact
from .numerical import Numerical

#: The default tolerance, in units of the result's eps.
_EPS_ALLOWED = 64
_VALUE = "the value"


def _labels(call: Call) -> list[str]:
    return [_VALUE, *(f"the gradient by {name}" for name in call.tangents)]


def expectations(numerical: Numerical | None, call: Call) -> dict[str, Exact]:
    """Return the value and the numerical gradients, with their units, as far as they are found."""
    if numerical is None or (truth := numerical.at(call.arrays)) is None:
        return {}
    cotangent = call.cotangent if "reverse" in call.quantities else None
    found = numerical.widened(truth, FLOAT_TYPES[call.dtype], cotangent)
    return dict(zip(_labels(call), found, strict=False))


@dataclass(frozen=True)
class Standard:
    """The options of `assert_conformant` that say what counts as a fault."""

    allow_nan: bool
    allow_infinite_gradients: bool
    numerical_gradients: bool
    rtol: float | None
    atol: float | None

    def complaints(
        self, outcomes: dict[str, Outcome], call: Call, expected: dict[str, Exact]
    ) -> Iterator[tuple[str, str]]:
        """Yield each place that is at fault, and how. The first of each array is its reference."""
        references: dict[str, tuple[str, Array, str]] = {}
        for place, outcome in outcomes.items():
            if outcome.fault:
                yield place, outcome.fault
            arrays = [x for name in FIRST_ORDER for x in outcome.arrays.get(name, ())]
            dtypes = [x for name in FIRST_ORDER for x in outcome.dtypes.get(name, ())]
            for label, got, dtype in zip(_labels(call), arrays, dtypes, strict=False):
                # The default integer differs by framework.
                kind = "integer" if got.dtype.kind in "iu" else dtype
                other, want, other_kind = references.setdefault(label, (place, got, kind))
                may_be_infinite = label == _VALUE or self.allow_infinite_gradients
                exact = expected.get(label)
                if not self.allow_nan and np.isnan(got).any():
                    yield place, f"{label} is NaN{_first(np.isnan(got))[1]}"
                elif not may_be_infinite and np.isinf(got).any():
                    yield place, f"{label} is infinite{_first(np.isinf(got))[1]}"
                elif (got.shape, kind) != (want.shape, other_kind):
                    forms = f"{kind} {got.shape}, but {other_kind} {want.shape}"
                    yield place, f"{label} is {forms} on {other}"
                elif (differs := self._differs(got, want, dtype, exact)).any():
                    index, where = _first(differs)
                    yield (
                        place,
                        f"{label} differs{where}: {got[index]!s}, but {want[index]!s} on {other}",
                    )
                elif (
                    label != _VALUE and exact and (off := self._not_slopes(got, dtype, exact)).any()
                ):
                    index, where = _first(off)
                    yield (
                        place,
                        (
                            f"{label} is {got[index]!s}{where}, but the values have the slope "
                            f"{exact.value[index]:.7g}. If that is meant, pass "
                            "numerical_gradients=False."
                        ),
                    )

    def _units_allowed(self, dtype: str) -> float:
        return _EPS_ALLOWED if self.rtol is None else self.rtol / FLOAT_TYPES[dtype].eps

    def _differs(self, got: Array, want: Array, dtype: str, exact: Exact | None) -> Array:
        if dtype not in FLOAT_TYPES:
            return np.asarray(got != want)
        got, want, kind = got.astype(np.float64), want.astype(np.float64), FLOAT_TYPES[dtype]
        allowed = self._units_allowed(dtype)
        atol: Array | float = kind.tiny if self.atol is None else self.atol
        if self.atol is None and exact is not None and exact.unit.shape == want.shape:
            # An entry with no slope of its own to go by takes the middling unit of those with one.
            known = np.isfinite(exact.unit)
            usual = np.median(exact.unit[known]) if known.any() else 0
            atol = atol + allowed * np.where(known, exact.unit, usual)
        with np.errstate(all="ignore"):
            return np.asarray(~np.isclose(got, want, allowed * kind.eps, atol, equal_nan=True))

    def _not_slopes(self, got: Array, dtype: str, exact: Exact) -> Array:
        allowed = max(self._units_allowed(dtype), _EPS_ALLOWED)
        exact = exact._replace(unit=exact.unit + (self.atol or 0) / allowed)
        errors = errors_in_units(got.astype(np.float64), exact, FLOAT_TYPES[dtype])
        return np.asarray(self.numerical_gradients & np.isfinite(got) & (errors > allowed))


def _first(marked: Array) -> tuple[tuple[int, ...], str]:
    index = tuple(int(i) for i in np.argwhere(marked)[0])
    count = int(marked.sum())
    place = f" at {list(index)}" if index else ""
    return index, place + (f" and {count - 1} more" if count > 1 else "")
