"""Expressions over rows, recorded rather than computed.

A formula that runs on `Node`s leaves a graph. An emitter turns that into fused loops: one pass over
the row for each round of reductions, and one to write the results.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from nanproof._core.typing import Array

# An "int" has 32 bits, and a "long" 64.
Kind: TypeAlias = Literal["float", "bool", "int", "long"]
Value: TypeAlias = "Node | float"

REDUCTIONS = ("sum", "max", "min")
# Over all the rows, each with the reduction that does it once those are one row.
ARRAY_REDUCTIONS = {"sum_all": "sum", "max_all": "max"}
NO_POSITION = 2**31 - 1


class Level(IntEnum):
    """A node has one value for the whole array, one for each row, or one for each entry."""

    ARRAY = 0
    ROW = 1
    ENTRY = 2


class Node:
    __slots__ = ("args", "carried", "data", "kind", "level", "op")

    def __init__(
        self, op: str, kind: Kind, level: Level, args: tuple[Node, ...] = (), data: Any = None
    ) -> None:
        self.op, self.kind, self.level, self.args, self.data = op, kind, level, args, data
        self.carried: Node | None = None

    @property
    def varies(self) -> bool:
        """Whether it varies along a row."""
        return self.level == Level.ENTRY

    def _with(self, op: str, other: Value, kind: Kind | None = None) -> Node:
        return apply(op, kind or self.kind, self, lift(other, self.kind))

    def __add__(self, other: Value) -> Node:
        return self._with("add", other)

    def __sub__(self, other: Value) -> Node:
        return self._with("sub", other)

    def __mul__(self, other: Value) -> Node:
        return self._with("mul", other)

    def __truediv__(self, other: Value) -> Node:
        return self._with("div", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Node:
        return lift(other, self.kind) - self

    def __rtruediv__(self, other: float) -> Node:
        return lift(other, self.kind) / self

    def __neg__(self) -> Node:
        return self * -1.0

    def __abs__(self) -> Node:
        return apply("abs", self.kind, self)

    def __lt__(self, other: Value) -> Node:
        return self._with("lt", other, "bool")

    def __le__(self, other: Value) -> Node:
        return self._with("le", other, "bool")

    def __gt__(self, other: Value) -> Node:
        return lift(other, self.kind) < self

    def __ge__(self, other: Value) -> Node:
        return lift(other, self.kind) <= self

    def equals(self, other: Value) -> Node:
        return self._with("eq", other, "bool")

    def __and__(self, other: Node) -> Node:
        return self._with("and", other)

    def __or__(self, other: Node) -> Node:
        return self._with("or", other)

    def __invert__(self) -> Node:
        return apply("not", "bool", self)

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on its arrays; select with `where`.")


#: For a formula that closed forms share. Its namespace is a backend's, or this module.
ArrayOrNode = TypeVar("ArrayOrNode", Array, Node)

POSITION = Node("position", "int", Level.ENTRY)
LENGTH = Node("length", "long", Level.ARRAY)


def apply(op: str, kind: Kind, *args: Node) -> Node:
    return Node(op, kind, max(arg.level for arg in args), args)


def lift(value: Value, kind: Kind = "float") -> Node:
    if isinstance(value, Node):
        return value
    return Node("constant", kind, Level.ARRAY, data=float(value) if kind == "float" else value)


def spread(x: Node, level: Level) -> Node:
    """`x`, repeated for each row or entry."""
    return x if x.level >= level else Node("spread", x.kind, level, (x,))


def where(condition: Node, a: Value, b: Value) -> Node:
    kind: Kind = next((x.kind for x in (a, b) if isinstance(x, Node)), "float")
    return apply("where", kind, condition, lift(a, kind), lift(b, kind))


def convert(x: Node, kind: Kind) -> Node:
    """A bool as 0 or 1, or an integer in another width that holds it."""
    if x.kind == "bool" != kind:
        return where(x, lift(1, kind), 0)
    return x if x.kind == kind else apply("convert", kind, x)


def _function(op: str) -> Callable[[Node], Node]:
    return lambda x: apply(op, "float", x)


# A subnormal result of an exponential may be 0.
exp, expm1, log, log1p, sqrt = map(_function, ("exp", "expm1", "log", "log1p", "sqrt"))
floor = _function("floor")
# Cheaper, for a difference from the row's largest logit, which is at most 0 and already rounded.
exp_of_gap = _function("exp_of_gap")


def earlier(reduction: Node) -> Node:
    """What a reduction came to over the part of the row that has been read so far."""
    return Node("earlier", reduction.kind, Level.ROW, data=reduction)


def carry(total: Node, so_far: Node) -> None:
    """Note what the `earlier` terms of a sum come to once the maximum that they use has risen.

    A kernel may then find the maximum and the sum in one pass.
    """
    total.carried = so_far


def isnan(x: Node) -> Node:
    return ~x.equals(x)


def isinf(x: Node) -> Node:
    return abs(x).equals(math.inf)


def reduce(op: str, x: Node) -> Node:
    """One of `REDUCTIONS` or `ARRAY_REDUCTIONS`. A maximum passes over NaN."""
    level = Level.ROW if op in REDUCTIONS else Level.ARRAY
    return Node(op, x.kind, level, (spread(x, Level(level + 1)),))


row_sum = functools.partial(reduce, "sum")
row_max = functools.partial(reduce, "max")


def is_at(index: Node) -> Node:
    return POSITION.equals(convert(index, "int"))


def pick(x: Node, index: Node) -> Node:
    """The entry at `index`, which must be in range."""
    return Node("pick", x.kind, Level.ROW, (x, convert(index, "int"))) if x.varies else x


class ClosedForm(NamedTuple):
    """A value, and the gradient of each operand given the value's; None where there is none."""

    value: Node
    gradients: Callable[[Node], Sequence[Node | None]]


def walk(roots: Iterable[Node], known: Collection[Node] = ()) -> Iterator[Node]:
    """Every node that `roots` need, each after its arguments; `known` ones are not entered."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node not in known:
                stack += [(arg, False) for arg in reversed(node.args)]


def row_values_in(roots: Iterable[Node], known: Collection[Node] = ()) -> list[Node]:
    """The values, one a row, that a pass which computes `roots` needs before it starts."""
    roots = list(roots)
    fixed = {node for node in walk(roots, known) if not node.varies}
    return [node for node in walk(roots, {*fixed, *known}) if node in fixed]


class Program(NamedTuple):
    """What one launch computes. Any node can be an input, which cuts off what it depends on."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    def rounds(self) -> list[list[Node]]:
        """The reductions, grouped so that those of a round can share one pass."""
        inputs, depth = set(self.inputs), dict.fromkeys(self.inputs, 0)
        rounds: list[list[Node]] = []
        for node in walk(self.outputs, inputs):
            if node in inputs:
                continue
            depth[node] = max(map(depth.__getitem__, node.args), default=0)
            if node.op in REDUCTIONS:
                if depth[node] == len(rounds):
                    rounds.append([])
                rounds[depth[node]].append(node)
                depth[node] += 1
        return rounds

    def has_passes(self) -> bool:
        """Whether it goes along its rows at all."""
        return any(node.varies for node in self.outputs) or bool(self.rounds())

    def describe(self) -> str:
        """Text that is equal for programs that compute the same, to key a compilation."""
        names = {node: f"in{i}" for i, node in enumerate(self.inputs)}
        lines = [f"{node.kind} {node.varies}" for node in self.inputs]
        for node in walk(self.outputs, set(self.inputs)):
            if node not in names:
                names[node] = f"v{len(names)}"
                data = names[node.data] if isinstance(node.data, Node) else node.data
                args = [names[arg] for arg in node.args]
                lines.append(f"{node.op} {node.kind} {node.varies} {args} {data!r}")
        return "\n".join([*lines, *(names[node] for node in self.outputs)])
