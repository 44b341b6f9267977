"""The fields of a job: the array of int64 that is a compiled kernel's one argument.

Rows are indexed by a *line* axis, which tiles run along, and up to `OUTER_AXES` more.
"""

OUTER_AXES = 4

NEXT_CLAIM = 0  # advanced by each thread as it claims work
TILES, CHUNK, REGIONS, LENGTH, LINE_ROWS, LINE_TILES, TILE_ROWS, OUTER_SIZES = range(1, 9)
HEADER = OUTER_SIZES + OUTER_AXES

# Then, for each operand, in bytes:
ADDRESS, ENTRY_STRIDE, ROW_STRIDE, OUTER_STRIDES = range(4)
OPERAND = OUTER_STRIDES + OUTER_AXES


def operand_field(operand: int, offset: int) -> int:
    return HEADER + operand * OPERAND + offset
