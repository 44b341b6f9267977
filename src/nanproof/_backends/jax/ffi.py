"""Call a plan's CPU kernels from a JAX program."""

import ctypes
import functools
from collections.abc import Callable

import jax
import numpy as np

from nanproof._core.routes import Refusal, give_up
from nanproof._core.typing import Tensor
from nanproof._kernels.cpu.loader import load
from nanproof._kernels.plan import Plan
from nanproof._kernels.threads import allowed_threads

# XLA quotes this name if a serialised executable calls a kernel that the process does not have.
_TARGET = "nanproof_kernel_{:x}__to_load_in_another_process_compile_with_NANPROOF_KERNELS_off"


def caller(plan: Plan) -> Callable[..., list[Tensor]] | Refusal:
    """A function from a plan's inputs to its outputs, or why there is none."""
    executable = load(plan)
    if isinstance(executable, Refusal):
        return executable
    try:
        from nanproof._kernels.cpu import xla

        digest = xla.enter(executable, allowed_threads(None))
        _register(digest, xla.handler())
    except Exception as error:  # this XLA may speak another version of the interface
        return give_up("XLA cannot call the kernels", error)
    types = [jax.ShapeDtypeStruct(layout.shape, layout.dtype) for layout in plan.outputs]
    return functools.partial(
        jax.ffi.ffi_call(_TARGET.format(digest), types), digest=np.int64(digest)
    )


@functools.cache
def _register(digest: int, handler: int) -> None:
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(handler))
    jax.ffi.register_ffi_target(_TARGET.format(digest), capsule, platform="cpu")
