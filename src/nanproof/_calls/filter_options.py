"""Read the options that `filter_logits` and `sample` share."""

import numpy as np

from nanproof._calls.arguments import (
    Arguments,
    check_integer,
    check_number,
)
from nanproof._calls.seeds import Rows, check_integers, is_host_array
from nanproof._core.dtypes import working
from nanproof._core.host import host_array
from nanproof._core.typing import Array, ArrayLike

_MOST_CLASSES = 2**31 - 1


def checked_options(
    given: Arguments, x: Array, axis: int, filters: dict[str, ArrayLike]
) -> list[ArrayLike]:
    """The mask, the temperature, `top_k`, the share that `top_p` may drop, and `min_p`.

    One that is known to do nothing is None.
    """
    shape = given.shape(x)
    options: list[ArrayLike] = [given.mask(shape), given.temperature(shape, (axis,))]
    for name, value in filters.items():
        if given.native(name) is None and not is_host_array(given, name, value):
            options.append(
                checked_number(name, value[()] if isinstance(value, np.ndarray) else value)
            )
        else:
            Rows(shape, axis).check(name, given.form(name)[0])
            options.append(_by_row(given, name, value, x))
    return options


def checked_number(name: str, value: ArrayLike) -> float | None:
    if value is None:
        return None
    if name == "top_k":
        count = min(check_integer(name, value, 0), _MOST_CLASSES)
        return count if count else None
    share = check_number(name, value, 0, 1)
    share = 1 - share if name == "top_p" else share
    return share if share else None


def _by_row(given: Arguments, name: str, value: ArrayLike, like: Array) -> Array:
    backend = given.backend
    if name == "top_k":
        check_integers(name, given.form(name)[1])
        return backend.cast(given.array(name), backend.index_dtype())
    if name == "min_p":
        return given.floats(name)
    # Taken from 1 before it is rounded, as a number is.
    if given.is_on_host(name):
        return backend.from_host(
            name, 1.0 - host_array(name, value).astype(float), given.working, like
        )
    top_p = given.floats(name)
    return 1.0 - backend.cast(top_p, working(backend.dtype_of(top_p)))
