"""Divide the work of a graph into launches.

A launch sees one stretch of each row at a time. So a reduction over a row that is cut into
stretches, or over all the rows, takes one launch for the parts and another to combine them. What
passes between launches goes through one workspace.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from nanproof._core import graph
from nanproof._core.dtypes import ITEM_SIZES
from nanproof._core.graph import ARRAY_REDUCTIONS, Level, Node, Program, walk
from nanproof._kernels.request import Operand, Request, dense


class Extent(NamedTuple):
    """What a device chooses its stretch by."""

    rows: int
    length: int
    is_elementwise: bool
    is_interleaved: bool  # rows lie side by side in memory


StretchRule: TypeAlias = Callable[[Extent], int]
Outputs: TypeAlias = Sequence[tuple[Node, Operand]]

_ALIGNMENT = 64
_STORED = {"bool": "bool", "int": "int32", "long": "int64"}


class Launches:
    """The launches of a plan so far, and the size of its workspace."""

    def __init__(self, working: str, stretch_rule: StretchRule, workspace_buffer: int) -> None:
        self.working, self.stretch_rule, self._buffer = working, stretch_rule, workspace_buffer
        self.requests: list[Request] = []
        self.workspace = 0

    def reserve(self, size: int) -> int:
        """The offset of so many new bytes in the workspace."""
        offset = self.workspace
        self.workspace += size + -size % _ALIGNMENT
        return offset

    def temporary(self, node: Node, batch: Sequence[int], stretches: int = 1) -> Operand:
        """Room for a node's value in each stretch of each row."""
        dtype = _STORED.get(node.kind, self.working)
        offset = self.reserve(math.prod(batch) * stretches * ITEM_SIZES[dtype])
        *strides, step = dense(dtype, (*batch, stretches)).strides
        return Operand(self._buffer, offset, dtype, tuple(strides), step if stretches > 1 else 0)


class Rows:
    """Rows of one shape, and where the nodes that are known for them lie.

    An elementwise formula may be cut anywhere, so each stretch counts as a row of its own.
    """

    def __init__(
        self,
        launches: Launches,
        batch: tuple[int, ...],
        length: int,
        known: Mapping[Node, Operand],
        *,
        elementwise: bool = False,
    ) -> None:
        self._launches, self.batch, self.length = launches, batch, length
        self.known = dict(known)
        interleaved = any(n.varies and o.is_interleaved() for n, o in known.items())
        extent = Extent(math.prod(batch), length, elementwise, interleaved)
        self.stretch = min(length, launches.stretch_rule(extent))
        self._stretches = -(-length // self.stretch)
        # How many values a node of `Level.ROW` has in each of these rows.
        self.parts = self._stretches if elementwise else 1

    def compute(self, outputs: Outputs, *, keep_reductions: bool = False) -> None:
        """Add the launches that write `outputs`. Reductions that are kept join `known`."""
        roots = [node for node, _ in outputs]
        totals = self._needed(roots, ARRAY_REDUCTIONS)
        scalars = [pair for pair in outputs if pair[0].level == Level.ARRAY] if totals else []
        if totals:
            self._over_all_rows(totals, scalars, keep_reductions)
        if others := [pair for pair in outputs if pair not in scalars]:
            self._along_rows(others, keep_reductions)

    def _needed(self, roots: Iterable[Node], ops: Iterable[str]) -> list[Node]:
        return [n for n in walk(roots, self.known) if n.op in ops and n not in self.known]

    def _along_rows(self, outputs: Outputs, keep_reductions: bool) -> None:
        roots = tuple(node for node, _ in outputs)
        if self._stretches > self.parts:
            for reductions in Program(tuple(self.known), roots).rounds():
                self._over_stretches(reductions)
            # What is left for each row needs no second look at its stretches.
            if by_row := [pair for pair in outputs if not pair[0].varies]:
                self._launch(by_row, self.length)
            outputs = [pair for pair in outputs if pair[0].varies]
        reductions = self._needed(roots, graph.REDUCTIONS) if keep_reductions else []
        kept = [(n, self._launches.temporary(n, self.batch, self.parts)) for n in reductions]
        if outputs:
            self._launch([*outputs, *kept], self.stretch)
        self.known.update(kept)

    def _launch(self, outputs: Outputs, stretch: int) -> None:
        roots, operands = zip(*outputs, strict=True)
        reached = {n.data if n.op == "take" else n for n in walk(roots, self.known)}
        inputs = tuple(node for node in self.known if node in reached)
        operands = (*(self.known[node] for node in inputs), *operands)
        program, working = Program(inputs, roots), self._launches.working
        request = Request(program, working, self.batch, self.length, stretch, operands)
        self._launches.requests.append(request.merged())

    def _over_stretches(self, reductions: Sequence[Node]) -> None:
        launches, count = self._launches, self._stretches
        parts = [launches.temporary(node, self.batch, count) for node in reductions]
        self._launch(list(zip(reductions, parts, strict=True)), self.stretch)
        terms = [Node("input", node.kind, Level.ENTRY) for node in reductions]
        totals = [launches.temporary(node, self.batch) for node in reductions]
        combined = [graph.reduce(n.op, term) for n, term in zip(reductions, terms, strict=True)]
        rows = Rows(launches, self.batch, count, dict(zip(terms, parts, strict=True)))
        rows.compute(list(zip(combined, totals, strict=True)))
        self.known.update(zip(reductions, totals, strict=True))

    def _over_all_rows(self, totals: list[Node], scalars: Outputs, keep_reductions: bool) -> None:
        """Store what each row gives to `totals`, and treat that as the entries of one row."""
        launches, roots = self._launches, [*totals, *(node for node, _ in scalars)]
        late = set(totals)
        for node in walk(roots, self.known):
            if not late.isdisjoint(node.args):
                late.add(node)
        early = {n for n in walk(roots, self.known) if n not in late and n.level > Level.ARRAY}
        terms = [node for node in walk(roots, early) if node in early]
        stored = [(node, launches.temporary(node, self.batch, self.parts)) for node in terms]
        self._along_rows(stored, keep_reductions)

        moved = {node: Node("input", node.kind, Level.ENTRY) for node in terms}
        known = {
            moved[node]: operand._replace(batch_strides=(), entry_stride=ITEM_SIZES[operand.dtype])
            for node, operand in stored
        }
        for node in walk(roots, early):
            if node not in moved:
                op, args = ARRAY_REDUCTIONS.get(node.op, node.op), map(moved.__getitem__, node.args)
                level = Level(node.level + 1)
                moved[node] = Node(op, node.kind, level, tuple(args), node.data)
        kept = [(node, launches.temporary(node, ())) for node in totals]
        outputs = [
            (moved[n], operand._replace(batch_strides=())) for n, operand in (*scalars, *kept)
        ]
        Rows(launches, (), math.prod(self.batch) * self.parts, known).compute(outputs)
        for node, operand in kept:
            self.known[node] = operand._replace(batch_strides=(0,) * len(self.batch))
