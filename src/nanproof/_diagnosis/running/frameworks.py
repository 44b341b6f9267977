"""Which frameworks a call uses, and each one's folder."""

import importlib
import sys
from types import ModuleType

from nanproof._diagnosis.reading.arrays import framework_of, unwrap
from nanproof._diagnosis.running.call import Call

_DIFFERENTIABLE = ("torch", "tensorflow", "jax")


def frameworks_of(call: Call) -> list[str]:
    """Return those whose arrays are in sight, or else all that have been imported."""
    given = {framework_of(unwrap(x)) for _, x in call.leaves()}
    if found := [name for name in _DIFFERENTIABLE if name in given]:
        return found
    held = {framework_of(unwrap(x)) for _, x in call.captured()}
    if found := [name for name in _DIFFERENTIABLE if name in held]:
        return [*found, "numpy"] if "numpy" in given else found
    return [*(name for name in _DIFFERENTIABLE if sys.modules.get(name)), "numpy"]


def load(framework: str, module: str) -> ModuleType:
    """Import a module of a framework's folder, if the private names that it needs are there."""
    folder = f"nanproof._diagnosis.{framework}"
    if framework != "numpy" and (missing := importlib.import_module(f"{folder}.internals").MISSING):
        raise RuntimeError(
            f"This release of {framework} has no {missing}, which nanproof needs to trace it. "
            f"Upgrade nanproof, or use an earlier {framework}."
        )
    return importlib.import_module(f"{folder}.{module}")
