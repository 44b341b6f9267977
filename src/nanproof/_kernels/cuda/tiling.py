"""How rows are dealt to a card's blocks of threads."""

import math
from typing import NamedTuple

from nanproof._kernels.request import Request

_WARP = 32
_TILE_ENTRIES = 2048
# Interleaved rows are read this many side by side, which fills a memory transaction.
_INTERLEAVED_ROWS = 32
# The longest row that stays in registers, the block of a longer one, and a thread's share of each.
_LONGEST_RESIDENT_ROW, _LOOP_BLOCK = 8192, 8192
_RESIDENT_ENTRIES, _LOOP_ENTRIES = 16, 8
# A block's sums are not compensated, and it is all that works on its row.
_LONGEST_WHOLE_ROW, _LONGEST_LONELY_ROW = 2**20, 2**15
_ROW_STRETCH = 4096


class Tiling(NamedTuple):
    """One block of threads takes `rows` rows, `block` entries of each at a time."""

    rows: int
    block: int
    resident: bool  # a stretch fits in one block, and so stays in registers
    warps: int


def stretch(processors: int, rows: int, length: int, elementwise: bool) -> int:
    """Rows too few to give each multiprocessor one are cut, so that they still fill the card."""
    if elementwise:
        return _TILE_ENTRIES
    longest = _LONGEST_LONELY_ROW if rows < processors else _LONGEST_WHOLE_ROW
    return _ROW_STRETCH if length > longest else length


def choose_tiling(request: Request) -> Tiling:
    padded = 2 ** math.ceil(math.log2(request.stretch))
    if not request.program.has_passes():
        return Tiling(128, 1, True, 4)
    if request.is_interleaved() and request.batch[-1] > 1:
        block = min(padded, _TILE_ENTRIES // _INTERLEAVED_ROWS)
        return Tiling(_TILE_ENTRIES // block, block, padded <= block, 8)
    if padded > _LONGEST_RESIDENT_ROW:
        return Tiling(1, _LOOP_BLOCK, False, _LOOP_BLOCK // (_WARP * _LOOP_ENTRIES))
    rows = max(1, _TILE_ENTRIES // padded)
    return Tiling(rows, padded, True, min(32, rows * padded // (_WARP * _RESIDENT_ENTRIES)))
