"""The backends, modes and devices that the suite knows."""

from dataclasses import dataclass

from . import _backends
from ._modes import KERNELS, Device, Framework, Mode, array_library

FRAMEWORKS = {framework.name: framework for framework in _backends.declared()}

#: Other names for a backend.
BACKEND_ALIASES = {"tf": "tensorflow"}

DEVICES = {kind: Device(kind) for kind in ("cpu", "cuda", "mps", "tpu")} | {
    device.kind: device for framework in FRAMEWORKS.values() for device in framework.emulates
}

# Neither JAX nor TensorFlow may claim a whole card, since several workers share it.
_SHARED_CARD = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def framework_named(name: str) -> Framework | None:
    """Return a backend of the suite, or else an installed library, taken for an array library."""
    if known := FRAMEWORKS.get(BACKEND_ALIASES.get(name, name).replace("_", "-")):
        return known
    library = array_library(name)
    return library if library.module.isidentifier() and library.is_installed else None


@dataclass(frozen=True)
class Target:
    """A column of the matrix: one backend, in one mode, on one device."""

    framework: Framework
    mode: Mode
    device: str = "cpu"

    @property
    def name(self) -> str:
        return f"{self.framework.name}/{self.mode.name}/{self.device}"

    @property
    def _kind(self) -> Device:
        return DEVICES[self.device.partition(":")[0]]

    @property
    def place(self) -> str:
        """The device that the arrays are put on."""
        return "cpu" if self._kind.emulated_by else self.device

    @property
    def exists(self) -> bool:
        if self._kind.emulated_by:
            return self.mode.name == "eager"
        return self.device == "cpu" or not (self.mode.splits or self.mode.audits_the_device)

    def environment(self) -> dict[str, str]:
        # Kernels are on unless a mode turns them off, whatever the caller's shell says.
        return {**_SHARED_CARD, KERNELS: "on", **self._kind.environment, **self.mode.environment}
