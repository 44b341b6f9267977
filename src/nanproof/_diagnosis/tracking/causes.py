"""What is known about one NaN or infinity."""

import enum
from dataclasses import dataclass

from nanproof._diagnosis.reading.arrays import Index
from nanproof._diagnosis.sites import Site
from nanproof._diagnosis.tracking.history import Context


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
    UNSEEN = enum.auto()  # a NaN that no traced operation made


class Clue(enum.Enum):
    """A fact about the operands, on which a cure depends."""

    ZERO_OPERAND = enum.auto()
    POLE_OF_GAMMA = enum.auto()
    NEGATIVE_BASE = enum.auto()  # of a power
    ALMOST_ONE = enum.auto()  # the first one is within rounding of 1 or -1
    EMPTY_ROW = enum.auto()  # one has a row of -inf
    LENGTH_IN_RANGE = enum.auto()  # the dtype can hold the Euclidean length of the first
    MAY_BE_MISSING_DATA = enum.auto()  # a NaN in an input that is no weight
    IN_STATE = enum.auto()  # in an input that is a weight, or an optimizer's state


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
    length: int = 0  # of the first axis of the array that it was made in
    rows: Index = ()  # the places along that axis that are not finite
    backward: bool = False
    is_guess: bool = False
    parent: "Cause | None" = None
    dtype: str = ""
    largest: str = ""  # that the dtype holds
    context: Context | None = None
    clues: frozenset[Clue] = frozenset()

    @property
    def passed_backward(self) -> bool:
        """Whether it came through a backward pass."""
        return any(link.backward for link in self.chain)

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
