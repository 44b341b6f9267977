"""What the sampling formula and its kernel must agree on."""

from typing import Any

# Children of a node in the tree of sums.
FAN_OUT = 16
# Counters that a draw owns. Each gives two words, and a level of the tree takes one.
WORD_PAIRS = 4
MAX_DRAWS = 2**31 // WORD_PAIRS - 1

# Invalid draws, by cause.
NO_CLASS, HAS_NAN, NEGATIVE, EXHAUSTED = -1, -2, -3, -4


def filters_in_range(top_k: Any, tail: Any, min_p: Any) -> Any:
    """True in the rows whose filters make sense, on arrays or graph nodes; None if none is set."""
    tests = [] if top_k is None else [top_k >= 0]
    tests += [(share >= 0.0) & (share <= 1.0) for share in (tail, min_p) if share is not None]
    sound = None
    for test in tests:
        sound = test if sound is None else sound & test
    return sound
