"""What a watcher needs of each framework: to read a step, and to undo it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from nanproof._diagnosis.reading.trees import Pairs
from nanproof._diagnosis.reporting.report import Explanation
from nanproof._diagnosis.running.call import Call

DONATED = "The step's arrays were donated, so the state before it is gone."


@dataclass(frozen=True)
class Reading:
    """What a step showed, or one of its backward passes."""

    loss: float | None = None
    gradient_norm: float | None = None
    spoiled: str = ""  # the first array other than the loss that is not finite
    scale: float | None = None  # a loss scaler's
    is_scaled_gradient: bool = False  # whether that scaler will skip what is spoiled
    is_bad_elsewhere: bool = False  # on another rank
    part: str = ""  # of the step, if it has several


Judge = Callable[[Reading], None]


class Guard:
    """One framework's state. A guard holds on to it only from `save` to `release`."""

    # Whether it judged the step while that ran, so that the result need not be read.
    has_judged = False
    # Whether every rank replays the step, and so has to run it just once.
    is_in_lockstep = False

    def __init__(self, call: Call, judge: Judge) -> None:
        """`call` is the first, and has not run yet."""

    def save(self, call: Call) -> None:
        """Remember the state before a step."""

    def watching(self) -> AbstractContextManager[Any]:
        """Let the step run in the block."""
        return nullcontext()

    def updates(self) -> Pairs:
        """Return the state after the step, less any that is known to be finite and says nothing."""
        return []

    def before(self, name: str) -> Any:
        """Return what one of the `updates` held before the step, if that is known."""

    def restore(self) -> str:
        """Put the state back, and say what is gone."""
        return ""

    def replaying(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def agree(self, reading: Reading, report: Explanation) -> tuple[Reading, Explanation, str]:
        """Return the findings of the guilty rank, and words for where that is."""
        return reading, report, ""

    def release(self) -> None:
        """Let go of what `save` remembered."""
