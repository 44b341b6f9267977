"""Time calls side by side, and find their peak memory."""

import ctypes
import gc
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.frameworks import Timed

Clock = Callable[[Timed, int], float]

_TURN_SECONDS = 0.01
_FEWEST_TURNS = 5


def keep_freed_memory() -> None:
    """Have glibc reuse arrays under 32 MiB, as it does on a good day.

    Otherwise whether a call gets fresh pages is chance, and changes its time up to tenfold.
    """
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if hasattr(library, "mallopt"):
        trim_threshold, mmap_threshold, arenas = -1, -3, -8
        for option, value in [(trim_threshold, 2**30), (mmap_threshold, 2**25), (arenas, 1)]:
            library.mallopt(option, value)


def wall_clock(call: Timed, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def cuda_clock(call: Timed, repeats: int) -> float:
    """Until the device has finished. JAX's calls wait for their results themselves."""
    import torch

    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def cuda_peak_bytes(call: Timed) -> float:
    """How far a call raises the memory that torch holds on the device."""
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _result = call()
    return torch.cuda.max_memory_allocated() - before


def interleaved(calls: Sequence[Timed], clock: Clock, seconds: float) -> list[float]:
    """Median seconds of each call. They take turns, so that a change in load falls on all."""
    for call in calls:
        call()
    repeats = [math.ceil(_TURN_SECONDS / clock(call, 1)) for call in calls]
    turns: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(turns) < _FEWEST_TURNS or time.perf_counter() < deadline:
        turns.append([clock(call, count) for call, count in zip(calls, repeats, strict=True)])
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def peak_bytes(call: Timed) -> float:
    """How far a call raises resident memory, its result included. NaN without Linux and glibc."""
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if not hasattr(library, "malloc_trim"):
        return math.nan
    gc.collect()
    library.malloc_trim(0)  # or the call would reuse freed memory unseen
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        return math.nan
    before = _status("VmRSS")
    _result = call()
    return _status("VmHWM") - before


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
