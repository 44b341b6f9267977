"""Keep compiled code in Numba's cache on disk, and never load a damaged file from it."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

import nanproof._core


@functools.cache
def source_digest() -> bytes:
    """Numba notices a change only in the file that defines a function, and this covers the rest."""
    folders = Path(__file__).parent.parent, Path(nanproof._core.__file__).parent
    return _checksum([file for folder in folders for file in sorted(folder.rglob("*.py"))])


def _checksum(files: list[Path]) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def with_cache(compiler: Callable[..., Any], function: Callable[..., Any], key: str) -> Any:
    """Compile under a name of its own: processes that add to one cache index can corrupt it."""
    # Machines that share the folder each have their own entry, and so their own seal.
    machine = cpu_target.target_context.codegen().magic_tuple()
    digest = hashlib.sha256(source_digest() + f"{machine}{key}".encode()).hexdigest()[:24]
    function.__name__ = function.__qualname__ = f"{function.__name__}_{digest}"
    try:
        folder = Path(FunctionCache(function).cache_path)
        seal = folder / f"{digest}.sha256"
        is_sound = _is_sealed(seal)
        for file in [] if is_sound else _files(seal):
            file.unlink(missing_ok=True)
        compiled = compiler(cache=True)(function)
    except (RuntimeError, OSError):  # no folder can be written to
        return compiler(cache=False)(function)
    if not is_sound:
        with contextlib.suppress(OSError):
            seal.write_bytes(_checksum(_files(seal)))
    return compiled


def _files(seal: Path) -> list[Path]:
    return sorted(seal.parent.glob(f"*{seal.stem}*.nb[ic]"))


def _is_sealed(seal: Path) -> bool:
    """Numba would run machine code with a flipped bit, so each entry has a checksum beside it."""
    try:
        return seal.read_bytes() == _checksum(_files(seal))
    except FileNotFoundError:
        return False
