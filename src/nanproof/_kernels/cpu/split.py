"""Share a long row between threads, by cutting it into stretches.

Each round of reductions becomes a launch of its own that treats the stretches as rows, and their
results are combined before the next. Whether a row is split depends on its length alone, so its
result still does not depend on the batch or the threads.
"""

from collections.abc import Sequence

import numpy as np

from nanproof._core.graph import START, Program
from nanproof._kernels.cpu.launch import Launch, Threads
from nanproof._kernels.request import Operand, Request, contiguous

LONGEST_WHOLE_ROW = 2**19
_STRETCH = 2**16


class _Stretched:
    """One program over a row's whole stretches, and over what is left after them."""

    def __init__(self, request: Request, steps: Sequence[int]) -> None:
        """`steps` gives each operand's distance in bytes from one stretch to the next."""
        count, left = divmod(request.length, _STRETCH)
        operands = tuple(
            operand._replace(batch_strides=(step, *operand.batch_strides))
            for operand, step in zip(request.operands, steps, strict=True)
        )
        whole = request._replace(batch=(count, *request.batch), length=_STRETCH, operands=operands)
        self._whole = Launch(whole)
        self._left = Launch(request._replace(length=left)) if left else None
        self._skips = [count * step for step in steps]

    def __call__(self, addresses: Sequence[int], threads: Threads) -> None:
        self._whole(addresses, threads)
        if self._left is not None:
            self._left([a + skip for a, skip in zip(addresses, self._skips, strict=True)], threads)


class SplitLaunch:
    """As `Launch`, for rows longer than `LONGEST_WHOLE_ROW`."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._batch, self._working = request.batch, request.working
        self._starts = np.arange(0, request.length, _STRETCH)
        program, count = request.program, len(request.program.inputs)
        self._count, self._rounds = count, program.rounds()
        partials = contiguous(self._working, (*self._batch, len(self._starts))).strides
        partial = Operand(self._working, partials[:-1], 0)
        total = Operand(self._working, contiguous(self._working, self._batch).strides, 0)

        known = [*program.inputs, START]
        operands = [*request.operands[:count], Operand("int64", (0,) * len(self._batch), 0)]
        steps = [*(_STRETCH * o.entry_stride for o in operands[:-1]), self._starts.itemsize]
        self._stages = []
        for nodes in self._rounds:
            stage = request._replace(
                program=Program(tuple(known), tuple(nodes)),
                operands=(*operands, *[partial] * len(nodes)),
            )
            self._stages.append(_Stretched(stage, [*steps, *[partials[-1]] * len(nodes)]))
            known += nodes
            operands += [total] * len(nodes)
            steps += [0] * len(nodes)

        outputs = request.operands[count:]
        last = request._replace(
            program=Program(tuple(known), program.outputs), operands=(*operands, *outputs)
        )
        steps += [_STRETCH * operand.entry_stride for operand in outputs]
        self._last = (
            _Stretched(last, steps)
            if program.outputs[0].varies
            else Launch(last._replace(length=1))
        )

    def __call__(self, addresses: Sequence[int], threads: Threads) -> None:
        known, totals = [*addresses[: self._count], self._starts.ctypes.data], []
        for nodes, stage in zip(self._rounds, self._stages, strict=True):
            partials = [np.empty((*self._batch, len(self._starts)), self._working) for _ in nodes]
            stage([*known, *(partial.ctypes.data for partial in partials)], threads)
            for node, partial in zip(nodes, partials, strict=True):
                with np.errstate(all="ignore"):
                    total = partial.max(-1) if node.op == "max" else partial.sum(-1, np.float64)
                    totals.append(np.array(total, self._working))
                known.append(totals[-1].ctypes.data)
        self._last([*known, *addresses[self._count :]], threads)
