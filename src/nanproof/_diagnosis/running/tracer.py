"""What the tracers of all frameworks have in common."""

import abc
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nanproof._diagnosis.reading.trees import Pairs
from nanproof._diagnosis.running.call import Call, Outcome
from nanproof._diagnosis.tracking.provenance import Provenance


class NeedsPlainArguments(Exception):
    """The function fails if its arguments are differentiated."""


class Tracer(abc.ABC):
    """Reports one framework's operations to a `Provenance`, and takes its gradients."""

    # Whether it has seen an operation that may give other numbers when nothing traces it.
    may_differ_untraced = False

    def __init__(self, provenance: Provenance, differentiate_arguments: bool) -> None:
        self.provenance = provenance
        self.differentiate_arguments = differentiate_arguments

    def prepare(self, call: Call) -> Call:
        """Return the call with arguments that can be traced and differentiated."""
        return call

    @abc.abstractmethod
    def tracing(self) -> AbstractContextManager[None]:
        """Trace within the block."""

    def run(self, call: Call) -> Outcome:
        return call.run()

    def gradients(self, call: Call, loss: Any) -> Pairs:
        """Return the named gradients of a scalar."""
        return []

    def own_losses(self) -> Pairs:
        """Return the losses that the function differentiated itself, and may not have returned."""
        return []

    def unchecked(self, call: Call) -> list[str]:
        """Say which gradients were not taken, though a loss has them."""
        return []

    def own_gradients(self) -> Pairs:
        """Return the named gradients that the function stored itself."""
        return []

    def updates(self) -> Pairs:
        """Return the named state that the last run changed."""
        return []

    def untraced(self, call: Call) -> AbstractContextManager[Any]:
        """Let a run in the block be as the user's own would be, but one that `restore` undoes."""
        return nullcontext()

    def run_untraced(self, call: Call, *, differentiate_arguments: bool) -> Outcome:
        """Run inside `untraced`. The outcome has the gradients."""
        return call.run()

    def on_fast_paths(self, provenance: Provenance) -> "Tracer | None":
        """Return a tracer that sees less but switches less off, if the framework allows one."""
        return None

    def is_obstacle(self, error: Exception) -> bool:
        """Tell whether `error` only says that an argument cannot be differentiated."""
        return False

    def value_of(self, x: Any) -> Any:
        """Return the array that bears the labels of `x`, which may be a variable."""
        return x

    def name_of(self, x: Any, default: str) -> str:
        named = self.provenance.shadow.named(x)
        return named.name if named else default

    def restore(self) -> None:  # noqa: B027
        """Undo what the function did to state that was there before it ran."""
