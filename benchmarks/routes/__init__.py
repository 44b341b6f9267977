"""For each framework, the calls of ours and the calls that they replace."""

from collections.abc import Callable
from typing import Any, NamedTuple

Call = Callable[[], Any]


class Contest(NamedTuple):
    route: str
    function: str
    peer_name: str
    ours: Call
    peer: Call
    #: The framework's own copy of the logits.
    copy: Call
    #: The least speed-up that we aim for, over the main inputs.
    target: float | None = None
