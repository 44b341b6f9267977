"""Hold a function to itself in float64."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from .._attempt import attempt
from .._backends.base import Backend, Function
from .._calls import Call, Outcome
from .._dtypes import FLOAT_TYPES, Array
from .._inputs import Batch, Source
from .._judge import Miss, errors_in_units, mismatch, oddness
from .._modes import FIRST_ORDER
from .._oracle.evaluate import Exact
from .._records import LIMITS
from .numerical import Numerical, Truth
from .subject import Place, floats_of
from .trials import Bounds, trials

_ENTRIES_SHRUNK = 32
_ENTRIES_SHOWN = 64


class Float64Check:
    """One result of a function. Its truths are found once, and serve every backend."""

    def __init__(
        self,
        numerical: Numerical,
        function: Function,
        example: Call,
        source: Source,
        bounds: Mapping[str, Bounds],
        atol: float,
    ) -> None:
        self._numerical, self._function, self._example = numerical, function, example
        self._bounds, self._atol = bounds, atol
        found = map(numerical.at, trials(source, example.arrays, bounds))
        # An input that the function refuses in float64 is outside its domain.
        self._truths = [truth for truth in found if truth is not None]
        self._is_masked_by = cache(self._takes_masks)

    def misses(self, place: Place, *, gradients: bool) -> list[Miss]:
        """Return the plainest example that was found of each kind of fault."""
        tried = self._truths[1:]  # the example may lie outside the domain
        if self._bounds and not any(np.isfinite(truth.value).any() for truth in tried):
            return [Miss("value", "no input in the domain has a finite result, even in float64")]
        runner, gradients = place.runner(), gradients and place.has_gradients
        failing: dict[str, list[Truth]] = {}
        for truth in self._truths:
            for kind in (found := self._judged(runner, truth, gradients)):
                failing.setdefault(kind, []).append(truth)
            if truth is self._truths[0] and "call" in found:
                break
        if "value inexact" in failing:  # the slopes in float64 are then in doubt too
            failing = {k: v for k, v in failing.items() if not re.match("gradient.*inexact", k)}
        misses = []
        for kind, truths in failing.items():
            truth = min(truths, key=self._oddness)
            for edit in self._simpler(truth.arrays):
                trial = self._numerical.at(_edited(truth.arrays, *edit))
                if trial is not None and kind in self._judged(runner, trial, gradients):
                    truth = trial
            # A function that draws random numbers need not fail twice.
            miss = self._judged(runner, truth, gradients).get(kind, Miss(kind, "it varies by call"))
            count = f"; {len(truths)} of {len(self._truths)} inputs are off"
            misses.append(Miss(miss.quantity, miss.message + count, _shown(truth.arrays)))
        return misses

    def _oddness(self, truth: Truth) -> tuple[float, int]:
        pairs = zip(truth.arrays.values(), self._example.arrays.values(), strict=True)
        return oddness(truth.arrays.values()), sum(int((a != b).sum()) for a, b in pairs)

    def _simpler(self, arrays: Mapping[str, Array]) -> Iterator[tuple[str, int, float]]:
        """Yield edits that round an entry to one digit, or put the example's back."""
        dtype = FLOAT_TYPES[self._example.dtype]
        for name, x in floats_of(arrays).items():
            low, high = self._bounds.get(name, (-np.inf, np.inf))
            for index in np.flatnonzero(x != self._example.arrays[name])[:_ENTRIES_SHRUNK]:
                short = float(dtype.round(float(f"{x.flat[index]:.0e}")))
                values = [short] if low <= short <= high and short != x.flat[index] else []
                for value in [*values, self._example.arrays[name].flat[index]]:
                    yield name, int(index), value

    def _judged(self, runner: Backend, truth: Truth, gradients: bool) -> dict[str, Miss]:
        call = replace(self._example, arrays=truth.arrays)
        dtype = FLOAT_TYPES[call.dtype]
        if gradients and self._numerical.gives_floats:
            cotangent = Source(np.random.default_rng(0), dtype).directions(truth.value.shape)
            tangents = floats_of(self._example.arrays)
            call = replace(call, quantities=FIRST_ORDER, cotangent=cotangent, tangents=tangents)
        outcome = attempt(runner, call, self._function)
        if not outcome.arrays:
            return {"call": Miss("call", outcome.fault or outcome.not_run)}
        own = FLOAT_TYPES.get(outcome.dtypes["value"][0], dtype)
        judged = (
            truth,
            max(dtype, own, key=lambda each: each.eps),
            call.cotangent if call.tangents else None,
        )
        found = self._compared(truth, outcome, self._numerical.expected(*judged))
        if found:
            found = self._compared(truth, outcome, self._numerical.widened(*judged))
        # A wrong value explains a wrong gradient.
        return {k: miss for k, miss in found.items() if miss.quantity == "value"} or found

    def _compared(self, truth: Truth, outcome: Outcome, expected: list[Exact]) -> dict[str, Miss]:
        dtype, found = FLOAT_TYPES[self._example.dtype], {}
        arrays = [*outcome.arrays["value"], *outcome.arrays.get("reverse", ())]
        for by, array, exact in zip(["", *floats_of(truth.arrays)], arrays, expected, strict=False):
            if by and not self._has_gradient(truth, by):
                continue
            quantity, name = ("reverse", f"gradient by {by}") if by else ("value", "value")
            if array.shape != exact.value.shape:
                words = f"the {name} has shape {array.shape}, but {exact.value.shape} in float64"
                return {"shape": Miss(quantity, words)}
            got, limit = array.astype(np.float64), LIMITS[quantity]
            errors = errors_in_units(
                got, exact._replace(unit=exact.unit + self._atol / limit), dtype
            )
            for kind, entries in (("not finite", ~np.isfinite(got)), ("inexact", np.isfinite(got))):
                if (off := entries & (errors > limit)).any():
                    index = np.unravel_index(np.where(off, errors, -1).argmax(), off.shape)
                    want = exact.value[index] if np.isfinite(exact.unit[index]) else "a number"
                    numbers = float(got[index]), want, errors[index], limit
                    found[f"{name} {kind}"] = Miss(quantity, mismatch(name, index, *numbers))
        return found

    def _has_gradient(self, truth: Truth, by: str) -> bool:
        """An infinity that is no mask is an overflow, whose gradient is right to be NaN."""
        if not (np.abs(truth.value) < FLOAT_TYPES[self._example.dtype].max / 2).all():
            return False
        return all(
            name == by and (x[np.isinf(x)] < 0).all() and self._is_masked_by(name)
            for name, x in floats_of(truth.arrays).items()
            if np.isinf(x).any()
        )

    def _takes_masks(self, name: str) -> bool:
        """Tell whether an entry stops mattering once it is very negative, as a logit does."""
        edited = (_edited(self._example.arrays, name, 0, low) for low in (-1e4, -np.inf))
        far, infinite = map(self._numerical.value, edited)
        return far is not None and infinite is not None and np.array_equal(far, infinite)


def _edited(arrays: Mapping[str, Array], name: str, index: int, value: float) -> Batch:
    x = arrays[name].copy()
    x.flat[index] = value
    return {**arrays, name: x}


def _shown(arrays: Mapping[str, Array]) -> str:
    def text(x: Array) -> str:
        if x.size <= _ENTRIES_SHOWN:
            return repr(x.tolist())
        return f"an array of shape {x.shape} that starts {x.flat[:8].tolist()}"

    return ", ".join(f"{name}={text(x)}" for name, x in arrays.items())
