"""Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011), on operators alone."""

from collections.abc import Callable
from typing import Any

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
PARITY = 0x1BD11BDA


def threefry(
    key0: Any,
    key1: Any,
    x0: Any,
    x1: Any,
    wrap: Callable[[Any], Any],
    rotate: Callable[[Any, int], Any],
) -> tuple[Any, Any]:
    """Two random words for the counter (x0, x1). `wrap` reduces a sum to 32 bits."""
    keys = (key0, key1, key0 ^ key1 ^ PARITY)
    x0, x1 = wrap(x0 + key0), wrap(x1 + key1)
    for block in range(5):
        for distance in ROTATIONS[block % 2]:
            x0 = wrap(x0 + x1)
            x1 = rotate(x1, distance) ^ x0
        x0 = wrap(x0 + keys[(block + 1) % 3])
        x1 = wrap(x1 + keys[(block + 2) % 3] + (block + 1))
    return x0, x1
