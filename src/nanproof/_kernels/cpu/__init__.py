"""CPU kernels, compiled by Numba on first use. `prepare` is what imports it."""

from typing import Any

from nanproof._core.routes import give_up
from nanproof._kernels.plan import Plan
from nanproof._kernels.schedule import Extent

# The same on every CPU, which keeps results the same. LLVM splits a vector to fit the registers.
LANES = 16
# A tile's rows should stay in the first-level cache between passes.
_TILE_ENTRIES = 4096
_LONGEST_WHOLE_ROW, _ROW_STRETCH = 2**19, 2**16

_failure = ""


def stretch(extent: Extent) -> int:
    """By the length alone, so that a row's result does not depend on the batch or the threads."""
    if extent.is_elementwise:
        return _TILE_ENTRIES
    return _ROW_STRETCH if extent.length > _LONGEST_WHOLE_ROW else extent.length


def tile_rows(length: int) -> int:
    return max(1, min(LANES, _TILE_ENTRIES // length))


def prepare(plan: Plan | str) -> Any:
    """The `Executable` for a plan, or why there is none."""
    global _failure
    if isinstance(plan, str) or _failure:
        return _failure or plan
    try:
        import numba

        if numba.config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT is set"
        from nanproof._kernels.cpu import executable

        return executable.prepare(plan)
    except Exception as error:  # a broken install, or one that has changed, fails in many ways
        _failure = give_up("Numba failed", error)
        return _failure
