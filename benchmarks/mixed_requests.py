"""Time one draw for each of 32 requests with their own settings, beside shared settings.

python -m benchmarks.mixed_requests [--backend numpy torch jax tensorflow]
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import nanproof as nf
from benchmarks.measure import interleaved, keep_freed_memory, wall_clock
from benchmarks.near_ties import CONVERTERS
from benchmarks.report import table

REQUESTS, CLASSES = 32, 50257
SHARED = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.02, "seed": 1, "step": 2}
MIXED = {
    "temperature": [0.0, 0.7, 1.0, 1.3],
    "top_p": [0.8, 0.9, 0.95, 1.0],
    "min_p": [0.0, 0.05],
    "seed": range(1000),
    "step": range(1000),
}
# The shared `top_k`, and those that the requests choose from. It spares a row most of its work.
TOP_K = {"every request": (50, [10, 50, 100]), "half": (50, [0, 50]), "none": (0, [0])}


def draw(logits: Any, **settings: Any) -> Any:
    return np.asarray(nf.sample(logits, **settings))  # which waits for JAX


def measure(backend: str) -> list[list[str]]:
    module, function = CONVERTERS[backend]
    convert: Callable[[Any], Any] = getattr(import_module(module), function)
    rng, rows = np.random.default_rng(0), []
    logits = convert(3 * rng.standard_normal((REQUESTS, CLASSES), np.float32))
    for title, (shared, choices) in TOP_K.items():
        mixed = {
            name: rng.permutation(np.resize(values, REQUESTS))[:, None]
            for name, values in (MIXED | {"top_k": choices}).items()
        }
        arrays = {
            name: convert(x.astype("f4") if x.dtype == float else x) for name, x in mixed.items()
        }
        calls = [
            partial(draw, logits, **SHARED | {"top_k": shared}),
            partial(draw, logits, **arrays),
        ]
        same, own = interleaved(calls, wall_clock, 1.0)
        rows.append([backend, title, f"{1e3 * same:.2f}", f"{1e3 * own:.2f}", f"{own / same:.2f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", nargs="+", choices=CONVERTERS, default=list(CONVERTERS))
    keep_freed_memory()
    rows = [row for backend in parser.parse_args().backend for row in measure(backend)]
    print(table(["framework", "`top_k` in", "shared, ms", "mixed, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
