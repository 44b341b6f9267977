"""The records of the vector functions and the statistics."""

from .. import _inputs as inputs
from .._oracle import vectors
from .record import PLAIN, Record, Variant

_VECTORS = {"a": inputs.PAIRED_VECTOR, "b": inputs.PAIRED_VECTOR}


RECORDS = (
    Record("norm", vectors.norm, "total", {"x": inputs.VECTOR}, keepdims=True),
    Record("normalize", vectors.normalize, "row", {"x": inputs.VECTOR}),
    Record(
        "std",
        vectors.std,
        "total",
        {"x": inputs.SERIES},
        (PLAIN, Variant("correction 1", {"correction": 1})),
        keepdims=True,
    ),
    Record("cosine_similarity", vectors.cosine_similarity, "total", _VECTORS),
    Record("angle", vectors.angle, "total", _VECTORS),
)
