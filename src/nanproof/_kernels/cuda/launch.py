"""Compile a request with Triton, and launch it."""

import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton  # noqa: F401  (the source imports it, but a failure should show here)

from nanproof._core.dtypes import ITEM_SIZES
from nanproof._core.graph import Program
from nanproof._core.typing import ArrayLike
from nanproof._kernels.cuda.source import Slot, Variant, write_source
from nanproof._kernels.cuda.tiling import choose_tiling
from nanproof._kernels.plan import PLANS_KEPT, Plan
from nanproof._kernels.request import Request

# Triton compiles a kernel of its own for pointers that are all aligned so.
_ALIGNMENT = 16


@functools.lru_cache(maxsize=PLANS_KEPT)
def _kernel_for(program: Program, variant: Variant) -> Any:
    return _compiled(write_source(program, variant))


@functools.cache
def _compiled(source: str) -> Any:
    name = f"nanproof_triton_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    # Triton reads a kernel's source through `inspect`, which looks here.
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, name, "exec"), namespace)
    return namespace["kernel"]


class Launch:
    """A kernel with its sizes and strides, ready for any tensors of the plan's layouts.

    It takes the kernel of the launch that it is `like`, if that can serve these sizes too.
    """

    def __init__(self, request: Request, plan: Plan, like: "Launch | None" = None) -> None:
        *outer, line = request.batch
        layouts = (*plan.inputs, *plan.outputs)
        slots = tuple(
            Slot(o.dtype, layouts[o.buffer].by_value, layouts[o.buffer].dtype != o.dtype)
            for o in request.operands
        )
        self.variant = Variant(choose_tiling(request), len(outer), slots)
        if like is not None and like.variant.outer_axes >= len(outer):
            tiling = like.variant.tiling
            if not tiling.resident or request.stretch <= tiling.block:
                self.variant = like.variant._replace(slots=slots)
        self.kernel = _kernel_for(request.program, self.variant)
        # Fusing a product into a sum in one pass and not in the next would break their agreement.
        self.options = {"num_warps": self.variant.tiling.warps, "enable_fp_fusion": False}

        spare, line_tiles = (
            self.variant.outer_axes - len(outer),
            -(-line // self.variant.tiling.rows),
        )
        self.tiles = math.prod(outer) * line_tiles * request.stretches
        self.sizes = [request.length, request.stretch, line, line_tiles, request.stretches]
        self.sizes += [*reversed(outer), *[1] * spare]
        for operand, slot in zip(request.operands, slots, strict=True):
            if not slot.by_value:
                strides = [operand.entry_stride, *reversed(operand.batch_strides), *[0] * spare]
                self.sizes += [operand.offset] * slot.in_workspace
                self.sizes += [stride // ITEM_SIZES[operand.dtype] for stride in strides]
        self._buffers = [operand.buffer for operand in request.operands]
        self._pointers = [i for i, slot in enumerate(slots) if not slot.by_value]
        self._direct: Any = None

    def __call__(self, buffers: Sequence[ArrayLike]) -> None:
        """Run on the current device and stream."""
        operands = [buffers[i] for i in self._buffers]
        addresses, misaligned = operands.copy(), 0
        for i in self._pointers:
            addresses[i] = operands[i].data_ptr()
            misaligned |= addresses[i] % _ALIGNMENT
        # Triton's own dispatch takes longer than most kernels do.
        if self._direct is not None and not misaligned:
            self._direct(*addresses, *self.sizes)
            return
        with np.errstate(all="ignore"):  # Triton's interpreter computes with NumPy
            compiled = self.kernel[(self.tiles,)](*operands, *self.sizes, **self.options)
        if compiled is not None and not misaligned:
            self._direct = compiled[(self.tiles, 1, 1)]
