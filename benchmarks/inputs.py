"""The arrays that are timed."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"
    axis: int = -1
    masked: bool = False

    def __str__(self) -> str:
        notes = [" x ".join(map(str, self.shape))]
        notes += [f"axis {self.axis}"] * (self.axis != -1) + ["half masked"] * self.masked
        return ", ".join(notes + [self.dtype] * (self.dtype != "float32"))


#: The targets are geometric means over these.
MAIN = {
    "cpu": [Input(s) for s in [(65536, 16), (4096, 1024), (128, 20004), (256, 131072)]],
    "cuda": [Input(s, "bfloat16") for s in [(8192, 32768), (4096, 131072)]],
}

OTHERS = [
    Input((8, 16)),
    Input((1, 2**22)),
    Input((8, 21, 256, 256), axis=1),
    Input((4096, 1024), masked=True),
    Input((4096, 1024), "bfloat16"),
    Input((4096, 1024), "float64"),
]

#: Both are far larger than the cache.
TENFOLD = [Input((1024, 32768)), Input((10240, 32768))]


class Data(NamedTuple):
    logits: np.ndarray
    other_logits: np.ndarray
    labels: np.ndarray
    mask: np.ndarray | None


@lru_cache(maxsize=1)
def generate(case: Input) -> Data:
    rng = np.random.default_rng(0)
    logits = rng.standard_normal(case.shape, np.float32)
    logits *= 3
    rows = np.delete(case.shape, case.axis)
    labels = rng.integers(case.shape[case.axis], size=rows)
    mask = rng.random(case.shape, np.float32) < 0.5 if case.masked else None
    return Data(logits, logits[::-1], labels, mask)
