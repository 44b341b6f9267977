"""A problem is one call with its exact answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._calls import QUANTITIES, Call, Checks, is_result
from ._dtypes import Array, FloatType
from ._inputs import Batch
from ._layouts import Layout
from ._oracle.evaluate import Answer, Exact, Question, answer
from ._records import Record

_DRAW_OPTIONS = ("seed", "step", "num_samples", "replacement", "on_invalid")


@dataclass(eq=False)
class Samples:
    """A batch of inputs, one sample along each step of the first axis, and its exact answers."""

    record: Record
    dtype: FloatType
    arrays: Batch
    options: Mapping[str, Any]
    cotangent: Array
    tangents: Batch
    counts: list[int] | None = None
    #: The float arrays that have another dtype. `dtype` is then what the operands promote to.
    other_dtypes: Mapping[str, FloatType] = field(default_factory=dict)
    _readings: list[list[Answer]] = field(default_factory=list, repr=False)
    _wanted: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.cotangent)

    def readings(self, wanted: frozenset[str]) -> list[list[Answer]]:
        """Answer each sample as it is and, if any is subnormal, also with those flushed to 0."""
        if not wanted <= self._wanted:
            self._wanted |= wanted
            given = [self._answer(self.arrays, index) for index in range(len(self))]
            flushed = {
                name: self.dtype.flush(array) if array.dtype.kind == "f" else array
                for name, array in self.arrays.items()
            }
            changed = {
                index
                for name, array in self.arrays.items()
                for index in np.nonzero((array != 0) & (flushed[name] == 0))[0]
            }
            other = [self._answer(flushed, i) if i in changed else a for i, a in enumerate(given)]
            self._readings = [given, other] if changed else [given]
        return self._readings

    def _answer(self, arrays: Batch, index: int) -> Answer:
        def one(batch: Batch) -> Batch:
            return {name: array[index, ...] for name, array in batch.items()}

        sample, tangents = one(arrays), one(self.tangents)
        question = Question(
            sample,
            {name: value for name, value in self.options.items() if name not in _DRAW_OPTIONS},
            self.cotangent[index, ...],
            tangents,
            self.dtype,
            self.record.result_dtype(self.dtype),
            self.counts,
        )
        return answer(self.record.definition, question, self._wanted)


@dataclass(eq=False)
class Problem:
    """Samples in a layout. `family` is one of `FAMILIES`."""

    family: str
    name: str
    samples: Samples
    layout: Layout
    checks: Checks = "eager"
    split: int | None = None
    #: Answers that come with the problem, in place of the oracle's.
    given: dict[str, list[Exact]] | None = None
    #: A share of each value's own size that is allowed as error, if the bound gives less.
    relative: float = 0.0
    #: An error that any entry may have besides.
    absolute: float = 0.0

    @property
    def record(self) -> Record:
        return self.samples.record

    @property
    def quantities(self) -> tuple[str, ...]:
        """The quantities that there are to check."""
        if not self.samples.tangents:
            return ("value",)
        return QUANTITIES if self.family in ("rows", "options") else ("value", "reverse")

    def call(self, quantities: tuple[str, ...]) -> Call:
        samples, layout = self.samples, self.layout
        arrays = {
            name: layout.place_labels(array) if array.dtype.kind == "i" else layout.place(array)
            for name, array in samples.arrays.items()
        }
        options = {**samples.options, **layout.options()}
        # An argument that all samples share is an option to the oracle, but an array to the call.
        arrays |= {n: np.array(options.pop(n)) for n in self.record.parameters if n in options}
        return Call(
            self.record.name,
            samples.dtype.name,
            arrays,
            options,
            tuple(name for name in self.record.parameters if name in arrays),
            quantities,
            layout.place_result(samples.cotangent),
            {name: layout.place(tangent) for name, tangent in samples.tangents.items()},
            self.checks,
            self.split,
            {name: dtype.name for name, dtype in samples.other_dtypes.items()},
        )

    def dtype(self, quantity: str, number: int) -> FloatType:
        """Return the dtype that one part of a quantity has to have."""
        samples = self.samples
        if is_result(quantity):
            return self.record.result_dtype(samples.dtype)
        return samples.other_dtypes.get([*samples.tangents][number], samples.dtype)

    def precision(self, quantity: str, number: int) -> FloatType:
        """Return the format that a part is judged in. A gradient is no finer than its call."""
        own = self.dtype(quantity, number)
        return (
            own if is_result(quantity) or own.eps > self.samples.dtype.eps else self.samples.dtype
        )

    def form(self, quantity: str, number: int) -> Array:
        """Return an array shaped like one part of a quantity, before it is laid out."""
        samples = self.samples
        return samples.cotangent if is_result(quantity) else [*samples.tangents.values()][number]

    def sources(self, quantity: str, number: int) -> Array:
        """Say, for each entry of a part as the call returns it, its flat index in `form`."""
        form = self.form(quantity, number)
        place = self.layout.place_result if is_result(quantity) else self.layout.place
        return place(np.arange(form.size).reshape(form.shape))

    def expected(self, quantity: str, number: int, wanted: frozenset[str]) -> list[Exact]:
        """Return one part of a quantity, shaped as `form`, in each reading that the rules allow."""
        if self.given is not None:
            shape = self.form(quantity, number).shape
            return [Exact(*(array.reshape(shape) for array in self.given[quantity][number]))]
        readings = [
            Exact(*map(np.stack, zip(*(a.quantities[quantity][number] for a in each), strict=True)))
            for each in self.samples.readings(wanted)
        ]
        if is_result(quantity):
            return readings
        # The oracle counts in the call's eps, and an operand's gradient may be narrower.
        coarser = self.precision(quantity, number).eps / self.samples.dtype.eps
        return [exact._replace(unit=exact.unit * coarser) for exact in readings]

    def describe(self, index: int) -> str:
        """Write one sample as a call."""
        arguments = {name: array[index].tolist() for name, array in self.samples.arrays.items()}
        listed = ", ".join(f"{k}={v!r}" for k, v in {**arguments, **self.samples.options}.items())
        repeats = (
            f", each entry repeated {self.samples.counts} times" if self.samples.counts else ""
        )
        return f"{self.record.name}({listed}){repeats}"
