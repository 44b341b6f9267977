"""Compile a plan for the CPU. This imports the compilers, and gives them up if they fail."""

import os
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
    if os.environ.get("NUMBA_DISABLE_JIT", "") not in ("", "0"):
        return Refusal("NUMBA_DISABLE_JIT is set")
    if _failure is None:
        try:
            from nanproof._kernels.cpu import executable

            return executable.prepare(plan)
        except Exception as error:  # a broken install, or one that has changed, fails in many ways
            _failure = give_up("Numba failed", error)
    return _failure
