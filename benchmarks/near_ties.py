"""Count the draws in which a framework's formula differs from the kernel, for the same seed."""

from collections.abc import Sequence
from importlib import import_module

import numpy as np

import nanproof as nf
from benchmarks.report import table
from nanproof._core import routes

CONVERTERS = {
    "numpy": ("numpy", "asarray"),
    "torch": ("torch", "from_numpy"),
    "jax": ("jax.numpy", "asarray"),
    "tensorflow": ("tensorflow", "constant"),
}
_ROWS, _DRAWS = 250, 4000


def measure(backends: Sequence[str]) -> str:
    rows = []
    for classes in (16, 1024, 20004):
        logits = 3 * np.random.default_rng(0).standard_normal((_ROWS, classes), np.float32)
        expected, counts = nf.sample(logits, seed=0, num_samples=_DRAWS), []
        for module, function in map(CONVERTERS.get, backends):
            array = getattr(import_module(module), function)(logits)
            with routes.suspended():
                draws = nf.sample(array, seed=0, num_samples=_DRAWS)
            counts.append(np.count_nonzero(np.asarray(draws) != expected))
        rows.append([str(cell) for cell in (classes, *counts)])
    return table(["classes", *backends], rows)
