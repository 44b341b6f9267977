"""The error that a watcher raises, and its words."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from nanproof._diagnosis.reporting.report import Explanation
from nanproof._diagnosis.watching.guard import Reading

_VALUES_SHOWN = _ROWS_SHOWN = 8
_GROWTH = 10


class NonFiniteError(FloatingPointError):
    """A watched training step had a loss or a gradient that is not finite.

    Attributes
    ----------
    step : int
        The number of that step, counted from 0.
    explanation : Explanation
        What `explain` found when the step was run again.
    arguments : tuple
        The step's positional arguments, which hold the batch.
    keywords : dict
        Its keyword arguments.
    """

    step: int
    explanation: Explanation
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets no arguments, which may be huge or bound to a device."""
        return type(self), self.args, vars(self) | {"arguments": (), "keywords": {}}


def symptom(reading: Reading) -> str:
    if reading.loss is not None and not math.isfinite(reading.loss):
        return f"the loss is {reading.loss}"
    if reading.is_scaled_gradient:
        return f"the loss scaler keeps skipping steps, and its scale is down to {reading.scale:g}"
    return f"{reading.spoiled or 'a gradient'} is not finite"


def rows_at_fault(report: Explanation, batch_sizes: set[int]) -> list[str]:
    """An array does not say what its axes are, so one is taken for the batch by its size."""
    if not report._rows or report._length not in batch_sizes:
        return []
    more = len(report._rows) - _ROWS_SHOWN
    rows = ", ".join(map(str, report._rows[:_ROWS_SHOWN])) + f" and {more} more" * (more > 0)
    return [f"Rows at fault, if the first axis there is the batch of {report._length}: {rows}"]


def trends(history: Sequence[Reading]) -> list[str]:
    """Give the latest losses and gradient norms, and say if they had been growing."""
    series = {
        "losses": _finite(reading.loss for reading in history),
        "gradient norms": _finite(reading.gradient_norm for reading in history),
    }
    lines = [
        f"Recent {name}: {', '.join(f'{x:.4g}' for x in values[-_VALUES_SHOWN:])}"
        for name, values in series.items()
        if values
    ]
    if growing := [name for name, values in series.items() if _has_grown(values)]:
        lines.append(
            f"The {' and '.join(growing)} had been growing. That is divergence, and no function "
            "cures it: lower the learning rate, or clip the gradients."
        )
    return lines


def _finite(values: Iterable[float | None]) -> list[float]:
    return [x for x in values if x is not None and math.isfinite(x)]


def _has_grown(values: list[float]) -> bool:
    """One spike is a bad batch, so the last two have to be large."""
    sizes = [abs(x) for x in values]
    usual = statistics.median_low(sizes[: len(sizes) // 2]) if len(sizes) > 2 else math.inf
    return min(sizes[-2:], default=0) > _GROWTH * usual > 0
