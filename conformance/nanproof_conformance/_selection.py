"""What to run: the user's choices, with the defaults filled in."""

import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from ._calls import QUANTITIES
from ._catalogue import FAMILIES, problems
from ._dtypes import FLOAT32, FLOAT_TYPES
from ._matrix import DEVICES, FRAMEWORKS, framework_named
from ._modes import NATIVE, Framework, Mode
from ._problems import Problem
from ._records import RECORDS

#: The names that each option takes.
CHOICES: dict[str, list[str]] = {
    "backend": list(FRAMEWORKS),
    "mode": list({mode.name: None for each in FRAMEWORKS.values() for mode in each.modes}),
    "device": list(DEVICES),
    "dtype": list(FLOAT_TYPES),
    "function": list(RECORDS),
    "inputs": list(FAMILIES),
}

_QUICK_FAMILIES = ("cases", "rows", "split")
_QUICK_QUANTITIES = ("value", "reverse")
_QUICK_ROWS, _FULL_ROWS = 48, 128


@dataclass(frozen=True)
class Selection:
    """An empty tuple stands for the default, which with `full` is everything."""

    backend: tuple[str, ...] = ()
    mode: tuple[str, ...] = ()
    device: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    function: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    seed: int = 0
    full: bool = False
    native: bool = False

    @property
    def frameworks(self) -> list[Framework]:
        """The suite's own, whether selected or not, and the other libraries that were named."""
        return list(filter(None, map(framework_named, dict.fromkeys([*FRAMEWORKS, *self.backend]))))

    @property
    def dtypes(self) -> list[str]:
        return _among(FLOAT_TYPES, self.dtype or (FLOAT_TYPES if self.full else [FLOAT32.name]))

    @property
    def functions(self) -> list[str]:
        return _among(RECORDS, self.function or RECORDS)

    @property
    def families(self) -> list[str]:
        return _among(FAMILIES, self.inputs or (FAMILIES if self.full else _QUICK_FAMILIES))

    @property
    def quantities(self) -> tuple[str, ...]:
        return QUANTITIES if self.full else _QUICK_QUANTITIES

    def modes(self, framework: Framework) -> list[Mode]:
        if self.backend and framework.name not in self.backend:
            return []
        if self.mode or self.full:
            modes = [mode for mode in framework.modes if not self.mode or mode.name in self.mode]
        else:
            modes = [mode for mode in framework.modes if mode.by_default]
            modes = modes or list(framework.modes if self.backend else ())
        return [*modes, NATIVE] if self.native and modes and framework.has_natives else modes

    def wants_device(self, device: str) -> bool:
        return not self.device or bool({device, device.partition(":")[0]} & set(self.device))

    def problems(self) -> list[Problem]:
        rows = _FULL_ROWS if self.full else _QUICK_ROWS
        return [
            problem
            for function in self.functions
            for dtype in self.dtypes
            for problem in problems(
                RECORDS[function], FLOAT_TYPES[dtype], self.families, self.seed, rows
            )
        ]

    def share_of(self, mode: Mode, problems: list[Problem]) -> list[Problem]:
        """Pick a mode's problems. Inputs and dtypes that were asked for by name always run."""

        def belongs(problem: Problem) -> bool:
            family, in_float32 = problem.family, problem.samples.dtype == FLOAT32
            if mode.watches_constants and len(problem.samples.tangents) < 2:
                return False
            if self.inputs and (self.dtype or in_float32):
                return mode.can_run(family)
            return family in (mode.in_float32 if self.dtype or in_float32 else mode.in_other_dtypes)

        return [problem for problem in problems if belongs(problem)]

    def narrowed_to(self, problem: Problem) -> "Selection":
        return replace(
            self,
            dtype=(problem.samples.dtype.name,),
            function=(problem.record.name,),
            inputs=(problem.family,),
            native=False,
        )

    @property
    def command(self) -> str:
        words = ["nanproof", "conformance"]
        words += [f"--{flag}" for flag in ("full", "native") if getattr(self, flag)]
        for option in CHOICES:
            if names := getattr(self, option):
                words += [f"--{option}", ",".join(names)]
        return shlex.join([*words, "--seed", str(self.seed)])


def _among(ordered: Iterable[str], chosen: Collection[str]) -> list[str]:
    return [name for name in ordered if name in chosen]
