"""Run a kernel with every thread of every block in step.

Threads that part at a branch wait, and the earliest instruction runs first. So they meet again
where their paths do, and a barrier has nothing left to do.
"""

import ctypes
import re
from collections.abc import Sequence

import numpy as np

from ...._dtypes import Array
from ...base import BrokenPromiseError
from . import arithmetic
from .ptx import WARP, Instruction, Kernel, registers
from .words import WORD, pack, read, width, write

# What was never written holds these, so that a use of it shows.
_UNSET_WORD, _UNSET_BYTE = 0xDEADBEEF, 0xAB
_IDLE = ("bar", "barrier", "createpolicy")


class Machine:
    """The state of one launch. An array has an entry for each thread."""

    def __init__(
        self,
        kernel: Kernel,
        blocks: int,
        shared_bytes: int,
        parameters: Sequence[int],
        storages: Sequence[range],
    ) -> None:
        self._kernel, self._parameters, self._storages = kernel, parameters, storages
        self._threads = np.arange(blocks * kernel.threads)
        block, thread = np.divmod(self._threads, kernel.threads)
        self._registers = {"%tid.x": thread.astype(WORD), "%ctaid.x": block.astype(WORD)}
        room = (shared_bytes // 256 + 2) * 256
        self._shared, self._own_shared = np.full(blocks * room, _UNSET_BYTE, np.uint8), block * room
        self._on = np.ones(len(self._threads), bool)

    def run(self) -> None:
        waiting = {0: self._on}
        while waiting:
            active = waiting.pop(place := min(waiting))
            guard, name, _, operands = instruction = self._kernel.code[place]
            self._on = active if guard is None else active & (self._get(guard) != 0)
            onward = [(place + 1, active)]
            if name in ("bra", "ret"):
                onward = [(place + 1, active & ~self._on)]
                onward += [(self._kernel.labels[label], self._on) for label in operands]
            elif name not in _IDLE and self._on.any():
                getattr(self, f"_do_{name}", self._compute)(instruction)
            for target, threads in onward:
                if threads is active or threads.any():
                    waiting[target] = threads | waiting[target] if target in waiting else threads

    def _get(self, operand: str) -> Array:
        if operand in self._registers:
            return self._registers[operand]
        if operand[0] == "!":
            return np.asarray(self._get(operand[1:]) == 0, WORD)
        number = 0 if operand == "global_smem" else _UNSET_WORD
        if operand[0] in "-0123456789":
            number = int(re.sub("^0[fd]", "0x", operand).removesuffix("U"), 0)
        return np.full(len(self._threads), number % 2**64, WORD)

    def _set(self, name: str, words: Array) -> None:
        self._registers[name] = (
            words if self._on.all() else np.where(self._on, words, self._get(name))
        )

    def _compute(self, instruction: Instruction) -> None:
        target, *sources = instruction.operands
        self._set(target, arithmetic.compute(instruction, *map(self._get, sources)))

    def _do_mov(self, instruction: Instruction) -> None:
        (targets, sources), bits = map(registers, instruction.operands), width(instruction.type)
        word = pack([self._get(source) for source in sources], bits // len(sources))
        for n, target in enumerate(targets):
            part = word >> WORD(n * bits // len(targets))
            self._set(target, np.minimum(part, 1) if instruction.type == "pred" else part)

    def _do_setp(self, instruction: Instruction) -> None:
        targets, *sources = instruction.operands
        for n, target in enumerate(targets.split("|")):
            halves = (self._get(source) >> WORD(16 * n) for source in sources)
            self._set(target, arithmetic.compare(instruction, *halves))

    def _do_shfl(self, instruction: Instruction) -> None:
        target, source, step, *_ = instruction.operands
        threads, lanes = self._threads, self._get(step).astype(np.int64) % WARP
        partners = {
            "bfly": threads ^ lanes,
            "idx": threads // WARP * WARP + lanes,
            "up": np.where(threads % WARP < lanes, threads, threads - lanes),
        }
        self._set(target, self._get(source)[partners[instruction.modifiers[1]]])

    def _do_redux(self, instruction: Instruction) -> None:
        target, source, _ = instruction.operands
        operation: np.ufunc = arithmetic.OPERATIONS[instruction.modifiers[1]]  # type: ignore[assignment]
        totals = operation.reduce(read(self._get(source), instruction.type).reshape(-1, WARP), 1)
        self._set(target, write(totals.repeat(WARP), instruction.type))

    def _cells(
        self, instruction: Instruction, place: str, size: int, count: int
    ) -> tuple[Array, Array]:
        """Return memory as cells of `size` bytes, and the first of each thread's `count` cells."""
        base, *offsets = place.strip("[]").replace(" ", "").split("+")
        addresses = self._get(base).astype(np.int64) + sum(map(int, offsets))
        if (addresses[self._on] % (size * count)).any():
            raise BrokenPromiseError("a Triton kernel used a misaligned address")
        if "global" not in instruction.modifiers:
            addresses = addresses.astype(np.uint32) + self._own_shared
            return self._shared.view(f"u{size}"), np.where(self._on, addresses, 0) // size
        low, high = int(addresses[self._on].min()), int(addresses[self._on].max()) + size * count
        if self._storages and not any(low in own and high - 1 in own for own in self._storages):
            raise BrokenPromiseError("a Triton kernel reached outside its buffer")
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * (high - low)).from_address(low))
        return memory.view(f"u{size}"), np.where(self._on, addresses - low, 0) // size

    def _do_ld(self, instruction: Instruction) -> None:
        (targets, place, *_), kind = instruction.operands, instruction.type
        if "param" in instruction.modifiers:
            word = self._parameters[int(place.strip("[]").rpartition("_")[2])]
            self._set(targets, write(read(self._get(str(word)), kind), kind))
            return
        memory, first = self._cells(instruction, place, width(kind) // 8, len(registers(targets)))
        for n, target in enumerate(registers(targets)):
            self._set(target, write(read(memory[first + n], kind), kind))

    def _do_st(self, instruction: Instruction) -> None:
        place, sources = instruction.operands[0], registers(instruction.operands[1])
        memory, first = self._cells(instruction, place, width(instruction.type) // 8, len(sources))
        for n, source in enumerate(sources):
            memory[first[self._on] + n] = self._get(source)[self._on]

    def _matrices(self, instruction: Instruction, place: str) -> tuple[Array, list[list[Array]]]:
        """Return shared memory in halves, and where each thread's two of each 8 by 8 matrix lie."""
        memory, rows = self._cells(instruction, place, 2, 8)
        lane = self._threads % WARP
        pairs = [(lane // 4, lane % 4 * 2 + half) for half in (0, 1)]
        if "trans" in instruction.modifiers:
            pairs = [(column, row) for row, column in pairs]
        first = self._threads - lane
        return memory, [
            [rows[first + 8 * n + row] + column for row, column in pairs] for n in range(4)
        ]

    def _do_ldmatrix(self, instruction: Instruction) -> None:
        memory, matrices = self._matrices(instruction, instruction.operands[1])
        for target, halves in zip(registers(instruction.operands[0]), matrices, strict=False):
            self._set(target, pack([memory[half].astype(WORD) for half in halves], 16))

    def _do_stmatrix(self, instruction: Instruction) -> None:
        memory, matrices = self._matrices(instruction, instruction.operands[0])
        for source, halves in zip(registers(instruction.operands[1]), matrices, strict=False):
            for n, half in enumerate(halves):
                memory[half[self._on]] = self._get(source)[self._on] >> WORD(16 * n)
