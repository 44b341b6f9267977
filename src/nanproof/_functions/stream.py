"""The random stream: the same words for the same seed on every backend.

It is part of the released API, as `docs/sampling.md` defines it.
"""

import numpy as np

from nanproof._calls.arguments import Call, check_integer
from nanproof._calls.checks import Fault, checked
from nanproof._core.backend import Backend
from nanproof._core.dtypes import INTEGERS
from nanproof._core.threefry import threefry
from nanproof._core.typing import Array, ArrayLike


def seed_key(call: Call, seed: ArrayLike, like: Array) -> Array:
    """The `seed` argument as two words."""
    b, xp = call.backend, call.backend.xp
    if seed is None:
        return b.fresh_key(like)
    own = call.native("seed")
    key = None if own is None else b.key_words(own)
    if key is not None:
        return key
    if own is None:
        number = seed[()] if isinstance(seed, np.ndarray) else seed
        low = call.number(check_integer("seed", number, 0, 2**31 - 1), b.word_dtype)
    elif b.shape(own) or b.dtype_of(own) not in INTEGERS:
        raise TypeError(
            f"`seed` must be an integer scalar or a JAX key, got an array of shape "
            f"{b.shape(own)} and dtype {b.dtype_of(own)}."
        )
    else:
        wide = b.cast(own, b.index_dtype())
        bad = (wide < 0) | (wide > 2**31 - 1)
        fault = Fault("seed", "it must be in [0, 2**31)", bad, own)
        wide = checked(b, wide, lambda: bad, lambda: [fault])
        low = b.cast(wide & (2**31 - 1), b.word_dtype)
    return xp.stack([xp.zeros_like(low), low])


def random_words(b: Backend, key: Array, row: Array, position: Array) -> tuple[Array, Array]:
    """The two words at each counter (row, position)."""
    xp = b.xp

    def wrap(word: Array) -> Array:
        return word if b.word_dtype == "uint32" else word & 0xFFFFFFFF

    def rotate(word: Array, distance: int) -> Array:
        left = wrap(xp.bitwise_left_shift(word, distance))
        return left | xp.bitwise_right_shift(word, 32 - distance)

    counter = b.cast(row, b.word_dtype), b.cast(position, b.word_dtype)
    return threefry(key[0:1], key[1:2], *counter, wrap, rotate)


def top_bits(b: Backend, word: Array, dtype: str) -> Array:
    """A word's top 23 bits as a float. With 24, a uniform number could round to 1."""
    return b.cast(b.cast(b.xp.bitwise_right_shift(word, 9), "int32"), dtype)
