"""The backends, modes and devices that the suite knows, and how much of it each one runs."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec

from ._calls import QUANTITIES

_ROWS = ("cases", "rows")
_OPTIONS = (*_ROWS, "options")
_UNSPLIT = (*_OPTIONS, "axes", "long", "large", "mixed")
_ROWS_AND_MIXED = ("rows", "mixed")
_VALUES = ("value",)
_FIRST_ORDER = ("value", "reverse")
_KERNELS = "NANPROOF_KERNELS"


@dataclass(frozen=True)
class Mode:
    """A way to run a function. Each mode has a worker process of its own."""

    name: str
    #: The families of inputs that `--full` gives it in float32, and in the other dtypes.
    #: A compiler pays for each shape and dtype, so the compiled modes get fewer.
    in_float32: tuple[str, ...] = _ROWS
    in_other_dtypes: tuple[str, ...] = ()
    quantities: tuple[str, ...] = QUANTITIES
    by_default: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    #: How many processes take part.
    ranks: int = 1
    #: Whether it splits arrays between two CPU devices, and so runs those inputs alone.
    splits: bool = False
    #: Whether one process saves each function, and another loads and runs it.
    reloads: bool = False
    #: Whether every array but the first is a constant. It then runs only the calls that
    #: differentiate by one of those.
    watches_constants: bool = False
    #: Whether each call is made again on a device that holds no data, where it must not upload
    #: constants, wait, or use a wider dtype than it needs.
    audits_the_device: bool = False
    #: Whether each call is made with wrong sizes too, which a graph must refuse if eager code does.
    probes_shapes: bool = False

    @property
    def takes_any_function(self) -> bool:
        """Say whether it can run a user's function, in the user's process."""
        special = self.splits or self.reloads or self.watches_constants or self.audits_the_device
        return not (self.environment or special or self.probes_shapes)

    def can_run(self, family: str) -> bool:
        return "split" in self.in_float32 if family == "split" else not self.splits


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
    #: The backend that can emulate it with CPU arrays. It then runs eagerly, and only by name.
    emulated_by: str = ""


def _eager(
    in_other_dtypes: tuple[str, ...] = _UNSPLIT, quantities: tuple[str, ...] = QUANTITIES
) -> tuple[Mode, Mode]:
    eager = Mode("eager", _UNSPLIT, in_other_dtypes, quantities, by_default=True)
    return eager, replace(eager, name="kernels-off", environment={_KERNELS: "off"})


def _split(name: str, environment: Mapping[str, str], ranks: int = 1) -> Mode:
    return Mode(name, ("split",), (), _FIRST_ORDER, False, environment, ranks, splits=True)


#: The framework's own functions, for comparison.
NATIVE = Mode("native", _OPTIONS, (), _FIRST_ORDER)

_TWO_HOSTS = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

_TORCH_MODES = (
    *_eager(),
    Mode(
        "portable",
        _UNSPLIT,
        ("rows", "options", "mixed"),
        _FIRST_ORDER,
        environment={_KERNELS: "portable"},
    ),
    Mode("no-data", (*_OPTIONS, "axes", "mixed"), quantities=_FIRST_ORDER, audits_the_device=True),
    Mode("compile", quantities=_FIRST_ORDER),  # it has no second backward pass
    Mode("export"),
    Mode("reloaded", ("rows",), quantities=_FIRST_ORDER, reloads=True),
    Mode("vmap", _OPTIONS, ("rows",)),
    _split("dtensor", _LOOPBACK, ranks=2),
)
_JAX_MODES = (
    Mode("eager", _UNSPLIT, _ROWS_AND_MIXED, by_default=True),
    # This is the formula jitted, so its higher derivatives are left to the next mode.
    Mode("kernels-off", quantities=_FIRST_ORDER, environment={_KERNELS: "off"}),
    Mode("jit", (*_OPTIONS, "long", "large"), ("rows",), by_default=True),
    Mode("vmap", quantities=_FIRST_ORDER),
    # Only a large array reaches a kernel in a traced function.
    Mode("reloaded", ("large",), quantities=_FIRST_ORDER, reloads=True),
    _split("sharded", _TWO_HOSTS),
    _split("explicit-mesh", _TWO_HOSTS),
)
_TENSORFLOW_MODES = (
    *_eager(_ROWS_AND_MIXED),
    Mode("function", (*_OPTIONS, "mixed"), quantities=_FIRST_ORDER, by_default=True),
    Mode("late-sizes", ("rows", "options"), quantities=_VALUES, probes_shapes=True),
    Mode("constants", ("rows", "options"), quantities=_FIRST_ORDER, watches_constants=True),
    Mode("closure", ("rows", "options"), quantities=_FIRST_ORDER, watches_constants=True),
    Mode("reloaded", ("rows",), quantities=(*_FIRST_ORDER, "second"), reloads=True),
    Mode("reloaded-plain", ("rows",), quantities=_FIRST_ORDER, reloads=True),
    Mode("xla"),
    Mode("session", quantities=_FIRST_ORDER),
    _split("distribute", {}),
)
_DASK_MODES = (
    Mode("lazy", (*_ROWS, "split"), (), _VALUES),
    Mode("xarray", ("rows",), ("rows",), _VALUES),
)
_host_library = partial(Framework, has_accelerators=False, has_natives=False)

FRAMEWORKS = {
    framework.name: framework
    for framework in (
        _host_library("numpy", "numpy", _eager(quantities=_VALUES), has_natives=True),
        Framework("torch", "torch", _TORCH_MODES),
        Framework("jax", "jax", _JAX_MODES),
        Framework("tensorflow", "tensorflow", _TENSORFLOW_MODES),
        _host_library("array-api-strict", "array_api_strict", _eager(_OPTIONS, _VALUES)[:1]),
        _host_library("dask", "dask", _DASK_MODES),
    )
}

#: Other names for a backend.
BACKEND_ALIASES = {"tf": "tensorflow"}

# Neither JAX nor TensorFlow may claim a whole card, since several workers share it.
_SHARED_CARD = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}

_INTERPRETER = Device("triton-interpreter", {"TRITON_INTERPRET": "1", _KERNELS: "triton"}, "torch")

DEVICES = {
    device.kind: device
    for device in (Device("cpu"), Device("cuda"), Device("mps"), Device("tpu"), _INTERPRETER)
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
        return {**_SHARED_CARD, _KERNELS: "on", **self._kind.environment, **self.mode.environment}
