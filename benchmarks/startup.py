"""The cost of the first call in a new process, against that of importing Numba."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.report import table

_TIMED = "import time, numpy as np; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
_FIRST_CALLS = {
    "`log_softmax`": "log_softmax(x)",
    "`sample`": "sample(x, seed=0)",
    "`sample`, `top_p`": "sample(x, seed=0, top_p=0.9)",
}


def _seconds(code: str, cache: str) -> float:
    command = [sys.executable, "-c", _TIMED.format(code)]
    return float(subprocess.check_output(command, env={**os.environ, "NUMBA_CACHE_DIR": cache}))


def measure() -> str:
    rows = []
    for name, call in _FIRST_CALLS.items():
        code = f"import nanproof; x = np.ones((8, 16), 'float32'); nanproof.{call}"
        with tempfile.TemporaryDirectory() as cache:
            cold = _seconds(code, cache)
            turns = [(_seconds(code, cache), _seconds("import numba", cache)) for _ in range(5)]
        warm, numba = map(statistics.median, zip(*turns, strict=True))
        rows.append([name, *(f"{t:.2f}" for t in (cold, warm, numba)), f"{warm / numba:.1f}"])
    return table(["first call", "cold, s", "warm, s", "`import numba`, s", "warm / that"], rows)
