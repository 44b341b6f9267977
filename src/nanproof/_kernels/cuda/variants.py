"""What a kernel fixes beside its program.

Left to itself, Triton compiles anew for each size that is 1 or a multiple of 16. Here all such
facts are in the source, so one source is one binary, and a check of it holds for every launch.
"""

from typing import NamedTuple

from nanproof._core.dtypes import ITEM_SIZES
from nanproof._kernels.cuda.tiling import Tiling, choose_tiling
from nanproof._kernels.plan import Plan
from nanproof._kernels.request import Operand, Request

#: So many halves make the widest load.
VECTOR = 8


class Slot(NamedTuple):
    """How a kernel is given an operand."""

    dtype: str
    by_value: bool
    in_workspace: bool  # at an offset in a buffer of bytes
    is_dense: bool  # along the axis that neighbouring threads take
    in_vectors: bool  # and its blocks start at multiples of `VECTOR`


class Variant(NamedTuple):
    """`pace` is for a long row that starts anywhere. Its blocks start where that operand's vectors
    do, and the few entries that are left at both ends make a block of their own."""

    tiling: Tiling
    outer_axes: int
    slots: tuple[Slot, ...]
    is_interleaved: bool
    is_whole: bool  # no row is cut
    is_even: bool  # the axis that neighbouring threads take is a whole number of vectors
    is_full: bool  # and is a whole number of blocks
    pace: int | None

    def shared_with(self, other: "Variant") -> "Variant":
        """This variant, less the facts that do not hold for `other`, which has the same tiling."""
        agrees = (self.pace, self.is_even, self.is_interleaved) == (
            other.pace,
            other.is_even,
            other.is_interleaved,
        )
        slots = tuple(
            own._replace(
                is_dense=own.is_dense and its.is_dense and agrees,
                in_vectors=own.in_vectors and its.in_vectors and agrees,
            )
            for own, its in zip(self.slots, other.slots, strict=True)
        )
        return self._replace(
            slots=slots,
            is_whole=self.is_whole and other.is_whole,
            is_even=self.is_even and agrees,
            is_full=self.is_full and other.is_full and agrees,
            pace=self.pace if agrees else None,
        )


def steps_of(operand: Operand) -> list[int]:
    """Its strides in entries: along a row, then along the batch's axes from the innermost."""
    strides = operand.entry_stride, *reversed(operand.batch_strides)
    return [stride // ITEM_SIZES[operand.dtype] for stride in strides]


def choose_variant(request: Request, plan: Plan, like: Variant | None = None) -> Variant:
    """It shares as much as it can with the variant that it is `like`."""
    fits = like is not None and (not like.tiling.resident or request.stretch <= like.tiling.block)
    if like is not None and fits and like.outer_axes >= len(request.batch) - 1:
        return like.shared_with(_variant(request, plan, like.tiling))
    return _variant(request, plan, choose_tiling(request))


def _variant(request: Request, plan: Plan, tiling: Tiling) -> Variant:
    layouts, nodes = (
        (*plan.inputs, *plan.outputs),
        (*request.program.inputs, *request.program.outputs),
    )
    is_interleaved = tiling.rows > 1 and request.is_interleaved()
    along, size = (1, request.batch[-1]) if is_interleaved else (0, request.length)
    is_even, is_whole = size % VECTOR == 0, request.stretches == 1
    slots, pace = [], None
    for i, (node, operand) in enumerate(zip(nodes, request.operands, strict=True)):
        layout, steps = layouts[operand.buffer], steps_of(operand)
        in_workspace = layout.dtype != operand.dtype
        is_dense = node.varies and steps[along] == 1
        in_vectors = is_dense and layout.is_aligned and not in_workspace
        if tiling.rows == 1 and not tiling.resident and not is_even and in_vectors:
            pace = i if pace is None else pace
            in_vectors = steps == steps_of(request.operands[pace])
        else:
            in_vectors &= is_even and all(
                n % VECTOR == 0 for n in steps[:along] + steps[along + 1 :]
            )
        slots.append(Slot(operand.dtype, layout.by_value, in_workspace, is_dense, in_vectors))
    is_full = tiling.rows == 1 and is_whole and size % tiling.block == 0
    facts = is_interleaved, is_whole, is_even, is_full, pace
    return Variant(tiling, len(request.batch) - 1, tuple(slots), *facts)
