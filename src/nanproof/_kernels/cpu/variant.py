"""What a program's kernel fixes when it is compiled."""

from typing import Literal, NamedTuple, TypeAlias

# How the lanes of a vector lie in memory: side by side, all at one place, or apart.
Spacing: TypeAlias = Literal["adjacent", "same", "apart"]


class Variant(NamedTuple):
    """Operands are the inputs, then the outputs."""

    working: str
    across: bool
    dtypes: tuple[str, ...]
    spacings: tuple[Spacing, ...]
    # The bits of the rows' length that may be set, and those that are. Knowing them removes the
    # loops from short rows.
    length_bits: tuple[int, int]
