"""For each framework, the calls that ours replace, and how to run both."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Function = Callable[..., Any]
Timed = Callable[[], Any]


class Framework:
    """One way to run a function: a framework, eager or compiled."""

    #: What users write today, for each of `calls.SUBJECTS` that has such a thing.
    peers: Mapping[str, Function]
    differentiates = True

    def __init__(self, name: str, device: str) -> None:
        self.name, self.device = name, device

    def array(self, values: np.ndarray, dtype: str, repeats: int) -> Any:
        """`values`, repeated along the first axis, and in `dtype` if they are floats."""
        raise NotImplementedError

    def timed(self, function: Function, arrays: Sequence[Any], moving: int) -> Timed:
        """A call of `function`, with its gradient by the first `moving` arrays, if any."""
        raise NotImplementedError

    def copy(self, array: Any) -> Timed:
        raise NotImplementedError

    def masked(self, x: Any, mask: Any) -> Any:
        """`x`, with `-inf` where `mask` is false."""
        raise NotImplementedError


def repeated(values: np.ndarray, repeats: int) -> np.ndarray:
    return np.concatenate([values] * repeats) if values.ndim and repeats > 1 else values
