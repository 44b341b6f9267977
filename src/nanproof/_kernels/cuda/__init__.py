"""Triton kernels for torch on CUDA, written from the same programs as the CPU's."""

import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton

from nanproof._core.graph import Program
from nanproof._core.typing import Array
from nanproof._kernels import ITEM_SIZES
from nanproof._kernels.cuda.source import OUTER_AXES, Tiling, write_source
from nanproof._kernels.request import Request, merge_batch

# A row is one block's work, and its sums are not compensated.
_LONGEST_ROW = 2**20
_LONGEST_RESIDENT_ROW = 4096
_TILE_ENTRIES = 2048
# Interleaved rows are read this many side by side, which fills a memory transaction.
_INTERLEAVED_ROWS = 32
# Entries a thread holds at once. More would spill the registers of the larger kernels.
_THREAD_ENTRIES = 8
_BLOCK_REGISTERS, _THREAD_REGISTERS = 2**16, 255


def prepare(request: Request, elementwise: bool) -> "Launch | None":
    """A function that runs the request on its operands' tensors; None if no kernel can."""
    request = merge_batch(request)
    if elementwise or request.working != "float32" or request.length > _LONGEST_ROW:
        return None
    if len(request.batch) > OUTER_AXES + 1:
        return None
    launch = Launch(request)
    return launch if launch.tiles < 2**31 else None


def choose_tiling(length: int, interleaved: bool) -> Tiling:
    padded = triton.next_power_of_2(length)
    if interleaved:
        block = min(padded, _TILE_ENTRIES // _INTERLEAVED_ROWS)
    else:
        block = padded if length <= _LONGEST_RESIDENT_ROW else _TILE_ENTRIES
    rows = max(1, _TILE_ENTRIES // block)
    return Tiling(rows, block, length <= block, rows * block // (32 * _THREAD_ENTRIES))


@functools.cache
def _kernel(program: Program, tiling: Tiling) -> Any:
    source = write_source(program, tiling)
    name = f"nanproof_triton_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    # Triton reads a kernel's source through `inspect`, which looks here.
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, name, "exec"), namespace)
    return namespace["kernel"]


class Launch:
    """A kernel with its sizes and strides, ready for any tensors of those layouts."""

    def __init__(self, request: Request) -> None:
        *outer, line = request.batch
        lead, spare = request.operands[0], OUTER_AXES - len(outer)
        interleaved = lead.batch_strides[-1] == ITEM_SIZES[lead.dtype] != lead.entry_stride
        self.tiling = choose_tiling(request.length, interleaved)
        self.kernel = _kernel(request.program, self.tiling)
        # Left to choose, the assembler spills a few bytes to use fewer registers.
        registers = min(_THREAD_REGISTERS, _BLOCK_REGISTERS // (32 * self.tiling.warps))
        self.options = {"num_warps": self.tiling.warps, "maxnreg": registers}
        line_tiles = -(-line // self.tiling.rows)
        self.tiles = math.prod(outer) * line_tiles
        self.sizes = [request.length, line, line_tiles, *reversed(outer), *[1] * spare]
        for operand in request.operands:
            strides = [operand.entry_stride, *reversed(operand.batch_strides), *[0] * spare]
            self.sizes += [stride // ITEM_SIZES[operand.dtype] for stride in strides]

    def __call__(self, tensors: Sequence[Array]) -> None:
        """Run on the current device and stream."""
        with np.errstate(all="ignore"):  # Triton's interpreter computes with NumPy
            self.kernel[(self.tiles,)](*tensors, *self.sizes, **self.options)
