"""Compile a request with Triton, and launch it."""

import functools
import hashlib
import linecache
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nanproof._core.graph import Program
from nanproof._core.typing import ArrayLike
from nanproof._kernels.cuda import sampling_kernel
from nanproof._kernels.cuda.sampling_plan import Drawing
from nanproof._kernels.cuda.source import write_source
from nanproof._kernels.cuda.variants import Variant, choose_variant, steps_of
from nanproof._kernels.plan import PLANS_KEPT, Plan
from nanproof._kernels.request import NUMBERS, Request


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
    """A kernel with its sizes and strides, ready for any tensors of a plan's layouts."""

    variant: Variant | None = None

    def __init__(
        self, kernel: Any, blocks: int, warps: int, buffers: Sequence[int], sizes: Sequence[int]
    ) -> None:
        self.kernel, self.blocks, self._buffers, self._sizes = kernel, blocks, buffers, sizes
        # Fusing a product into a sum in one pass and not in the next would break their agreement.
        self._options = {"num_warps": warps, "enable_fp_fusion": False}
        self._direct: Any = None

    def __call__(self, buffers: Sequence[ArrayLike]) -> None:
        """Run on the current device and stream."""
        operands = [buffers[i] for i in self._buffers]
        # Triton's own dispatch takes longer than most kernels do.
        if self._direct is not None:
            addresses = [x if type(x) in NUMBERS else x.data_ptr() for x in operands]
            self._direct(*addresses, *self._sizes)
            return
        with np.errstate(all="ignore"):  # Triton's interpreter computes with NumPy
            compiled = self.kernel[(self.blocks,)](*operands, *self._sizes, **self._options)
        if compiled is not None:
            self._direct = compiled[(self.blocks, 1, 1)]


class ProgramLaunch(Launch):
    """The launch of a request. It takes the variant that it is `like`, as far as that serves."""

    def __init__(self, request: Request, plan: Plan, like: Variant | None = None) -> None:
        self.variant = variant = choose_variant(request, plan, like)
        *outer, line = request.batch
        spare, line_tiles = variant.outer_axes - len(outer), -(-line // variant.tiling.rows)
        sizes = [request.length, request.stretch, line, line_tiles, request.stretches]
        sizes += [*reversed(outer), *[1] * spare]
        for operand, slot in zip(request.operands, variant.slots, strict=True):
            if not slot.by_value:
                sizes += [*[operand.offset] * slot.in_workspace, *steps_of(operand), *[0] * spare]
        blocks = math.prod(outer) * line_tiles * request.stretches
        kernel, buffers = (
            _kernel_for(request.program, variant),
            [o.buffer for o in request.operands],
        )
        super().__init__(kernel, blocks, variant.tiling.warps, buffers, sizes)


def launch_of(request: Request | Drawing, plan: Plan, like: Launch | None) -> Launch:
    if isinstance(request, Request):
        return ProgramLaunch(request, plan, like.variant if like else None)
    sizes = request.length, request.room, request.draws, int(request.is_ranked), *request.offsets
    buffers = len(plan.inputs), len(plan.inputs) + 1
    return Launch(sampling_kernel.draw_rows, request.rows, sampling_kernel.WARPS, buffers, sizes)
