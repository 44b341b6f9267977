"""What is known about one NaN or infinity."""

import enum
from dataclasses import dataclass

from .arrays import Index
from .sites import Site


class Kind(enum.Enum):
    """How a non-finite value came to be."""

    INPUT = enum.auto()  # it was there before the function ran
    MASK = enum.auto()  # an infinity that the user wrote or passed in
    EXACT = enum.auto()  # an infinity that is the right answer of a nanproof function
    WRITTEN = enum.auto()  # a NaN constant
    UNINITIALISED = enum.auto()
    OVERFLOW = enum.auto()
    POLE = enum.auto()  # such as log(0) and 1 / 0
    INVALID = enum.auto()  # a NaN made of operands that were not NaN
    CARRIED = enum.auto()  # a value of the forward pass that entered the backward pass


@dataclass(frozen=True, eq=False)
class Cause:
    """One link in the chain from an origin to a non-finite entry."""

    kind: Kind
    is_nan: bool
    op: str
    site: Site
    time: int  # the number of the operation that made it; 0 for an input
    detail: str  # such as "div(1.0, 0.0) = inf"
    index: Index = ()
    backward: bool = False
    has_zero_operand: bool = False
    is_guess: bool = False
    parent: "Cause | None" = None

    @property
    def chain(self) -> "list[Cause]":
        """The links from the origin to this one."""
        return [*self.parent.chain, self] if self.parent else [self]

    @property
    def culprit(self) -> "Cause | None":
        """The first link that is a fault, which a deliberate infinity is not."""
        if self.parent and (earlier := self.parent.culprit):
            return earlier
        deliberate = self.kind in (Kind.MASK, Kind.EXACT, Kind.CARRIED)
        return None if deliberate else self

    def urgency(self) -> tuple[bool, bool, int, bool]:
        """Sort first the cause that best explains an entry which several causes reach."""
        culprit = self.culprit
        return not self.is_nan, culprit is None, (culprit or self).time, not self.backward
