"""The log-sum-exp of every prefix of a row, in a few steps of memory in proportion to it.

A sum of exponentials is held as `exp(peak) * (1 + excess)`. The peak is a constant, and the excess
has the derivatives. As one number, its logarithm would round away the digits that those need.
"""

import math
from typing import NamedTuple

from nanproof._core.backend import Backend
from nanproof._core.typing import Array
from nanproof._formulas.guards import stop_at_infinity
from nanproof._formulas.overflow import alarm

# A row is cut into blocks of the first size, the row of their totals into blocks of the next, and
# so on. Each prefix of a block is summed on its own, so only a short row can afford large blocks.
_BLOCKS = (4, 8, 32, 1024)
_SHORT_ROW = 8


class _Sums(NamedTuple):
    peak: Array
    excess: Array


# The fields of a sum of no entries.
_NOTHING = -math.inf, 0.0


def log_prefix_sums(backend: Backend, x: Array) -> Array:
    xp = backend.xp
    peak = xp.where(xp.isnan(x), -math.inf, backend.stop_gradient(x))
    excess = xp.exp(backend.change(xp.where(xp.isinf(x), 0.0, x))) - 1.0
    sums = _scan(backend, _Sums(peak, excess), _BLOCKS)
    totals = stop_at_infinity(backend, sums.peak + xp.log1p(sums.excess))
    # The last prefix holds every entry, so an overflow anywhere reaches all of their gradients.
    overflowed = xp.equal(sums.peak, math.inf)
    source = backend.sum(xp.where(x > -math.inf, x, 0.0))
    return totals + xp.where(overflowed, alarm(backend, backend.any(overflowed), source), 0.0)


def _scan(backend: Backend, terms: _Sums, blocks: tuple[int, ...]) -> _Sums:
    xp = backend.xp
    *batch, length = backend.sizes(terms.peak)
    if not blocks or (isinstance(length, int) and length <= max(_SHORT_ROW, blocks[0])):
        return _each_prefix(backend, terms, 0)
    count = length // blocks[0] + 1
    width = length // count + 1

    def padded(part: Array, fill: float, size: int) -> Array:
        filler = xp.full_like(backend.sum(backend.stop_gradient(part)[..., :0]), fill)
        return xp.broadcast_to(filler, (*batch, size))

    cut = _Sums(
        *(
            xp.reshape(
                xp.concat([part, padded(part, fill, count * width - length)], axis=-1),
                (*batch, count, width),
            )
            for part, fill in zip(terms, _NOTHING, strict=True)
        )
    )
    through = _scan(backend, _total(backend, cut), blocks[1:])
    # Each block starts with the total of those before it.
    led = (
        xp.concat(
            [xp.concat([padded(sums, fill, 1), sums[..., :-1]], axis=-1)[..., None], own], axis=-1
        )
        for sums, own, fill in zip(through, cut, _NOTHING, strict=True)
    )
    sums = _each_prefix(backend, _Sums(*led), 1)
    return _Sums(*(xp.reshape(part, (*batch, count * width))[..., :length] for part in sums))


def _each_prefix(backend: Backend, terms: _Sums, start: int) -> _Sums:
    """The totals of the terms up to each one from `start` on."""
    positions = backend.arange(backend.length(terms.peak), terms.peak)
    inside = positions[None, :] <= positions[start:, None]
    pairs = zip(terms, _NOTHING, strict=True)
    return _total(
        backend,
        _Sums(*(backend.xp.where(inside, part[..., None, :], fill) for part, fill in pairs)),
    )


def _total(backend: Backend, terms: _Sums) -> _Sums:
    xp, peak = backend.xp, backend.max(terms.peak)
    is_top = backend.one_at(backend.argmax(terms.peak), terms.peak)
    weights = xp.exp(xp.where(xp.isinf(peak), -math.inf, terms.peak - peak))
    excess = backend.sum(xp.where(is_top, terms.excess, (1.0 + terms.excess) * weights))
    return _Sums(peak[..., 0], excess[..., 0])
