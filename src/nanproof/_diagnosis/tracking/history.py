"""What went on around an operation: the formula that it is part of, and the zeros it was given."""

from dataclasses import dataclass

from nanproof._diagnosis.sites import Site
from nanproof._diagnosis.tracking.operations import Operation
from nanproof._diagnosis.tracking.steps import Graph, Step, common_name
from nanproof._diagnosis.tracking.zeros import Rounding, Zeros


@dataclass(frozen=True)
class Context:
    """A forward operation's place in the computation."""

    step: Step
    rounding: Rounding | None = None  # what put it on its singular point
    is_truly_singular: bool = False  # it is on that point, and no rounding put it there

    @property
    def is_singular(self) -> bool:
        return self.rounding is not None or self.is_truly_singular


def _is_slope_of(step: Step, power: Step) -> bool:
    """Tell whether `step` is the lower power that JAX makes for a derivative."""
    if len(step.inputs) != 2 or len(power.inputs) != 2 or step.inputs[0] is not power.inputs[0]:
        return False
    lower, own = step.inputs[1].constant, power.inputs[1].constant
    return lower is not None and own is not None and abs(own - 1 - lower) < 1e-3


class History:
    def __init__(self) -> None:
        self._graph = Graph()
        self._zeros = Zeros(self._graph)
        # A backward operation knows only the line and the name of its forward one.
        self._contexts: dict[tuple[Site, str], Context] = {}

    def add(self, operation: Operation, *, is_finite: bool) -> Context | None:
        """Note an operation, and return its context, or that of its forward operation."""
        name, primitive = common_name(operation.name), common_name(operation.primitive)
        known = self._contexts.get((operation.site, name))
        if operation.backward:
            return known
        # JAX computes parts of a derivative in the forward pass, under the operation's name.
        if known and primitive not in (name, "move") and known.step.is_elementwise:
            return known
        may_fail = operation.is_differentiated or not is_finite
        found = may_fail and operation.site.function is None and self._zeros.examine(operation)
        step = self._graph.add(operation)
        self._zeros.add(operation, step)
        if known and primitive == "pow" and _is_slope_of(step, known.step):
            return known
        if primitive == "move" and step.name != name:
            return Context(Step("move"))
        context = Context(step, found if isinstance(found, Rounding) else None, found is True)
        if known and known.is_singular and (known.step is step or not context.is_singular):
            return known if known.step is step else context
        if primitive == name or step.name in (name, "other_norm"):
            self._contexts[operation.site, name] = context
        return context

    def clear(self) -> None:
        self._zeros.clear()
        self._graph.clear()
