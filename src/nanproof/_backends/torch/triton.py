"""Devices and streams for the Triton kernels, and giving them up if they fail."""

import functools
import os
from importlib.util import find_spec
from typing import Any

import torch

from nanproof._core.routes import give_up, setting
from nanproof._core.typing import ArrayLike
from nanproof._kernels.cuda import tiling
from nanproof._kernels.plan import Plan
from nanproof._kernels.request import Request
from nanproof._kernels.schedule import StretchRule

ROUTE = "triton"
# The multiprocessors that the interpreter is taken to have.
_EMULATED_PROCESSORS = 16

failure = ""


def fail(cause: object) -> str:
    global failure
    failure = failure or give_up("the Triton kernels failed", cause)
    return failure


def serves(device: Any) -> bool:
    """Whether tensors on this device go to Triton."""
    if setting() == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        return bool(device.type == "cpu")
    return device.type == "cuda" and setting() != "portable" and find_spec("triton") is not None


def stretch_rule(device: Any) -> StretchRule:
    processors = _EMULATED_PROCESSORS
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
    return functools.partial(tiling.stretch, processors)


def prepare(plan: Plan, device: Any, like: "Launcher | None") -> "Launcher | str":
    if not all(isinstance(request, Request) for request in plan.requests):
        return "no Triton kernel sorts, scans or draws"
    if plan.requests[0].working != "float32":
        return "the Triton kernels compute in float32"
    try:
        launcher = Launcher(plan, device, like)
    except Exception as error:  # a broken install fails in many ways
        return fail(error)
    return (
        launcher if all(launch.tiles < 2**31 for launch in launcher.launches) else "too many rows"
    )


class Launcher:
    """Runs a plan on its buffers. It returns why it could not, or ""."""

    def __init__(self, plan: Plan, device: Any, like: "Launcher | None") -> None:
        from nanproof._kernels.cuda.launch import Launch

        twins = like.launches if like and len(like.launches) == len(plan.requests) else None
        self.launches: list[Launch] = [
            Launch(request, plan, twins[i] if twins else None)
            for i, request in enumerate(plan.requests)
        ]
        self._index = device.index
        # Code that has not been checked on this device is not trusted.
        self.identity = device, *(launch.kernel for launch in self.launches)

    def __call__(self, buffers: list[ArrayLike]) -> str:
        if failure:
            return failure
        if self._index is not None and self._index != torch.cuda.current_device():
            with torch.cuda.device(self._index):
                return self(buffers)
        try:
            for launch in self.launches:
                launch(buffers)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton compiles at the first launch, and has no one error
            return fail(error)
        return ""
