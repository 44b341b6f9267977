"""Hard inputs of the examples' shapes, for a function about which nothing else is known."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf, nan, prod
from typing import Any, TypeAlias

import numpy as np

from .. import _inputs as inputs
from .._dtypes import Array, FloatType
from .._inputs import Batch, Domain, Source
from .subject import floats_of

Bounds: TypeAlias = tuple[float, float]

_KINDS = (inputs.LOGITS, inputs.VECTOR, inputs.REAL, inputs.POSITIVE, inputs.PROBS)
_DRAWS_OF_A_KIND = 16
# Where an exponential is lost beside 1, underflows, and overflows.
_TAILS = (20.0, 100.0, 1e4)


def bounds_by_name(domain: Any, names: Sequence[str]) -> dict[str, Bounds]:
    """Read one interval for all the arrays, or an interval or None for each."""
    if domain is None:
        return {}
    wrong = ValueError(
        f"`domain` is {domain!r}; pass (low, high), or for each of the {len(names)} examples "
        "such a pair or None. An open end is math.inf or -math.inf"
    )
    try:
        is_one = all(np.isscalar(bound) for bound in domain)
        pairs = zip(names, [domain] * len(names) if is_one else domain, strict=True)
        given = {name: pair for name, pair in pairs if pair is not None}
        found = {name: (float(low), float(high)) for name, (low, high) in given.items()}
    except (TypeError, ValueError):
        raise wrong from None
    if not all(low <= high for low, high in found.values()):
        raise wrong
    return found


def _rounded_up(dtype: FloatType, bound: float) -> float:
    if abs(bound) > dtype.max:
        return bound if abs(bound) == inf else float(np.copysign(dtype.max, bound))
    nearest = float(dtype.round(bound))
    step = max(abs(nearest), dtype.tiny) * dtype.eps
    return nearest if nearest >= bound else float(dtype.round(nearest + step))


def narrowed(source: Source, x: Array, bounds: Bounds | None) -> Array:
    """Move what is outside an interval inside: to its mirror image, an end, or anywhere."""
    if bounds is None:
        return x
    dtype = source.dtype
    low, high = _rounded_up(dtype, bounds[0]), -_rounded_up(dtype, -bounds[1])
    start = low if low > -inf else min(high, 0) - 4
    anywhere = dtype.round(source.rng.uniform(start, high if high < inf else start + 8, x.shape))
    moved = np.where(source.chance(0.3, x.shape) & ~np.isnan(x), x, anywhere)
    moved = np.where((low <= -x) & (-x <= high), -x, np.clip(moved, low, high))
    return np.where((low <= x) & (x <= high), x, moved)


def _range(dtype: FloatType) -> tuple[float, float]:
    """Leave room at both ends, where even a product with a constant would fail."""
    room = 2.0 ** (dtype.max_exponent // 8)
    return dtype.tiny * room, 2.0**dtype.max_exponent / room


def _specials(dtype: FloatType) -> list[float]:
    sizes = [1.0, *_TAILS, *_range(dtype), inf]
    return [0.0, *sizes, *(-size for size in sizes), nan]


def _with_first(x: Array, values: Sequence[float] | Array) -> Array:
    x = x.copy()
    x.flat[: len(values)] = values[: x.size]
    return x


def _with_specials(source: Source, example: Batch) -> Iterator[Batch]:
    for special in _specials(source.dtype):
        for name, x in example.items():
            # One entry, a tie, a row, and everything.
            for count in dict.fromkeys(min(n, x.size) for n in (1, 2, *x.shape[-1:], x.size)):
                yield {name: _with_first(x, [special] * count)}
        if len(example) > 1:
            yield {name: _with_first(x, [special]) for name, x in example.items()}
            yield {name: np.full(x.shape, special) for name, x in example.items()}
    for _ in range(2 * _DRAWS_OF_A_KIND):
        mixes = source.rng.choice(_specials(source.dtype), (len(example), 3))
        yield {n: _with_first(x, mix) for (n, x), mix in zip(example.items(), mixes, strict=True)}


def _moved(source: Source, example: Batch) -> Iterator[Batch]:
    """Scale and shift the examples, which keeps more of their structure than random rows do."""
    top, digits = source.dtype.max_exponent, source.dtype.digits
    for exponent in np.linspace(-0.8 * top, 0.8 * top, 16).round():
        yield {name: x * 2.0**exponent for name, x in example.items()}
    for exponent in np.linspace(2, digits, 6).round():
        yield from ({name: x + 2.0**exponent} for name, x in example.items())
    first = next(iter(example.values()))
    for sign in (1, -1):
        alike = [name for name, x in example.items() if x.shape == first.shape]
        yield {name: first * sign**n for n, name in enumerate(alike)}


def _drawn(source: Source, example: Batch, kind: Domain) -> Batch:
    found: Batch = {}
    for shape in dict.fromkeys(x.shape for x in example.values()):
        alike = [name for name, x in example.items() if x.shape == shape]
        rows = (prod(shape[:-1]), *(shape[-1:] or (1,)))
        drawn = inputs.wide_rows(source, dict.fromkeys(alike, kind), rows)
        found |= {name: x.reshape(shape) for name, x in drawn.items()}
    # Often only some of the arguments are odd.
    kept = [name for name in found if source.chance(0.75, ())]
    return {name: found[name] for name in kept or found}


def trials(
    source: Source, example: Mapping[str, Array], bounds: Mapping[str, Bounds]
) -> Iterator[Batch]:
    """Yield the examples, and then each other input once."""
    floats, seen = {n: x for n, x in floats_of(example).items() if x.size}, set()
    smallest, largest = _range(source.dtype)

    def fitted(change: Batch) -> Batch:
        """Keep the product of two arguments in range too."""
        found, room = {}, largest
        for name in source.rng.permutation(list(change)).tolist():
            x, is_kept = change[name], np.isinf(change[name]) | (change[name] == 0)
            size = np.where(is_kept, np.abs(x), np.clip(np.abs(x), smallest, room))
            room = min(room, largest / size[np.isfinite(size)].max(initial=1))
            x = source.dtype.round(np.copysign(size, x))
            found[name] = np.asarray(narrowed(source, x, bounds.get(name)))
        return found

    yield dict(example)
    with np.errstate(over="ignore"):
        changes = [*_with_specials(source, floats), *_moved(source, floats)]
        changes += [_drawn(source, floats, kind) for kind in _KINDS * _DRAWS_OF_A_KIND]
    for change in changes:
        trial = {**example, **fitted(change)}
        if (key := b"".join(x.tobytes() for x in trial.values())) not in seen:
            seen.add(key)
            yield trial
