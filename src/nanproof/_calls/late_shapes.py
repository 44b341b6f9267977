"""The checks on shapes that have to wait, because a graph learns its sizes only when it runs.

Each repeats a check that eager code makes at once. Without it an argument of the wrong size would
broadcast, and give a wrong result with no error. A function of this module yields the arguments'
names, each with whether its shape is right, and what it must be.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from nanproof._calls.dispatch import backend_of

# Python's own where it is known already, and else a scalar array.
Size: TypeAlias = Any
Truth: TypeAlias = Any

_BROADCAST = ("where", "weights", "pos_weight", "nan", "posinf", "neginf")
_BY_ROW = ("temperature", "top_k", "top_p", "min_p", "step")
_SCALARS = ("eps", "focal_gamma", "label_smoothing", "scale", "num_segments")


def _equal(a: Size, b: Size) -> Truth:
    backend = backend_of(a) or backend_of(b)
    return a == b if backend is None else backend.xp.equal(a, b)


def _where(truth: Truth, a: Size, b: Size) -> Size:
    backend = backend_of(truth)
    return (a if truth else b) if backend is None else b + backend.cast(truth, "int32") * (a - b)


def _all(truths: Iterable[Truth]) -> Truth:
    return _folded(operator.and_, truths, decisive=False)


def _any(*truths: Truth) -> Truth:
    return _folded(operator.or_, truths, decisive=True)


def _folded(join: Callable[..., Truth], truths: Iterable[Truth], *, decisive: bool) -> Truth:
    """What is known already adds nothing to the graph."""
    open_ones = [truth for truth in truths if truth is not (not decisive)]
    if any(truth is decisive for truth in open_ones):
        return decisive
    return functools.reduce(join, open_ones) if open_ones else not decisive


class LateShape:
    """Axes are counted from the end. One that the array lacks has size 1."""

    def __init__(self, sizes: Sequence[Size], rank: Size = None) -> None:
        self.sizes, self.rank = list(sizes), len(sizes) if rank is None else rank

    def __getitem__(self, axis: int) -> Size:
        return self.sizes[axis] if -axis <= len(self.sizes) else 1

    def _pairs(self, other: "LateShape") -> list[tuple[Size, Size]]:
        return [(self[i], other[i]) for i in range(-max(len(self.sizes), len(other.sizes)), 0)]

    def is_scalar(self) -> Truth:
        return _equal(self.rank, 0)

    def equals(self, other: "LateShape") -> Truth:
        return _all([_equal(self.rank, other.rank), *(_equal(*p) for p in self._pairs(other))])

    def broadcasts_to(self, other: "LateShape") -> Truth:
        fits = [_any(_equal(m, 1), _equal(m, n)) for m, n in self._pairs(other)]
        return _all([self.rank <= other.rank, *fits])

    def broadcasts_in_rank(self, other: "LateShape") -> Truth:
        """Whether this is a scalar, or has the other's rank and broadcasts to it."""
        in_rank = _all([_equal(self.rank, other.rank), self.broadcasts_to(other)])
        return _any(self.is_scalar(), in_rank)

    def broadcast_with(self, other: "LateShape") -> "LateShape":
        sizes = [_where(_equal(m, 1), n, m) for m, n in self._pairs(other)]
        return LateShape(sizes, _where(self.rank > other.rank, self.rank, other.rank))

    def with_sizes(self, changes: Mapping[int, Size]) -> "LateShape":
        sizes = [changes.get(axis, self[axis]) for axis in range(-len(self.sizes), 0)]
        return LateShape(sizes, self.rank)

    def without(self, axis: int) -> "LateShape":
        kept = [self[i] for i in range(-len(self.sizes), 0) if i != axis]
        return LateShape(kept, self.rank - 1)


# Looks up the shape of an argument; None for a number, or for one that was not given.
Shapes: TypeAlias = Callable[[str], LateShape | None]
Findings: TypeAlias = Iterator[tuple[str, Truth, str]]


def _each(
    shapes: Shapes, names: Iterable[str], holds: Callable[[LateShape], Truth], must: str
) -> Findings:
    for name in names:
        if (own := shapes(name)) is not None:
            yield name, holds(own), must


def _is_key(seed: LateShape) -> Truth:
    return seed.equals(LateShape([2]))


def of_rows(shapes: Shapes, x: LateShape, axes: tuple[int, ...] | None) -> Findings:
    """The options that mean the same in every function. `axes` is None for all."""
    rows = x.with_sizes(dict.fromkeys(range(-len(x.sizes), 0) if axes is None else axes, 1))
    by_row = "be a scalar, or have the input's rank and size 1 along `axis`"
    yield from _each(shapes, _BROADCAST, lambda own: own.broadcasts_to(x), "broadcast to the input")
    yield from _each(shapes, _BY_ROW, lambda own: own.broadcasts_in_rank(rows), by_row)
    yield from _each(
        shapes, ["seed"], lambda own: _any(_is_key(own), own.broadcasts_in_rank(rows)), by_row
    )
    yield from _each(shapes, _SCALARS, LateShape.is_scalar, "be a scalar")


def _fit_the_loss(shapes: Shapes, names: Iterable[str], loss: LateShape) -> Findings:
    must = "be a scalar, or have the rank of the unreduced loss and broadcast to it"
    return _each(shapes, names, lambda own: own.broadcasts_in_rank(loss), must)


def _one_each(shapes: Shapes, name: str, count: Size, what: str) -> Findings:
    return _each(shapes, [name], LateShape([count]).equals, f"have one entry for each {what}")


def of_binary_loss(shapes: Shapes, x: LateShape) -> Findings:
    yield from _fit_the_loss(shapes, ["target", "sample_weight"], x)
    yield from of_rows(shapes, x, ())


def _are_indices(own: LateShape, x: LateShape, axis: int) -> Truth:
    fits = _any(own.equals(x.without(axis)), own.equals(x.with_sizes({axis: 1})))
    return _all([x.rank > 0, fits])


def of_class_loss(
    shapes: Shapes, x: LateShape, axis: int, indices: bool, probabilities: bool
) -> Findings:
    """The flags say what the target may hold."""

    def fits(own: LateShape) -> Truth:
        as_probabilities = _all([probabilities, x.rank > 0, own.equals(x)])
        return _any(indices and _are_indices(own, x, axis), as_probabilities)

    kinds = ["a class index for each row"] * indices + ["the input's shape"] * probabilities
    yield from _each(shapes, ["target", "index"], fits, f"have {', or '.join(kinds)}")
    yield from _one_each(shapes, "class_weight", x[axis], "class")
    yield from _fit_the_loss(shapes, ["sample_weight"], x.without(axis))
    yield from of_rows(shapes, x, (axis,))


def of_output_layer(shapes: Shapes, hidden: LateShape) -> Findings:
    weight = shapes("weight") or LateShape([])
    yield "weight", _equal(weight[-1], hidden[-1]), "be (classes, features)"
    yield from _one_each(shapes, "bias", weight[-2], "class")
    yield from of_class_loss(shapes, hidden, -1, indices=True, probabilities=False)


def of_segments(shapes: Shapes, x: LateShape, axis: int) -> Findings:
    yield "x", x.rank > 0, "have an axis for `segment_ids` to divide"
    yield from _one_each(shapes, "segment_ids", x[axis], "entry of `x` along `axis`")
    yield from of_rows(shapes, x, (axis,))


def of_attention(shapes: Shapes, q: LateShape, needs_equal_lengths: bool) -> Findings:
    k, v = (shapes(name) or LateShape([]) for name in ("key", "value"))
    for name, own in (("query", q), ("key", k), ("value", v)):
        yield name, own.rank > 1, "be (..., length, features)"
    yield "key", _equal(k[-1], q[-1]), "have as many features as `query`"
    yield "value", _equal(v[-2], k[-2]), "have the length of `key`"
    if needs_equal_lengths:
        corners = 'for unequal lengths, pass causal="lower_right" or causal="upper_left"'
        yield "key", _equal(k[-2], q[-2]), f"have the length of `query`; {corners}"
    scores = q.with_sizes({-1: k[-2]})
    for name, own in (("key", k), ("value", v)):
        heads, wanted = own[-3], q[-3]
        divides = _all([wanted >= heads, _equal(wanted % _where(heads > 0, heads, 1), 0)])
        must = "have heads that broadcast with the query's, or divide them"
        yield name, _any(heads < 2, _equal(wanted, 1), divides), must
        scores = scores.broadcast_with(own.with_sizes({-1: 1, -2: 1}))
    must = "broadcast to (..., queries, keys)"
    yield from _each(shapes, ["where", "bias"], lambda own: own.broadcasts_to(scores), must)
    yield from _each(shapes, ["scale"], LateShape.is_scalar, "be a scalar")
    yield from _each(shapes, ["seed"], lambda s: _any(_is_key(s), s.is_scalar()), "be one seed")


def of_last_axes(
    shapes: Shapes, x: LateShape, name: str, sizes: tuple[int | str, ...], must: str
) -> Findings:
    wanted = [n if isinstance(n, int) else x[sizes.index(n) - len(sizes)] for n in sizes]
    yield name, _all(_equal(x[axis], n) for axis, n in enumerate(wanted, -len(sizes))), must
