"""Compare an outcome with the exact answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ._calls import Outcome, is_result
from ._dtypes import Array, FloatType
from ._oracle.evaluate import Exact, Leeway
from ._problems import Problem
from ._records import LIMITS


class Miss(NamedTuple):
    """What was wrong with one quantity, and a small input that shows it."""

    quantity: str
    message: str
    example: str = ""


@dataclass
class Verdict:
    #: The largest error of each quantity, in units.
    errors: dict[str, float] = field(default_factory=dict)
    misses: list[Miss] = field(default_factory=list)


class Part(NamedTuple):
    """One array of a quantity, brought back to one sample along each step of the first axis."""

    quantity: str
    number: int
    #: Of an entry that the layout repeats, this is the copy that is furthest off.
    got: Array
    #: Its unit is NaN also where the rules allow two results.
    exact: Exact
    errors: Array


def errors_in_units(got: Array, exact: Exact, dtype: FloatType) -> Array:
    """Measure each entry's error. A special value that is missed, or made up, is infinitely off."""
    want, unit, leeway = exact
    with np.errstate(all="ignore"):
        # An overflow stands for whichever number past the largest is nearest to the truth.
        sign = np.sign(got)
        meant = np.where(np.isinf(got), sign * np.maximum(dtype.max, sign * want), got)
        gap = np.maximum(np.abs(meant - want) - dtype.tiny * dtype.eps, 0)
        # Below the normal range a number may count as zero.
        gap = np.where(np.abs(got) <= dtype.tiny, np.minimum(gap, np.abs(want) - dtype.tiny), gap)
        errors = np.maximum(gap, 0) / unit
    errors = np.where((unit == 0) | np.isnan(errors), np.inf, errors)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    allowed = np.where(np.isnan(got), Leeway.INFINITE_OR_NAN, Leeway.INFINITE) <= leeway
    anything = np.isnan(unit) | (np.isinf(unit) & ~np.isnan(got))
    return np.where(same | anything | (allowed & ~np.isfinite(got)), 0.0, errors)


def label(problem: Problem, quantity: str, number: int) -> str:
    if is_result(quantity):
        return "value" if quantity == "value" else "forward derivative"
    kind = "gradient" if quantity == "reverse" else "second derivative"
    return f"{kind} by {list(problem.samples.tangents)[number]}"


def _extremes(got: Array, sources: Array, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Return each entry's least and greatest copy, and whether it has a copy at all.

    The least is NaN if any copy is, and the greatest only if all are.
    """
    low, high, placed = np.full(shape, np.inf), np.full(shape, np.nan), np.zeros(shape, bool)
    got, sources = got.astype(np.float64).ravel(), sources.ravel()
    with np.errstate(invalid="ignore"):
        np.minimum.at(low.reshape(-1), sources, got)
        np.fmax.at(high.reshape(-1), sources, got)
    placed.reshape(-1)[sources] = True
    return low, high, placed


def _measure_part(
    problem: Problem, quantity: str, number: int, got: Array, wanted: frozenset[str]
) -> Part | Miss:
    sources = problem.sources(quantity, number)
    if got.shape != sources.shape:
        name = label(problem, quantity, number)
        return Miss(quantity, f"the {name} has shape {got.shape}, not {sources.shape}")
    readings = problem.expected(quantity, number, wanted)
    if problem.relative and quantity == "value":
        share = problem.relative / LIMITS[quantity]
        readings = [r._replace(unit=np.fmax(r.unit, share * np.abs(r.value))) for r in readings]
    if problem.absolute:
        readings = [r._replace(unit=r.unit + problem.absolute / LIMITS[quantity]) for r in readings]
    low, high, placed = _extremes(got, sources, readings[0].value.shape)
    dtype = problem.precision(quantity, number)
    below, above = (
        np.min([errors_in_units(copy, exact, dtype) for exact in readings], axis=0)
        for copy in (low, high)
    )
    if quantity == "value" and problem.record.never_negative:
        below = np.where(low < 0, np.inf, below)
    value, unit, leeway = readings[0]
    settled = placed & (leeway == Leeway.NONE)
    for one, other in zip(readings[0], readings[-1], strict=True):
        settled &= (one == other) | (np.isnan(one) & np.isnan(other))
    exact = Exact(value, np.where(settled, unit, np.nan), leeway)
    errors = np.where(placed, np.maximum(below, above), 0)
    return Part(quantity, number, np.where(below >= above, low, high), exact, errors)


def measure(problem: Problem, outcome: Outcome, wanted: frozenset[str]) -> list[Part | Miss]:
    """Measure every array of an outcome. One of the wrong shape is a miss outright."""
    return [
        _measure_part(problem, quantity, number, got, wanted)
        for quantity, arrays in outcome.arrays.items()
        for number, got in enumerate(arrays)
    ]


def example(problem: Problem, quantity: str, sample: int) -> str:
    """Write out one sample, with the directions that `quantity` is taken along."""
    samples, text = problem.samples, problem.describe(sample)
    if quantity in ("reverse", "second"):
        text += f", cotangent {samples.cotangent[sample].tolist()}"
    if quantity in ("forward", "second"):
        text += f", tangents {[tangent[sample].tolist() for tangent in samples.tangents.values()]}"
    return text


def mismatch(
    name: str, index: Sequence[Any], got: float, want: float | str, error: float, limit: float
) -> str:
    place = f" at {[int(i) for i in index]}" if index else ""
    return f"{name}{place}: got {got!r}, not {want} ({error:.3g} units, {limit:g} allowed)"


def oddness(arrays: Iterable[Array]) -> float:
    """Measure how far an input is from plain numbers. Special values are the furthest."""
    floats = np.concatenate([x.ravel() for x in arrays if x.dtype.kind == "f"])
    exponents = np.abs(np.frexp(floats[np.isfinite(floats)])[1])
    specials = np.isinf(floats).sum() + 2 * np.isnan(floats).sum()
    return float(exponents.max(initial=0) + 2000 * specials)


def plainest(problem: Problem, off: Array) -> Array:
    """Keep the marks of the one sample whose input is the least odd."""
    arrays = problem.samples.arrays.values()
    chosen = min(np.unique(np.nonzero(off)[0]), key=lambda n: oddness(x[n, ...] for x in arrays))
    kept = np.zeros_like(off)
    kept[chosen] = off[chosen]
    return kept


def explain(problem: Problem, part: Part, off: Array) -> Miss:
    """Describe the worst of the entries that are marked as `off`."""
    index = np.unravel_index(np.where(off, part.errors, -1).argmax(), off.shape)
    got, want, error = (float(array[index]) for array in (part.got, part.exact.value, part.errors))
    name = label(problem, part.quantity, part.number)
    message = mismatch(name, index[1:], got, want, error, LIMITS[part.quantity])
    if (count := len(set(np.nonzero(off)[0]))) > 1:
        message += f"; {count} of {len(off)} samples are off"
    return Miss(part.quantity, message, example(problem, part.quantity, int(index[0])))


def judge(problem: Problem, outcome: Outcome, parts: list[Part | Miss]) -> Verdict:
    """Hold an outcome's measured parts to the limits."""
    verdict = Verdict()
    for part in parts:
        if isinstance(part, Miss):
            verdict.misses.append(part)
            continue
        quantity, worst = part.quantity, float(part.errors.max(initial=0))
        verdict.errors[quantity] = max(verdict.errors.get(quantity, 0), worst)
        got = outcome.dtypes[quantity][part.number]
        wanted = problem.dtype(quantity, part.number).name
        if got != wanted:
            name = label(problem, quantity, part.number)
            verdict.misses.append(Miss(quantity, f"the {name} is {got}, not {wanted}"))
        if (off := part.errors > LIMITS[quantity]).any():
            verdict.misses.append(explain(problem, part, off))
    return verdict
