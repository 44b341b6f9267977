"""Draw from one row's weights, by the algorithms of `docs/sampling.md`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nanproof._core.draws import FAN_OUT, WORD_PAIRS
from nanproof._core.threefry import threefry
from nanproof._kernels.cpu.pointers import Pointer, native
from nanproof._kernels.cpu.vectors import I32, IR

# In arithmetic with either float dtype, this keeps that dtype.
ZERO = np.float32(0)
_FAN_BITS = FAN_OUT.bit_length() - 1


class _Word:
    """A 32-bit LLVM value with the operators that `threefry` uses."""

    def __init__(self, builder: IR, value: IR) -> None:
        self._builder, self.value = builder, value

    def _apply(self, operation: Callable[[IR, IR], IR], other: "_Word | int") -> "_Word":
        operand = other.value if isinstance(other, _Word) else I32(other)
        return _Word(self._builder, operation(self.value, operand))

    def __add__(self, other: "_Word | int") -> "_Word":
        return self._apply(self._builder.add, other)

    def __xor__(self, other: "_Word | int") -> "_Word":
        return self._apply(self._builder.xor, other)

    def rotate(self, distance: int) -> "_Word":
        b = self._builder
        return self._apply(b.shl, distance) ^ self._apply(b.lshr, 32 - distance)


@intrinsic  # type: ignore[untyped-decorator]
def random_words(typing_context: Any, key_0: Any, key_1: Any, row: Any, position: Any) -> Any:
    def generate(context: Any, builder: IR, signature: Any, args: Any) -> IR:
        key_0, key_1, x0, x1 = (_Word(builder, arg) for arg in args)
        words = threefry(key_0, key_1, x0, x1, lambda word: word, _Word.rotate)
        return context.make_tuple(builder, signature.return_type, [word.value for word in words])

    return types.UniTuple(types.uint32, 2)(*[types.uint32] * 4), generate


# A tree of sums lies in one array: the classes' weights, and each level of their sums, with zeros
# to fill each last node. `starts` says where each level starts, and the root is the last.


@native
def lay_out_sums(length: int, first: int, starts: Pointer) -> int:
    """Place the levels above the classes from `first` on. Returns the root's level."""
    levels = 0
    while levels == 0 or length > 1:
        length, levels = (length + FAN_OUT - 1) // FAN_OUT, levels + 1
        starts[levels] = first
        first += (length + FAN_OUT - 1) & -FAN_OUT
    return levels


@intrinsic  # type: ignore[untyped-decorator]
def _sum_of_children(typing_context: Any, tree: Any, first: Any) -> Any:
    def generate(context: Any, builder: IR, signature: Any, args: Any) -> IR:
        place = builder.gep(args[0], [args[1]])
        children = ir.VectorType(context.get_value_type(tree.dtype), FAN_OUT)
        sums = builder.load(builder.bitcast(place, children.as_pointer()), align=1)
        while (half := sums.type.count // 2) > 0:
            lanes = (
                ir.Constant(ir.VectorType(I32, half), list(range(i, i + half))) for i in (0, half)
            )
            sums = builder.fadd(*(builder.shuffle_vector(sums, sums, part) for part in lanes))
        return builder.extract_element(sums, I32(0))

    return tree.dtype(tree, types.int64), generate


@native
def sum_all(tree: Pointer, starts: Pointer, root: int, length: int) -> None:
    for level in range(root):
        length = (length + FAN_OUT - 1) // FAN_OUT
        children, sums = starts[level], starts[level + 1]
        for node in range(length):
            tree[sums + node] = _sum_of_children(tree, children + node * FAN_OUT)


@native
def set_weights(
    tree: Pointer, starts: Pointer, root: int, count: int, classes: Pointer, weights: Pointer
) -> None:
    """Change the weights of some classes, which are in order, and the sums above them alone."""
    for n in range(count):
        tree[starts[0] + classes[n]] = weights[n]
    for level in range(root):
        shift, previous = _FAN_BITS * (level + 1), -1
        for n in range(count):
            node = classes[n] >> shift
            if node != previous:
                tree[starts[level + 1] + node] = _sum_of_children(
                    tree, starts[level] + node * FAN_OUT
                )
            previous = node


@native
def descend(
    tree: Pointer, starts: Pointer, root: int, key_0: int, key_1: int, row: int, draw: int
) -> int:
    """Walk down from the root, choosing a child by its weight; the first, if `draw` is negative."""
    node = 0
    for level in range(root - 1, -1, -1):
        words = random_words(key_0, key_1, row, draw * WORD_PAIRS + level // 2)
        uniform = np.float32((((words[1] if level % 2 else words[0]) >> 9) + 0.5) * 2.0**-23)
        goal = (uniform if draw >= 0 else ZERO) * tree[starts[level + 1] + node]
        first = starts[level] + node * FAN_OUT
        running, child = tree[first], 0
        for i in range(1, FAN_OUT):
            child += running <= goal
            running += tree[first + i]
        while child > 0 and not tree[first + child] > 0:
            child -= 1
        node = node * FAN_OUT + child
    return node


@native
def add_noise(
    count: int,
    classes: Pointer,
    logits: Pointer,
    weights: Pointer,
    temperature: Any,
    key_0: int,
    key_1: int,
    row: int,
) -> int:
    """Close up over the dead classes, and return how many are left.

    Overwrites `logits` with score plus Gumbel noise, and `weights` with what rounding lost of that.
    """
    live, step, one = 0, np.float32(2.0**-23), np.float32(1)
    for n in range(count):
        if math.copysign(one, weights[n]) > 0:
            high, low = random_words(key_0, key_1, row, classes[n])
            fine = (temperature * ZERO + np.float32(low >> 9) + np.float32(0.5)) * step
            uniform = min((np.float32(high >> 9) + fine) * step, np.float32(1 - 2.0**-24))
            noise = -math.log(-math.log1p(-uniform)) * min(temperature, one)
            score = ZERO if logits[n] == math.inf else logits[n] / max(temperature, one)
            classes[live], logits[live] = classes[n], score + noise
            weights[live] = noise - (logits[live] - score)
            live += 1
    return live
