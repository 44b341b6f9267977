"""The mixes of dtypes that a call is checked with."""

from collections.abc import Iterator, Sequence

from ._dtypes import FLOAT_TYPES, FloatType

#: The arguments that have no say in the result's dtype.
_NOT_PROMOTING = ("temperature", "bias", "sample_weight", "weights", "pos_weight")

#: By the dtype that they promote to: the first operand's dtype, and that of the other operands.
_OPERANDS = {
    "float32": [("float32", "float16"), ("bfloat16", "float16")],
    "float64": [("float16", "float64"), ("float64", "bfloat16"), ("float32", "float64")],
}
#: By the dtype of the operands: that of the arguments that do not promote.
_OPTIONS = {"float16": "float64", "bfloat16": "float32", "float32": "float64", "float64": "float16"}


def mixes(floats: Sequence[str], dtype: FloatType) -> Iterator[dict[str, FloatType]]:
    """For each mix of these float arguments that promotes to `dtype`, name those that differ."""
    if options := [name for name in floats if name in _NOT_PROMOTING]:
        yield dict.fromkeys(options, FLOAT_TYPES[_OPTIONS[dtype.name]])
    elif len(floats) > 1:
        for first, others in _OPERANDS.get(dtype.name, ()):
            own = dict.fromkeys(floats, others) | {floats[0]: first}
            yield {name: FLOAT_TYPES[kind] for name, kind in own.items() if kind != dtype.name}
