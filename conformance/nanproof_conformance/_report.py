"""The record of a run, and its JSON form."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import asdict, dataclass, field
from typing import TypeVar

from ._grades import GRADES
from ._judge import Miss
from ._typed_json import typed

#: Raised when an older reader could misread the file. Adding a key does not raise it.
FORMAT = 1

#: The target of the results that compare all the others with each other.
AGREEMENT = "agreement"

#: From worst to best. The frameworks' own functions get `GRADES` in their place. Format 1 has
#: "expected" for a known failure, though the suite excuses none.
STATUSES = ("failed", "expected", "passed", "not run")

_Key = TypeVar("_Key", bound=Hashable)


@dataclass
class _Header:
    format: int


@dataclass
class Result:
    """How one target did on one problem."""

    #: "backend/mode/device", or `AGREEMENT`.
    target: str
    function: str
    dtype: str
    inputs: str
    problem: str
    status: str
    #: The largest error in each quantity that was checked, in units. None stands for infinity.
    errors: dict[str, float | None] = field(default_factory=dict)
    notes: list[Miss] = field(default_factory=list)
    #: The command that repeats a failure.
    repeat: str = ""

    @property
    def backend(self) -> str:
        return self.target.partition("/")[0]

    @property
    def reason(self) -> str:
        """Say why it did not pass."""
        return self.notes[0].message if self.notes else self.status

    @property
    def is_native(self) -> bool:
        return "/native/" in self.target


@dataclass
class Report:
    """All that a run found."""

    command: str
    #: Of Python, the platform and each library that is installed.
    versions: dict[str, str]
    limits: dict[str, float]
    seconds: float = 0.0
    #: Each target that the suite knows, with the reason why it was not run, or "".
    targets: dict[str, str] = field(default_factory=dict)
    #: What else was left out, in words.
    not_run: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)

    @property
    def ours(self) -> list[Result]:
        return [result for result in self.results if not result.is_native]

    @property
    def natives(self) -> list[Result]:
        return [result for result in self.results if result.is_native]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.ours if result.status == "failed"]

    @property
    def ran_anything(self) -> bool:
        return any(result.status != "not run" for result in self.ours)

    def worst_errors(self) -> dict[tuple[str, str], dict[str, float]]:
        """Return each function's and dtype's largest errors against the oracle, by quantity."""
        worst: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        for result in self.ours:
            # The worked cases have a tolerance of their own, and so another unit.
            if result.target != AGREEMENT and result.inputs != "cases":
                cell = worst[result.function, result.dtype]
                for quantity, error in result.errors.items():
                    cell[quantity] = max(cell.get(quantity, 0), as_number(error))
        return {key: cell for key, cell in worst.items() if cell}

    def to_json(self) -> str:
        data = {"format": FORMAT, **asdict(self)}
        for result in data["results"]:
            result["notes"] = [note._asdict() for note in result["notes"]]
        return json.dumps(data, allow_nan=False) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Read a report that this or an earlier release wrote, or raise a ValueError."""
        try:
            data = json.loads(text)
            version = typed(_Header, data).format
            if version > FORMAT:
                raise ValueError(f"it has format {version}, and this release reads {FORMAT}")
            report = typed(cls, data)
        except (TypeError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ValueError(f"it is not a conformance report: {error}") from None
        for number, result in enumerate(report.results):
            known = (*GRADES, "not run") if result.is_native else STATUSES
            if result.status not in known:
                raise ValueError(
                    f"results[{number}] has the unknown status {result.status!r}, "
                    f"which is none of {', '.join(known)}"
                )
        if not report.ran_anything:
            raise ValueError("it has no results of any check that ran")
        return report


def as_number(error: float | None) -> float:
    return float("inf") if error is None else error


def grouped(results: Iterable[Result], key: Callable[[Result], _Key]) -> dict[_Key, list[Result]]:
    groups: dict[_Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def worst_status(results: Iterable[Result]) -> str:
    present = {result.status for result in results}
    return next((status for status in (*STATUSES[:3], *GRADES) if status in present), "not run")


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.status for result in results)
    names = {"expected": "failed as expected"}
    listed = [f"{counts[s]} {names.get(s, s)}" for s in (*GRADES, *STATUSES) if counts[s]]
    return ", ".join(listed) or "not run"
