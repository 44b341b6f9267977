"""Tell a true 0 from one that rounding made, where an operation such as log is singular.

Zeros are too common to follow as they are made. The latest operations are kept, and gone through
only when a singular operation meets one.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanproof._diagnosis.reading.arrays import (
    all_finite,
    first_index,
    framework_of,
    is_inexact,
    limits,
    to_numpy,
)
from nanproof._diagnosis.sites import Site
from nanproof._diagnosis.tracking.cancellation import cancelled
from nanproof._diagnosis.tracking.operations import Flags, Operation, Tainted, reach, show_all
from nanproof._diagnosis.tracking.shadow import Labels, Shadow, storage_of
from nanproof._diagnosis.tracking.steps import Graph, Step, common_name

Operands = dict[int, NDArray[Any]]  # the float ones, by position

_OPERATIONS_KEPT = 64
_ENTRIES_KEPT = 2**27
# The operand that is singular, and the magnitude at which it is.
_SINGULAR = {
    **dict.fromkeys(("log", "log2", "log10", "norm", "pow", "reciprocal", "rsqrt", "sqrt"), (0, 0)),
    **dict.fromkeys(("atanh", "log1p"), (0, 1)),
    **dict.fromkeys(("div", "xlogy"), (1, 0)),
    "addcdiv": (2, 0),
}
_NEVER_ZERO = ("erfc", "exp", "exp2", "sigmoid", "softmax", "softplus")
_NEVER_ONE = ("erf", "exp", "sigmoid", "softmax", "tanh")
_PRODUCTS = ("div", "move", "mul", "pow", "reciprocal", "rsqrt", "square")
_SIGNS_DECIDE = ("norm", "prod")
_HOMOGENEOUS = ("matmul", "mean", "std", "var")
_EXACT = ("add", "clamp", "floor", "log", "relu", "round", "sub", "sum", "threshold", "where")
_UNDERSTOOD = {*_NEVER_ZERO, *_PRODUCTS, *_SIGNS_DECIDE, *_HOMOGENEOUS, *_EXACT}


@dataclass(frozen=True)
class Rounding:
    """Where a number that is not 0, or not 1, became it."""

    step: Step
    name: str
    site: Site
    detail: str
    is_cancellation: bool = False


class Zeros:
    """The latest forward operations, and what they show of a zero."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._recent: deque[tuple[Operation, Step]] = deque()
        self._entries = 0

    def add(self, operation: Operation, step: Step) -> None:
        self._recent.append((operation, step))
        self._entries += _size(operation)
        while len(self._recent) > _OPERATIONS_KEPT or self._entries > _ENTRIES_KEPT:
            self._entries -= _size(self._recent.popleft()[0])

    def examine(self, operation: Operation) -> Rounding | bool:
        """Return the rounding that put `operation` on its singular point, or True if none did.

        False means that it is not on such a point, or that it cannot be told.
        """
        name = common_name(operation.primitive)
        position, magnitude = _SINGULAR.get(name, (len(operation.operands), 0))
        if position >= len(operation.operands):
            return False
        if name == "pow" and np.all(to_numpy(operation.operands[-1]).real >= 1):
            return False
        x, snapshot = operation.operands[position], operation.values(position)
        if not (framework_of(x) or isinstance(x, int | float)):
            return False
        search = _Search(list(self._recent), self._graph)
        if not _has(snapshot, magnitude):
            is_root = name in ("sqrt", "rsqrt") and operation.results and framework_of(x)
            if not is_root or all_finite(operation.results[0]):
                return False
            return search.negative_by_cancellation(x, len(self._recent))[0] or False
        with np.errstate(all="ignore"):
            values = to_numpy(snapshot)
            labels = search.labels(x, values, len(self._recent))[np.abs(values) == magnitude]
        if labels.any():
            return search.roundings[int(labels[labels > 0][0]) - 1]
        return search.is_complete and not _is_vanished_constant(x, self._graph)

    def clear(self) -> None:
        self._recent.clear()


def _size(operation: Operation) -> int:
    return sum(math.prod(x.shape) for x in operation.results if framework_of(x))


def _has(x: Any, magnitude: int) -> bool:
    values = x.detach() if framework_of(x) == "torch" else to_numpy(x)
    return bool(((abs(values) if magnitude else values) == magnitude).any())


def _is_vanished_constant(x: Any, graph: Graph) -> bool:
    """Tell whether `x` may be a small number, which JAX and TensorFlow convert out of sight."""
    is_half = is_inexact(x) and limits(x)[0] == "float16"
    return is_half and len(x.shape) == 0 and not graph.is_made(x) and not to_numpy(x)


class _Search:
    """Labels each 0 or 1 that rounding made, in the operations that lead to one array."""

    def __init__(self, recent: list[tuple[Operation, Step]], graph: Graph) -> None:
        self._recent, self._graph = recent, graph
        self._shadow = Shadow()
        self._done: set[int] = set()
        self.roundings: list[Rounding] = []  # label 1 is the first
        self.is_complete = True

    def labels(self, x: Any, values: NDArray[Any], end: int) -> Labels:
        """Return the labels of `x`, as the operations before `end` left it."""
        none = np.zeros(values.shape, np.int32)
        is_special = (values == 0) | (np.abs(values) == 1)
        if not is_inexact(x) or not is_special.any():
            return none
        for time in reversed(range(end)):
            for output, result in enumerate(self._recent[time][0].results):
                if is_inexact(result) and storage_of(result) is storage_of(x):
                    if time not in self._done:
                        self._done.add(time)
                        # `values` is older than `result` if `x` has been overwritten since.
                        self._label(time, output, values if result is x else to_numpy(result))
                    return np.where(is_special, self._shadow.read(x), none)
        self.is_complete &= not self._graph.is_made(x)
        return none

    def negative_by_cancellation(self, x: Any, end: int) -> tuple[Rounding | None, Flags]:
        """Return the cancellation that made entries of `x` negative, if one did, and those."""
        for operation, step in reversed(self._recent[:end]):
            if operation.results and operation.results[0] is x and is_inexact(x):
                values = to_numpy(x)
                flags = np.asarray(cancelled(operation, step, values) & (values < 0))
                return _cancellation(operation, step, values, flags), flags
        return None, np.array(False)

    def _label(self, time: int, output: int, values: NDArray[Any]) -> None:
        operation, step = self._recent[time]
        floats = [i for i, x in enumerate(operation.operands) if is_inexact(x)]
        operands = {i: to_numpy(operation.values(i)) for i in floats}
        labels = self._inherited(time, output, values, operands)
        adds_nothing = common_name(operation.primitive) in ("add", "clamp") and any(
            _is_vanished_constant(operation.operands[i], self._graph) for i in floats
        )
        born = (values == 0) if adds_nothing else _rounded(operation, output, values, operands)
        born = np.asarray(born & (labels == 0))
        for part in (born & (values == 0), born & (values != 0)):
            if part.any():
                detail = _describe(operation, output, values, part, adds_nothing=adds_nothing)
                self.roundings.append(Rounding(step, operation.name, operation.site, detail))
                labels = np.where(part, len(self.roundings), labels)
        flags = cancelled(operation, step, values) & (values == 0) if not output else False
        found = [(_cancellation(operation, step, values, flags & (labels == 0)), flags)]
        if common_name(operation.primitive) in ("clamp", "relu"):  # which turns the error into 0
            found += [self.negative_by_cancellation(operation.operands[i], time) for i in floats]
        for cancellation, flags in found:
            if cancellation is not None:
                self.roundings.append(cancellation)
                labels = np.where(flags & (labels == 0), len(self.roundings), labels)
        self.is_complete &= _zeros_are_understood(operation, values, operands)
        self._shadow.write(operation.results[output], np.asarray(labels, np.int32))

    def _inherited(
        self, time: int, output: int, values: NDArray[Any], operands: Operands
    ) -> Labels:
        operation = self._recent[time][0]
        name = common_name(operation.primitive)
        labels = np.zeros(values.shape, np.int32)
        if name in _NEVER_ZERO:
            return labels
        given = {i: self.labels(operation.operands[i], x, time) for i, x in operands.items()}
        if operation.elementwise:
            for own in given.values():
                labels = np.where(labels, labels, own)
            for position, x in operands.items() if name == "mul" else ():  # a true 0 wins
                labels = np.where((x == 0) & (given[position] == 0), 0, labels)
            return labels
        sources = {i: Tainted(operands[i], own > 0, own) for i, own in given.items() if own.any()}
        for label in {label for source in sources.values() for label in source.distinct_labels()}:
            flags = reach(operation, sources, [label], output, values.shape)
            self.is_complete &= flags is not None
            labels = labels if flags is None else np.where(flags, label, labels)
        return labels


def _cancellation(
    operation: Operation, step: Step, values: NDArray[Any], flags: Flags
) -> Rounding | None:
    if not np.any(flags):
        return None
    index = first_index(np.asarray(flags))
    operands = show_all(operation.operands_at(index, values.shape))
    detail = f"{operation.primitive}({operands}) = {values[index]!s}"
    return Rounding(step, operation.name, operation.site, detail, is_cancellation=True)


def _rounded(operation: Operation, output: int, values: NDArray[Any], operands: Operands) -> Flags:
    """Flag the entries that are 0 or 1 only because this operation rounded them."""
    name, zeros = common_name(operation.primitive), np.asarray(values == 0)
    first = next(iter(operands.values()), None)
    if first is None:
        return np.zeros_like(zeros)
    if name in (*_NEVER_ZERO, *_NEVER_ONE) and first.shape == values.shape:
        ones = (np.abs(values) == 1) & (first != 0) & (name in _NEVER_ONE)
        return np.asarray(((zeros & (name in _NEVER_ZERO)) | ones) & np.isfinite(first))
    if operation.elementwise and name in _PRODUCTS:
        for position, x in enumerate(operation.operands):  # a mask of integers is a factor too
            if framework_of(x) or type(x) in (int, float):
                zeros = zeros & (to_numpy(operation.values(position)) != 0)
        return np.asarray(zeros)
    if name == "addcmul":
        return np.asarray(zeros & (first == 0) & (operands[1] != 0) & (operands[2] != 0))
    if name in ("add", "clamp"):  # with an epsilon that is too small for the dtype
        smallest = limits(operation.results[output])[2]
        is_lost = any(x.ndim == 0 and 0 < x.real < smallest for x in operands.values())
        ones = np.zeros_like(zeros)
        if operation.primitive == "add":  # or with a term that is too small to show beside 1
            x, y = to_numpy(operation.values(0)), to_numpy(operation.values(1))
            ones = (values == 1) & (((x == 1) & (y != 0)) | ((y == 1) & (x != 0)))
        return np.asarray((zeros & is_lost) | ones)
    if name in (*_SIGNS_DECIDE, *_HOMOGENEOUS) and zeros.any() and operation.replay:
        # Where small operands were the only reason, large ones give no 0.
        enlarge = np.sign if name in _SIGNS_DECIDE else _magnified
        probes = {position: enlarge(x) for position, x in operands.items() if x.ndim}
        return np.asarray(zeros & (to_numpy(operation.replay(probes)[output]) != 0))
    return np.zeros_like(zeros)


def _zeros_are_understood(operation: Operation, values: NDArray[Any], operands: Operands) -> bool:
    """Tell whether a 0 of this operation that `_rounded` does not flag is sure to be true."""
    if not operands or common_name(operation.primitive) in _UNDERSTOOD:
        return True
    if not operation.elementwise:  # it may only have moved them
        return bool((values != 0).all() or any((x == 0).any() for x in operands.values()))
    return not np.any((values == 0) & (next(iter(operands.values())) != 0))


def _magnified(x: NDArray[Any]) -> NDArray[Any]:
    """Return `x` times the power of two that brings its largest entry up to about 1."""
    exponent = int(np.frexp(np.abs(x).max(initial=0))[1])
    return x if np.iscomplexobj(x) else np.asarray(np.ldexp(x, max(-exponent, 0)))


def _describe(
    operation: Operation, output: int, values: NDArray[Any], born: Flags, *, adds_nothing: bool
) -> str:
    index = first_index(born)
    operands = operation.operands_at(index, values.shape)
    dtype, _, smallest, _ = limits(operation.results[output])
    limit = f"in {dtype}, whose smallest normal value is {smallest:.3g}"
    if values[index] != 0:
        how = f"after rounding to {dtype}"
    elif any(np.ndim(x) == 0 and np.isinf(x) for x in operands):
        how = "because of the infinity"
    else:
        how = f"with a constant that is 0 {limit}" if adds_nothing else f"an underflow {limit}"
    return f"{operation.primitive}({show_all(operands)}) = {values[index]!s}, {how}"
