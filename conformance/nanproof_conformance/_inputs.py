"""Seeded inputs: the special values of each kind of argument, and random ones of every size."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from math import inf, nan
from typing import TypeAlias

import numpy as np

from ._dtypes import Array, FloatType

Shape: TypeAlias = tuple[int, ...]
Batch: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Source:
    """A random generator, and the format that its numbers have to fit."""

    rng: np.random.Generator
    dtype: FloatType

    def normal(self, shape: Shape) -> Array:
        return self.rng.standard_normal(shape)

    def chance(self, share: float, shape: Shape) -> Array:
        return self.rng.random(shape) < share

    def signs(self, shape: Shape) -> Array:
        return self.rng.choice([-1.0, 1.0], shape)

    def powers(self, low: float, high: float, shape: Shape) -> Array:
        return np.exp2(self.rng.uniform(low, high, shape))

    def sizes(self, shape: Shape) -> Array:
        """Draw positive numbers: half from the whole exponent range, and half near 1."""
        top = self.dtype.max_exponent
        wide, near = self.powers(1 - top, top, shape), self.powers(-7, 7, shape)
        return np.where(self.chance(0.5, shape), wide, near)

    def directions(self, shape: Shape) -> Array:
        """Draw tangents or cotangents, which every dtype holds exactly."""
        return np.asarray(self.signs(shape) * self.rng.integers(4, 32, shape) / 16)


@dataclass(frozen=True)
class Domain:
    """The inputs of one kind of argument.

    `wide` and `ordinary` draw an array of rows. `padding` is a value that adds nothing to a row.
    """

    specials: Callable[[FloatType], list[float]]
    wide: Callable[[Source, Shape], Array]
    ordinary: Callable[[Source, Shape], Array]
    padding: float | None = None


def _per_row(shape: Shape) -> Shape:
    return shape[:1] + (1,) * (len(shape) - 1)


def _reals(source: Source, shape: Shape) -> Array:
    return source.signs(shape) * source.sizes(shape)


def _normal(source: Source, shape: Shape) -> Array:
    return 2 * source.normal(shape)


def _quantiles(source: Source, shape: Shape) -> Array:
    return np.where(source.chance(0.6, shape), 4 * source.normal(shape), _reals(source, shape))


def _exponents(source: Source, shape: Shape) -> Array:
    usual = np.where(
        source.chance(0.4, shape), source.rng.integers(-4, 5, shape), source.normal(shape)
    )
    return np.where(source.chance(0.7, shape), usual, _reals(source, shape))


def _features(source: Source, shape: Shape) -> Array:
    """Draw matrices whose products go from flat to very peaked."""
    return source.normal(shape) * source.powers(-3, 3, _per_row(shape))


def _logits(source: Source, shape: Shape) -> Array:
    """Draw rows of every spread, half of them far from 0."""
    rows = _per_row(shape)
    usual = source.chance(0.7, rows)
    spread = np.where(usual, source.powers(-2, 6, rows), source.sizes(rows) / 8)
    offset = source.chance(0.5, rows) * source.signs(rows) * source.powers(0, 12, rows)
    return np.asarray(source.normal(shape) * spread + offset)


def _vectors(source: Source, shape: Shape) -> Array:
    """Draw rows of one size, rows of mixed sizes, and rows that are nearly constant."""
    rows = _per_row(shape)
    constant = source.chance(0.2, rows) * source.powers(0, source.dtype.digits, rows)
    alike = (source.normal(shape) + constant) / (8 + constant) * source.sizes(rows)
    return np.where(source.chance(0.3, rows), _reals(source, shape), alike)


def _probabilities(source: Source, shape: Shape) -> Array:
    masses = np.exp(source.normal(shape) * source.powers(-1, 4.5, _per_row(shape)))
    return np.asarray(masses / masses.sum(axis=-1, keepdims=True))


def _fractions(source: Source, shape: Shape) -> Array:
    return source.rng.uniform(0.01, 0.35, shape)


def _real_specials(dtype: FloatType) -> list[float]:
    sizes = [0.0, dtype.tiny / 4, dtype.tiny, 1.0, 2.5, dtype.max, inf]
    return [nan, *sizes, *(-size for size in sizes)]


def _usual_specials(_: FloatType) -> list[float]:
    return [nan, -inf, inf, 0.0, -1.5]


def _extreme_specials(dtype: FloatType) -> list[float]:
    return [*_usual_specials(dtype), dtype.max, -dtype.max]


REAL = Domain(_real_specials, _reals, _normal)
POSITIVE = Domain(_real_specials, Source.sizes, _fractions)
NEGATIVE = Domain(_real_specials, lambda s, shape: -s.sizes(shape), lambda s, n: -_fractions(s, n))
QUANTILE = Domain(_real_specials, _quantiles, _normal)
BASE = Domain(_real_specials, lambda s, n: s.sizes(n) * (1 - 2 * s.chance(0.2, n)), _fractions)
EXPONENT = Domain(lambda t: [*_real_specials(t), 0.5, 2.0, 3.0, -3.0], _exponents, _normal)
SIGNAL = Domain(_usual_specials, _reals, _normal)
FEATURES = Domain(_usual_specials, _features, _normal)
FRACTION = Domain(lambda _: [0.0, 0.25, 1.0], lambda s, shape: s.rng.random(shape), _fractions)
LOGITS = Domain(_extreme_specials, _logits, _normal, padding=-inf)
PAIRED_LOGITS = Domain(_usual_specials, _logits, _normal, padding=-inf)
LOG_PROBS = Domain(lambda _: [nan, -inf, 0.0, -1.5], NEGATIVE.wide, NEGATIVE.ordinary, -inf)
PROBS = Domain(
    lambda t: [nan, -0.5, 0.0, t.tiny / 4, 0.75], _probabilities, _fractions, padding=0.0
)
MASSES = Domain(lambda t: [*_usual_specials(t), t.tiny, t.max], Source.sizes, _fractions, 0.0)
PAIRED_MASSES = Domain(_usual_specials, Source.sizes, _fractions, padding=0.0)
VECTOR = Domain(lambda t: [*_extreme_specials(t), t.tiny / 4], _vectors, _normal, padding=0.0)
PAIRED_VECTOR = Domain(_usual_specials, _vectors, _normal, padding=0.0)
SERIES = Domain(VECTOR.specials, _vectors, _normal)


def special_rows(source: Source, operands: Mapping[str, Domain], row: Shape) -> Batch:
    """List every mix of the operands' special values: three to a row, or two each in a pair."""
    places = 1 if not row else min(row[0], 3 if len(operands) == 1 else 2)
    choices = [domain.specials(source.dtype) for domain in operands.values() for _ in range(places)]
    mixes = np.array(list(product(*choices))).reshape(-1, len(operands), places)
    if not row:
        return {name: mixes[:, n, 0] for n, name in enumerate(operands)}
    order = source.rng.random((len(mixes), row[0])).argsort(axis=1)
    batch = {}
    for n, (name, domain) in enumerate(operands.items()):
        filler = mixes[:, n, -1:] if domain.padding is None else domain.padding
        padded = np.hstack([mixes[:, n], np.broadcast_to(filler, (len(mixes), row[0] - places))])
        batch[name] = np.take_along_axis(padded, order, axis=1)
    return batch


def wide_rows(source: Source, operands: Mapping[str, Domain], shape: Shape) -> Batch:
    """Draw rows across the exponent range. Two operands of a kind are often close, or equal."""
    batch = {name: domain.wide(source, shape) for name, domain in operands.items()}
    if len(operands) == 2 and len(set(operands.values())) == 1:
        first, second = operands
        rows = _per_row(shape)
        gap = source.powers(-source.dtype.digits - 2, -2, rows) * source.rng.uniform(-1, 1, shape)
        close = source.chance(0.3, rows)
        batch[second] = np.where(close, batch[first] * (1 + gap), batch[second])
    return {name: source.dtype.flush(array) for name, array in batch.items()}


def ordinary_rows(source: Source, operands: Mapping[str, Domain], shape: Shape) -> Batch:
    return {name: domain.ordinary(source, shape) for name, domain in operands.items()}


# An extra adds an argument to a batch whose first array is the main operand. Where the argument
# excludes something, the extra also hides rubbish there.
Extra: TypeAlias = Callable[[Source, Batch], None]


def _main(batch: Batch) -> Array:
    return next(iter(batch.values()))


def _spoil(source: Source, array: Array, excluded: Array) -> None:
    array[excluded] = source.rng.choice([nan, inf, -inf, 1.0], array[excluded].shape)


def mask(source: Source, batch: Batch) -> None:
    where = source.chance(0.75, _main(batch).shape)
    where[1::16] = False
    for name, array in batch.items():
        if name == "target" and array.shape == where.shape:
            array[~where & source.chance(0.9, where.shape)] = 0
        elif array.shape == where.shape:
            _spoil(source, array, ~where)
    batch["where"] = where


def temperatures(source: Source, batch: Batch) -> None:
    rows = _per_row(_main(batch).shape)
    special = source.rng.choice([0.0, 0.0, 0.0, 1.0, -1.0, inf, nan], rows)
    usual = np.where(source.chance(0.7, rows), source.powers(-3, 3, rows), source.sizes(rows))
    batch["temperature"] = np.where(source.chance(0.15, rows), special, usual)


def labels(source: Source, batch: Batch) -> None:
    rows, classes = _main(batch).shape
    ignored = source.chance(0.1, (rows,))
    batch["target"] = np.where(ignored, -100, source.rng.integers(0, classes, rows))


def indices(source: Source, batch: Batch) -> None:
    labels(source, batch)
    batch["index"] = batch.pop("target")


def bad_labels(source: Source, batch: Batch) -> None:
    rows, classes = _main(batch).shape
    batch["target"] = source.rng.choice([-1, 0, 1, classes, 2**30], rows)


def soft_labels(source: Source, batch: Batch) -> None:
    shape = _main(batch).shape
    masses = source.rng.random(shape) * source.chance(0.5, shape)
    batch["target"] = source.dtype.flush(masses / np.maximum(masses.sum(1, keepdims=True), 0.5))


def sample_weights(source: Source, batch: Batch) -> None:
    weights = source.rng.choice([0.0, 0.125, 0.25, 0.5], len(_main(batch)))
    _spoil(source, _main(batch), weights == 0)
    batch["sample_weight"] = weights


def weights(source: Source, batch: Batch) -> None:
    """Draw a weight for each entry: mostly of one size in a row, which may be any."""
    shape = _main(batch).shape
    rows = _per_row(shape)
    alike = source.powers(-5, -1, shape) * source.sizes(rows)
    drawn = np.where(source.chance(0.25, rows), source.sizes(shape), alike)
    odd = source.chance(0.03, rows) & source.chance(0.3, shape)
    drawn = np.where(odd, source.rng.choice([inf, nan, -1.0], shape), drawn)
    drawn = np.where(source.chance(0.2, shape), 0, source.dtype.flush(drawn))
    _spoil(source, _main(batch), drawn == 0)
    batch["weights"] = drawn


def signed_weights(source: Source, batch: Batch) -> None:
    weights(source, batch)
    batch["weights"] *= source.signs(_main(batch).shape)


def positive_weights(source: Source, batch: Batch) -> None:
    batch["pos_weight"] = source.rng.choice([0.0, 0.25, 1.0, 6.0], _main(batch).shape)


def intervals(source: Source, batch: Batch) -> None:
    """Put most bounds in order, and many at about the width at which the density falls."""
    lo, hi = batch["lo"], batch["hi"]
    is_drawn = ~np.isin(hi, _real_specials(source.dtype)) & ~np.isnan(hi)
    is_usual = is_drawn & source.chance(0.5, lo.shape) & (np.abs(lo) < 100)
    hi = np.where(is_usual, lo + source.powers(-4, 2, lo.shape) / np.fmax(np.abs(lo), 1), hi)
    is_swapped = (lo > hi) & source.chance(0.9, lo.shape)
    batch["lo"], batch["hi"] = np.where(is_swapped, hi, lo), np.where(is_swapped, lo, hi)


def positive_entries(_: Source, batch: Batch) -> None:
    batch["condition"] = (_main(batch) >= 2.0**-14) & (_main(batch) < inf)


def heads(source: Source, rows: int, queries: int, keys: int) -> Batch:
    """Draw the queries, keys and values of `rows` attention heads, from flat to very peaked."""
    each = (rows, 1, 1)
    return {
        "query": source.normal((rows, queries, 2)) * source.powers(-4, 4, each),
        "key": source.normal((rows, keys, 2)),
        "value": source.normal((rows, keys, 2)) * source.powers(-6, 6, each),
    }


def key_mask(source: Source, batch: Batch) -> None:
    (rows, queries, _), keys = batch["query"].shape, batch["key"].shape[1]
    where = source.chance(0.7, (rows, queries, keys)) & source.chance(0.7, (rows, 1, keys))
    for name in ("key", "value"):
        _spoil(source, batch[name], np.asarray(~where.any(axis=1)))
    batch["where"] = where


def overflows(name: str) -> Extra:
    """Return an extra that puts an infinity in about half the samples of one array."""

    def extra(source: Source, batch: Batch) -> None:
        for sample in batch[name][1::2]:
            sample.flat[source.rng.integers(sample.size)] = inf

    return extra


def score_bias(source: Source, batch: Batch) -> None:
    shape = batch["query"].shape[:2] + batch["key"].shape[1:2]
    batch["bias"] = np.where(source.chance(0.2, shape), -inf, source.normal(shape))
