"""Every problem of the suite, made from the records and a seed."""

import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from . import _inputs as inputs
from ._cases import cases
from ._dtypes import FLOAT32, FloatType
from ._inputs import Batch, Shape, Source
from ._layouts import Layout, long_row
from ._mixes import mixes
from ._problems import Problem, Samples
from ._records import Record, Variant

FAMILIES = {
    "cases": "worked edge cases, with their values written out",
    "rows": "every mix of special values on short rows, and random rows of every size",
    "options": "the same, with masks, temperatures, weights and the other options",
    "axes": "every axis, tuples of axes, and 0-d and empty arrays",
    "long": "rows of up to a million entries, along the first axis and the last",
    "large": "arrays of a million entries",
    "mixed": "operands, temperatures and weights of different dtypes",
    "split": "arrays split between devices, by batch and by class",
}

_WIDTH = 5
_MIXED_ROWS = 16
_CALLS = 5
#: JAX leaves the gradient of a smaller array to the formula.
_KERNEL_ENTRIES = 2**14
_MILLION = 1_000_000
#: What the rules allow a float32 row of a million entries.
_LONG_ROW_ERROR = 1e-5


def problems(
    record: Record, dtype: FloatType, families: Collection[str], seed: int, random_rows: int
) -> Iterator[Problem]:
    """Yield a function's problems. None of them depends on what else was selected."""
    if "cases" in families and dtype == FLOAT32:
        yield from cases(record)
    for variant in record.variants:
        maker = _Maker(record, variant, dtype, seed)
        first = variant is record.variants[0]
        family = "rows" if first else "options"
        if family in families:
            yield from maker.rows(family, random_rows)
        if "mixed" in families and (first or variant.also_by or variant.mixes_dtypes):
            yield from maker.mixed()
        if (first or variant.reshaped) and record.batches:
            for name in ("axes", "long", "large", "split"):
                if name in families:
                    yield from getattr(maker, name)()


class _Maker:
    def __init__(self, record: Record, variant: Variant, dtype: FloatType, seed: int) -> None:
        self.record, self.variant, self.dtype, self.seed = record, variant, dtype, seed
        self.operands = {name: variant.domain or own for name, own in record.operands.items()}

    def _source(self, purpose: str) -> Source:
        label = f"{self.record.name} {self.variant.name} {self.dtype.name} {purpose}"
        return Source(np.random.default_rng([self.seed, zlib.crc32(label.encode())]), self.dtype)

    def _row(self, width: int) -> Shape:
        return (width,) if self.record.has_rows else ()

    def _special_and_random(
        self, source: Source, width: int, random: int, special: int | None = None
    ) -> Batch:
        """Return `random` random samples and `special` special ones, or all the special ones."""
        if self.variant.draw is not None:
            return self.variant.draw(source, random // 2)
        operands, row = self.operands, self._row(width)
        specials = inputs.special_rows(source, operands, row)
        drawn = inputs.wide_rows(source, operands, (random, *row))
        count = len(next(iter(specials.values())))
        chosen = np.arange(count) if special is None else source.rng.integers(0, count, special)
        return {name: np.concatenate([specials[name][chosen], drawn[name]]) for name in operands}

    def _samples(self, source: Source, batch: Batch, *, extend: bool = True) -> Samples:
        record, variant = self.record, self.variant
        for extra in variant.extras if extend else ():
            extra(source, batch)
        arrays = {k: self.dtype.round(v) if v.dtype.kind == "f" else v for k, v in batch.items()}
        by = () if record.form == "draw" else (*record.operands, *variant.also_by)
        tangents = {name: source.directions(arrays[name].shape) for name in arrays if name in by}
        cotangent = source.directions(self._result_shape(arrays))
        return Samples(record, self.dtype, arrays, variant.options, cotangent, tangents)

    def _result_shape(self, arrays: Batch) -> Shape:
        shape = next(iter(arrays.values())).shape
        if self.record.result is not None:
            return self.record.result(shape)
        if not self.record.batches:
            return shape[: 2 if self.variant.options.get("reduction", "none") == "none" else 1]
        if self.record.form == "head":
            weights = self.variant.options.get("return_weights")
            return (*shape[:2], arrays["value"].shape[1 if weights else 2])
        return shape if self.record.form in ("row", "draw") else shape[:1]

    def _problem(self, family: str, name: str, samples: Samples, layout: Layout) -> Problem:
        title = f"{self.variant.name}: {name}" if name else self.variant.name
        return Problem(family, title, samples, layout, self.variant.checks)

    def _batched(self, samples: Samples, shape: Shape | None = None) -> Layout:
        count = len(samples) if shape is None else int(np.prod(shape))
        chosen = (np.arange(count) % len(samples)).reshape(count if shape is None else shape)
        width = next(iter(samples.arrays.values())).shape[-1]
        return Layout(chosen, np.arange(width) if self.record.has_rows else None)

    def rows(self, family: str, random: int) -> Iterator[Problem]:
        special = None if family == "rows" else 2 * random
        return self._rows(self._source("rows"), family, random, special)

    def _rows(
        self, source: Source, family: str, random: int, special: int | None
    ) -> Iterator[Problem]:
        if not self.record.batches:
            samples = self._samples(source, self._special_and_random(source, _WIDTH, 2 * _CALLS))
            for index in range(_CALLS):
                yield self._problem(family, f"call {index}", samples, Layout(np.array(index)))
            return
        if self.variant.options.get("reduction", "none") != "none":
            yield from self._reduced(source, family)
            return
        samples = self._samples(source, self._special_and_random(source, _WIDTH, random, special))
        yield self._problem(family, "", samples, self._batched(samples))

    def _reduced(self, source: Source, family: str) -> Iterator[Problem]:
        """Yield small batches, each a call of its own, for a loss that reduces its batch."""
        calls, rows = 6, 4
        shape = (calls * rows, *self._row(_WIDTH))
        batch = inputs.ordinary_rows(source, self.operands, shape)
        next(iter(batch.values()))[source.chance(0.08, shape)] = -np.inf
        for extra in self.variant.extras:
            extra(source, batch)
        if "sample_weight" in batch:
            batch["sample_weight"][:rows] = 0
        groups = {name: v.reshape(calls, rows, *v.shape[1:]) for name, v in batch.items()}
        samples = self._samples(source, groups, extend=False)
        for index in range(calls):
            yield self._problem(family, f"batch {index}", samples, Layout(np.array(index)))

    def mixed(self) -> Iterator[Problem]:
        """Yield one call of the variant once for each mix of dtypes."""
        usual = next(self.rows("mixed", _MIXED_ROWS)).samples.arrays
        floats = [name for name, array in usual.items() if array.dtype.kind == "f"]
        for dtypes in mixes(floats, self.dtype):
            # Numbers from the narrowest range are in range for every array.
            narrowest = min([self.dtype, *dtypes.values()], key=lambda dtype: dtype.max)
            source = replace(self._source("mixed"), dtype=narrowest)
            *_, problem = self._rows(source, "mixed", _MIXED_ROWS, special=_MIXED_ROWS)
            samples = problem.samples
            for name, dtype in dtypes.items():
                samples.arrays[name] = dtype.flush(dtype.round(samples.arrays[name]))
            samples.other_dtypes = dtypes
            title = ", ".join(f"{name} in {dtype.name}" for name, dtype in dtypes.items())
            layout = problem.layout
            if layout.samples.ndim:
                size = next(iter(samples.arrays.values()))[0].size
                layout = self._batched(samples, (_KERNEL_ENTRIES // size + 1,))
            yield self._problem("mixed", title, samples, layout)

    def _assorted(self) -> Samples:
        source = self._source("axes")
        width = _WIDTH if self.record.ordered else 6
        return self._samples(source, self._special_and_random(source, width, 16, 8))

    def axes(self) -> Iterator[Problem]:
        record, samples = self.record, self._assorted()
        flat, grid = self._batched(samples), self._batched(samples, (3, 8))
        single = np.array(len(samples) - 1)
        layouts = {"no samples": self._batched(samples, (0,))}
        if not self.record.has_rows:
            layouts |= {"one sample": Layout(single), "two batch axes": grid}
        else:
            layouts |= {
                "first axis": replace(flat, axis=0),
                "middle axis": replace(grid, axis=-2, keepdims=record.keepdims),
            }
        if self.record.has_rows and record.many_axes:
            block = np.arange(6).reshape(2, 3)
            layouts |= {
                "two axes": replace(flat, entries=block, axis=(0, 2)),
                "all axes": Layout(single, block, axis=None),
            }
            source = self._source("empty")
            empty = self._samples(source, {name: np.zeros((3, 0)) for name in record.operands})
            yield self._problem("axes", "empty rows", empty, self._batched(empty))
        for name, layout in layouts.items():
            yield self._problem("axes", name, samples, layout)

    def large(self) -> Iterator[Problem]:
        if self.dtype != FLOAT32:
            return
        samples = self._assorted()
        size = next(iter(samples.arrays.values()))[0].size
        count = _MILLION // size // self.variant.options.get("num_samples", 1)
        yield self._problem("large", "large", samples, self._batched(samples, (count + 1,)))

    def _long(self, family: str, rows: int, length: int, axis: int) -> Problem:
        source, distinct = self._source(f"{length} {axis}"), 8
        batch = inputs.ordinary_rows(source, self.operands, (rows, distinct))
        if length < _MILLION:
            # Some rows hold special values, which a vector loop or another device must not lose.
            special = self._special_and_random(source, distinct, 0, rows // 2)
            batch = {name: np.vstack([batch[name][rows // 2 :], special[name]]) for name in batch}
        for extra in self.variant.extras:
            extra(source, batch)
        batch = {name: np.hstack([v, v]) if v.ndim == 2 else v for name, v in batch.items()}
        layout = Layout(np.arange(rows), long_row(source.rng, distinct, length), axis)
        samples = self._samples(source, batch, extend=False)
        samples.counts = layout.counts
        name = f"{length} entries, {'first' if axis == 0 else 'last'} axis"
        return self._problem(family, name, samples, layout)

    def long(self) -> Iterator[Problem]:
        if not self.record.can_repeat:
            return
        yield self._long("long", 8, 37, -1)
        yield self._long("long", 8, 4099, -1)
        if self.record.form != "draw" and self.variant is self.record.variants[0]:
            # Along the first axis sums lose most, and float16 cannot even count this far.
            for rows, axis in {"float32": [(2, 0), (1, -1)], "float16": [(2, 0)]}.get(
                self.dtype.name, []
            ):
                yield replace(self._long("long", rows, _MILLION, axis), relative=_LONG_ROW_ERROR)

    def split(self) -> Iterator[Problem]:
        if self.record.splits:
            whole = self._long("split", 8, 512, -1)
            yield replace(whole, name=f"{self.variant.name}: by batch", split=0)
            yield replace(whole, name=f"{self.variant.name}: by class", split=1)
