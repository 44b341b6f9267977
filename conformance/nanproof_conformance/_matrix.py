"""The backends, modes and devices that the suite knows, and how much of it each one runs."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

from ._calls import QUANTITIES

_ROWS = ("cases", "rows", "options")
_UNSPLIT = (*_ROWS, "axes", "long", "large")
_FIRST_ORDER = ("value", "reverse")
_KERNELS = "NANPROOF_KERNELS"


@dataclass(frozen=True)
class Mode:
    """A way to run a function. Each mode has a worker process of its own."""

    name: str
    #: The families of inputs that it runs in float32, and those that it runs in every dtype.
    #: A compiler pays for each shape and dtype, so the compiled modes run fewer.
    families: tuple[str, ...] = _ROWS
    in_every_dtype: tuple[str, ...] = ("rows",)
    quantities: tuple[str, ...] = QUANTITIES
    by_default: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    #: How many processes take part.
    ranks: int = 1
    cpu_only: bool = False


@dataclass(frozen=True)
class Framework:
    """A backend. `_backends` has a module of the same name."""

    name: str
    module: str
    modes: tuple[Mode, ...]
    has_accelerators: bool = True
    #: Whether it has functions of its own to compare with.
    has_natives: bool = True

    @property
    def is_installed(self) -> bool:
        return find_spec(self.module) is not None


@dataclass(frozen=True)
class Device:
    """A kind of device. A backend lists those it has, as `kind` or `kind:index`."""

    kind: str
    #: Variables for its workers, over those of the caller and under those of the mode.
    environment: Mapping[str, str] = field(default_factory=dict)


def _eager(
    families: tuple[str, ...] = _UNSPLIT, quantities: tuple[str, ...] = QUANTITIES
) -> tuple[Mode, Mode]:
    return (
        Mode("eager", families, families, quantities, by_default=True),
        Mode("kernels-off", families, families, quantities, True, {_KERNELS: "off"}),
    )


def _split(name: str, environment: Mapping[str, str], ranks: int = 1) -> Mode:
    return Mode(name, ("split",), ("split",), _FIRST_ORDER, False, environment, ranks, True)


#: The framework's own functions, for comparison.
NATIVE = Mode("native", _ROWS, (), _FIRST_ORDER)

_TWO_HOSTS = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_SHAPED = (*_ROWS, "axes", "long")

FRAMEWORKS = {
    framework.name: framework
    for framework in (
        Framework("numpy", "numpy", _eager(quantities=("value",)), has_accelerators=False),
        Framework(
            "torch",
            "torch",
            (
                *_eager(),
                # torch.compile has no second backward pass.
                Mode("compile", quantities=_FIRST_ORDER),
                Mode("export"),
                Mode("vmap", in_every_dtype=_ROWS),
                _split("dtensor", _LOOPBACK, ranks=2),
            ),
        ),
        Framework(
            "jax",
            "jax",
            (
                Mode("eager", by_default=True),
                Mode("kernels-off", ("cases",), (), environment={_KERNELS: "off"}),
                Mode("jit", _UNSPLIT),
                Mode("vmap"),
                _split("sharded", _TWO_HOSTS),
                _split("explicit-mesh", _TWO_HOSTS),
            ),
        ),
        Framework(
            "tensorflow",
            "tensorflow",
            (
                *_eager(),
                Mode("function", _SHAPED),
                Mode("xla"),
                Mode("session"),
                _split("distribute", {}),
            ),
        ),
        Framework(
            "array-api-strict",
            "array_api_strict",
            _eager(_SHAPED, ("value",))[:1],
            has_accelerators=False,
            has_natives=False,
        ),
        Framework(
            "dask",
            "dask",
            (Mode("lazy", (*_ROWS, "split"), ("split",), ("value",)),),
            has_accelerators=False,
            has_natives=False,
        ),
    )
}

# Neither JAX nor TensorFlow may claim a whole card, since several workers share it.
_SHARED_CARD = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}

DEVICES = {
    device.kind: device for device in (Device("cpu"), Device("cuda"), Device("mps"), Device("tpu"))
}


@dataclass(frozen=True)
class Target:
    """A column of the matrix: one backend, in one mode, on one device."""

    framework: Framework
    mode: Mode
    device: str = "cpu"

    @property
    def name(self) -> str:
        return f"{self.framework.name}/{self.mode.name}/{self.device}"

    def environment(self) -> dict[str, str]:
        # Kernels are on unless a mode turns them off, whatever the caller's shell says.
        kernels = "triton" if os.environ.get(_KERNELS) == "triton" else "on"
        device = DEVICES[self.device.partition(":")[0]]
        return {**_SHARED_CARD, _KERNELS: kernels, **device.environment, **self.mode.environment}
