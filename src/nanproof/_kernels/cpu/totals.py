"""Emit a reduction whose order depends on the row's length alone."""

import math

from numba.core import cgutils

from nanproof._core.graph import NO_POSITION
from nanproof._kernels.cpu.tiling import LANES
from nanproof._kernels.cpu.vectors import I32, IR, Vectors, filled


class Total:
    """A vector of running totals for each of a tile's `LANES` strands."""

    def __init__(self, vectors: Vectors, op: str) -> None:
        self._vectors, self._builder, self._is_sum = vectors, vectors.builder, op == "sum"
        self._nothing, self._combine = {
            "sum": (vectors.number(0), self._builder.fadd),
            "max": (vectors.number(-math.inf), vectors.larger),
            "min": (filled(I32, NO_POSITION), vectors.earlier),
        }[op]
        self._running, self._blocks, self._lost = (
            cgutils.alloca_once(self._builder, self._nothing.type) for _ in range(3)
        )
        self._strands = cgutils.alloca_once(self._builder, self._nothing.type, size=LANES)

    def reset(self) -> None:
        for slot in (self._running, self._blocks, self._lost):
            self._builder.store(self._nothing, slot)

    def add(self, term: IR, lanes: IR | None) -> None:
        b = self._builder
        term = term if lanes is None else b.select(lanes, term, self._nothing)
        b.store(self._combine(b.load(self._running), term), self._running)

    def end_block(self) -> None:
        """Move a sum into the total of the blocks, and keep what that rounds away (two-sum)."""
        if not self._is_sum:
            return
        b = self._builder
        before, block = b.load(self._blocks), b.load(self._running)
        after = b.fadd(before, block)
        added = b.fsub(after, before)
        lost = b.fadd(b.fsub(before, b.fsub(after, added)), b.fsub(block, added))
        b.store(b.fadd(b.load(self._lost), lost), self._lost)
        b.store(after, self._blocks)
        b.store(self._nothing, self._running)

    def restore(self) -> None:
        """Bring the blocks back into the running total."""
        if not self._is_sum:
            return
        b = self._builder
        blocks, lost = b.load(self._blocks), b.load(self._lost)
        # An infinite sum leaves NaN as its rounding error.
        total = b.select(b.fcmp_ordered("ord", lost, lost), b.fadd(blocks, lost), blocks)
        b.store(total, self._running)

    def keep(self, strand: IR) -> None:
        b = self._builder
        b.store(b.load(self._running), b.gep(self._strands, [strand]))

    def combined(self, across: bool) -> IR:
        """Each row's total, in its lane. Partial sums 8 apart meet first, then 4, 2 and 1."""
        b, v = self._builder, self._vectors
        parts = [b.load(cgutils.gep(b, self._strands, i)) for i in range(LANES)]
        while len(parts) > 1:
            half = len(parts) // 2
            pairs = list(zip(parts[:half], parts[half:], strict=True))
            if not across:
                # Each vector holds `2 * half` partial sums of several rows; fold two into one.
                low = [i - half + LANES if i & half else i for i in range(LANES)]
                high = [i + half for i in low]
                pairs = [(v.shuffle(x, y, low), v.shuffle(x, y, high)) for x, y in pairs]
            parts = [self._combine(x, y) for x, y in pairs]
        return parts[0]
