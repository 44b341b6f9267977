"""Read numbers, lists and NumPy arrays, refusing what would be misread."""

import sys
from collections import deque
from typing import Any, NoReturn

import numpy as np

from nanproof._core.typing import ArrayLike

_MOST_AXES = 64  # NumPy's limit
_NESTED = (list, tuple, deque)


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
    if isinstance(value, _NESTED) and _holds_tensor(name, value):
        refuse(name, "a list of tensors", "stack them into one, so that gradients reach them")
    try:
        array = np.asarray(value)
    except ValueError:
        refuse(name, "a ragged list", "pad it to one length, and pass a mask as `where`")
    if array.dtype.kind == "O":
        array = _without_nullable_dtypes(name, value, array)
    if array.dtype.kind in "OSU":
        refuse(name, f"a {type(value).__name__} that does not hold numbers")
    return array


def _without_nullable_dtypes(name: str, value: ArrayLike, objects: Any) -> Any:
    """pandas' nullable numbers in a NumPy dtype, with NaN for pd.NA; for other data, `objects`."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.Series | pandas.DataFrame):
        return objects
    dtypes = [value.dtype] if value.ndim == 1 else list(value.dtypes)
    if not dtypes or any(dtype.kind not in "biuf" for dtype in dtypes):
        return objects
    common = np.result_type(*[getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes])
    if common.kind != "f" and pandas.isna(objects).any():
        if common.kind == "b":
            refuse(name, "a mask with missing entries", f"pass {name}.fillna(False)")
        common = np.dtype("float64")
    return value.astype(common).to_numpy()


def _overrides_numpy(array: object) -> bool:
    return getattr(type(array), "__array_ufunc__", None) is not np.ndarray.__array_ufunc__


def _holds_tensor(name: str, items: Any, depth: int = 1) -> bool:
    if depth > _MOST_AXES:
        refuse(name, f"a list that is cyclic, or nested more than {_MOST_AXES} deep")
    for item in items:
        if isinstance(item, _NESTED):
            if _holds_tensor(name, item, depth + 1):
                return True
        elif not isinstance(item, float | int | np.ndarray | np.generic) and hasattr(item, "shape"):
            return True
    return False
