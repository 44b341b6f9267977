"""Find where a filter cuts a row, without sorting it.

Classes rank by falling key, then by falling tie-breaker, then by rising index.
"""

import functools
import math
from typing import Any

import numpy as np

from nanproof._kernels.cpu.pointers import Pointer, native

# Logits that are passed over at once if none can reach the top k.
_SCANNED = 32
# A range of weights is halved until so few classes lie in it, but no more often than this.
_FEW_CLASSES, _HALVINGS = 512, 16


@native
def outranks(keys: Pointer, ties: Pointer, i: int, j: int) -> bool:
    """Whether class `i` is `j`, or comes before it."""
    tied = (ties[i] > ties[j]) | ((ties[i] == ties[j]) & (i <= j))
    return (keys[i] > keys[j]) | ((keys[i] == keys[j]) & tied)  # type: ignore[no-any-return]


@native
def last_kept(
    order: Pointer,
    count: int,
    keys: Pointer,
    ties: Pointer,
    weights: Pointer,
    allowance: float,
    weighted: int,
) -> int:
    """The last class to stay if the lowest are dropped while they fit the allowance.

    Each counts its weight, or else 1, and the first always stays. This is quickselect: it
    reorders the `count` classes in `order`, and leaves those that stay at the front. All before
    `low` stay, the one just before it last, and all from `high` on are dropped.
    """
    low, high, luck = 0, count, 1
    while high - low > 1:
        luck = (luck * 1664525 + 1013904223) & 0xFFFFFFFF
        place = low + (luck * (high - low) >> 32)
        pivot, high = order[place], high - 1
        order[place] = order[high]
        split = low
        for n in range(low, high):
            candidate = order[n]
            order[n] = order[split]
            order[split] = candidate
            split += outranks(keys, ties, candidate, pivot)
        order[high] = order[split]
        order[split] = pivot

        below, own = float(high - split), 1.0
        if weighted:
            below, own = 0.0, float(weights[pivot])
            for n in range(split + 1, high + 1):
                below += weights[order[n]]
        if below > allowance:
            low, high = split + 1, high + 1
        elif below + own > allowance or split == 0:
            return int(np.int64(pivot))
        elif split == low:
            return int(np.int64(order[low - 1]))
        else:
            high, allowance = split, allowance - (below + own)
    dropped = float(weights[order[low]]) if weighted else 1.0
    return int(np.int64(order[low if dropped > allowance or low == 0 else low - 1]))


@native
def keep_through(
    last: int, min_p: float, count: int, classes: Pointer, logits: Pointer, weights: Pointer
) -> int:
    """Close up the three lists over the classes that rank after `last`, or weigh under `min_p`."""
    cutoff, kept = logits[last], 0
    for n in range(count):
        logit, weight = logits[n], weights[n]
        classes[kept], logits[kept], weights[kept] = classes[n], logit, weight
        kept += ((logit > cutoff) | ((logit == cutoff) & (n <= last))) & (not weight < min_p)
    return kept


@native
def lowest(logits: Pointer, count: int) -> int:
    last = 0
    for n in range(count):
        last = n if logits[n] <= logits[last] else last
    return last


@native
def without_the_lightest(
    weights: Pointer, count: int, tail: float, order: Pointer
) -> tuple[int, float]:
    """Classes so light that all of them together fit the `tail` need no ranking.

    Lists the others, and returns how many those are, and the weight that may still be dropped.
    """
    total = 0.0
    for n in range(count):
        total += weights[n]
    allowance, heavy = tail * total, 0
    light = allowance / count if allowance < 0.5 * count else 0.5
    for n in range(count):
        order[heavy] = n
        heavy += not weights[n] < light
        allowance -= weights[n] if weights[n] < light else 0.0
    return heavy, allowance if allowance > 0 else 0.0


@functools.partial(native, fastmath={"reassoc"})  # so that the sum is vectorised
def lighter_than(weights: Pointer, length: int, limit: Any) -> tuple[float, int]:
    """The total weight and the number of the classes under a limit. A NaN counts as under."""
    total, count = 0.0, 0
    for n in range(length):
        is_lighter = not weights[n] >= limit
        total += np.float64(weights[n]) if is_lighter else 0.0
        count += is_lighter
    return total, count


@native
def near_the_cut(
    weights: Pointer, length: int, allowance: float, bounds: Pointer, order: Pointer
) -> tuple[int, float]:
    """As `without_the_lightest`, for a whole row, of which it leaves out the heaviest too.

    It bisects by passes that are vectorised, and so cost far less than ranking does. `bounds` is
    room for three weights.
    """
    bounds[0], bounds[1] = min(allowance / length, 0.5), 2
    dropped, fewer, more = -1.0, 0, length
    for _ in range(_HALVINGS):
        if more - fewer <= _FEW_CLASSES:
            break
        bounds[2] = math.sqrt(bounds[0]) * math.sqrt(bounds[1])
        total, count = lighter_than(weights, length, bounds[2])
        if total > allowance or count == length:
            bounds[1], more = bounds[2], count
        else:
            bounds[0], fewer, dropped = bounds[2], count, total
    low, high, count = bounds[0], bounds[1], 0
    if dropped < 0:
        dropped = lighter_than(weights, length, low)[0]
    for start in range(0, length, _SCANNED):
        stop, reached = start + _SCANNED, 1
        if stop <= length:
            reached = 0
            for i in range(_SCANNED):
                reached |= (weights[start + i] >= low) & (weights[start + i] < high)
        for i in range(start, (stop if stop < length else length) if reached else start):
            order[count] = i
            count += (weights[i] >= low) & (weights[i] < high)
    return count, max(allowance - dropped, 0.0)


@native
def clear_after(last: int, min_p: Any, length: int, logits: Pointer, weights: Pointer) -> None:
    """Zero the weights under `min_p`, and of the classes that rank after `last` if it is one."""
    cutoff = logits[max(last, 0)]
    for n in range(length):
        after = (last >= 0) & ((logits[n] < cutoff) | ((logits[n] == cutoff) & (n > last)))
        weights[n] = np.float32(0) if after | (weights[n] < min_p) else weights[n]


@native
def group_maxima(row: Pointer, length: int, groups: int, tops: Pointer, order: Pointer) -> None:
    """Deal a row into groups, and list the largest logit of each."""
    for i in range(groups):
        tops[i], order[i] = row[i] if row[i] > -math.inf else -math.inf, i
    for start in range(groups, length - groups + 1, groups):
        for i in range(groups):
            tops[i] = row[start + i] if row[start + i] > tops[i] else tops[i]


@native
def candidates(
    row: Pointer, length: int, floor: float, classes: Pointer, logits: Pointer, order: Pointer
) -> int:
    """List the classes above `-inf` that reach the floor. Returns how many; -1 for a NaN row."""
    logits[0] = floor  # to have it in the row's own dtype
    least, count, unordered = logits[0], 0, False
    for start in range(0, length, _SCANNED):
        stop, reached = start + _SCANNED, 1
        if stop <= length:
            reached = 0
            for i in range(_SCANNED):
                reached |= not row[start + i] < least
        for i in range(start, (stop if stop < length else length) if reached else start):
            classes[count], logits[count], order[count] = i, row[i], count
            count += (row[i] >= least) & (row[i] > -math.inf)
            unordered |= row[i] != row[i]
    return -1 if unordered else count


@native
def sort(order: Pointer, count: int, keys: Pointer, ties: Pointer) -> None:
    """Heapsort, into the order of rank."""
    for step in range(count // 2 + count - 1):
        # First build the heap from its last parent up, then take its root to the end, in turn.
        parent, end = max(count // 2 - 1 - step, 0), count
        if step >= count // 2:
            end = count - 1 - (step - count // 2)
            order[0], order[end] = order[end], order[0]
        while 2 * parent + 1 < end:
            child = 2 * parent + 1
            if child + 1 < end and outranks(keys, ties, order[child], order[child + 1]):
                child += 1
            if outranks(keys, ties, order[child], order[parent]):
                break
            order[parent], order[child] = order[child], order[parent]
            parent = child
