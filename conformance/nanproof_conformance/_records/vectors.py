"""The records of the vector functions and the statistics."""

from functools import partial

from .. import _inputs as inputs
from .._oracle import statistics, vectors
from .record import MASKED, PLAIN, Record, Variant

_VECTOR, _SERIES = {"x": inputs.VECTOR}, {"x": inputs.SERIES}
_VECTORS = {"a": inputs.PAIRED_VECTOR, "b": inputs.PAIRED_VECTOR}
_EITHER = (PLAIN, MASKED)
_CORRECTED = (PLAIN, Variant("where, correction 1", {"correction": 1}, (inputs.mask,)))
_WITH_EPS = Variant("where, eps", {"eps": 2.0**-16}, (inputs.mask,))
_WEIGHTED = Variant(
    "where, weights", {}, (inputs.weights, inputs.mask), ("weights",), reshaped=True
)
_SPREADS = (
    *_CORRECTED,
    _WEIGHTED,
    Variant("weights, correction 1", {"correction": 1}, (inputs.weights,), ("weights",)),
)
_statistic = partial(Record, form="total", operands=_SERIES, keepdims=True)


RECORDS = (
    Record("norm", vectors.norm, "total", _VECTOR, _EITHER, keepdims=True),
    Record("normalize", vectors.normalize, "row", _VECTOR, _EITHER),
    Record("cosine_similarity", vectors.cosine_similarity, "total", _VECTORS, _EITHER),
    Record("angle", vectors.angle, "total", _VECTORS, _EITHER),
    _statistic("sum", statistics.total, variants=_EITHER),
    _statistic("mean", statistics.mean, variants=(*_EITHER, _WEIGHTED)),
    _statistic("var", statistics.var, variants=_SPREADS, never_negative=True),
    _statistic("std", statistics.std, variants=_SPREADS),
    Record("standardize", statistics.standardize, "row", _SERIES, (*_CORRECTED, _WITH_EPS)),
    Record("rms_normalize", statistics.rms_normalize, "row", _VECTOR, (PLAIN, _WITH_EPS)),
)
