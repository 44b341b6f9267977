"""What a backend declares to the suite: its modes, and how much of the suite each one runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

from ._calls import QUANTITIES

ROWS = ("cases", "rows")
OPTIONS = (*ROWS, "options")
UNSPLIT = (*OPTIONS, "axes", "long", "large", "mixed")
ROWS_AND_MIXED = ("rows", "mixed")
VALUES = ("value",)
FIRST_ORDER = ("value", "reverse")
KERNELS = "NANPROOF_KERNELS"


@dataclass(frozen=True)
class Mode:
    """A way to run a function. Each mode has a worker process of its own."""

    name: str
    #: The families of inputs that `--full` gives it in float32, and in the other dtypes.
    #: A compiler pays for each shape and dtype, so the compiled modes get fewer.
    in_float32: tuple[str, ...] = ROWS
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
class Device:
    """A kind of device. A backend lists those it has, as `kind` or `kind:index`."""

    kind: str
    #: Variables for its workers, over those of the caller and under those of the mode.
    environment: Mapping[str, str] = field(default_factory=dict)
    #: The backend that can emulate it with CPU arrays. It then runs eagerly, and only by name.
    emulated_by: str = ""


@dataclass(frozen=True)
class Framework:
    """A backend. Each folder of `_backends` declares one, and imports no framework to do so."""

    name: str
    modes: tuple[Mode, ...]
    #: Its place among the columns of a report.
    column: int = 100
    #: The distributions whose versions a report gives.
    distributions: tuple[str, ...] = ()
    emulates: tuple[Device, ...] = ()
    has_accelerators: bool = False
    #: Whether it has functions of its own to compare with.
    has_natives: bool = False
    #: Whether a user's function runs on it without being asked to.
    for_users: bool = False

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def is_installed(self) -> bool:
        return find_spec(self.module) is not None


def eager_modes(
    in_other_dtypes: tuple[str, ...] = UNSPLIT, quantities: tuple[str, ...] = QUANTITIES
) -> tuple[Mode, Mode]:
    """Return the eager mode, with kernels and without."""
    eager = Mode("eager", UNSPLIT, in_other_dtypes, quantities, by_default=True)
    return eager, replace(eager, name="kernels-off", environment={KERNELS: "off"})


def split_mode(name: str, environment: Mapping[str, str], ranks: int = 1) -> Mode:
    return Mode(name, ("split",), (), FIRST_ORDER, False, environment, ranks, splits=True)


def array_library(name: str) -> Framework:
    """Declare a library that follows the array API standard, which has no derivatives."""
    return Framework(name, eager_modes(OPTIONS, VALUES)[:1], distributions=(name,))


#: The framework's own functions, for comparison.
NATIVE = Mode("native", OPTIONS, (), FIRST_ORDER)
