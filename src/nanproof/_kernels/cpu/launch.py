"""Fit a request to tiles, and write the job that runs it."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

from nanproof._core.dtypes import ITEM_SIZES
from nanproof._core.graph import Program
from nanproof._kernels.cpu import job, machine_code
from nanproof._kernels.cpu.tiling import LANES, tile_rows
from nanproof._kernels.cpu.variant import Spacing, Variant
from nanproof._kernels.plan import PLANS_KEPT
from nanproof._kernels.request import Layout, Operand, Request

# What a thread claims at once, and the least that is worth waking or starting another for.
_CHUNK_ENTRIES = 2**16
_ENTRIES_TO_WAKE, _ENTRIES_TO_START = 2**16, 2**18
# A row that is not gone along costs about as much as this many entries.
_ENTRIES_IN_A_ROW = 8


def write_job(
    request: Request, inputs: Sequence[Layout], *, in_order: bool = False, cost: int = 1
) -> list[int]:
    """Compile a request's kernel, and return its job.

    With `in_order`, tiles do not overlap, and the job's length may be changed later. `cost`
    is the work on each entry, in multiples of the usual.
    """
    *outer, line = request.batch
    operands, program = request.operands, request.program
    length = request.stretch if program.has_passes() else _ENTRIES_IN_A_ROW
    across = line >= LANES and program.has_passes() and request.is_interleaved() and not in_order
    height = LANES if across else tile_rows(length)
    line_tiles = -(-line // height)

    nodes = (*program.inputs, *program.outputs)
    spacings = tuple(
        _spacing(operand, across or not node.varies) if node.varies or line > 1 else "adjacent"
        for operand, node in zip(operands, nodes, strict=True)
    )
    short = request.length < 2 * LANES and not (across or in_order) and program.rounds()
    bits = (LANES - 1 if length % LANES else 0, length & LANES) if short else (-1, 0)
    dtypes = tuple(operand.dtype for operand in operands)
    kernel = _kernel(program, Variant(request.working, across, dtypes, spacings, bits))

    spare, entries = (
        job.OUTER_AXES - len(outer),
        math.prod(request.batch) * request.stretches * length,
    )
    fields = [0] * job.OUTER_SIZES + [*reversed(outer), *[1] * spare]
    fields[job.KERNEL], fields[job.OPERANDS] = kernel, len(operands)
    share_out(fields, cost * entries)
    fields[job.TILES] = math.prod(outer) * line_tiles * request.stretches
    fields[job.CHUNK] = max(1, _CHUNK_ENTRIES // (cost * height * length))
    fields[job.REGIONS] = min(fields[job.THREADS_TO_WAKE], os.cpu_count() or 1)
    fields[job.LENGTH], fields[job.STRETCH] = request.length, request.stretch
    fields[job.STRETCHES], fields[job.LINE_ROWS] = request.stretches, line
    fields[job.LINE_TILES], fields[job.TILE_ROWS] = line_tiles, height
    for operand in operands:
        if operand.buffer < len(inputs) and inputs[operand.buffer].by_value:
            operand = operand._replace(buffer=job.ARGUMENTS, offset=8 * operand.buffer)
        fields += operand_fields(operand)
    fields[job.SIZE] = len(fields)
    return fields


@functools.lru_cache(maxsize=PLANS_KEPT)
def _kernel(program: Program, variant: Variant) -> int:
    def write() -> tuple[Any, str]:
        from nanproof._kernels.cpu import compiler  # which imports Numba

        return compiler.module_of_program(program, variant)

    return machine_code.address_of(f"{program.describe()}\n{variant}", write)


def own_job(kernel: int, operands: Sequence[Operand], own: Sequence[int], work: int) -> list[int]:
    """The job of a kernel that is no program's. Its `own` fields follow the operands."""
    fields = [0] * job.HEADER + [f for operand in operands for f in operand_fields(operand)]
    fields += own
    fields[job.KERNEL], fields[job.OPERANDS], fields[job.SIZE] = kernel, len(operands), len(fields)
    share_out(fields, work)
    return fields


def share_out(fields: list[int], work: int) -> None:
    """Set the threads that are worth using for as much work as so many entries usually are."""
    fields[job.THREADS_TO_WAKE] = max(1, work // _ENTRIES_TO_WAKE)
    fields[job.THREADS_TO_START] = max(1, work // _ENTRIES_TO_START)


def operand_fields(operand: Operand) -> list[int]:
    fields = [operand.buffer, operand.offset, operand.entry_stride, *operand.batch_strides[::-1]]
    return fields + [0] * (job.OPERAND - len(fields))


def _spacing(operand: Operand, across: bool) -> Spacing:
    stride = operand.batch_strides[-1] if across else operand.entry_stride
    return "adjacent" if stride == ITEM_SIZES[operand.dtype] else "apart" if stride else "same"
