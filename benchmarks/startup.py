"""The cost of each function's first call in a new process, with and without Numba's cache."""

import os
import re
import subprocess
import sys
import tempfile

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
