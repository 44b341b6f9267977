"""Devices and streams for the Triton kernels, and giving up those that fail."""

import functools
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from nanproof._core.routes import Refusal, give_up, setting
from nanproof._core.typing import ArrayLike
from nanproof._kernels.cpu.sampling_plan import Sampling
from nanproof._kernels.cuda import sampling_plan, tiling
from nanproof._kernels.plan import Plan
from nanproof._kernels.request import Request
from nanproof._kernels.schedule import StretchRule

if TYPE_CHECKING:
    from nanproof._kernels.cuda.launch import Launch

ROUTE = "triton"
# The multiprocessors that an emulator is taken to have.
_EMULATED_PROCESSORS = 16

#: The latest reason for which a kernel was given up.
failure: Refusal | None = None


def fail(cause: object) -> Refusal:
    global failure
    failure = give_up("a Triton kernel failed", cause)
    return failure


def serves(device: Any) -> bool:
    """Whether tensors on this device go to Triton."""
    is_interpreted = setting() == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if is_interpreted or setting() == "emulated":
        return bool(device.type == "cpu")
    return device.type == "cuda" and setting() != "portable" and find_spec("triton") is not None


def stretch_rule(device: Any) -> StretchRule:
    processors = _EMULATED_PROCESSORS
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
    return functools.partial(tiling.stretch, processors)


def adapt(plan: Plan, rule: StretchRule) -> Plan | Refusal:
    """A plan as a card runs it, or why it cannot."""
    first = plan.requests[0]
    if isinstance(first, Sampling):
        return sampling_plan.on_a_card(plan, rule)
    if not isinstance(first, Request):
        return Refusal("no Triton kernel sorts or scans")
    return plan if first.working == "float32" else Refusal("the Triton kernels compute in float32")


def prepare(plan: Plan, device: Any, like: "Launcher | None") -> "Launcher | Refusal":
    try:
        launcher = Launcher(plan, device, like)
    except Exception as error:  # a broken install fails in many ways
        return fail(error)
    return (
        launcher
        if all(each.blocks < 2**31 for each in launcher.launches)
        else Refusal("too many rows")
    )


class Launcher:
    """Runs a plan on its buffers. It returns a refusal if it could not."""

    def __init__(self, plan: Plan, device: Any, like: "Launcher | None") -> None:
        self._plan, self._device = plan, device
        self._failure: Refusal | None = None
        self.follow(like)

    def follow(self, like: "Launcher | None") -> None:
        """Take the code of another launcher of the same programs, as far as it serves."""
        from nanproof._kernels.cuda.launch import launch_of

        requests = self._plan.requests
        twins = like.launches if like and len(like.launches) == len(requests) else None
        self.launches: list[Launch] = [
            launch_of(request, self._plan, twins[i] if twins else None)
            for i, request in enumerate(requests)
        ]
        # Code that has not been checked on this device is not trusted.
        self.identity = self._device, *(launch.kernel for launch in self.launches)

    def __call__(self, buffers: list[ArrayLike]) -> Refusal | None:
        if self._failure:
            return self._failure
        index = self._device.index
        if index is not None and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self(buffers)
        try:
            for launch in self.launches:
                launch(buffers)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton compiles at the first launch, and has no one error
            self._failure = fail(error)
        return self._failure
