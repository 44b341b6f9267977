"""Compare the backends and modes with each other."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ._dtypes import Array
from ._judge import Miss, Part, Verdict, example, label
from ._problems import Problem
from ._records import LIMITS

#: The share of draws in which two backends may round a near-tie to different sides.
_NEAR_TIES = 1e-5


@dataclass
class Agreement:
    """Collects what every target gave for each problem."""

    _parts: dict[Problem, dict[str, list[Part]]] = field(default_factory=lambda: defaultdict(dict))
    _draws: dict[Problem, dict[str, Array]] = field(default_factory=lambda: defaultdict(dict))

    def add_parts(self, problem: Problem, target: str, parts: list[Part | Miss]) -> None:
        self._parts[problem][target] = [part for part in parts if isinstance(part, Part)]

    def add_draws(self, problem: Problem, target: str, draws: Array) -> None:
        self._draws[problem][target] = draws.astype(np.int32)

    def verdict(self, problem: Problem) -> Verdict | None:
        """Judge a problem, if at least two targets have answered it."""
        if len(parts := self._parts[problem]) > 1:
            return _compare_numbers(problem, parts)
        return _compare_draws(draws) if len(draws := self._draws[problem]) > 1 else None


def _compare_numbers(problem: Problem, by_target: dict[str, list[Part]]) -> Verdict:
    """Hold the two targets that are furthest apart to the sum of their bounds."""
    groups: dict[tuple[str, int], dict[str, Part]] = defaultdict(dict)
    for target in sorted(by_target):
        for part in by_target[target]:
            groups[part.quantity, part.number][target] = part
    verdict = Verdict()
    for (quantity, number), parts in groups.items():
        names, dtype = list(parts), problem.precision(quantity, number)
        exact = parts[names[0]].exact
        if len(parts) < 2 or not exact.value.size:
            continue
        got = np.stack([part.got for part in parts.values()])
        clipped = np.clip(got, -dtype.max, dtype.max)
        with np.errstate(all="ignore"):
            gap = np.maximum(np.ptp(clipped, axis=0) - dtype.tiny, 0)
            apart = np.where(gap == 0, 0, gap / exact.unit)
        apart = np.where(np.isnan(got).any(axis=0), np.inf, apart)
        agreed = (
            np.isnan(got).all(axis=0) | np.isnan(exact.unit) | (np.abs(exact.value) > dtype.max)
        )
        apart = np.where(agreed, 0, apart)
        verdict.errors[quantity] = max(verdict.errors.get(quantity, 0), float(apart.max()))
        if apart.max() > 2 * LIMITS[quantity]:
            index = np.unravel_index(apart.argmax(), apart.shape)
            values = np.array([each[index] for each in got])
            low, high = np.argsort(values)[[0, -1]]
            sides = " but ".join(f"{float(values[n])!r} on {names[n]}" for n in (low, high))
            message = f"the {label(problem, quantity, number)} is {sides}"
            verdict.misses.append(
                Miss(quantity, message, example(problem, quantity, int(index[0])))
            )
    return verdict


def _compare_draws(by_target: dict[str, Array]) -> Verdict:
    """The error of draws is the number of them that differ."""
    (first, reference), *others = sorted(by_target.items(), key=lambda item: item[0])
    verdict = Verdict({"draws": 0})
    for name, draws in others:
        same_shape = draws.shape == reference.shape
        differing = int(np.count_nonzero(draws != reference)) if same_shape else draws.size
        verdict.errors["draws"] = max(verdict.errors["draws"], differing)
        if differing > 1 + _NEAR_TIES * draws.size:
            message = f"{differing} of {draws.size} draws differ between {first} and {name}"
            verdict.misses.append(Miss("value", message))
    return verdict
