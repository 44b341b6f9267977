"""The fields of a job: the array of int64 that is a compiled kernel's one argument.

Rows are indexed by a *line* axis, which tiles run along, and up to `OUTER_AXES` more.
"""

OUTER_AXES = 4

NEXT_CLAIM = 0  # advanced by each thread as it claims work
# For the driver: the job's own size, the kernel's address, and the threads that are worth waking
# in a pool, or else starting.
SIZE, KERNEL, OPERANDS, THREADS_TO_WAKE, THREADS_TO_START = range(1, 6)
TILES, CHUNK, REGIONS, LENGTH, STRETCH, STRETCHES = range(6, 12)
LINE_ROWS, LINE_TILES, TILE_ROWS, OUTER_SIZES = range(12, 16)
HEADER = OUTER_SIZES + OUTER_AXES

# Then, for each operand, in bytes. The driver adds the address of its buffer to `ADDRESS`.
BUFFER, ADDRESS, ENTRY_STRIDE, ROW_STRIDE, OUTER_STRIDES = range(5)
OPERAND = OUTER_STRIDES + OUTER_AXES

# The buffer of a number that is passed by value: the list of the buffers' addresses itself.
ARGUMENTS = -1

# The driver's *script* is the addresses of two functions, then the jobs, then a job of size 0.
START_THREAD, JOIN_THREAD, FIRST_JOB = range(3)


def operand_field(operand: int, offset: int) -> int:
    return HEADER + operand * OPERAND + offset
