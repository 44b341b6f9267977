"""Compile kernels with Numba, and keep them in its cache on disk."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

from nanproof._core.graph import Program
from nanproof._kernels import PLANS_KEPT
from nanproof._kernels.cpu.emitter import Emitter, Variant

_lock = threading.RLock()
_recipes: dict[str, tuple[Program, Variant]] = {}
_kernels: dict[str, Any] = {}

# A child must not inherit the lock, or Numba's own, from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@functools.cache
def source_digest() -> bytes:
    """Numba notices a change only in the file that defines a function, and this covers the rest."""
    kernels = Path(__file__).parent.parent
    files = sorted(
        [*kernels.glob("*.py"), *kernels.glob("cpu/*.py"), *kernels.parent.glob("_*.py")]
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def with_cache(compiler: Callable[..., Any], function: Callable[..., Any], key: str) -> Any:
    """Compile under a name of its own: processes that add to one cache index can corrupt it."""
    digest = hashlib.sha256(source_digest() + key.encode()).hexdigest()[:24]
    function.__name__ = function.__qualname__ = f"{function.__name__}_{digest}"
    with _lock:
        try:
            return compiler(cache=True)(function)
        except (RuntimeError, OSError):  # no folder can be written to
            return compiler(cache=False)(function)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _run_recipe(typing_context: Any, key: Any, job: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        Emitter(builder, *_recipes[key.literal_value], args[1]).emit()
        return context.get_dummy_value()

    return types.none(key, job), generate


@functools.lru_cache(maxsize=PLANS_KEPT)
def compiled(program: Program, variant: Variant) -> Any:
    """The C function `void kernel(int64 job_address)` for a program."""
    key = hashlib.sha256(f"{program.describe()}\n{variant}".encode()).hexdigest()

    def kernel(job: int) -> None:
        _run_recipe(key, job)

    with _lock:
        if key not in _kernels:
            _recipes[key] = program, variant
            _kernels[key] = with_cache(
                functools.partial(numba.cfunc, types.void(types.int64)), kernel, key
            )
        return _kernels[key]
