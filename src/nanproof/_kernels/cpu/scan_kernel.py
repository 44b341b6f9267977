"""The kernel of `logcumsumexp`. `scan_plan.py` gives the outline.

Exponentials are taken from an origin, which follows the largest entry so far only in steps. So a
sum is rescaled, and rounded, seldom enough for its errors to fade as fast as they come.
"""

import functools
import math

import numpy as np

from nanproof._kernels.cpu import job
from nanproof._kernels.cpu.compiler import c_function
from nanproof._kernels.cpu.launch import own_job
from nanproof._kernels.cpu.pointers import Pointer, fetch_and_add, native, pointer, words
from nanproof._kernels.cpu.scan_plan import Scan

_STEP = 1.0
# An entry costs about as much as this many of a vectorised kernel.
_COST = 16
_CLAIMED_ENTRIES = 4096
_ENTRIES, _INCOMING, _ORIGINS = (job.operand_field(i, job.ADDRESS) for i in range(3))


def write_scan_job(scan: Scan) -> list[int]:
    kernel = _kernel(scan.arrays[0].dtype, len(scan.arrays) > 1)
    work = _COST * scan.rows * scan.length if scan.rows > 1 else 0
    fields = own_job(kernel, scan.arrays, [-1 if scan.reverse else 1], work)
    fields[job.TILES], fields[job.LENGTH] = scan.rows, scan.length
    fields[job.CHUNK] = max(1, _CLAIMED_ENTRIES // scan.length)
    return fields


@native
def _add(total: float, error: float, term: float) -> tuple[float, float]:
    """A sum with what rounding has taken from it so far."""
    rounded = total + term
    part = rounded - total
    return rounded, error + ((total - (rounded - part)) + (term - part))


@native
def _along(
    x: Pointer,
    incoming: Pointer,
    origins: Pointer,
    start: int,
    step: int,
    length: int,
    gradient: bool,
) -> None:
    """Replace each entry by its result; or else divide its incoming gradient by its total."""
    origin = peak = -math.inf
    top = rest = error = 0.0  # the largest weight is kept out of the sum, for `log1p`
    for i in range(start, start + step * length, step):
        entry = np.float64(x[i])
        if entry - origin > _STEP:
            shrink = math.exp(origin - entry)
            origin, top, rest, error = entry, top * shrink, rest * shrink, error * shrink
        if entry != entry:
            rest = entry
        elif entry > -math.inf and origin < math.inf:
            weight = math.exp(entry - origin)
            if entry > peak:
                peak, top, weight = entry, weight, top
            rest, error = _add(rest, error, weight)
        infinite = abs(origin) == math.inf and rest == rest
        if gradient:
            origins[i] = origin
            incoming[i] = 0.0 if infinite else incoming[i] / (top + (rest + error))
        else:
            x[i] = origin if infinite else peak + math.log1p((rest + error) / top)


@native
def _back(x: Pointer, shares: Pointer, origins: Pointer, end: int, step: int, length: int) -> None:
    """Replace each entry by its gradient: its weight, times the shares from it to the end."""
    origin, total, error = math.inf, 0.0, 0.0
    overflowed = origins[end] == math.inf
    for i in range(end, end - step * length, -step):
        if origins[i] != origin:
            shrink = math.exp(origins[i] - origin)
            origin, total, error = np.float64(origins[i]), total * shrink, error * shrink
        total, error = _add(total, error, np.float64(shares[i]))
        if x[i] == -math.inf:
            x[i] = 0.0
        elif overflowed:
            x[i] = math.nan
        else:  # once the sum has overflowed, its error is NaN
            x[i] = math.exp(x[i] - origin) * (total + error if error == error else total)


@functools.cache
def _kernel(dtype: str, gradient: bool) -> int:
    real = getattr(np, dtype)

    def scan(address: int) -> int:
        fields = words(address)
        length, step = fields[job.LENGTH], fields[fields[job.SIZE] - 1]
        x = incoming = origins = pointer(fields[_ENTRIES], real(0))
        if gradient:
            incoming, origins = (
                pointer(fields[_INCOMING], real(0)),
                pointer(fields[_ORIGINS], real(0)),
            )
        while True:
            first = fetch_and_add(address, fields[job.CHUNK])
            if first >= fields[job.TILES]:
                return 0
            for row in range(first, min(first + fields[job.CHUNK], fields[job.TILES])):
                start = row * length + (length - 1 if step < 0 else 0)
                _along(x, incoming, origins, start, step, length, gradient)
                if gradient:
                    _back(x, incoming, origins, start + step * (length - 1), step, length)

    return c_function(scan, dtype, gradient)
