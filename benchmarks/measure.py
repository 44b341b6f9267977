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

from benchmarks.routes import Call

Clock = Callable[[Call, int], float]

_TURN_SECONDS = 0.01
_FEWEST_TURNS = 5


def wall_clock(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def cuda_events(call: Call, repeats: int) -> float:
    """Time on the device. JAX has a stream of its own, but its calls wait for their results."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats


def interleaved(calls: Sequence[Call], clock: Clock, seconds: float) -> list[float]:
    """Median seconds of each call. They take turns, so that a change in load falls on all."""
    for call in calls:
        call()
    repeats = [math.ceil(_TURN_SECONDS / clock(call, 1)) for call in calls]
    turns: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(turns) < _FEWEST_TURNS or time.perf_counter() < deadline:
        turns.append([clock(call, count) for call, count in zip(calls, repeats, strict=True)])
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def peak_bytes(call: Call) -> float:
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
