"""Read an argument that holds class labels or segment ids, wherever it lies."""

from typing import NamedTuple

from nanproof._backends.numpy.backend import NUMPY
from nanproof._calls.arguments import Arguments, check_real, check_static
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS, working
from nanproof._core.typing import Array


def as_indices(backend: Backend, labels: Array, invalid: int) -> Array:
    """Labels as signed integers, with `invalid` for one that is fractional or too large."""
    dtype = backend.dtype_of(labels)
    if dtype in ("int32", "int64"):
        return labels
    xp, wide = backend.xp, backend.index_dtype()
    if dtype in FLOATS:
        labels = backend.cast(backend.stop_gradient(labels), working(dtype))
        whole = xp.equal(xp.floor(labels), labels) & (labels < 2.0**31)
        # A hugely negative one stays negative: no class has it, and for a segment it is padding.
        index = backend.cast(
            xp.where(whole & (labels > -(2.0**31)), labels, min(invalid, -1.0)), wide
        )
    else:
        index = backend.cast(labels, wide)
        if not dtype.startswith("uint"):
            return index
        whole = index >= 0  # a huge one wraps around in the cast
    return xp.where(whole, index, invalid)


class Indices(NamedTuple):
    """Host data is read on the host, which needs no float64 on the device, nor a wait for it."""

    reader: Backend  # NumPy's for host data, and else the call's
    given: Array  # for an error to show
    values: Array


def read_indices(given: Arguments, name: str, invalid: int) -> Indices:
    if not given.is_on_host(name):
        array = given.array(name)
        return Indices(given.backend, array, as_indices(given.backend, array, invalid))
    host = given.on_host(name)
    check_real(name, NUMPY.dtype_of(host))
    return Indices(NUMPY, host, as_indices(NUMPY, host, invalid))


class ClassLabels:
    """What counts as a label, given the `ignore_index`."""

    def __init__(self, ignore_index: int | None) -> None:
        if ignore_index is not None:
            ignore_index = check_static("ignore_index", ignore_index, -(2**31), 2**31 - 1)
        self.ignored, self.invalid = ignore_index, -2 if ignore_index == -1 else -1

    def read(self, given: Arguments, name: str, like: Array) -> tuple[Array, Array]:
        """The labels as they were given, and as integers beside `like`."""
        reader, shown, index = read_indices(given, name, self.invalid)
        if reader is not given.backend:
            index = given.backend.from_host(name, index, None, like)
        return shown, index

    def rule(self, classes: int | None) -> str:
        rule = "a class index must be a whole number"
        rule += f" in [0, {classes})" if isinstance(classes, int) else ""
        return rule if self.ignored is None else f"{rule}, or ignore_index ({self.ignored})"
