"""Overflows that may have left a finite value wrong, as `x / inf` does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanproof._diagnosis.tracking.causes import Cause, Kind
from nanproof._diagnosis.tracking.operations import Flags, Operation, Tainted

_KEPT = 256

# The nanproof functions that take `+inf` for an overflow, and those that take `-inf` for one too.
_OF_LOGITS = frozenset(
    """attention cross_entropy entropy_from_logits js_divergence_from_logits
    kl_divergence_from_logits linear_cross_entropy linear_log_prob log_prob log_softmax logcumsumexp
    logsumexp segment_log_softmax segment_logsumexp segment_softmax softmax""".split()  # noqa: SIM905
)
_OF_VECTORS = frozenset(
    """angle cosine_similarity norm normalize rms_normalize standardize std var
    weight_entropy""".split()  # noqa: SIM905
)
LOUD_FUNCTIONS = _OF_LOGITS | _OF_VECTORS


def is_overflow(function: str | None, values: NDArray[Any]) -> Flags:
    """Tell which entries one of those functions takes for an overflow."""
    return np.asarray(np.isinf(values) if function in _OF_VECTORS else values == np.inf)


def taken_for_overflow(operation: Operation, given: Tainted) -> list[int]:
    """Return the labels of an operand that a nanproof function takes for an overflow."""
    site = operation.site
    if site.function not in LOUD_FUNCTIONS or (operation.is_whole_call and not site.is_alarm):
        return []
    flags = is_overflow(site.function, given.values)
    return [label for label in given.distinct_labels() if flags[given.holding([label])].any()]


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
