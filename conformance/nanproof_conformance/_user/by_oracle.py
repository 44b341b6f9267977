"""Hold a function to the exact definition of one of nanproof's.

The samples are drawn as the suite draws them, and laid out as the examples are, a few to a call.
"""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

import nanproof

from .. import _inputs as inputs
from .._attempt import attempt
from .._backends.base import Backend, Function
from .._calls import Call, Outcome, chosen_result
from .._dtypes import Array
from .._grades import grade
from .._inputs import Batch, Shape, Source
from .._judge import Miss
from .._layouts import Layout, long_row
from .._modes import FIRST_ORDER, VALUES
from .._problems import Problem, Samples
from .._records import RECORDS, Record
from .cuts import Cut, cut_call
from .subject import Place, on_host
from .trials import Bounds, narrowed

#: A longer row is made of a few distinct values, since the oracle's work grows as a row's square.
_WIDEST, _DISTINCT = 16, 8
_RANDOM_SAMPLES = 96
#: About how many entries the oracle is given, where its samples are large.
_ENTRIES = 4000


def _record_of(like: Function) -> Record:
    function = like.func if isinstance(like, functools.partial) else like
    record: Record | None = RECORDS.get(getattr(function, "__name__", ""))
    if record is None or getattr(nanproof, record.name) is not function:
        raise TypeError(f"`like` is {like!r}; pass a function of nanproof, or a partial of one")
    if getattr(like, "args", ()):
        raise TypeError("`like` fixes an argument by position; fix it by its keyword")
    is_random = record.form == "draw" or getattr(like, "keywords", {}).get("dropout")
    if is_random or record.name == "apply_where":
        raise ValueError(f"`like` is a call of {record.name} with no exact value; leave `like` out")
    return record


def _arguments(like: Function, example: Call) -> dict[str, Any]:
    """Return what `like` is called with, by name, starting with the example's arrays."""
    signature = inspect.signature(getattr(like, "func", like))
    given = signature.bind(*example.arrays.values(), **getattr(like, "keywords", {})).arguments
    arguments = {
        name: on_host(x) if np.ndim(x) and name != "axis" else x
        for name, x in given.items()
        if x is not None or name == "axis"
    }
    for name in signature.parameters.keys() & {"axis", "reduction"}:
        arguments.setdefault(name, signature.parameters[name].default)
    return arguments


def _drawn(source: Source, cut: Cut, shapes: Mapping[str, Shape]) -> Batch:
    """Draw samples of the operands, which have these shapes."""
    operands = {name: cut.record.operands[name] for name in shapes}
    row = next(iter(shapes.values()))
    count = min(_RANDOM_SAMPLES, _ENTRIES // prod(row) + 2)
    if cut.record.form == "head":
        return {name: kind.wide(source, (count, *shapes[name])) for name, kind in operands.items()}
    specials = inputs.special_rows(source, operands, row[cut.is_whole :])
    chosen = source.rng.permutation(len(next(iter(specials.values()))))
    if cut.is_whole:  # one odd row in each batch, so that the others do not drown it
        batch = inputs.ordinary_rows(source, operands, (count, *row))
        for name, x in batch.items():
            x[1::2, 0] = np.resize(specials[name][chosen], x[1::2, 0].shape)
            x[2::2, 0] = operands[name].wide(source, x[2::2, 0].shape)
            x[np.abs(x) == source.dtype.max] /= 2 * row[0]  # or their sum would overflow
        return batch
    chosen = chosen[: count if prod(row) > _WIDEST else None]
    drawn = inputs.wide_rows(source, operands, (count, *row))
    return {name: np.concatenate([specials[name][chosen], drawn[name]]) for name in operands}


class OracleCheck:
    """`function` takes the example's arrays, as `like` does."""

    def __init__(
        self,
        like: Function,
        function: Function,
        example: Call,
        source: Source,
        bounds: Mapping[str, Bounds],
        atol: float,
    ) -> None:
        record, arguments = _record_of(like), _arguments(like, example)
        self._function = lambda *arrays: chosen_result(function(*arrays), arguments)
        self._example = example
        #: The example that stands for each parameter.
        self._given = dict(zip(arguments, example.arrays, strict=False))
        with nanproof.checks("off"):  # this call also refuses bad arguments
            result = chosen_result(getattr(nanproof, record.name)(**arguments), arguments)
        if not all(x.size for x in example.arrays.values()):
            raise ValueError("an example is empty, so there is nothing to check")
        self._cut = cut_call(record, arguments, np.shape(result))
        own_bounds = {name: bounds.get(own) for name, own in self._given.items()}
        self._problem = replace(self._made(source, own_bounds), absolute=atol)

    def _made(self, source: Source, bounds: Mapping[str, Bounds | None]) -> Problem:
        """Return one problem, whose layout has an axis for the calls."""
        cut, record = self._cut, self._cut.record
        shapes = {name: cut.samples[name].shape[1:] for name in record.operands if name in bounds}
        others = {name: x for name, x in cut.samples.items() if name not in shapes}
        per_call, *row = next(iter(cut.samples.values())).shape
        result, entries = cut.result.samples[1:], None
        if record.can_repeat and not (others or cut.is_whole) and row[0] > _WIDEST:
            shapes, result = dict.fromkeys(shapes, (_DISTINCT,)), (2 * _DISTINCT,) * len(result)
            entries = long_row(source.rng, _DISTINCT, row[0])
        batch = {
            name: narrowed(source, source.dtype.round(x), bounds[name])
            for name, x in _drawn(source, cut, shapes).items()
        }
        if entries is not None:
            batch = {name: np.hstack([x, x]) for name, x in batch.items()}
        count = len(next(iter(batch.values())))
        places = np.arange(-(-count // per_call) * per_call).reshape(-1, per_call)
        if others:  # each sample meets the labels or the mask of the place that it has in a call
            count = places.size
            batch = {n: np.resize(x, (count, *x.shape[1:])) for n, x in (batch | others).items()}
        # Labels may be floats, but have no gradient.
        varied = [
            n
            for n in self._given
            if n in shapes
            or (n in others and others[n].shape[1:] == tuple(row) and others[n].dtype.kind == "f")
        ]
        tangents = {name: np.ones_like(batch[name]) for name in varied}
        layout, cotangent = Layout(places % count, entries), source.directions((count, *result))
        samples = Samples(
            record, source.dtype, batch, cut.options, cotangent, tangents, layout.counts
        )
        return Problem("rows", "", samples, layout)

    def _call(self, layout: Layout, quantities: tuple[str, ...]) -> Call:
        samples, cut = self._problem.samples, self._cut
        varied = {
            self._given[name]: cut.frames[name].joined(layout.place(samples.arrays[name]))
            for name in samples.tangents
        }
        return replace(
            self._example,
            arrays={**self._example.arrays, **varied},
            quantities=quantities,
            cotangent=cut.result.joined(layout.place(samples.cotangent)),
            tangents=varied,
        )

    def _outcome(self, runner: Backend, quantities: tuple[str, ...]) -> Outcome:
        """Make the calls, and cut what they give into samples."""
        cut, problem = self._cut, self._problem
        frames = {
            "value": [cut.result],
            "reverse": [cut.frames[n] for n in problem.samples.tangents],
        }
        found: dict[str, list[list[Array]]] = {q: [[] for _ in frames[q]] for q in quantities}
        for chosen in problem.layout.samples:
            call = self._call(replace(problem.layout, samples=chosen), quantities)
            outcome = attempt(runner, call, self._function)
            if not outcome.arrays:
                return Outcome(fault=outcome.fault or outcome.not_run)
            if (shape := outcome.arrays["value"][0].shape) != cut.result.shape:
                return Outcome(fault=f"the value has shape {shape}, not {cut.result.shape}")
            for quantity, parts in found.items():
                for part, frame, x in zip(
                    parts, frames[quantity], outcome.arrays[quantity], strict=True
                ):
                    part.append(frame.cut(x))
        return replace(outcome, arrays={q: list(map(np.stack, found[q])) for q in quantities})

    def misses(self, place: Place, *, gradients: bool) -> list[Miss]:
        """Return the plainest example that was found of each kind of fault."""
        quantities = FIRST_ORDER if gradients and place.has_gradients else VALUES
        outcome = self._outcome(place.runner(), quantities)
        return grade(self._problem, outcome, frozenset(quantities))[1]
