"""Expressions over one row, recorded rather than computed.

A kernel is written once, as array code on `Node`s. An emitter turns the record into fused loops:
one pass over the row for each round of reductions, and one to write the results.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["float", "bool", "int"]
Value: TypeAlias = "Node | float"

REDUCTIONS = ("sum", "max")


class Node:
    """One value for each entry of the row if it `varies`, else one for the whole row."""

    def __init__(
        self,
        op: str,
        kind: Kind,
        args: tuple[Node, ...] = (),
        varies: bool = False,
        data: Any = None,
    ) -> None:
        self.op, self.kind, self.args, self.varies, self.data = op, kind, args, varies, data
        self.plain: tuple[Node, Node | None] | None = None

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


def apply(op: str, kind: Kind, *args: Node) -> Node:
    return Node(op, kind, args, any(arg.varies for arg in args))


def lift(value: Value, kind: Kind = "float") -> Node:
    return value if isinstance(value, Node) else Node("constant", kind, data=value)


def where(condition: Node, a: Value, b: Value) -> Node:
    kind: Kind = next((x.kind for x in (a, b) if isinstance(x, Node)), "float")
    return apply("where", kind, condition, lift(a, kind), lift(b, kind))


def exp(x: Node) -> Node:
    """For `x <= 0`. A subnormal result may be 0."""
    return apply("exp", "float", x)


def log(x: Node) -> Node:
    return apply("log", "float", x)


def log1p(x: Node) -> Node:
    """For finite `x > -1`."""
    return apply("log1p", "float", x)


def floor(x: Node) -> Node:
    return apply("floor", "float", x)


def or_plain(node: Node, plain: Node, provided: Node | None = None) -> Node:
    """`node`, noting a form of fewer passes that is as good in rows where `provided` holds.

    A selection is free in a fused loop, but in a graph it is a pass over memory.
    """
    node.plain = plain, provided
    return node


def isnan(x: Node) -> Node:
    return ~x.equals(x)


def isinf(x: Node) -> Node:
    return abs(x).equals(math.inf)


def row_sum(x: Node) -> Node:
    return Node("sum", "float", (x,))


def row_max(x: Node) -> Node:
    """Passes over NaN."""
    return Node("max", "float", (x,))


# Where the stretch that a launch covers starts in its row: 0, unless a long row is split.
START = Node("constant", "int", data=0)
POSITION = Node("position", "int", varies=True) + START


def take(operand: Node, index: Node) -> Node:
    """An input's entry at `index`, which must be in range."""
    return Node("take", operand.kind, (index - START,), data=operand) if operand.varies else operand


def walk(roots: Iterable[Node], known: Collection[Node] = ()) -> Iterator[Node]:
    """Every node that `roots` need, each after its arguments; `known` ones are not entered."""
    seen: set[Node] = set()

    def visit(node: Node) -> Iterator[Node]:
        if node not in seen:
            seen.add(node)
            if node not in known:
                for arg in node.args:
                    yield from visit(arg)
            yield node

    for root in roots:
        yield from visit(root)


def row_values_in(roots: Iterable[Node]) -> list[Node]:
    """The values, one a row, that a pass which computes `roots` needs before it starts."""
    roots = list(roots)
    fixed = {node for node in walk(roots) if not node.varies}
    return [node for node in walk(roots, fixed) if node in fixed]


class Program(NamedTuple):
    """What one launch computes. Any node can be an input, which cuts off what it depends on."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    def rounds(self) -> list[list[Node]]:
        """The reductions, grouped so that those of a round can share one pass."""
        depth: dict[Node, int] = {}
        rounds: list[list[Node]] = []
        for node in walk(self.outputs, self.inputs):
            depth[node] = (
                0 if node in self.inputs else max(map(depth.__getitem__, node.args), default=0)
            )
            if node.op in REDUCTIONS and node not in self.inputs:
                if depth[node] == len(rounds):
                    rounds.append([])
                rounds[depth[node]].append(node)
                depth[node] += 1
        return rounds

    def describe(self) -> str:
        """Text that is equal for programs that compute the same, to key a compilation."""
        names = {node: f"in{i}" for i, node in enumerate(self.inputs)}
        lines = [f"{node.kind} {node.varies}" for node in self.inputs]
        for node in walk(self.outputs, self.inputs):
            if node not in names:
                names[node] = f"v{len(names)}"
                data = names[node.data] if isinstance(node.data, Node) else node.data
                lines.append(f"{node.op} {node.kind} {[names[arg] for arg in node.args]} {data!r}")
        return "\n".join([*lines, *(names[node] for node in self.outputs)])
