"""Compile kernels with Numba."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

from nanproof._core.graph import Program
from nanproof._kernels.cpu.cache import with_cache
from nanproof._kernels.cpu.emitter import Emitter, Variant
from nanproof._kernels.plan import PLANS_KEPT

_lock = threading.RLock()
_recipes: dict[str, tuple[Program, Variant]] = {}
# Jobs hold bare addresses, so no function is ever let go.
_functions: dict[tuple[str, str], Any] = {}

# A child must not inherit the lock, or Numba's own, from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def c_function(function: Callable[..., int], arguments: int, key: str = "") -> Any:
    """A C function from so many int64 to one. `key` stands for whatever it closes over."""
    signature, name = types.int64(*[types.int64] * arguments), (function.__code__.co_name, key)
    with _lock:
        if name not in _functions:
            compiler = functools.partial(numba.cfunc, signature, error_model="numpy")
            _functions[name] = with_cache(compiler, function, repr(name))
        return _functions[name]


def name_at(address: int) -> str | None:
    """The name of the function at an address, which is the same in every process."""
    with _lock:
        return next((f.__name__ for f in _functions.values() if f.address == address), None)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _run_recipe(typing_context: Any, key: Any, job: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        Emitter(builder, *_recipes[key.literal_value], args[1]).emit()
        return context.get_dummy_value()

    return types.none(key, job), generate


@functools.lru_cache(maxsize=PLANS_KEPT)
def compiled(program: Program, variant: Variant) -> Any:
    """The C function `kernel(job_address)` for a program."""
    key = hashlib.sha256(f"{program.describe()}\n{variant}".encode()).hexdigest()

    def kernel(job: int) -> int:
        _run_recipe(key, job)
        return 0

    _recipes[key] = program, variant
    return c_function(kernel, 1, key)
