"""Cut the arguments of one call into the samples that the oracle takes, and join them again."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from .._dtypes import Array
from .._inputs import Batch, Shape
from .._records import Record

_SAME_FOR_ALL_ROWS = ("class_weight", "segment_ids")
_ONE_FOR_A_ROW = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class Frame:
    """An array's shape, that of its samples, and the axes that go last on the way to those."""

    shape: Shape
    samples: Shape
    axes: tuple[int, ...] = ()

    def _moved(self, x: Array) -> Array:
        return np.moveaxis(np.broadcast_to(x, self.shape), self.axes, range(-len(self.axes), 0))

    def cut(self, x: Array) -> Array:
        return self._moved(x).reshape(self.samples)

    def joined(self, samples: Array) -> Array:
        moved = samples.reshape(self._moved(np.zeros(())).shape)
        return np.moveaxis(moved, range(-len(self.axes), 0), self.axes).copy()


@dataclass
class Cut:
    """A call of one of nanproof's functions, as samples: rows, entries or matrices."""

    record: Record
    options: dict[str, Any]
    frames: dict[str, Frame] = field(default_factory=dict)
    result: Frame = Frame((), ())
    samples: Batch = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        """Whether the whole call is a single sample, since its rows depend on each other."""
        return self.options.get("reduction", "none") != "none" or not self.record.batches


def cut_call(record: Record, arguments: dict[str, Any], result: Shape) -> Cut:
    """`arguments` holds NumPy arrays and options, with the defaults filled in."""
    options = {n: x for n, x in arguments.items() if n not in ("axis", "keepdims")}
    arrays = {n: options.pop(n) for n, x in arguments.items() if isinstance(x, np.ndarray)}
    options |= {name: arrays.pop(name).tolist() for name in _SAME_FOR_ALL_ROWS if name in arrays}
    if "segment_ids" in options:
        options.setdefault("num_segments", max(options["segment_ids"]) + 1)
    cut = Cut(record, options)
    if not record.batches:
        _frame_layer(cut, arrays)
    elif record.form == "head":
        _frame_matrices(cut, arrays, result)
    else:
        _frame_rows(cut, arrays, result, arguments.get("axis", ()))
    if cut.is_whole:
        cut.frames = {n: Frame(f.shape, (1, *f.samples), f.axes) for n, f in cut.frames.items()}
        cut.result = Frame(result, (1, prod(result)) if result else (1,))
    for name, x in arrays.items():
        samples = cut.frames[name].cut(x)
        cut.samples[name] = samples[..., :1] if name in _ONE_FOR_A_ROW else samples
    return cut


def _frame_rows(cut: Cut, arrays: Batch, result: Shape, axis: Any) -> None:
    first = next(iter(arrays.values()))
    by_row = [
        name
        for name in ("target", "index", "sample_weight")
        if cut.record.form == "loss" and name in arrays and arrays[name].shape != first.shape
    ]
    shape = np.broadcast_shapes(*(x.shape for name, x in arrays.items() if name not in by_row))
    named = range(len(shape)) if axis is None else np.ravel(axis)
    axes = tuple(sorted(int(each) % len(shape) for each in named if shape))
    batch = tuple(size for n, size in enumerate(shape) if n not in axes)
    row = () if cut.record.form == "entry" else (prod(shape[n] for n in axes),)
    for name, x in arrays.items():
        if name in by_row:
            cut.frames[name] = Frame(x.shape if x.size == prod(batch) else batch, (prod(batch),))
        else:
            cut.frames[name] = Frame(shape, (prod(batch), *row), axes)
    if cut.record.form == "row":
        cut.result = Frame(result, (prod(batch), prod(result) // prod(batch)), axes)
    else:
        cut.result = Frame(result, (prod(batch),))


def _frame_matrices(cut: Cut, arrays: Batch, result: Shape) -> None:
    rank = cut.record.rank
    lead = next(iter(arrays.values())).shape[:-rank]
    for name, x in arrays.items():
        is_operand = name in cut.record.operands  # and not attention's mask or bias
        shape = x.shape if is_operand else (*arrays["query"].shape[:-1], arrays["key"].shape[-2])
        if shape[:-rank] != lead:
            raise ValueError(f"with `like`, `{name}` needs the first example's leading axes {lead}")
        cut.frames[name] = Frame(shape, (prod(lead), *shape[-rank:]))
    cut.result = Frame(result, (prod(lead), *result[len(lead) :]))


def _frame_layer(cut: Cut, arrays: Batch) -> None:
    *lead, features = arrays["hidden"].shape
    for name, x in arrays.items():
        if name in ("weight", "bias"):
            cut.frames[name] = Frame(x.shape, x.shape)
        elif name in ("hidden", "temperature"):
            cut.frames[name] = Frame((*lead, features), (prod(lead), features))
        else:
            cut.frames[name] = Frame(x.shape if x.ndim else tuple(lead), (prod(lead),))
