"""`check_finite`."""

from typing import Any

from nanproof._diagnosis.reading.arrays import (
    census,
    is_donated,
    is_inexact,
    is_traced,
    stored_values,
    to_numpy,
    unwrap,
)
from nanproof._diagnosis.reading.contents import Unreadable, contents, is_function
from nanproof._diagnosis.reading.readings import are_finite, sizes_of
from nanproof._diagnosis.reading.trees import abridged

_LISTED_REFUSALS = 5
_TRACED = Unreadable("is being traced; call check_finite outside jit, grad and tf.function")
_DONATED = Unreadable("has been donated or deleted, so its values are gone")


def check_finite(tree: Any) -> None:
    """Raise an error that lists every leaf of `tree` that holds a NaN or an infinity.

    A finite leaf costs one reduction on its own device, and each device is waited for once.

    Parameters
    ----------
    tree : object
        An array or a number, or any nesting of them in containers, objects, JAX pytrees, models
        and optimizers. A torch module's gradients count too. Frameworks may be mixed, and an
        iterator is used up. What cannot hold a NaN, such as integers, strings and None, passes.

    Raises
    ------
    ValueError
        With each bad leaf's path, its counts of NaN and infinities, and its first bad index.
    TypeError
        If no leaf is bad, but a part cannot be checked: it is cyclic, too deep, being traced or
        without values. The message gives its path.

    See Also
    --------
    explain : Find the line that made them.

    Examples
    --------
    >>> import nanproof as nf
    >>> nf.check_finite({"w": [1.0, 2.0], "step": 3})
    """
    if isinstance(tree, str | bytes | type) or type(tree) is object or is_function(tree):
        raise TypeError(
            f"tree has type {type(tree).__name__}, which check_finite cannot look into; "
            "pass an array, a model, or a dict, list or tuple of them"
        )
    readable, refusals = [], []
    for path, found in contents(tree, use_up_iterators=True):
        leaf = unwrap(found)
        values = stored_values(leaf)
        if is_traced(values):
            values = _TRACED
        elif is_donated(values):
            values = _DONATED
        if isinstance(values, Unreadable):
            refusals.append(f"tree{abridged(path)} {values.reason}")
        elif is_inexact(values):
            readable.append((path, values, "" if values is leaf else " of the stored values"))
    arrays = [values for _, values, _ in readable]
    finite = are_finite(arrays, sizes_of(arrays))
    faults = [
        f"  {path or 'the value'}: {census(to_numpy(values))}{note}"
        for (path, values, note), is_finite in zip(readable, finite, strict=True)
        if not is_finite
    ]
    unchecked = "\n  ".join(["check_finite cannot check everything:", *refusals[:_LISTED_REFUSALS]])
    if faults:
        count = "1 leaf is" if len(faults) == 1 else f"{len(faults)} leaves are"
        error = ValueError("\n".join([f"{count} not finite:", *faults]))
        if refusals:
            error.add_note(unchecked)
        raise error
    if refusals:
        raise TypeError(unchecked)


# AutoGraph then calls it as it is, and does not warn that it cannot rewrite it.
check_finite.autograph_info__ = None  # type: ignore[attr-defined]
