"""Keep machine code on disk, and never load a damaged file."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import nanproof._core

_SEAL_BYTES = hashlib.sha256().digest_size


@functools.cache
def source_digest() -> bytes:
    """Of all the code that has a say in how a kernel is compiled."""
    folders = Path(__file__).parent.parent, Path(nanproof._core.__file__).parent
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


@functools.cache
def _folder() -> Path | None:
    """The first of Numba's places for a cache that can be written to."""
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    # `Path.home` raises for a user who has none.
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    places = [Path(chosen, "nanproof")] if chosen else []
    for folder in [*places, Path(__file__).with_name("__pycache__"), Path(users, "nanproof")]:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return folder
    return None


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives. A checksum finds a file that is damaged, or still being written."""
    folder = _folder()
    if folder is None:
        return make()
    file = folder / f"{name}.code"
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if stored == _sealed(name, stored[_SEAL_BYTES:]):
            return stored[_SEAL_BYTES:]
    code = make()
    with contextlib.suppress(OSError):
        file.write_bytes(_sealed(name, code))
    return code


def _sealed(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest() + code
