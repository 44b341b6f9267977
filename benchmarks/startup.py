"""The cost of each function's first call in a new process, with and without the cache."""

import os
import re
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks import measure as timing
from benchmarks.calls import SUBJECTS
from benchmarks.report import table

_SHOWN = 5
_FIRST_CALL = """
import sys, time, torch
from benchmarks import calls, inputs
subject, data = calls.SUBJECTS[sys.argv[1]], inputs.generate(inputs.SIZES["cpu"][0])
arrays = [torch.from_numpy(data.get(kind)) for kind in subject.operands]
leaves = [array.requires_grad_() for array in arrays[: subject.moving]]
torch.ones(1, requires_grad=True).backward(torch.ones(1))  # torch imports much at its first
start = time.perf_counter()
result = subject.ours(*arrays)
middle = time.perf_counter()
if leaves:
    result.backward(torch.ones_like(result))
print(middle - start, time.perf_counter() - middle)
"""
_SCRIPT = """
import numpy as np
import {} as library
x = np.linspace(0, 1, 640, dtype="f4").reshape(64, 10)
library.softmax(x, axis=-1), library.logsumexp(x, axis=-1), library.xlogy(x, x)
"""


def short_script() -> str:
    """A whole process that makes three calls, from a warm cache."""
    names = ["nanproof", "scipy.special"]
    commands = [[sys.executable, "-c", _SCRIPT.format(name)] for name in names]
    runs = [partial(subprocess.run, command, check=True) for command in commands]
    times = timing.interleaved(runs, timing.wall_clock, 5.0)
    return table(["library", "s"], [[a, f"{b:.2f}"] for a, b in zip(names, times, strict=True)])


def _seconds(name: str, cache: str) -> list[float]:
    command, environment = [sys.executable, "-c", _FIRST_CALL, name], {"NUMBA_CACHE_DIR": cache}
    return list(map(float, subprocess.check_output(command, env=os.environ | environment).split()))


def measure(match: str) -> str:
    """The slowest functions, and the median one."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            name: f"{folder}/{n}"
            for n, name in enumerate(SUBJECTS)
            if re.search(match, f"torch: {name}")
        }
        cold = {name: _seconds(name, cache) for name, cache in caches.items()}
        names = sorted(cold, key=lambda name: -sum(cold[name]))
        rows = [
            [f"`{name}`", *(f"{t:.1f}" for t in (*cold[name], sum(_seconds(name, caches[name]))))]
            for name in dict.fromkeys([*names[:_SHOWN], *names[len(names) // 2 :][:1]])
        ]
    return table(["function", "first call, s", "its backward, s", "both, from the cache, s"], rows)
