"""What a device's kernels are asked to run."""

from collections.abc import Sequence
from typing import NamedTuple

from nanproof._core.dtypes import ITEM_SIZES
from nanproof._core.graph import Program

# In bytes: the widest load of a card's thread.
ALIGNMENT = 16


class Layout(NamedTuple):
    """All that a kernel needs to know of an array, but its address."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    by_value: bool = False  # a Python number
    is_aligned: bool = True  # its address is a multiple of `ALIGNMENT`


NUMBERS = {float: Layout("float64", (), (), True), int: Layout("int64", (), (), True)}


def dense(dtype: str, shape: Sequence[int], order: Sequence[int] | None = None) -> Layout:
    """A layout with no gaps. `order` lists the axes from the outermost, if not as they stand."""
    strides, step = [0] * len(shape), ITEM_SIZES[dtype]
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return Layout(dtype, tuple(shape), tuple(strides))


class Operand(NamedTuple):
    """Part of a buffer, as rows. Distances are in bytes; a stride is 0 where it is broadcast."""

    buffer: int
    offset: int
    dtype: str
    batch_strides: tuple[int, ...]
    # From entry to entry; for a value that is one a row, from stretch to stretch.
    entry_stride: int

    def is_interleaved(self) -> bool:
        size = ITEM_SIZES[self.dtype]
        return size in self.batch_strides and self.entry_stride not in (0, size)


class Request(NamedTuple):
    """One launch: a program, over `batch` rows of `length` entries.

    Rows are cut into stretches of `stretch` entries, the last maybe shorter. A reduction covers one
    stretch, while positions count from the start of the row.
    """

    program: Program
    working: str
    batch: tuple[int, ...]
    length: int
    stretch: int
    operands: tuple[Operand, ...]  # of the inputs, then the outputs

    @property
    def stretches(self) -> int:
        return -(-self.length // self.stretch)

    def merged(self) -> "Request":
        """The same rows on as few batch axes as their strides allow, and at least one."""
        sizes: list[int] = []
        columns: list[tuple[int, ...]] = []
        for axis, size in enumerate(self.batch):
            strides = tuple(operand.batch_strides[axis] for operand in self.operands)
            if size == 1:
                continue
            if columns and columns[-1] == tuple(stride * size for stride in strides):
                sizes[-1], columns[-1] = sizes[-1] * size, strides
            else:
                sizes.append(size)
                columns.append(strides)
        operands = tuple(
            operand._replace(batch_strides=tuple(column[i] for column in columns) or (0,))
            for i, operand in enumerate(self.operands)
        )
        return self._replace(batch=tuple(sizes) or (1,), operands=operands)

    def is_interleaved(self) -> bool:
        """Whether the first array's rows lie side by side in memory, and not its entries."""
        nodes = (*self.program.inputs, *self.program.outputs)
        for node, operand in zip(nodes, self.operands, strict=True):
            if node.varies and operand.entry_stride:
                return (
                    operand.batch_strides[-1] == ITEM_SIZES[operand.dtype] != operand.entry_stride
                )
        return False
