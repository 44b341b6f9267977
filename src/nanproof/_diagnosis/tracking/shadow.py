"""Memory that holds a label for each entry of an array, and the names of the inputs.

Labels lie beside the array's storage and are addressed with its strides, so views and in-place
writes need no rules of their own. A label means something only where its entry is not finite.
"""

import weakref
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from nanproof._diagnosis.reading.arrays import framework_of

Labels = NDArray[np.int32]  # shaped like the array, or 0-d where one label serves every entry
UNTRACKED = 0
# +inf is a fault in data and state, but not in a constant. A NaN in state is not missing data.
Role = Literal["data", "state", "constant"]


@dataclass(frozen=True)
class Named:
    """An array that was there before the function ran."""

    name: str
    array: Any
    role: Role


def storage_of(x: Any) -> Any:
    """Return the object that `x` and all its views have in common."""
    if framework_of(x) == "torch":
        return x.untyped_storage()
    while isinstance(x, np.ndarray) and isinstance(x.base, np.ndarray):
        x = x.base
    return x


def _layout(x: Any) -> tuple[int, int, tuple[int, ...]] | None:
    """Return the storage's size, and the offset and strides of `x`, in entries, if it has views."""
    if framework_of(x) == "torch":
        return x.untyped_storage().nbytes() // x.element_size(), x.storage_offset(), x.stride()
    if isinstance(x, np.ndarray):
        low, high = byte_bounds(storage_of(x))
        strides = tuple(stride // x.itemsize for stride in x.strides)
        return (high - low) // x.itemsize, (x.ctypes.data - low) // x.itemsize, strides
    return None


def _window(buffer: Labels, x: Any, offset: int, strides: tuple[int, ...]) -> Labels:
    return as_strided(buffer[offset:], tuple(x.shape), [s * buffer.itemsize for s in strides])


class Shadow:
    """The labels and names of arrays. It keeps no labelled array alive."""

    def __init__(self) -> None:
        self._labels: dict[int, tuple[object, Labels]] = {}
        self._names: dict[int, list[Named]] = {}

    def name(self, x: Any, name: str, role: Role) -> None:
        self._names.setdefault(id(storage_of(x)), []).append(Named(name, x, role))

    def named(self, x: Any) -> Named | None:
        """Return the input that `x` is, or is a view of."""
        candidates = self._names.get(id(storage_of(x)), [])
        return next((n for n in candidates if n.array is x), candidates[0] if candidates else None)

    def inputs(self) -> list[Named]:
        return [named for group in self._names.values() for named in group]

    def read(self, x: Any) -> Labels:
        _, labels = self._labels.get(id(storage_of(x)), (None, np.array(UNTRACKED, np.int32)))
        if labels.ndim == 0 or (layout := _layout(x)) is None:
            return labels
        size, offset, strides = layout
        if labels.size != size:  # resized, or viewed as another dtype
            return np.array(labels.max())
        return _window(labels, x, offset, strides).copy()

    def write(self, x: Any, labels: Labels) -> None:
        if isinstance(x, float | complex | np.generic):
            return
        storage = storage_of(x)
        key = id(storage)
        if (layout := _layout(x)) is not None:
            size, offset, strides = layout
            if labels.ndim or np.prod(x.shape) != size or 0 in strides:
                _, buffer = self._labels.get(key, (None, np.array(UNTRACKED, np.int32)))
                if buffer.shape != (size,):
                    buffer = np.full(size, buffer.max(), np.int32)
                _window(buffer, x, offset, strides)[...] = labels
                labels = buffer
        table = self._labels
        table[key] = weakref.ref(storage, lambda _: table.pop(key, None)), labels

    def copy(self, x: NDArray[Any]) -> NDArray[Any]:
        """Return a copy of a NumPy array that bears its labels."""
        copied = np.array(x)
        self.write(copied, self.read(x))
        return copied

    def clear(self) -> None:
        self._labels.clear()
        self._names.clear()
