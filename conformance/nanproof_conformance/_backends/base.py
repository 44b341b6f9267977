"""What every backend does with a call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from .._calls import Call, Outcome
from .._dtypes import Array

Function: TypeAlias = Callable[..., Any]
Quantities: TypeAlias = dict[str, list[Any]]
#: Takes the arrays, the cotangent and the tangents.
Program: TypeAlias = Callable[[Sequence[Any], Any, Sequence[Any]], Quantities]


class NotRunError(Exception):
    """This backend, mode or device has no way to make the call."""


class BrokenPromiseError(Exception):
    """The call worked, but did something that the rules forbid."""


def varied(call: Call) -> list[int]:
    """Return the positions of the arrays to differentiate by."""
    return [list(call.arrays).index(name) for name in call.tangents]


def restrict(function: Function, arrays: Sequence[Any], positions: Sequence[int]) -> Function:
    """Return `function` of the arrays at `positions` alone, the others being held as they are."""

    def restricted(*chosen: Any) -> Any:
        replaced = dict(zip(positions, chosen, strict=True))
        return function(*(replaced.get(n, array) for n, array in enumerate(arrays)))

    return restricted


def split_axis(array: Any, call: Call) -> int | None:
    """Say which axis of an array is split. Labels have no class axis, and stay whole there."""
    return call.split if call.split is not None and call.split < len(array.shape) else None


def refuse_gather(call: Call, moved: Sequence[int]) -> None:
    """Fail if one of the arrays that were `moved` is as large as a device's share of the logits."""
    share = next(iter(call.arrays.values())).size // 2
    if (largest := max(moved, default=0)) >= share:
        raise BrokenPromiseError(f"gathered {largest} entries; one device's share is {share}")


def by_target_kind(of_indices: Function, of_probabilities: Function, xp: Any) -> Function:
    """Make `cross_entropy` from a framework's two unreduced forms, as its users do."""

    def cross_entropy(logits: Any, target: Any, axis: int = -1, reduction: str = "mean") -> Any:
        if target.shape == logits.shape:
            losses, counted = of_probabilities(logits, target), len(target)
        else:
            # These functions have no `ignore_index`, so ignored rows never reach them.
            kept, labels = target != -100, xp.asarray(target, dtype="int32")
            losses = of_indices(xp.where(kept[:, None], logits, 0), xp.where(kept, labels, 0))
            losses, counted = xp.where(kept, losses, 0), int(np.sum(kept))
        if reduction == "none":
            return losses
        return xp.sum(losses) / (max(counted, 1) if reduction == "mean" else 1)

    return cross_entropy


class Backend(ABC):
    """Runs calls in one mode on one device."""

    #: The class of the framework's arrays.
    array_type: Any

    def __init__(self, mode: str, device: str) -> None:
        self.mode, self.device = mode, device
        self._latest: tuple[str, Program] | None = None

    @staticmethod
    def devices() -> list[str]:
        return ["cpu"]

    @staticmethod
    def natives() -> Mapping[str, Function]:
        """Return the framework's own functions, under nanproof's names and parameters."""
        return {}

    @abstractmethod
    def array(self, values: Array, dtype: str) -> Any:
        """Put an array on the device."""

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array)

    def dtype_name(self, array: Any) -> str:
        return str(array.dtype.name)

    def index_dtype(self, call: Call) -> str:
        return "int64"

    def place_of(self, array: Any) -> object:
        """Return the device that an array is on."""
        return None

    def scope(self, call: Call) -> AbstractContextManager[Any]:
        """Return the context that a call is made in."""
        return nullcontext()

    def program(self, function: Function, call: Call) -> Program:
        """Return what computes the call's quantities, for any arrays of the call's signature."""
        return lambda arrays, *_: {"value": [function(*arrays)]}

    def save(self, function: Function, call: Call, path: Path) -> None:
        """Write `function` in the framework's own format, for arrays like the call's."""
        raise NotRunError("the framework cannot save a function")

    def load(self, path: Path) -> Function:
        """Read what `save` wrote."""
        raise NotRunError("the framework cannot load a function")

    def run(self, function: Function, call: Call) -> Outcome:
        """Make a call of `function`, which takes the call's arrays."""
        with self.scope(call):
            arrays, tangents = self.convert(call.arrays, call), self.convert(call.tangents, call)
            if self._latest is None or self._latest[0] != call.signature:
                self._latest = call.signature, self.program(function, call)
            # The program casts the cotangent to the result's dtype.
            found = self._latest[1](arrays, self.array(call.cotangent, call.dtype), tangents)
            self._check(call, arrays, found)
            return Outcome(
                {name: [self.to_numpy(x) for x in parts] for name, parts in found.items()},
                {name: [self.dtype_name(x) for x in parts] for name, parts in found.items()},
                self.index_dtype(call),
            )

    def convert(self, named: Mapping[str, Array], call: Call) -> list[Any]:
        """Put a call's arrays, or their tangents, on the device."""

        def dtype(name: str, kind: str) -> str:
            floats = call.other_dtypes.get(name, call.dtype)
            return {"f": floats, "b": "bool"}.get(kind, self.index_dtype(call))

        return [self.array(x, dtype(name, x.dtype.kind)) for name, x in named.items()]

    def _check(self, call: Call, arrays: Sequence[Any], found: Quantities) -> None:
        for (name, before), after in zip(call.arrays.items(), arrays, strict=True):
            if not np.array_equal(before, self.to_numpy(after), equal_nan=True):
                raise BrokenPromiseError(f"the call changed its argument `{name}`")
        for name, parts in found.items():
            for part in parts:
                if not isinstance(part, self.array_type):
                    raise BrokenPromiseError(f"the {name} is a {type(part).__name__}")
                if call.split is None and self.place_of(part) != self.place_of(arrays[0]):
                    raise BrokenPromiseError(f"the {name} left for {self.place_of(part)}")
