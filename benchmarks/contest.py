"""Time one of our calls beside its peer."""

import math
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import nanproof as nf
from benchmarks import measure
from benchmarks.calls import SUBJECTS
from benchmarks.frameworks import Framework, Function
from benchmarks.inputs import Input, generate

_ITEM_SIZES = {"bfloat16": 2, "float32": 4, "float64": 8}


class Result(NamedTuple):
    way: str
    subject: str
    gradient: bool
    case: Input
    #: Seconds.
    ours: float
    peer: float
    copy: float
    #: Peak memory, in multiples of one input.
    our_peak: float
    peer_peak: float

    @property
    def speedup(self) -> float:
        return self.peer / self.ours

    @property
    def label(self) -> str:
        return self.subject + " + backward" * self.gradient


class Timer(NamedTuple):
    seconds: float
    match: str

    def run(
        self,
        way: Framework,
        subjects: Iterable[tuple[str, bool]],
        cases: Iterable[Input],
        *,
        peer_dtype: str | None = None,
    ) -> Iterator[Result]:
        """Time each (subject, with gradient) that has a peer, which may use `peer_dtype`."""
        chosen = [
            (name, gradient)
            for name, gradient in subjects
            if name in way.peers and re.search(self.match, f"{way.name}: {name}")
            if not gradient or (way.differentiates and SUBJECTS[name].moving)
        ]
        for case in cases:
            for name, gradient in chosen if way.differentiates or case.dtype != "bfloat16" else ():
                result = self._contest(way, name, gradient, case, peer_dtype)
                times = f"{1000 * result.ours:.3g} / {1000 * result.peer:.3g} ms"
                print(f"{way.name}: {result.label}, {case}: {times}", file=sys.stderr)
                yield result

    def _contest(
        self, way: Framework, name: str, gradient: bool, case: Input, peer_dtype: str | None
    ) -> Result:
        subject, peer, on_cpu = SUBJECTS[name], way.peers[name], way.device == "cpu"
        ours, arrays = subject.ours, [_array(way, case, kind) for kind in subject.operands]
        if subject.takes_axis:
            ours, peer = partial(ours, axis=case.axis), partial(peer, axis=case.axis)
        if case.masked:
            arrays.append(_array(way, case, "mask"))
            ours, peer = _under_a_mask(way, ours, peer)
        if peer_dtype not in (None, case.dtype):
            peer = _widened(peer)
        # Value checks wait for a GPU, which the peers do not.
        with nf.checks("eager" if on_cpu else "off"):
            calls = [way.timed(f, arrays, subject.moving * gradient) for f in (ours, peer)]
            clock = measure.wall_clock if on_cpu else measure.cuda_clock
            times = measure.interleaved([*calls, way.copy(arrays[0])], clock, self.seconds)
            peak = measure.peak_bytes if on_cpu else measure.cuda_peak_bytes
            size = math.prod(case.shape) * _ITEM_SIZES[case.dtype]
            peaks = [peak(call) / size if size > 2**20 else math.nan for call in calls]
        return Result(way.name, name, gradient, case, *times, *peaks)


@lru_cache(maxsize=8)
def _array(way: Framework, case: Input, kind: str) -> Any:
    data = generate(case)
    return way.array(data.get(kind), case.dtype, data.repeats)


def _under_a_mask(way: Framework, ours: Function, peer: Function) -> tuple[Function, Function]:
    return lambda x, mask: ours(x, where=mask), lambda x, mask: peer(way.masked(x, mask))


def _widened(peer: Function) -> Function:
    return lambda *tensors: peer(*(t.float() if t.is_floating_point() else t for t in tensors))
