"""One executed operation, and which operand entries reach which result entries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanproof._diagnosis.reading.arrays import Index, framework_of, is_inexact, to_numpy
from nanproof._diagnosis.sites import Site
from nanproof._diagnosis.tracking.shadow import Labels

Flags = NDArray[np.bool_]
Replay = Callable[[dict[int, NDArray[Any]]], Sequence[Any]]

_OPERANDS_SHOWN = 4


@dataclass
class Operation:
    """What a tracer saw."""

    name: str  # the forward operation, even in the backward pass
    primitive: str  # what really ran
    site: Site
    operands: Sequence[Any] = ()
    results: Sequence[Any] = ()
    backward: bool = False
    elementwise: bool = False
    is_differentiated: bool = True  # whether a backward pass may come through it
    is_whole_call: bool = False  # a nanproof function, seen from outside; its result is untraced
    is_exchange: bool = False  # between ranks, so that a result may come from no operand here
    # Runs it again with other values for the operands at the given positions.
    replay: Replay | None = None
    # Copies of the operands that it overwrote, by position.
    overwritten: dict[int, Any] = field(default_factory=dict)

    def values(self, position: int) -> Any:
        return self.overwritten.get(position, self.operands[position])

    def operands_at(self, index: Index, shape: Index) -> list[Any]:
        """Return each float operand's entry for a result's `index`, or all of it if none is."""
        found = []
        for position, operand in enumerate(self.operands):
            is_numeric = type(operand) is int or framework_of(operand) is not None
            if is_inexact(operand) or (self.elementwise and is_numeric):
                values = to_numpy(self.values(position))
                if self.elementwise or values.shape == shape or values.ndim == 0:
                    values = np.broadcast_to(values, shape)[index]
                found.append(values)
        return found


@dataclass
class Tainted:
    """An array that holds a NaN or an infinity."""

    values: NDArray[Any]
    bad: Flags
    labels: Labels

    def distinct_labels(self) -> list[int]:
        if self.labels.ndim == 0:
            return [int(self.labels)]
        return [int(label) for label in np.flatnonzero(np.bincount(self.labels[self.bad]))]

    def holding(self, labels: list[int]) -> Flags:
        """Flag the non-finite entries that bear one of `labels`."""
        if self.labels.ndim == 0:
            return self.bad if int(self.labels) in labels else np.zeros_like(self.bad)
        return self.bad & np.isin(self.labels, labels)


def reach(
    operation: Operation, sources: dict[int, Tainted], labels: list[int], output: int, shape: Index
) -> Flags | None:
    """Flag the entries of a result that depend on an operand entry with one of `labels`.

    Beyond elementwise operations this needs no rule for each operation: it runs again with NaN
    at those entries alone. With no labels, the flags are the entries that are bad even when every
    operand is finite. None means that it cannot be told.
    """
    if operation.elementwise:
        flags = np.zeros(shape, bool)
        for source in sources.values():
            flags |= source.holding(labels)
        return flags
    if operation.replay is None:
        return None
    probes = {}
    for position, source in sources.items():
        probes[position] = np.where(source.bad, 1, source.values)
        probes[position][source.holding(labels)] = np.nan
    try:
        probed = to_numpy(operation.replay(probes)[output])
    except Exception:  # such as a solver that refuses NaN
        return None
    if probed.shape != shape:
        return None
    return np.asarray(np.isnan(probed) if labels else ~np.isfinite(probed))


def show_all(operands: list[Any]) -> str:
    """Write the operands of a call. A fused layer has a dozen."""
    shown = [_show(x) for x in operands[:_OPERANDS_SHOWN]]
    return ", ".join(shown + ["..."] * (len(operands) > _OPERANDS_SHOWN))


def _show(values: Any) -> str:
    """Write a number, or sum up an array."""
    if np.ndim(values) == 0:
        return str(values[()])
    if values.size <= 4:
        return f"[{', '.join(map(str, values.ravel()))}]"
    return f"<shape {values.shape}, from {values.min()!s} to {values.max()!s}>"
