"""The output layer on NumPy, a chunk of the rows that count at a time."""

from collections.abc import Sequence

import numpy as np

from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran, Refusal
from nanproof._core.typing import ArrayLike
from nanproof._formulas.projection import EMPTY, Layer, LayerOp

# Scoring makes copies of its logits, so it takes about this many at a time.
_BLOCK_ENTRIES = 2**20


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    assert isinstance(task.op, LayerOp)
    if any(array is not None and type(array) is not np.ndarray for array in arrays[:2]):
        return Refusal("an array is of a subclass")
    if not (arrays[0].size and arrays[1].size):
        return Refusal(EMPTY)
    (settings,), shape = task.options, arrays[0].shape[:-1]
    size = settings.rows_in_a_chunk(*arrays[1].shape)
    block = max(1, _BLOCK_ENTRIES // len(arrays[1]))
    with np.errstate(all="ignore"):
        layer = Layer(*(backend.operand(task, array, arrays[0]) for array in arrays))
        layer = layer.with_rows(lambda x: x.reshape(-1, x.shape[-1]))
        assert layer.counts is not None
        kept, layer = np.flatnonzero(layer.counts), layer._replace(counts=None)
        scores = np.zeros((len(layer.hidden), settings.width), task.dtype)
        room = np.empty((min(size, len(kept)), len(layer.weight)), task.dtype)
        for chunk in _pieces(kept, size):
            products = np.matmul(layer.hidden[chunk], layer.weight.T, out=room[: len(chunk)])
            for rows, part in zip(_pieces(chunk, block), _pieces(products, block), strict=True):
                scores[rows] = task.op.score(backend, part, layer.at(rows), settings)
    return Ran(scores.reshape(*shape, settings.width), "chunked")


def _pieces(array: ArrayLike, size: int) -> list[ArrayLike]:
    return [array[start : start + size] for start in range(0, len(array), size)]
