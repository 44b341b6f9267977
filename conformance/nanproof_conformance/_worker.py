"""The worker process: `python -m nanproof_conformance._worker BACKEND MODE DEVICE ROLE`.

It first sends the list of its backend's devices. Then it answers each pickled request on its
standard input with a pickled outcome. A request holds the arguments of its role's function.
"""

import gc
import os
import pickle
import sys
from collections.abc import Callable

from . import _backends
from ._attempt import attempt, attempt_saved, attempt_to_save
from ._calls import Outcome

_ROLES: dict[str, Callable[..., Outcome]] = {
    "run": attempt,
    "save": attempt_to_save,
    "load": attempt_saved,
}


def main(name: str, mode: str, device: str, role: str) -> None:
    if role == "load":
        sys.modules["nanproof"] = None  # type: ignore[assignment]  # importing it now raises
    gc.set_threshold(100_000)  # imports and tracing make many objects, and little garbage
    # Frameworks print, so the replies get a channel of their own.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    backend = _backends.load(name)(mode, device)
    reply: object = backend.devices()
    while True:
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply = _ROLES[role](backend, *request)


if __name__ == "__main__":
    main(*sys.argv[1:])
