"""Give every non-finite entry a label that names its cause, whatever the framework.

Labels travel forward with the entries, so one that a `where` or a slice discards is forgotten.
"""

from collections import deque
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nanproof._diagnosis.reading.arrays import (
    all_finite,
    bad_rows,
    census,
    first_index,
    framework_of,
    is_inexact,
    is_shard,
    stored_values,
    to_numpy,
    unwrap,
)
from nanproof._diagnosis.sites import Site
from nanproof._diagnosis.tracking.births import MASK_MAKERS, born
from nanproof._diagnosis.tracking.causes import Cause, Clue, Kind
from nanproof._diagnosis.tracking.history import Context, History
from nanproof._diagnosis.tracking.operations import Flags, Operation, Tainted, reach
from nanproof._diagnosis.tracking.overflows import Overflows, taken_for_overflow
from nanproof._diagnosis.tracking.shadow import UNTRACKED, Labels, Named, Role, Shadow

# In a small array this many entries of a new fault get a label each, so that the report quotes
# one that reached the result. In a large array, labels are merged, since each one costs a pass.
_EXAMPLES = 8
_SMALL = 4096
_DIVISORS = {"div": 1, "reciprocal": 0}  # their positions


class Provenance:
    """The causes of the non-finite values of one run."""

    def __init__(self) -> None:
        self.shadow = Shadow()
        self.overflows = Overflows()
        self.alarms: list[Cause] = []  # overflows of which a nanproof function took the limit
        self.history = History()
        self._context: Context | None = None  # of the operation that is being recorded
        self.latest_fault: Cause | None = None
        self.latest_made: Cause | None = None  # as that, but not one that was given
        self.traces_numpy = False
        self._causes: dict[int, Cause] = {}
        self._time = 0
        self._recent: deque[Tainted] = deque(maxlen=16)
        self._untraced: Cause | None = None
        self._call: Site | None = None  # the nanproof call in progress
        self._call_faults: list[Cause] = []  # the faults that it was given
        self._call_overflows: list[Cause] = []  # and the infinities that it takes for overflows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Let go of the arrays, which a traceback would otherwise keep alive."""
        self.shadow.clear()
        self.history.clear()

    def name_inputs(self, inputs: list[tuple[str, Any]], *, role: Role) -> None:
        """Learn the names of arrays that were there before the run."""
        for name, leaf in inputs:
            if is_inexact(x := unwrap(leaf)):
                is_weight = getattr(x, "requires_grad", False) and x.is_leaf
                is_weight = is_weight or hasattr(leaf, "trainable")
                x = stored_values(x.detach()) if is_shard(x) else x
                self.shadow.name(x, name, "state" if is_weight else role)

    def record(self, operation: Operation) -> None:
        """Label the non-finite entries of an operation's results."""
        self._time += 1
        if operation.site != self._call:
            self._call, self._call_faults, self._call_overflows = operation.site, [], []
        results = {
            position: result
            for position, result in enumerate(operation.results)
            if is_inexact(result) and not all_finite(result)
        }
        self._context = self.history.add(operation, is_finite=not results)
        if self.overflows and operation.primitive in _DIVISORS:
            self.overflows.note_divisor(
                self._sources(operation).get(_DIVISORS[operation.primitive])
            )
        in_nanproof = operation.site.function is not None and not operation.backward
        if not results and not in_nanproof:
            return
        sources = self._sources(operation)
        if in_nanproof:
            self._note_arguments(operation, sources)
            # An alarm's products are finite unless it goes off.
            goes_off = operation.is_whole_call or (results and operation.primitive == "mul")
            if operation.site.is_alarm and goes_off:
                self.alarms += [cause for cause in self._call_overflows if cause.culprit]
        for position, result in results.items():
            tainted = self._label(operation, sources, position, to_numpy(result))
            self.shadow.write(result, tainted.labels)
            self.overflows.note_result(tainted)
            if tainted.values.size <= _SMALL or framework_of(result) == "tensorflow":
                self._recent.append(tainted)
            self._note_fault(tainted)
            if operation.is_whole_call:
                self.latest_fault = self._untraced = min(
                    self._causes_of(tainted), key=Cause.urgency
                )

    def record_failure(self, operation: Operation) -> None:
        """Note the faults that an operation was given, when it raises."""
        for source in self._sources(operation).values():
            self._note_fault(source)

    def record_untraced(self, kind: Kind, name: str, site: Site, message: str) -> None:
        """Note a fault that is known only by the warning of an operation that was not traced."""
        self._time += 1
        is_nan, parent = kind is Kind.INVALID, self.latest_fault
        if parent and (parent.is_nan or not is_nan or name in ("log", "sqrt")):
            parent = None
        self._untraced = Cause(kind, is_nan, name, site, self._time, message, parent=parent)
        self.latest_fault = self._untraced
        self._add(self._untraced)

    def causes_in(self, x: Any, site: Site) -> list[Cause]:
        """Return the causes of the non-finite entries of a result or a gradient."""
        tainted = self._read(x, x, Operation("return", "return", site))
        if tainted is None:
            return []
        causes = self._causes_of(tainted)
        # A write that no tracer saw can put a NaN under the label of an infinity.
        if np.isnan(tainted.values).any() and not any(cause.is_nan for cause in causes):
            causes.append(Cause(Kind.UNSEEN, True, "return", site, 0, census(tainted.values)))
        return causes

    def _add(self, cause: Cause) -> int:
        label = len(self._causes) + 1
        self._causes[label] = cause
        self.overflows.add(label, cause)
        return label

    def _causes_of(self, tainted: Tainted) -> list[Cause]:
        return [self._causes[label] for label in tainted.distinct_labels()]

    def _note_fault(self, tainted: Tainted) -> None:
        # What a formula makes and a fresh buffer holds is usually about to be thrown away.
        faults = [
            cause
            for cause in self._causes_of(tainted)
            if (culprit := cause.culprit)
            and culprit.kind is not Kind.UNINITIALISED
            and (culprit.site.function is None or culprit.kind is Kind.INPUT)
        ]
        if faults:
            self.latest_fault = latest = min(faults, key=Cause.urgency)
            if latest.chain[0].kind is not Kind.INPUT:
                self.latest_made = latest

    def _note_arguments(self, operation: Operation, sources: dict[int, Tainted]) -> None:
        for source in sources.values():
            self._note_fault(source)
            for cause in self._causes_of(source):
                culprit = cause.culprit
                if culprit and (culprit.site != operation.site or culprit.kind is Kind.INPUT):
                    self._call_faults.append(cause)
            for label in taken_for_overflow(operation, source):
                origin = (cause := self._causes[label]).chain[0]
                if origin.site != operation.site or origin.time == 0:
                    self._call_overflows.append(cause)

    # Reading operands

    def _sources(self, operation: Operation) -> dict[int, Tainted]:
        return {
            position: tainted
            for position, operand in enumerate(operation.operands)
            if (tainted := self._read(operand, operation.values(position), operation))
        }

    def _read(self, x: Any, snapshot: Any, operation: Operation) -> Tainted | None:
        if not is_inexact(x) or all_finite(snapshot):
            return None
        values = to_numpy(snapshot)
        tainted = Tainted(values, np.asarray(~np.isfinite(values)), self.shadow.read(x))
        if UNTRACKED in tainted.distinct_labels():
            tainted.labels = self._adopt(x, tainted, operation)
        if operation.site.function is not None:
            # To the other nanproof functions, an infinite input is as valid as a mask.
            overflows = taken_for_overflow(operation, tainted)
            for label in tainted.distinct_labels():
                cause = self._causes[label]
                if cause.kind is Kind.INPUT and not cause.is_nan and label not in overflows:
                    mask = self._add(Cause(Kind.MASK, False, cause.op, cause.site, 0, cause.detail))
                    tainted.labels = np.where(tainted.labels == label, mask, tainted.labels)
        return tainted

    def _adopt(self, x: Any, tainted: Tainted, operation: Operation) -> Labels:
        """Label the entries that no traced operation made.

        The labels are not stored, so an input is reported at the use that reached the result.
        """
        values = tainted.values
        named = self.shadow.named(x)
        if named is None:
            # Some copies, such as a trip through NumPy, pass through no traced operation.
            for earlier in reversed(self._recent):
                if values.ndim and _same(earlier.values, values):
                    return earlier.labels
            if np.isnan(values).any() or (values.ndim and (values == np.inf).any()):
                named = next((n for n in self.shadow.inputs() if _same(n.array, values)), None)
            if named is None and np.isnan(values).any():  # a data pipeline is not traced
                data = (n for n in self.shadow.inputs() if n.role != "state")
                named = next((n for n in data if _has_a_bad_row_of(n.array, values)), None)
        labels = tainted.labels
        untracked = tainted.holding([UNTRACKED])
        nans, negative = np.isnan(values), values.real == -np.inf
        for flags in (
            untracked & nans,
            untracked & ~nans & negative,
            untracked & ~nans & ~negative,
        ):
            if flags.any():
                label = self._add(self._stranger(x, values, flags, named, operation))
                is_whole = np.array_equal(flags, tainted.bad)
                labels = np.array(label, np.int32) if is_whole else np.where(flags, label, labels)
        return labels

    def _stranger(
        self, x: Any, values: NDArray[Any], flags: Flags, named: Named | None, operation: Operation
    ) -> Cause:
        """Return the cause of untracked entries that are all NaN, all -inf or all +inf."""
        value = values[first_index(flags)]
        is_nan = bool(np.isnan(value))
        name, site = operation.name, operation.site
        if named is not None:
            entry = Tainted(np.asarray(value), np.array(True), np.array(UNTRACKED, np.int32))
            is_overflow = value.real > 0 or bool(taken_for_overflow(operation, entry))
            is_fault = is_nan or (named.role != "constant" and is_overflow)
            original = values if named.array is x else to_numpy(named.array)
            held = str(value) if np.isfinite(original).all() else census(original)
            kind = Kind.INPUT if is_fault else Kind.MASK
            cause = Cause(kind, is_nan, name, site, 0, f"{named.name} holds {held}")
            if named.role == "state":
                return replace(cause, clues=frozenset([Clue.IN_STATE]))
            clues = frozenset([Clue.MAY_BE_MISSING_DATA] if is_nan else [])
            return replace(cause, clues=clues, **bad_rows(original))
        if guess := self._guess(x, is_nan, operation):
            return replace(guess, is_guess=True)
        if not is_nan:
            kind = Kind.MASK if site.function is None else Kind.EXACT
            return Cause(kind, False, name, site, self._time, str(value))
        if name == "return":
            return Cause(Kind.UNSEEN, True, name, site, self._time + 1, census(values))
        if values.ndim == 0:
            return Cause(Kind.WRITTEN, True, name, site, self._time, "nan")
        detail = f"an array that no traced operation made holds {census(values)}"
        return Cause(Kind.INPUT, True, name, site, 0, detail)

    def _guess(self, x: Any, is_nan: bool, operation: Operation) -> Cause | None:
        """Return the likely cause of a value that left the traced arrays, as by `float(loss)`."""
        is_result = operation.name == "return"
        if framework_of(x) not in (None, "numpy") or not (is_result or self.traces_numpy):
            return None
        is_number = type(x) is float
        if is_number and not is_result and (operation.site.function or not is_nan):
            return None  # a constant
        guess = self.latest_fault if is_nan or is_number else self._untraced
        if guess is not None and guess.is_nan == is_nan:
            return guess
        if is_nan and (is_result or not is_number):
            for named in self.shadow.inputs():
                if np.isnan(to_numpy(named.array)).any():
                    return self.causes_in(named.array, operation.site)[0]
        return None

    # Labelling results

    def _label(
        self, operation: Operation, sources: dict[int, Tainted], output: int, values: NDArray[Any]
    ) -> Tainted:
        result = Tainted(values, np.asarray(~np.isfinite(values)), np.array(UNTRACKED, np.int32))
        nans = np.asarray(np.isnan(values))
        unexplained = result.bad.copy()
        is_small = all(t.values.size <= _SMALL for t in [result, *sources.values()])

        def claim(flags: Flags, parent: int | None) -> None:
            flags = flags & unexplained
            parts = [flags & nans]
            if parent is None or not self._causes[parent].is_nan:
                parts.append(flags & ~nans)
            for part in parts:
                if part.any():
                    self._assign(operation, output, result, np.asarray(part), parent, is_small)
                    unexplained[...] &= ~part

        groups = self._groups(sources, is_small)
        has_one_suspect = len(groups) == 1 and self._causes[groups[0][0]].culprit is not None
        must_probe = operation.elementwise or is_small or not has_one_suspect
        for group in groups:
            flags = reach(operation, sources, group, output, values.shape) if must_probe else None
            claim(unexplained if flags is None else flags, group[0])
            if not unexplained.any():
                return result
        if groups and not operation.elementwise:
            # A maximum can drop the probe's NaN, so see that what is left is really born here.
            own = reach(operation, sources, [], output, values.shape)
            if own is not None:
                for group in groups:
                    claim(~own, group[0])
        claim(unexplained, None)
        return result

    def _groups(self, sources: dict[int, Tainted], is_small: bool) -> list[list[int]]:
        """Return the operands' labels, most urgent first, in groups that are followed as one."""
        labels = sorted({label for s in sources.values() for label in s.distinct_labels()})
        labels.sort(key=lambda label: self._causes[label].urgency())
        if is_small and len(labels) <= 2 * _EXAMPLES:
            return [[label] for label in labels]
        groups: dict[object, list[int]] = {}
        for label in labels:
            cause = self._causes[label]
            culprit = cause.culprit
            groups.setdefault((cause.is_nan, culprit and culprit.site), []).append(label)
        return list(groups.values())

    def _assign(
        self,
        operation: Operation,
        output: int,
        result: Tainted,
        flags: Flags,
        label: int | None,
        is_small: bool,
    ) -> None:
        """Label entries of a result that are all NaN or all infinite, and that `label` reached."""
        is_nan = bool(np.isnan(result.values[first_index(flags)]))
        parent = None if label is None else self._causes[label]
        inherited = self._inherited(operation, parent, is_nan)
        if inherited is not None:
            parent, label = inherited, self._add(inherited)
        if parent and parent.is_nan == is_nan and (parent.backward or not operation.backward):
            _paint(result, flags, label)
            return
        starts = np.flatnonzero(flags)[:_EXAMPLES] if is_small else [flags.argmax()]
        for i, start in enumerate(starts):
            cause = born(
                operation,
                output,
                result.values,
                int(start),
                parent=parent,
                context=self._context,
                time=self._time,
            )
            new = self._add(cause)
            if i:
                flags = flags.copy()
                flags.flat[:start] = False
            _paint(result, flags, new)

    def _inherited(self, operation: Operation, parent: Cause | None, is_nan: bool) -> Cause | None:
        """Return the fault in a nanproof function's arguments that a value made in it stands for.

        A formula passes a NaN or an infinity on by testing for it and writing a constant.
        """
        function = operation.site.function
        if function is None or operation.backward or parent in self._call_faults:
            return None
        if parent and parent.culprit and parent.culprit.site != operation.site:
            return None
        faults = [
            fault
            for fault in self._call_faults
            if is_nan or not (fault.is_nan or (function in MASK_MAKERS and fault.kind is Kind.POLE))
        ]
        if is_nan:
            faults = faults or self._call_overflows
        else:  # an overflow may be excluded, and the alarm tells if it is not
            faults = [fault for fault in faults if fault not in self._call_overflows]
        return min(faults, key=Cause.urgency, default=None)


def _paint(tainted: Tainted, flags: Flags, label: int | None) -> None:
    if tainted.labels.ndim == 0 and int(tainted.labels) in (UNTRACKED, label):
        # The first label covers every entry, until later ones paint over their share.
        tainted.labels = np.array(label, np.int32)
    else:
        tainted.labels = np.where(flags, np.array(label, np.int32), tainted.labels)


def _has_a_bad_row_of(x: Any, batch: NDArray[Any]) -> bool:
    if not batch.ndim or len(shape := getattr(x, "shape", ())) != batch.ndim:
        return False
    if tuple(shape[1:]) != batch.shape[1:] or all_finite(x):
        return False
    row, values = batch[bad_rows(batch)["rows"][0]], to_numpy(x)
    return any(_same(values[i, ...], np.asarray(row)) for i in bad_rows(values)["rows"])


def _same(x: Any, values: NDArray[Any]) -> bool:
    if tuple(getattr(x, "shape", ())) != values.shape:
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(to_numpy(x).astype(values.dtype), values, equal_nan=True)
