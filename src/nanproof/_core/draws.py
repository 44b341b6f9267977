"""What the sampling formula and its kernel must agree on."""

# Children of a node in the tree of sums.
FAN_OUT = 16
# Counters that a draw owns. Each gives two words, and a level of the tree takes one.
WORD_PAIRS = 4
MAX_DRAWS = 2**31 // WORD_PAIRS - 1

# Invalid draws, by cause.
NO_CLASS, HAS_NAN, NEGATIVE, EXHAUSTED = -1, -2, -3, -4
