"""`check_finite`."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .arrays import all_finite, census, framework_of, is_inexact, stored_values, to_numpy, unwrap
from .trees import leaves


def check_finite(tree: Any) -> None:
    """Raise an error that lists every leaf of `tree` that holds a NaN or an infinity.

    A finite leaf costs one reduction on its own device.

    Parameters
    ----------
    tree : object
        An array or a number, or any nesting of them in dicts, lists, tuples, dataclasses, state
        dicts, JAX pytrees, and torch, Keras or TensorFlow models. Frameworks may be mixed. Leaves
        that cannot hold a NaN, such as integers, strings and None, are passed over.

    Raises
    ------
    ValueError
        With each bad leaf's path, its counts of NaN and infinities, and its first bad index.
    TypeError
        If `tree` is nothing that can be checked, or is being traced and so has no values.

    See Also
    --------
    explain : Find the line that made them.

    Examples
    --------
    >>> import nanproof as nf
    >>> nf.check_finite({"w": [1.0, 2.0], "step": 3})
    """
    if isinstance(tree, Iterator):  # such as model.parameters()
        tree = list(tree)
    faults = []
    for path, leaf in leaves(tree):
        leaf = unwrap(leaf)
        values = stored_values(leaf)
        note = "" if values is leaf else " of the stored values"
        values = _readable(values, path)
        if is_inexact(values) and not all_finite(values):
            faults.append(f"  {path or 'the value'}: {census(to_numpy(values))}{note}")
    if faults:
        count = "1 leaf is" if len(faults) == 1 else f"{len(faults)} leaves are"
        raise ValueError("\n".join([f"{count} not finite:", *faults]))


def _readable(leaf: Any, path: str) -> Any:
    """Return `leaf` in a form whose values can be read, or raise if it has none."""
    framework = framework_of(leaf)
    if _is_traced(leaf, framework):
        raise TypeError(
            f"check_finite needs values, but tree{path} is being traced; "
            "call it outside jit, grad and tf.function"
        )
    if framework is not None or leaf is None or isinstance(leaf, int | float | complex):
        return leaf
    if not isinstance(leaf, type):
        if hasattr(leaf, "__cuda_array_interface__") and hasattr(leaf, "get"):
            return leaf.get()
        if hasattr(leaf, "__array__"):
            return to_numpy(leaf)
        if hasattr(leaf, "__dlpack__"):
            return np.from_dlpack(leaf)
    if not path:
        raise TypeError(
            f"tree has type {type(leaf).__name__}, which check_finite cannot look into; "
            "pass an array, a model, or a dict, list or tuple of them"
        )
    return leaf


def _is_traced(leaf: Any, framework: str | None) -> bool:
    if framework == "jax":
        return isinstance(leaf, sys.modules["jax"].core.Tracer)
    return framework == "tensorflow" and not sys.modules["tensorflow"].executing_eagerly()
