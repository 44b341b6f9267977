"""Compile a plan for the CPU. This is what imports Numba, and what gives it up if it fails."""

from typing import TYPE_CHECKING

from nanproof._core.routes import Refusal, give_up
from nanproof._kernels.plan import Plan

if TYPE_CHECKING:
    from nanproof._kernels.cpu.executable import Executable

_failure: Refusal | None = None


def load(plan: Plan | Refusal) -> "Executable | Refusal":
    global _failure
    if isinstance(plan, Refusal):
        return plan
    if _failure is None:
        try:
            import numba

            if numba.config.DISABLE_JIT:
                return Refusal("NUMBA_DISABLE_JIT is set")
            from nanproof._kernels.cpu import executable

            return executable.prepare(plan)
        except Exception as error:  # a broken install, or one that has changed, fails in many ways
            _failure = give_up("Numba failed", error)
    return _failure
