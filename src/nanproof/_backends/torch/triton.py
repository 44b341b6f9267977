"""Launch the Triton kernels on torch tensors, and give them up if they fail."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from nanproof import _kernels
from nanproof._core.typing import Array

_failed = False


def serves(device: Any) -> bool:
    """Whether tensors on this device go to Triton."""
    if _kernels.setting() != "triton":
        return False
    return bool(device.type == ("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"))


@functools.cache
def kernels() -> Any:
    """The package of Triton kernels, or None if it cannot run."""
    try:
        return importlib.import_module("nanproof._kernels.cuda")
    except Exception as error:  # a broken install fails in many ways
        _give_up(f"triton failed to import: {error}")
        return None


def _give_up(reason: str) -> None:
    global _failed
    _failed = True
    warnings.warn(f"nanproof runs its slower formulas, because {reason}", stacklevel=2)


def launcher(launch: Callable[[list[Array]], None]) -> Callable[[list[Array]], bool]:
    """A function that runs a launch on its inputs and results, and says whether it could."""

    def run(tensors: list[Array]) -> bool:
        if _failed:
            return False
        lead = tensors[0]
        try:
            with torch.cuda.device(lead.device) if lead.is_cuda else contextlib.nullcontext():
                launch([tensor.detach() for tensor in tensors])
        except Exception as error:  # Triton compiles at the first launch, and has no one error
            _give_up(f"a Triton kernel failed: {error}")
        return not _failed

    return run
