"""Read numbers, lists and NumPy arrays, refusing what would be misread."""

import sys
from typing import Any, NoReturn

import numpy as np

from nanproof._core.typing import ArrayLike


def refuse(name: str, kind: str, remedy: str = "pass a dense array of real numbers") -> NoReturn:
    """Raise the error that every backend gives for an unsupported kind of array."""
    raise TypeError(f"`{name}` is {kind}, which is not supported; {remedy}.")


def host_array(name: str, value: ArrayLike) -> Any:
    """`value` as a NumPy array, with no copy where it is one."""
    if type(value) is np.ndarray:
        return value
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray):
        refuse(name, "a numpy.ma masked array", f"pass {name}.data, with where=~{name}.mask")
    if hasattr(value, "todense"):
        refuse(name, "a sparse array")
    if isinstance(value, np.ndarray) and _overrides_numpy(value):
        return value
    if isinstance(value, list | tuple) and _holds_tensor(value):
        refuse(name, "a list of tensors", "stack them into one, so that gradients reach them")
    try:
        array = np.asarray(value)
    except ValueError:
        refuse(name, "a ragged list", "pad it to one length, and pass a mask as `where`")
    if array.dtype.kind in "OSU":
        refuse(name, f"a {type(value).__name__} that does not hold numbers")
    return array


def _overrides_numpy(array: object) -> bool:
    return getattr(type(array), "__array_ufunc__", None) is not np.ndarray.__array_ufunc__


def _holds_tensor(items: list[Any] | tuple[Any, ...]) -> bool:
    for item in items:
        if isinstance(item, list | tuple):
            if _holds_tensor(item):
                return True
        elif not isinstance(item, float | int | np.ndarray | np.generic) and hasattr(item, "shape"):
            return True
    return False
