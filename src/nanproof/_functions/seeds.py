"""From a `seed` argument to the key of the random stream."""

import numpy as np

from nanproof._calls.arguments import Arguments, check_integer
from nanproof._calls.checks import Fault, checked
from nanproof._core.dtypes import INTEGERS
from nanproof._core.typing import Array, ArrayLike


def seed_key(given: Arguments, seed: ArrayLike, like: Array) -> list[ArrayLike]:
    """The key's two words, as Python numbers or 0-d arrays."""
    backend, own = given.backend, given.native("seed")
    if seed is not None and own is None:
        number = seed[()] if isinstance(seed, np.ndarray) else seed
        return [0, check_integer("seed", number, 0, 2**31 - 1)]
    key = backend.fresh_key(like) if own is None else backend.key_words(own)
    if key is not None:
        return [key[0], key[1]]
    if backend.shape(own) or backend.dtype_of(own) not in INTEGERS:
        raise TypeError(
            f"`seed` must be an integer scalar or a JAX key, got an array of shape "
            f"{backend.shape(own)} and dtype {backend.dtype_of(own)}."
        )
    wide = backend.cast(own, backend.index_dtype())
    bad = (wide < 0) | (wide > 2**31 - 1)
    fault = Fault("seed", "it must be in [0, 2**31)", bad, own)
    wide = checked(backend, wide, lambda: backend.truth(bad), lambda: [fault])
    return [0, backend.beside(wide & (2**31 - 1), like)]
