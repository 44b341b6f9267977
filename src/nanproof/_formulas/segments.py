"""Row operations on segments: the entries of the last axis that share an id."""

import math
from typing import Any

from nanproof._core.backend import Backend
from nanproof._core.typing import Array

# A scatter adds one entry at a time, so a long segment is summed as a tree with this many branches.
_BRANCHES = 32
_LONGEST = 2**31 - 1
# How far a compiler that computes an entry twice may move it.
_SLACK = 2.0**-18


def is_past(mask: Array | None, ids: Array, count: Array | int) -> Array:
    """True at an entry that is not excluded, and whose id is too large."""
    return ids >= count if mask is None else (ids >= count) & mask


class Renumbering:
    """Numbers the segments that have entries below the number of entries, in their order.

    Attributes
    ----------
    ids : the new ids. Padding stays negative, and an id that was too large still is.
    count : the number of entries
    """

    def __init__(self, backend: Backend, ids: Array, count: Any) -> None:
        xp, self._backend, self._old_count = backend.xp, backend, count
        self.count = backend.length(ids)
        if not isinstance(self.count, int):
            self.count = backend.cast(self.count, backend.dtype_of(ids))
        inside = xp.where(ids >= count, count - 1, ids)
        self._sorted = xp.sort(inside)
        # The last of equal ids has their number, so the last segment stays the last.
        new = xp.searchsorted(self._sorted, inside, side="right") - 1
        new = backend.cast(new, backend.dtype_of(ids))
        self.ids = xp.where(ids >= count, self.count, xp.where(ids < 0, ids, new))

    def spread(self, values: Array, fill: float) -> Array:
        """Rows with a value for each old segment, from rows with one for each new."""
        backend, xp, old, count = self._backend, self._backend.xp, self._sorted, self._old_count
        following = xp.concat([old[1:], old[-1:] + 1], axis=0)
        places = xp.where((old >= 0) & (old < following), old, count)
        is_used = backend.scatter_sum(backend.cast(places >= 0, "float32"), places, count + 1) > 0
        return xp.where(is_used, backend.scatter_sum(values, places, count + 1), fill)[..., :count]


class Segments:
    """Has `RowOperations`, whose results stand at every entry of their segment.

    An id below 0 joins the first segment, and one of `count` or more the last.
    """

    def __init__(self, backend: Backend, ids: Array, count: Any) -> None:
        xp, ids = backend.xp, backend.flatten(ids)
        self._backend, self._length = backend, backend.length(ids)
        # One segment is spare, so that there is always room for padding.
        self._count, self._room = count, count + 1
        ids = xp.where(ids >= count, count - 1, ids)
        self._ids = ids = xp.where(ids < 0, 0, ids)
        self._positions = backend.cast(backend.arange(self._length, ids), "int32")

        # Each level of the tree: the slot that each of the last level's joins, and how many it has.
        self._levels: list[tuple[Array, Any]] = []
        longest = self._length if isinstance(self._length, int) else _LONGEST
        widths = [_BRANCHES**k for k in range(1, 7) if _BRANCHES**k < longest]
        ranks = backend.cast(xp.argsort(xp.argsort(ids)), backend.dtype_of(ids)) if widths else None
        below, length = None, self._length
        if not isinstance(length, int) and not isinstance(count, int):  # both are a graph's tensors
            length = backend.cast(length, backend.dtype_of(count))
        for width in [*widths, None]:
            slots = ids if width is None else ids + ranks // width
            room = self._room if width is None else self._room + length // width
            parents = slots if below is None else backend.scatter_max(slots, *below)
            self._levels.append((xp.where(parents < 0, 0, parents), room))
            below = slots, room

    def totals(self, array: Array) -> Array:
        """The sum of each segment."""
        return self._sums(array)[..., : self._count]

    def _sums(self, array: Array) -> Array:
        for slots, room in self._levels:
            array = self._backend.scatter_sum(array, slots, room)
        return array

    def sum(self, array: Array) -> Array:
        # Back down the same tree, since the gradient of a gather is a scatter.
        array = self._sums(array)
        for slots, _ in reversed(self._levels):
            array = self._backend.gather(array, slots)
        return array

    def _max(self, array: Array) -> Array:
        backend = self._backend
        return backend.gather(backend.scatter_max(array, self._ids, self._room), self._ids)

    def argmax(self, array: Array) -> Array:
        """The position of a largest entry."""
        backend, xp = self._backend, self._backend.xp
        array = xp.where(xp.isnan(array), -math.inf, array)
        peak = self._max(array)
        close = xp.where(array >= peak - _SLACK * xp.abs(peak), self._positions, -1)
        exact = self._max(xp.where(array >= peak, self._positions, -1))
        return backend.xp.where(exact < 0, self._max(close), exact)

    def one_at(self, index: Array, like: Array) -> Array:
        return self._backend.xp.equal(self._positions, index)

    def any(self, array: Array) -> Array:
        return self.sum(self._backend.cast(array, "float32")) > 0

    def may_be_empty(self, array: Array) -> bool:
        """A segment with no entry has nowhere to put a result."""
        return False
