"""Find every number that an object holds, and say which parts cannot be read."""

import enum
import functools
import inspect
import math
import numbers
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np

from nanproof._diagnosis.reading.arrays import (
    framework_of,
    has_memory,
    stored_values,
    to_numpy,
    unwrap,
)
from nanproof._diagnosis.reading.trees import (
    CYCLIC,
    MAX_DEPTH,
    TOO_DEEP,
    Pairs,
    attributes_of,
    children_of,
)

_LONGEST_ITERATOR = 100_000
_NEVER_NAN = (str, bytes, bytearray, range, numbers.Rational, enum.Enum, type(None))


@dataclass(frozen=True)
class Unreadable:
    """Stands for a part whose numbers cannot be read."""

    reason: str  # completes a sentence that starts with the part's path


@dataclass(frozen=True)
class _Attribute:
    """What a module holds beside its weights. Often it is a setting, which may be infinite."""

    value: Any


def contents(tree: Any, path: str = "", *, use_up_iterators: bool = False) -> Pairs:
    """Return each array, float and `Unreadable` in `tree`, with its path.

    Sparse arrays and Keras variables are returned as they are.
    """
    found: Pairs = []
    above: set[int] = set()
    visited: dict[int, Any] = {}

    def visit(node: Any, path: str, in_object: bool) -> None:
        if isinstance(node, _Attribute):
            start = len(found)
            visit(node.value, path, in_object=True)
            found[start:] = [pair for pair in found[start:] if _is_state(pair[1])]
            return
        if _holds_no_floats(node) or (in_object and id(node) in visited):
            return
        if id(node) in above or len(above) > MAX_DEPTH:
            found.append((path, Unreadable(CYCLIC if id(node) in above else TOO_DEEP)))
            return
        value = _as_array(node)
        parts = _parts(value, use_up_iterators and not in_object)
        if parts is None and not is_leaf(value):
            # Objects often refer back to their owners, so there a second visit is no error.
            parts, in_object = attributes_of(value), True
        if parts is None or isinstance(parts, Unreadable):
            found.append((path, value if parts is None else parts))
            return
        above.add(id(node))
        visited[id(node)] = node
        for step, part in parts:
            visit(part, path + step, in_object)
        above.remove(id(node))

    visit(tree, path, in_object=False)
    return found


def _is_state(x: Any) -> bool:
    return math.isnan(x) if isinstance(x, float) else not isinstance(x, Unreadable)


def is_leaf(x: Any) -> bool:
    """Tell whether `x` is a float, an array of any layout, or an `Unreadable`."""
    return (
        isinstance(x, float | complex | Unreadable)
        or framework_of(unwrap(x)) is not None
        or stored_values(x) is not x
    )


def is_labelled(x: Any) -> bool:
    """Tell whether `x` is a table or an array of pandas or xarray."""
    pandas, xarray = sys.modules.get("pandas"), sys.modules.get("xarray")
    return bool(
        (pandas and isinstance(x, pandas.Series | pandas.DataFrame))
        or (xarray and isinstance(x, xarray.DataArray | xarray.Dataset | xarray.Variable))
    )


def is_function(x: Any) -> bool:
    """A partial holds arguments, although Python 3.14 counts it as a routine."""
    return inspect.isroutine(x) and not isinstance(x, functools.partial)


def _holds_no_floats(x: Any) -> bool:
    is_code = inspect.isclass(x) or is_function(x) or inspect.ismodule(x)
    return is_code or isinstance(x, _NEVER_NAN)


def _as_array(x: Any) -> Any:
    """Return another library's array or number as NumPy's, and anything else as it is."""
    if is_leaf(x) or children_of(x) is not None:
        return x
    if isinstance(x, Decimal):
        return 0.0 if x.is_finite() else math.nan if x.is_nan() else float(x)
    if isinstance(x, numbers.Complex):  # it may be finite beyond the range of a float
        return complex(x) if x != x or abs(x) == math.inf else 0.0
    if pandas := sys.modules.get("pandas"):
        if isinstance(x, pandas.DataFrame) and not all(map(_is_numpy_number, x.dtypes)):
            return dict(x.items()) if x.columns.is_unique else [column for _, column in x.items()]
        dtype = getattr(x, "dtype", None)
        if isinstance(dtype, pandas.StringDtype):  # its missing entries would read as NaN
            return ()
        if isinstance(dtype, pandas.api.extensions.ExtensionDtype) and dtype.kind in "iuf":
            return x.to_numpy(float, na_value=math.nan)
    try:
        if hasattr(x, "__cuda_array_interface__") and hasattr(x, "get"):
            return x.get()
        if hasattr(x, "__array__") or isinstance(x, memoryview):
            return to_numpy(x)
        return np.from_dlpack(x) if hasattr(x, "__dlpack__") else x
    except (TypeError, ValueError, BufferError, NotImplementedError) as error:
        reason = str(error).strip().partition("\n")[0]
        return Unreadable(f"has type {type(x).__name__}, which gives no values ({reason})")


def _is_numpy_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iufc"


def _parts(node: Any, use_up_iterators: bool) -> Iterable[tuple[str, Any]] | Unreadable | None:
    """Return the (step, part) pairs of any container, and None for anything else."""
    if isinstance(node, np.ndarray | np.void):
        return _numpy_parts(node)
    if is_leaf(node):
        if framework_of(node) != "torch" or stored_values(node) is not node:
            return None
        if node.is_meta:
            return Unreadable("is on the meta device, and has no values")
        return None if has_memory(node) else Unreadable("has had its memory freed")
    if (state := _training_state(node)) is not None:
        return state
    if (children := children_of(node)) is not None:
        return children
    if isinstance(node, functools.partial):
        return [(".func", node.func), (".args", node.args), (".keywords", node.keywords)]
    if isinstance(node, Iterator) and use_up_iterators:
        node = list(islice(node, _LONGEST_ITERATOR + 1))
        if len(node) > _LONGEST_ITERATOR:
            return Unreadable(f"is an iterator that did not end in {_LONGEST_ITERATOR} items")
    if isinstance(node, Collection):
        return ((f"[{i}]", item) for i, item in enumerate(node))
    if isinstance(node, Iterable):
        return Unreadable(f"has type {type(node).__name__}, and reading it might use it up")
    return None


def _numpy_parts(array: Any) -> Iterable[tuple[str, Any]] | None:
    if array.dtype.names:
        return ((f"[{name!r}]", array[name]) for name in array.dtype.names)
    if array.dtype.kind == "O":
        return ((f"[{', '.join(map(str, i)) or '()'}]", array[i]) for i in np.ndindex(array.shape))
    return None


def _training_state(node: Any) -> Pairs | None:
    """Return the parts of an optimizer, or those of a torch module with its gradients."""
    for keras in filter(None, map(sys.modules.get, ("keras", "tf_keras"))):
        if isinstance(node, keras.optimizers.Optimizer | keras.metrics.Metric):
            return [(f".{getattr(v, 'path', v.name)}", v) for v in node.variables]
        if isinstance(node, keras.callbacks.History):  # its model is not part of what `fit` found
            return [(".history", node.history)]
        if isinstance(node, keras.layers.Layer):  # on torch it is a module too
            return None
    if (torch := sys.modules.get("torch")) is None:
        return None
    if isinstance(node, torch.optim.Optimizer):
        # Numbered as in `state_dict`, which is not called, since it runs hooks.
        weights = [x for group in node.param_groups for x in group["params"]]
        state = {i: node.state[x] for i, x in enumerate(weights) if x in node.state}
        return [(".state", state), (".param_groups", node.param_groups)]
    if not isinstance(node, torch.nn.Module):
        return None
    parts = list(children_of(node) or ())
    parts += [(f"{step}.grad", x.grad) for step, x in parts if x.is_leaf]
    own = vars(torch.nn.Module()).keys()
    for prefix, module in node.named_modules():
        parts += [
            (f".{prefix}.{name}" if prefix else f".{name}", _Attribute(value))
            for name, value in vars(module).items()
            if name not in own
        ]
    return parts
