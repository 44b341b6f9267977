"""The cost of each function's first call in a new process, with and without Numba's cache."""

import os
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
    rows = []
    for name in (name for name in SUBJECTS if match in f"torch: {name}"):
        with tempfile.TemporaryDirectory() as cache:
            rows.append((*_seconds(name, cache), sum(_seconds(name, cache)), f"`{name}`"))
    rows.sort(key=lambda row: -row[0] - row[1])
    rows = [*rows[:_SHOWN], (*rows[len(rows) // 2][:3], "the median function")]
    cells = [[row[3], *(f"{seconds:.1f}" for seconds in row[:3])] for row in rows]
    return table(["function", "first call, s", "its backward, s", "both, from the cache, s"], cells)
