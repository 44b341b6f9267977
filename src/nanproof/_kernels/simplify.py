"""Strip from a graph what only its derivatives needed, and share what it computes twice.

The compilers do the rest. They cannot drop or merge a pass, and may not assume that `0 * x` is 0.
"""

from typing import Any

from nanproof._core.graph import ARRAY_REDUCTIONS, REDUCTIONS, Kind, Level, Node, walk

# What `Backend.change` gives. Unlike the number 0, it absorbs any factor.
_ZERO = Node("constant", "float", Level.ARRAY, data=0.0)


def _is(node: Node, number: float) -> bool:
    return node.op == "constant" and node.data == number


class Simplifier:
    """Call it on a node to get the simplified one. Equal expressions give the same node."""

    def __init__(self) -> None:
        self._done: dict[Node, Node] = {}
        self._unique: dict[tuple[Any, ...], Node] = {}

    def __call__(self, root: Node) -> Node:
        fresh = [node for node in walk([root], self._done) if node not in self._done]
        for node in fresh:
            self._done[node] = self._rebuild(node, *map(self._done.__getitem__, node.args))
        for node in fresh:
            if node.carried is not None and self._done[node].op == node.op:
                self._done[node].carried = self(node.carried)
        return self.spread(self._done[root], root.level)

    def spread(self, node: Node, level: Level) -> Node:
        return node if node.level >= level else self._make("spread", node.kind, (node,), level)

    def _make(
        self, op: str, kind: Kind, args: tuple[Node, ...], level: Level, data: Any = None
    ) -> Node:
        key = op, kind, args, level, data if isinstance(data, Node) else repr(data)
        return self._unique.setdefault(key, Node(op, kind, level, args, data))

    def _number(self, value: float, kind: Kind = "float") -> Node:
        return self._make("constant", kind, (), Level.ARRAY, value)

    def _rebuild(self, node: Node, *args: Node) -> Node:
        op = node.op
        if op == "constant":
            return self._number(node.data, node.kind)
        if op == "earlier":
            return self._make(op, node.kind, (), node.level, self(node.data))
        if not args:
            return node
        if op in ("stop_gradient", "custom", "spread"):
            return args[0]
        if op == "pick":
            return self._picked(*args)
        if op in REDUCTIONS or op in ARRAY_REDUCTIONS:
            terms = self.spread(args[0], Level(node.level + 1))
            return _ZERO if args[0] is _ZERO else self._make(op, node.kind, (terms,), node.level)
        folded = self._folded(op, *args)
        level = max(arg.level for arg in args)
        return self._make(op, node.kind, args, level) if folded is None else folded

    def _folded(self, op: str, first: Node, *others: Node) -> Node | None:
        """The result of an operation, if there is a cheaper way to it."""
        last = others[-1] if others else first
        if op == "change" or (op == "mul" and last is _ZERO):
            return _ZERO
        if first is _ZERO and op in ("mul", "div", "log1p", "expm1"):
            return _ZERO
        if first is _ZERO and op == "exp":
            return self._number(1.0)
        if op == "sub" and last is _ZERO:
            return first
        if op == "sub" and _is(first, 1) and _is(last, 1):  # 1 - exp(change)
            return _ZERO
        if op == "add" and _ZERO in (first, last) and first.op == last.op == "constant":
            return last if first is _ZERO else first
        if op in ("mul", "div") and _is(last, 1):
            return first
        if op == "add" and first.op == "mul" and last.op == "constant" and last.data:
            return self._make("fma", "float", (*first.args, last), first.level)
        if op == "where" and others[0] is last:
            return last
        return None

    def _picked(self, node: Node, index: Node) -> Node:
        """An expression at one entry: the same expression of the inputs' entries there."""
        at: dict[Node, Node] = {}
        for step in walk([node], {n for n in walk([node]) if not n.varies}):
            if not step.varies:
                at[step] = step
            elif step.op == "position":
                at[step] = index
            elif step.op == "input":
                at[step] = self._make("take", step.kind, (index,), Level.ROW, step)
            else:
                at[step] = self._rebuild(step, *map(at.__getitem__, step.args))
        return at[node]
