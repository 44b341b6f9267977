"""A register holds a 64-bit word for each thread. These read and write it as one of PTX's types."""

import numpy as np

from ...._dtypes import Array

WORD = np.uint64


def width(kind: str) -> int:
    """Return a type's number of bits."""
    return 8 if kind == "pred" else int(kind.lstrip("bfsu").removesuffix("x2"))


def read(words: Array, kind: str) -> Array:
    if kind == "pred":
        return np.asarray(words != 0)
    if kind == "bf16":
        return (words.astype(np.uint32) << np.uint32(16)).view(np.float32)
    size = width(kind) // 8
    return words.astype(f"u{size}").view({"s": "i", "f": "f"}.get(kind[0], "u") + str(size))


def write(values: Array, kind: str) -> Array:
    size = width(kind) // 8
    if kind == "bf16":  # to the nearest, and at a tie to the even one
        bits = write(values, "f32")
        return np.where(np.isnan(values), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16)
    if kind[0] == "f":
        return values.astype(f"f{size}").view(f"u{size}").astype(WORD)
    if kind[0] == "s":
        return values.astype(np.int64).view(WORD)
    return values.astype(f"u{size}").astype(WORD)


def pack(parts: list[Array], bits: int) -> Array:
    """Join fields of so many bits into one word, with the first lowest."""
    fields = [(part & 2**bits - 1) << WORD(n * bits) for n, part in enumerate(parts)]
    return np.asarray(np.bitwise_or.reduce(fields))
