"""Filters and draws, a row at a time, from weights that a vector kernel has made."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from nanproof._core.draws import EXHAUSTED, FAN_OUT, HAS_NAN, NO_CLASS, WORD_PAIRS
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.threefry import threefry
from nanproof._core.typing import Array
from nanproof._kernels.cpu.compiler import with_cache
from nanproof._kernels.cpu.vectors import I32, IR

_Function = TypeVar("_Function", bound=Callable[..., Any])
_BUCKETS = 1024
# Logits this far below the largest share the last bucket, so that a huge one wastes none.
_BUCKETED_SPAN = 64.0
# Logits that are passed over at once if none can reach the top k.
_SCANNED = 32


def _jit(function: _Function, **options: Any) -> _Function:
    compiled: _Function = numba.njit(error_model="numpy", **options)(function)
    return compiled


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
def _random_words(typing_context: Any, key0: Any, key1: Any, row: Any, position: Any) -> Any:
    def generate(context: Any, builder: IR, signature: Any, args: Any) -> IR:
        key0, key1, x0, x1 = (_Word(builder, arg) for arg in args)
        words = threefry(key0, key1, x0, x1, lambda word: word, _Word.rotate)
        return context.make_tuple(builder, signature.return_type, [word.value for word in words])

    return types.UniTuple(types.uint32, 2)(*[types.uint32] * 4), generate


# With replacement


@functools.partial(_jit, fastmath={"reassoc"})
def _sum_level(level: Array, sums: Array) -> None:
    whole = len(level) // FAN_OUT
    for node in range(whole):
        children, total = level[node * FAN_OUT :], level.dtype.type(0)
        for child in range(FAN_OUT):
            total += children[child]
        sums[node] = total
    if whole < len(sums):
        total = level.dtype.type(0)
        for child in range(whole * FAN_OUT, len(level)):
            total += level[child]
        sums[whole] = total


@_jit
def _choose(shares: Array, goal: float) -> int:
    running, child = shares.dtype.type(0), 0
    for share in shares:
        running += share
        child += running <= goal
    child = min(child, len(shares) - 1)
    while child > 0 and not shares[child] > 0:
        child -= 1
    return child


@_jit
def _level_starts(length: int) -> Array:
    """Where each level of sums starts in their one array, and then where the root ends."""
    starts, levels = np.zeros(2 * WORD_PAIRS + 1, np.int64), 0
    while levels == 0 or length > 1:
        length = (length + FAN_OUT - 1) // FAN_OUT
        starts[levels + 1] = starts[levels] + length
        levels += 1
    return starts[: levels + 1]


@_jit
def _descend(
    weights: Array, sums: Array, starts: Array, key: Array, row: int, draws: Array
) -> None:
    levels = len(starts) - 1
    _sum_level(weights, sums[: starts[1]])
    for depth in range(1, levels):
        _sum_level(sums[starts[depth - 1] : starts[depth]], sums[starts[depth] : starts[depth + 1]])
    if not sums[-1] > 0:
        draws[:] = NO_CLASS if sums[-1] == 0 else HAS_NAN
        return
    for draw in range(len(draws)):
        node = 0
        for depth in range(levels - 1, -1, -1):
            word = _random_words(key[0], key[1], row, draw * WORD_PAIRS + depth // 2)[depth % 2]
            goal = weights.dtype.type(((word >> 9) + 0.5) * 2.0**-23) * sums[starts[depth] + node]
            level = weights if depth == 0 else sums[starts[depth - 1] : starts[depth]]
            node = node * FAN_OUT + _choose(level[node * FAN_OUT : (node + 1) * FAN_OUT], goal)
        draws[draw] = node


# Filters


@_jit
def _ranked(classes: Array, keys: Array, ties: Array) -> Array:
    """`classes` by falling key, then by falling `ties` unless that is empty, then as they are."""
    if len(ties):
        classes = classes[np.argsort(-ties[classes], kind="mergesort")]
    return classes[np.argsort(-keys[classes], kind="mergesort")]


@_jit
def _trim(classes: Array, keys: Array, ties: Array, amounts: Array, allowance: float) -> Array:
    """Drop the lowest-ranked classes while their amounts fit the allowance, but never the first.

    Empty `amounts` count 1 each. A histogram finds the cut, and only its bucket is sorted.
    """
    high, low = -math.inf, math.inf
    for i in classes:
        if keys[i] < math.inf:
            high, low = max(high, keys[i]), min(low, keys[i])
    count = min(_BUCKETS, len(classes))
    scale = count / min(max(high - low, 1e-30), _BUCKETED_SPAN)
    buckets, totals = np.empty(len(classes), np.int16), np.zeros(count)
    for n, i in enumerate(classes):
        buckets[n] = int(min((high - keys[i]) * scale, count - 1)) if keys[i] < high else 0
        totals[buckets[n]] += amounts[i] if len(amounts) else 1
    cut, dropped = count - 1, 0.0
    while cut > 0 and dropped + totals[cut] <= allowance:
        dropped += totals[cut]
        cut -= 1

    border, kept, bordering = np.empty_like(classes), 0, 0
    for n, i in enumerate(classes):
        classes[kept], border[bordering] = i, i
        kept += buckets[n] < cut
        bordering += buckets[n] == cut
    border = _ranked(border[:bordering], keys, ties)
    while bordering > 0 and kept + bordering > 1:
        dropped += amounts[border[bordering - 1]] if len(amounts) else 1
        if dropped > allowance:
            break
        bordering -= 1
    for n in range(bordering):
        classes[kept + n] = border[n]
    return classes[: kept + bordering]


@_jit
def _floor_of_top(logits: Array, count: int) -> Any:
    """A value that `count` logits reach: the least of the maxima of so many interleaved groups."""
    tops = logits[:count].copy()
    for start in range(count, len(logits) - count + 1, count):
        part = logits[start:]
        for i in range(count):
            tops[i] = part[i] if part[i] > tops[i] else tops[i]
    lowest = tops[0]
    for top in tops:
        lowest = min(lowest, top)
    return lowest


@_jit
def _candidates(logits: Array, top_k: float, classes: Array) -> Array:
    """The classes above `-inf`, less most of those that `top_k` will remove."""
    floor, count, groups = logits.dtype.type(-math.inf), 0, max(top_k, _SCANNED)
    if 4 * groups <= len(logits):
        floor = _floor_of_top(logits, int(groups))
    for start in range(0, len(logits), _SCANNED):
        part, reached = logits[start : start + _SCANNED], 0
        for i in range(len(part)):
            reached += part[i] >= floor
        for i in range(len(part) if reached else 0):
            classes[count] = start + i
            count += (part[i] >= floor) & (part[i] > -math.inf)
    return classes[:count]


@_jit
def _survivors(logits: Array, weights: Array, filters: Array, classes: Array) -> Array:
    """The classes above `-inf` that the filters keep. Those that tie stay in order."""
    top_k, tail, min_p = filters[0], weights.dtype.type(filters[1]), weights.dtype.type(filters[2])
    classes = _candidates(logits, top_k, classes)
    count, nothing = len(classes), logits[:0]
    if count > top_k:
        classes = _trim(classes, logits, nothing, nothing, count - top_k)
    if tail > 0 and count:
        total = 0.0
        for i in classes:
            total += weights[i]
        classes = _trim(classes, logits, nothing, weights, float(tail * weights.dtype.type(total)))
    count = 0
    for i in classes:
        classes[count] = i
        count += weights[i] >= min_p
    return classes[:count]


@_jit
def _keep_only(values: Array, classes: Array, fill: float) -> None:
    kept = values[classes]
    values[:] = fill
    for n, i in enumerate(classes):
        values[i] = kept[n]


@_jit
def _has_nan(weights: Array) -> bool:
    found = False
    for i in range(len(weights)):
        found |= weights[i] != weights[i]
    return found


# Without replacement


@_jit
def _race(
    classes: Array,
    logits: Array,
    weights: Array,
    temperature: float,
    key: Array,
    row: int,
    draws: Array,
) -> None:
    """Overwrites `logits` with score plus noise, and `weights` with what rounding lost of that."""
    real, count = logits.dtype.type, 0
    for i in classes:
        classes[count] = i
        count += math.copysign(1, weights[i]) > 0
    classes = classes[:count]
    uniform = np.empty(count, logits.dtype)
    for n in range(count):
        high, low = _random_words(key[0], key[1], row, classes[n])
        fine = (real(low >> 9) + real(0.5)) * real(2.0**-23)
        uniform[n] = min((real(high >> 9) + fine) * real(2.0**-23), real(1 - 2.0**-24))
    for n, i in enumerate(classes):
        noise = -np.log(-np.log1p(-uniform[n])) * real(min(temperature, 1))
        score = real(0) if logits[i] == math.inf else logits[i] / real(max(temperature, 1))
        logits[i] = score + noise
        weights[i] = noise - (logits[i] - score)
    if count > len(draws):
        classes = _trim(classes, logits, weights, logits[:0], float(count - len(draws)))
    draws[:] = EXHAUSTED if count else NO_CLASS
    for n, i in enumerate(_ranked(classes, logits, weights)):
        draws[n] = i


# Entry points: each takes a chunk of rows, and may overwrite its logits and weights


def _entry(function: Callable[..., None], signature: tuple[Any, ...], key: object) -> Any:
    compiler = functools.partial(numba.njit, signature, nogil=True, error_model="numpy")
    return with_cache(compiler, function, repr(key))


@functools.cache
def filter_rows(dtype: str) -> Any:
    def run(logits: Array, weights: Array, filters: Array) -> None:
        classes = np.empty(logits.shape[1], np.int32)
        for row in range(len(logits)):
            if _has_nan(weights[row]):
                logits[row] = math.nan
            else:
                _keep_only(
                    logits[row], _survivors(logits[row], weights[row], filters, classes), -math.inf
                )

    rows = getattr(types, dtype)[:, ::1]
    return _entry(run, (rows, rows, types.float64[::1]), dtype)


@functools.cache
def draw_rows(dtype: str, filtered: bool, replacement: bool) -> Any:
    coldest = SMALLEST_NORMAL[dtype]

    def run(
        logits: Array,
        weights: Array,
        temperatures: Array,
        filters: Array,
        key: Array,
        first: int,
        draws: Array,
    ) -> None:
        starts = _level_starts(weights.shape[1])
        sums, classes = np.empty(starts[-1], weights.dtype), np.empty(weights.shape[1], np.int32)
        for row in range(len(weights)):
            own, cold = weights[row], temperatures[row] < coldest
            if filtered:
                if _has_nan(own):
                    draws[row] = HAS_NAN
                    continue
                kept = _survivors(logits[row], own, filters, classes)
                if not replacement:
                    temperature = 0.0 if cold else temperatures[row]
                    _race(kept, logits[row], own, temperature, key, first + row, draws[row])
                    continue
                _keep_only(own, kept, 0)
            _descend(own, sums, starts, key, first + row, draws[row])
            if cold and draws[row, 0] >= 0:
                draws[row] = np.argmax(own)

    rows, numbers = getattr(types, dtype)[:, ::1], types.float64[::1]
    signature = (rows, rows, numbers, numbers, types.uint32[::1], types.int64, types.int64[:, ::1])
    return _entry(run, signature, (dtype, filtered, replacement))
