"""One record for each numeric function. They drive the suite and the table in the docs."""

from . import (
    attention,
    distributions,
    elementwise,
    losses,
    matrices,
    output_layer,
    sampling,
    subsets,
    vectors,
)
from .record import Record, Variant

__all__ = ["LIMITS", "RECORDS", "TOOLS", "Record", "Variant"]

#: Public names that compute no numbers, and so have no record.
TOOLS = frozenset(
    {"array_namespace", "checks", "check_finite", "explain", "record_routes", "shape", "watch"}
)

#: The largest error allowed in each quantity, in units of `eps` times the entry's scale.
LIMITS = {"value": 8.0, "reverse": 64.0, "forward": 64.0, "second": 64.0}

_TOPICS = (
    elementwise,
    distributions,
    subsets,
    losses,
    output_layer,
    attention,
    vectors,
    matrices,
    sampling,
)
RECORDS = {record.name: record for topic in _TOPICS for record in topic.RECORDS}
