"""Fit a request to tiles, and run its kernel on threads."""

import math
import os
from array import array
from collections.abc import Sequence
from typing import Protocol

from nanproof._kernels import ITEM_SIZES
from nanproof._kernels.cpu import job
from nanproof._kernels.cpu.compiler import compiled
from nanproof._kernels.cpu.emitter import Variant
from nanproof._kernels.cpu.memory import Spacing
from nanproof._kernels.cpu.vectors import LANES
from nanproof._kernels.request import Operand, Request, merge_batch

# A tile's rows should stay in the first-level cache between passes.
_TILE_ENTRIES = 4096
# What a thread claims at once, and the least that is worth waking another for.
_CHUNK_ENTRIES = 2**16
_ENTRIES_PER_THREAD = 2**16


class Threads(Protocol):
    def __call__(self, kernel: object, job: "array[int]", wanted: int) -> None:
        """Run a compiled kernel on a job, on up to `wanted` threads."""


class Launch:
    """A compiled kernel with its sizes and strides, ready for any arrays of those layouts."""

    def __init__(self, request: Request) -> None:
        request = merge_batch(request)
        *outer, line = request.batch
        operands, length = request.operands, request.length
        lead = operands[0]
        size = ITEM_SIZES[lead.dtype]
        across = line >= LANES and lead.entry_stride != size and lead.batch_strides[-1] == size
        tile_rows = LANES if across else max(1, min(LANES, _TILE_ENTRIES // length))
        line_tiles = -(-line // tile_rows)
        self.entries = math.prod(request.batch) * length
        self._threads = max(1, self.entries // _ENTRIES_PER_THREAD)

        nodes = (*request.program.inputs, *request.program.outputs)
        spacings = tuple(
            _spacing(operand, across or not node.varies) if node.varies or line > 1 else "adjacent"
            for operand, node in zip(operands, nodes, strict=True)
        )
        dtypes = tuple(operand.dtype for operand in operands)
        short = length < 2 * LANES and not across and request.program.rounds()
        bits = (LANES - 1 if length % LANES else 0, length & LANES) if short else (-1, 0)
        variant = Variant(request.working, across, dtypes, spacings, bits)
        self.kernel = compiled(request.program, variant)
        self._call = self.kernel.ctypes

        spare = job.OUTER_AXES - len(outer)
        fields = [0] * job.OUTER_SIZES + [*reversed(outer), *[1] * spare]
        fields[job.TILES] = math.prod(outer) * line_tiles
        fields[job.CHUNK] = max(1, _CHUNK_ENTRIES // (tile_rows * length))
        fields[job.REGIONS] = min(self._threads, os.cpu_count() or 1)
        fields[job.LENGTH], fields[job.LINE_ROWS] = length, line
        fields[job.LINE_TILES], fields[job.TILE_ROWS] = line_tiles, tile_rows
        for operand in operands:
            fields += [0, operand.entry_stride, *reversed(operand.batch_strides), *[0] * spare]
        self.job = array("q", fields)

    def __call__(self, addresses: Sequence[int], threads: Threads) -> None:
        fields = self.job[:]
        fields[job.HEADER + job.ADDRESS :: job.OPERAND] = array("q", addresses)
        if self._threads == 1:
            self._call(fields.buffer_info()[0])
        else:
            threads(self.kernel, fields, self._threads)


def _spacing(operand: Operand, across: bool) -> Spacing:
    stride = operand.batch_strides[-1] if across else operand.entry_stride
    return "adjacent" if stride == ITEM_SIZES[operand.dtype] else "apart" if stride else "same"
