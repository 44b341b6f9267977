"""The worker process: `python -m nanproof_conformance._worker BACKEND MODE DEVICE`.

It first sends the list of its backend's devices. Then it answers each pickled call on its
standard input with a pickled outcome.
"""

import gc
import os
import pickle
import sys

from . import _backends
from ._attempt import attempt


def main(name: str, mode: str, device: str) -> None:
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
            call = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply = attempt(backend, call)


if __name__ == "__main__":
    main(*sys.argv[1:])
