"""An `Op` declares a function to the backends, and a `Task` is one use of it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

# "elementwise" formulas work entry by entry, on operands that broadcast. "row" and "reduction"
# formulas work along the last axis and keep it: the first gives a value for each entry, and the
# second one for each row. Kernels are derived for these three. "other" formulas get none.
Kind: TypeAlias = Literal["elementwise", "row", "reduction", "other"]


class Op:
    """A formula, with the hand-written forms that may stand in for it.

    Each form takes the formula's arrays, and is there only because it is measurably faster.

    Attributes
    ----------
    formula : `formula(backend, *arrays, *options)`, in plain array operations. It always works, to
        any order of derivative, and every other route is held to it.
    closed_form : the value and gradient on graph nodes, in place of the derived ones
    plain_form : the name, in `_backends.tensorflow.plain`, of the form for a graph's ordinary rows
    lean_form : the value and gradient in a few in-place steps, for devices that have no kernel
    composite : whether all its work on whole rows is done by other ops, which it applies
    planner : what plans the launches of an op whose kernels are not derived; given the incoming
        gradient too, and the forward plan if that kept anything, those of the first gradient
    sized : whether its first option is the task's `width`, which may change from step to step
    native : given a backend, its route to the framework's own fused operation, if it has one
    """

    def __init__(
        self,
        formula: Callable[..., Any],
        kind: Kind,
        *,
        closed_form: Callable[..., Any] | None = None,
        plain_form: str | None = None,
        lean_form: Any = None,
        composite: bool = False,
        planner: Callable[..., Any] | None = None,
        sized: bool = False,
        native: Callable[[Any], Callable[..., Any] | None] | None = None,
    ) -> None:
        self.formula, self.kind = formula, kind
        self.closed_form, self.plain_form, self.lean_form = closed_form, plain_form, lean_form
        self.composite, self.planner, self.native = composite, planner, native
        self.sized, self.has_kernel = sized, kind != "other"
        # For people to read, and for a compiled program to find the op again.
        self.name = formula.__name__.lstrip("_")
        self.path = f"{formula.__module__}:{formula.__name__}"

    def __repr__(self) -> str:
        return self.name


def op(kind: Kind, **forms: Any) -> Callable[[Callable[..., Any]], Op]:
    """Declare the formula below as an `Op`."""
    return lambda formula: Op(formula, kind, **forms)


class Task(NamedTuple):
    """Everything about a computation but its arrays. Hashable, so that it can key a compilation.

    Its arrays may include None for an absent option, and Python numbers, which a kernel takes by
    value. The first is always an array.
    """

    op: Op
    dtype: str  # of the result; a half is computed in float32
    axis: int | None = None  # negative; None if the formula has no rows
    squeeze: bool = False  # drop the axis, which the formula reduced to size 1
    options: tuple[Any, ...] = ()
    scalar: bool = False  # the formula goes on to reduce the whole array, as a mean loss does
    width: int = 1  # what a reduction leaves of the axis
    index_dtype: str | None = None  # the result's dtype, if it holds indices

    def result_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The shape of the result, given the one that the arrays broadcast to."""
        if self.scalar:
            return ()
        if self.op.kind != "reduction" or self.axis is None:
            return tuple(shape)
        axis = self.axis + len(shape)
        return (*shape[:axis], *([] if self.squeeze else [self.width]), *shape[axis + 1 :])
