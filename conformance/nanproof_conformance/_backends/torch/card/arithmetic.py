"""The instructions that turn one thread's registers into another of its registers.

A card's exponential and quick division are approximate. Here each is one step off the nearest
float, up or down by a hash of the result, so that a kernel which needs them exact fails.
"""

from collections.abc import Callable

import numpy as np

from ...._dtypes import Array
from .ptx import Instruction
from .words import WORD, pack, read, width, write

_TINY = np.finfo(np.float32).tiny

OPERATIONS: dict[str, Callable[..., Array]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "ex2": lambda x: _approximate(np.exp2(x.astype(np.float64)), is_exact=x == 0),
    "fma": lambda a, b, c: (a.astype(np.longdouble) * b + c).astype(a.dtype),
    "mad": lambda a, b, c: a * b + c,
    "max": np.fmax,
    "min": np.fmin,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
_COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_ROUNDINGS = {"rmi": np.floor, "rpi": np.ceil, "rzi": np.trunc, "rni": np.rint}


def _approximate(exact: Array, is_exact: Array) -> Array:
    nearest = exact.astype(np.float32)
    goes_up = nearest.view(np.uint32) * np.uint32(0x9E3779B1) >= 2**31
    moved = np.nextafter(nearest, np.where(goes_up, np.inf, -np.inf).astype(np.float32))
    return np.where(
        is_exact | (nearest == 0) | ~np.isfinite(nearest + (moved - nearest)), nearest, moved
    )


def _quick_division(a: Array, b: Array) -> Array:
    """Multiply by a reciprocal that is scaled into range, as the machine code does."""
    scale = np.select([abs(b) > 1 / _TINY, abs(b) < _TINY], [0.25, 2.0**24], 1).astype(np.float32)
    return np.asarray(a * scale * _approximate(1 / (b * scale), abs(np.frexp(b)[0]) == 0.5))


def _flushed(x: Array) -> Array:
    return np.where(np.abs(x) < _TINY, x * 0, x)


def compare(instruction: Instruction, a: Array, b: Array) -> Array:
    test, kind = instruction.modifiers[0], instruction.type.removesuffix("x2")
    a, b = read(a, kind), read(b, kind)
    if test in _COMPARISONS:
        return _COMPARISONS[test](a, b).astype(WORD)
    unordered = _COMPARISONS[test.removesuffix("u")](a, b) | _COMPARISONS["nan"](a, b)
    return np.asarray(unordered, WORD)


def _convert(instruction: Instruction, *words: Array) -> Array:
    *flags, target, source = instruction.modifiers
    values = [read(word, source) for word in reversed(words)]
    for flag in set(flags) & _ROUNDINGS.keys():
        values = [_ROUNDINGS[flag](value) for value in values]
    parts = [write(value, target.removesuffix("x2")) for value in values]
    return parts[0] if len(parts) == 1 else pack(parts, 16)


def _permute(_: Instruction, low: Array, high: Array, picks: Array) -> Array:
    pool, found = pack([low, high], 32), []
    for pick in (picks >> WORD(4 * n) for n in range(4)):
        byte = pool >> 8 * (pick & 7) & 255
        found.append(np.where(pick & 8, (byte >> 7) * 255, byte))
    return pack(found, 8)


def _field(instruction: Instruction, word: Array, start: Array, length: Array) -> Array:
    field = (word << 64 - start - length).view("i8" if instruction.type[0] == "s" else "u8")
    return np.asarray(field >> (64 - length).astype(field.dtype)).view(WORD)


def _funnel_shift(instruction: Instruction, low: Array, high: Array, distance: Array) -> Array:
    both, distance = pack([low, high], 32), distance & 31
    return np.asarray(
        both << distance >> 32 if instruction.modifiers[0] == "l" else both >> distance
    )


_ON_WORDS: dict[str, Callable[..., Array]] = {
    "bfe": _field,
    "cvt": _convert,
    "prmt": _permute,
    "selp": lambda _, a, b, choice: np.asarray(np.where(choice != 0, a, b)),
    "shf": _funnel_shift,
}


def compute(instruction: Instruction, *words: Array) -> Array:
    name, modifiers, kind = instruction.name, instruction.modifiers, instruction.type
    if name in _ON_WORDS:
        return _ON_WORDS[name](instruction, *words)
    if name not in OPERATIONS or "hi" in modifiers:
        raise NotImplementedError(f"the emulated card has no {'.'.join([name, *modifiers])}")
    if kind.endswith("x2"):
        half = instruction._replace(modifiers=[kind.removesuffix("x2")])
        return pack([compute(half, *(word >> n for word in words)) for n in (0, 16)], 16)
    values = [read(word, kind) for word in words]
    if "wide" in modifiers:
        kind = f"{kind[0]}{2 * width(kind)}"
        values = [read(word, kind) for word in (*(write(x, kind) for x in values[:2]), *words[2:])]
    operation = _quick_division if "full" in modifiers else OPERATIONS[name]
    flushes = "ftz" in modifiers
    return write(
        _flushed(operation(*map(_flushed, values))) if flushes else operation(*values), kind
    )
