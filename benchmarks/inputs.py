"""The arrays that are timed."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"
    axis: int = -1
    masked: bool = False
    bad_row: bool = False  # one row of the logits holds a NaN

    def __str__(self) -> str:
        notes = [" x ".join(map(str, self.shape))]
        notes += [f"axis {self.axis}"] * (self.axis != -1) + ["half masked"] * self.masked
        notes += ["one bad row"] * self.bad_row
        return ", ".join(notes + [self.dtype] * (self.dtype != "float32"))


#: Every function is timed on a large input and a small one.
SIZES = {
    "cpu": [Input((4096, 1024)), Input((64, 10))],
    "cuda": [Input((16384, 4096)), Input((64, 10))],
}

#: The commonest functions are timed on these too.
SHAPES = {
    "cpu": [Input(s) for s in [(65536, 16), (1024, 4096), (128, 20004), (256, 131072)]],
    "cuda": [
        Input(s, "bfloat16")
        for s in [(2**22, 16), (65536, 1024), (8192, 32768), (4096, 131072), (4, 2**22)]
    ],
}

OTHERS = [
    Input((8, 16)),
    Input((1, 2**22)),
    Input((8, 21, 256, 256), axis=1),
    Input((4096, 1024), masked=True),
    Input((4096, 1024), "bfloat16"),
    Input((4096, 1024), "float64"),
]

#: What a graph's plain steps have to notice.
UNUSUAL = [Input((4096, 1024), masked=True), Input((4096, 1024), bad_row=True)]

#: The kernels of two layers.
WEIGHTS = [Input((256, 256)), Input((2048, 2048))]

#: Both are far larger than the cache.
TENFOLD = [Input((1024, 32768)), Input((10240, 32768))]

#: Edges of a graph, and the entries of one row.
EDGES = [Input((10**6,)), Input((10**7,))]

#: A language model's logits, for the route of devices that have no kernels.
PORTABLE = [Input((512, 32768)), Input((512, 32768), "bfloat16")]

# Larger inputs repeat their first rows, which is quicker than drawing them all.
_DRAWN_ENTRIES = 2**24


def segments_for(rows: int) -> int:
    return max(1, rows // 10)


class Data:
    """The operands for one input, by kind. Each is made when it is first asked for."""

    def __init__(self, case: Input) -> None:
        rows = max(1, _DRAWN_ENTRIES // int(np.prod(case.shape[1:])))
        self.repeats = case.shape[0] // rows if case.shape[0] % rows == 0 else 1
        self._case, self._shape = case, (case.shape[0] // self.repeats, *case.shape[1:])
        self.get = cache(lambda kind: getattr(self, f"_{kind}")())

    def _normal(self, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).standard_normal(self._shape, np.float32)

    def _softmax(self, kind: str) -> np.ndarray:
        weights = np.exp(self.get(kind))
        return weights / weights.sum(self._case.axis, keepdims=True)

    def _logits(self) -> np.ndarray:
        logits = 3 * self._normal(0)
        if self._case.bad_row:
            logits.flat[0] = np.nan
        return logits

    def _other_logits(self) -> np.ndarray:
        return 3 * self._normal(1)

    def _probs(self) -> np.ndarray:
        return self._softmax("logits")

    def _other_probs(self) -> np.ndarray:
        return self._softmax("other_logits")

    def _log_probs(self) -> np.ndarray:
        return np.log(self.get("probs"))

    def _labels(self) -> np.ndarray:
        axis = self._case.axis
        return np.random.default_rng(2).integers(
            self._shape[axis], size=np.delete(self._shape, axis)
        )

    def _mask(self) -> np.ndarray:
        return self._normal(3) > 0

    def _edges(self) -> np.ndarray:
        """A segment for each row, at random, with ten rows to a segment."""
        rows = self._case.shape[0]
        return np.random.default_rng(7).integers(segments_for(rows), size=rows)

    def _class_weights(self) -> np.ndarray:
        return np.linspace(0.5, 4, self._shape[-1], dtype=np.float32)

    def _temperature(self) -> np.ndarray:
        return np.array(0.7, np.float32)

    def _heads(self, seed: int = 4) -> np.ndarray:
        """As many entries again, as (batch, heads, length, features)."""
        length, features = (512, 64) if self._shape[-1] >= 64 else (16, self._shape[-1])
        return self._normal(seed).reshape(-1, 4, length, features)

    def _matrices(self) -> np.ndarray:
        """256 matrices of 64 x 64 for a large input, and a few of 3 x 3 for a small one."""
        shape = (256, 64, 64) if self._shape[-1] >= 64 else (self._shape[0], 3, 3)
        return np.random.default_rng(8).standard_normal(shape, np.float32)

    def _covariances(self) -> np.ndarray:
        factors = self.get("matrices")
        return factors @ factors.mT / factors.shape[-1] + np.eye(factors.shape[-1], dtype="f4")

    def _keys(self) -> np.ndarray:
        return self._heads(5)

    def _values(self) -> np.ndarray:
        return self._heads(6)


generate = lru_cache(maxsize=1)(Data)
