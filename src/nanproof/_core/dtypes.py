"""Floating dtypes, by name, so that the rules about them need no framework."""

from collections.abc import Sequence

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

ITEM_SIZES = {"bool": 1} | {name: int(name[-2:].lstrip("t")) // 8 for name in (*FLOATS, *INTEGERS)}

LARGEST = {
    "float16": 65504.0,
    "bfloat16": (2 - 2.0**-7) * 2.0**127,
    "float32": (2 - 2.0**-23) * 2.0**127,
    "float64": (2 - 2.0**-52) * 2.0**1023,
}
EPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
SMALLEST_NORMAL = {"float32": 2.0**-126, "float64": 2.0**-1022}
# exp of anything lower rounds to 0.
LOWEST_EXPONENT = {"float32": -104.0, "float64": -745.2}
# The smallest float32 that rounds to infinity in each half.
HALF_OVERFLOW = {"float16": 65520.0, "bfloat16": (2 - 2.0**-8) * 2.0**127}


def promote(dtypes: Sequence[str]) -> str:
    """The narrowest float that holds all of `dtypes`."""
    first = dtypes[0]
    for dtype in dtypes:
        if dtype != first:
            return "float64" if "float64" in dtypes else "float32"
    return first


def working(dtype: str) -> str:
    """The dtype in which results of `dtype` are computed."""
    return "float32" if dtype in HALVES else dtype
