"""The records of the functions of prefixes and of segments."""

from functools import partial

from .. import _inputs as inputs
from .._oracle import subsets
from .record import PLAIN, Record, Variant

# As many segments as entries, so that a result for each is laid out as a row is.
_SEGMENTS = (
    Variant(options={"segment_ids": [3, 0, 3, 3, 0], "num_segments": 5}),
    Variant("where, padding", {"segment_ids": [4, -1, 4, 4, 1], "num_segments": 5}, (inputs.mask,)),
    Variant(
        "a bad id, unchecked and often excluded",
        {"segment_ids": [0, 5, 0, 2, 2], "num_segments": 5},
        (inputs.mask,),
        checks="off",
    ),
)
_SPARSE = Variant("sparse ids", {"segment_ids": [10**9, 7, -1, 10**9, 7], "num_segments": 2**30})
_ordered = partial(Record, form="row", operands={"x": inputs.LOGITS}, many_axes=False, ordered=True)
_by_segment = partial(_ordered, variants=_SEGMENTS, positional=("x", "segment_ids"))


RECORDS = (
    _ordered(
        "logcumsumexp",
        subsets.logcumsumexp,
        variants=(PLAIN, Variant("where, reverse", {"reverse": True}, (inputs.mask,))),
    ),
    _by_segment("segment_softmax", subsets.segment_softmax, variants=(*_SEGMENTS, _SPARSE)),
    _by_segment("segment_log_softmax", subsets.segment_log_softmax),
    _by_segment("segment_logsumexp", subsets.segment_logsumexp),
)
