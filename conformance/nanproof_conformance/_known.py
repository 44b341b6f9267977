"""Failures that are known and out of the library's hands. Each one fails once it stops failing."""

from dataclasses import dataclass

from ._judge import Miss
from ._matrix import Target
from ._problems import Problem


@dataclass(frozen=True)
class KnownFailure:
    """One quantity of one problem, on the targets that are named."""

    function: str
    problem: str
    dtypes: tuple[str, ...]
    targets: tuple[str, ...]
    quantity: str
    #: Words of the failure's message, so that no other failure can hide behind this one.
    symptom: str
    reason: str

    def covers(self, target: Target, problem: Problem) -> bool:
        return (
            (self.function, self.problem) == (problem.record.name, problem.name)
            and problem.samples.dtype.name in self.dtypes
            and target.name in self.targets
        )


KNOWN_FAILURES: list[KnownFailure] = []


def settle(
    target: Target, problem: Problem, quantities: tuple[str, ...], misses: list[Miss]
) -> tuple[str, list[Miss]]:
    """Return the status that `misses` earn, and the notes to show for it."""
    allowed = []
    for known in KNOWN_FAILURES:
        if known.covers(target, problem) and known.quantity in (*quantities, "call"):
            others = [
                miss
                for miss in misses
                if miss.quantity != known.quantity or known.symptom not in miss.message
            ]
            if len(others) == len(misses):
                others.append(
                    Miss(known.quantity, f"expected to fail, but does not: {known.reason}")
                )
            else:
                allowed.append(Miss(known.quantity, known.reason))
            misses = others
    if misses:
        return "failed", misses
    return ("expected" if allowed else "passed"), allowed
