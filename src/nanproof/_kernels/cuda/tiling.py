"""How rows are dealt to a card's blocks of threads."""

import math
from typing import NamedTuple

from nanproof._core.graph import walk
from nanproof._kernels.request import Request
from nanproof._kernels.schedule import Extent

_WARP = 32
_TILE_ENTRIES = 2048
# Interleaved rows are read this many side by side, which fills a memory transaction.
_INTERLEAVED_ROWS = 32
# The shortest row with a block of threads to itself, and the longest that stays in registers.
_SHORTEST_LONE_ROW, _BLOCK = 1024, 8192
# Every thread repeats the work that is done once a row, so where there is much it takes a large
# share. No block then has more than 16 warps, which fit ROCm's limit at 64 threads each.
_SHARE, _SHARE_WITH_REDUCTIONS = 16, 32
# With more steps for each entry than this, the large share or block would spill its registers.
_MOST_STEPS = 80
# Sums from block to block are not compensated, so a stretch has no more than this many.
_MOST_BLOCKS = 32
_LONGEST_LONELY_ROW, _ROW_STRETCH, _INTERLEAVED_STRETCH = 2**15, 4096, 512


class Tiling(NamedTuple):
    """One block of threads takes `rows` rows, `block` entries of each at a time."""

    rows: int
    block: int
    resident: bool  # a stretch fits in one block, and so stays in registers
    warps: int


def stretch(processors: int, extent: Extent) -> int:
    """Rows too few to give each multiprocessor a tile are cut, so that they still fill the card."""
    if extent.is_elementwise:
        return _TILE_ENTRIES
    if extent.is_interleaved:
        is_long = extent.length > _MOST_BLOCKS * _TILE_ENTRIES // _INTERLEAVED_ROWS
        return _INTERLEAVED_STRETCH if is_long else extent.length
    longest = _LONGEST_LONELY_ROW if extent.rows < processors else _MOST_BLOCKS * _BLOCK
    return _ROW_STRETCH if extent.length > longest else extent.length


def choose_tiling(request: Request) -> Tiling:
    padded = 2 ** math.ceil(math.log2(request.stretch))
    if not request.program.has_passes():
        return Tiling(128, 1, True, 4)
    if request.is_interleaved() and request.batch[-1] > 1:
        block = min(padded, _TILE_ENTRIES // _INTERLEAVED_ROWS)
        return Tiling(_TILE_ENTRIES // block, block, padded <= block, 8)
    if padded < _SHORTEST_LONE_ROW:
        return Tiling(_TILE_ENTRIES // padded, padded, True, _TILE_ENTRIES // (_WARP * _SHARE))
    program, share, block = request.program, _SHARE, min(padded, _BLOCK)
    if sum(node.varies for node in walk(program.outputs, set(program.inputs))) > _MOST_STEPS:
        block = min(block, _BLOCK // 2)
    elif program.rounds():
        share = _SHARE_WITH_REDUCTIONS
    return Tiling(1, block, padded == block, block // (_WARP * share))
