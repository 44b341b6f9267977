"""Keep a tile of interleaved rows close at hand between passes.

Entries a power of two apart all fall in one cache set, and would evict each other before the second
pass. So each thread first copies its tile, and no more, into a small buffer of its own.
"""

from collections.abc import Mapping

from llvmlite import ir
from numba.core import cgutils

from nanproof._core.dtypes import ITEM_SIZES
from nanproof._kernels.cpu.tiling import LANES
from nanproof._kernels.cpu.vectors import I8, I64, IR

_LONGEST_STAGED_ROW = 2**14
_CACHE_LINE = 64


class Stage:
    """Buffers for the operands that `dtypes` names by position."""

    def __init__(self, builder: IR, dtypes: Mapping[int, str], longest: IR) -> None:
        self._builder, self._longest = builder, longest
        self._widths = {i: LANES * ITEM_SIZES[dtype] for i, dtype in dtypes.items()}
        if self._widths:
            short = builder.icmp_signed("<=", longest, I64(_LONGEST_STAGED_ROW))
            size = builder.mul(
                builder.select(short, longest, I64(0)), I64(sum(self._widths.values()))
            )
            self._memory = self._call(
                "malloc", I8.as_pointer(), builder.add(size, I64(_CACHE_LINE))
            )
            self._usable = builder.and_(short, cgutils.is_not_null(builder, self._memory))

    def _call(self, name: str, result: IR, argument: IR) -> IR:
        signature = ir.FunctionType(result, [argument.type])
        function = cgutils.get_or_insert_function(self._builder.module, signature, name)
        return self._builder.call(function, [argument])

    def fill(self, bases: list[IR], entry_strides: list[IR], length: IR) -> None:
        """Copy a tile of `length` entries a row, and point `bases` and `entry_strides` at that."""
        if not self._widths:
            return
        b = self._builder
        start = b.and_(b.add(b.ptrtoint(self._memory, I64), I64(_CACHE_LINE)), I64(-_CACHE_LINE))
        for i, width in self._widths.items():
            pointer = ir.VectorType(I8, width).as_pointer()
            with cgutils.for_range(b, b.select(self._usable, length, I64(0))) as loop:
                source = b.inttoptr(b.add(bases[i], b.mul(loop.index, entry_strides[i])), pointer)
                copy = b.inttoptr(b.add(start, b.mul(loop.index, I64(width))), pointer)
                b.store(b.load(source, align=1), copy, align=1)
            bases[i] = b.select(self._usable, start, bases[i])
            entry_strides[i] = b.select(self._usable, I64(width), entry_strides[i])
            start = b.add(start, b.mul(self._longest, I64(width)))

    def close(self) -> None:
        if self._widths:
            self._call("free", ir.VoidType(), self._memory)
