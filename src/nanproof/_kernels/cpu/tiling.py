"""How rows are dealt to a CPU's vectors and caches."""

from nanproof._kernels.schedule import Extent

# The same on every CPU, which keeps results the same. LLVM splits a vector to fit the registers.
LANES = 16
# A tile's rows should stay in the first-level cache between passes.
_TILE_ENTRIES = 4096
_LONGEST_WHOLE_ROW, _ROW_STRETCH = 2**19, 2**16


def stretch(extent: Extent) -> int:
    """By the length alone, so that a row's result does not depend on the batch or the threads."""
    if extent.is_elementwise:
        return _TILE_ENTRIES
    return _ROW_STRETCH if extent.length > _LONGEST_WHOLE_ROW else extent.length


def tile_rows(length: int) -> int:
    return max(1, min(LANES, _TILE_ENTRIES // length))
