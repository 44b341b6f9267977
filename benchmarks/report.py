"""Tables and a chart of the results."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.inputs import Input

_ITEM_SIZES = {"bfloat16": 2, "float32": 4, "float64": 8}


class Result(NamedTuple):
    route: str
    function: str
    peer_name: str
    target: float | None
    case: Input
    #: Seconds.
    ours: float
    peer: float
    copy: float
    #: Bytes.
    our_peak: float
    peer_peak: float

    @property
    def speedup(self) -> float:
        return self.peer / self.ours


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def _by_contest(results: Sequence[Result]) -> list[list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[result.route, result.function].append(result)
    return list(groups.values())


def _mean_speedup(group: Sequence[Result]) -> float:
    return statistics.geometric_mean(result.speedup for result in group)


def _in_inputs(peak: float, case: Input) -> str:
    return f"{peak / math.prod(case.shape) / _ITEM_SIZES[case.dtype]:.1f}"


def speedups(results: Sequence[Result]) -> str:
    """Peer time over ours, and the peak memory of both on the last input, in inputs."""
    groups, rows = _by_contest(results), []
    for group in groups:
        last, mean = group[-1], _mean_speedup(group)
        target = (
            "" if last.target is None else f"{last.target:g}" + " missed" * (mean < last.target)
        )
        peaks = " / ".join(_in_inputs(peak, last.case) for peak in (last.our_peak, last.peer_peak))
        names = [last.route, f"`{last.function}`", f"`{last.peer_name}`"]
        ratios = [_number(result.speedup) for result in group]
        rows.append([*names, *ratios, f"**{_number(mean)}**", target, peaks])
    cases = [str(result.case) for result in groups[0]]
    return table(["on", "ours", "peer", *cases, "mean", "target", "memory"], rows)


def times(results: Sequence[Result]) -> str:
    """Milliseconds of ours, the peer and a copy, for one function."""
    cells = {
        (r.case, r.route): " / ".join(f"{1000 * t:.3g}" for t in (r.ours, r.peer, r.copy))
        for r in results
    }
    cases, routes = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    rows = [[str(case), *(cells.get((case, route), "") for route in routes)] for case in cases]
    return table(["input", *routes], rows)


def bandwidth(results: Sequence[Result]) -> str:
    """Copy time over the call's time, for calls that read and write as much as a copy does."""
    rows = [
        [
            r.route,
            f"`{r.function}`",
            str(r.case),
            f"{r.copy / r.ours:.0%}",
            f"{r.copy / r.peer:.0%}",
        ]
        for r in results
    ]
    return table(["on", "function", "input", "ours", "peer"], rows)


def scaling(results: Sequence[Result]) -> str:
    rows = [
        [
            f"`{small.function}`",
            f"{large.ours / small.ours:.1f}",
            f"{large.copy / small.copy:.1f}",
            f"{small.our_peak / 2**20:.0f}, {large.our_peak / 2**20:.0f}",
        ]
        for small, large in _by_contest(results)
    ]
    return table(["function", "time ratio", "a copy's time ratio", "peak memory, MiB"], rows)


def chart(results: Sequence[Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    groups = _by_contest(results)[::-1]
    figure = Figure(figsize=(8, 1.2 + 0.25 * len(groups)), layout="constrained")
    axes, places = figure.subplots(), range(len(groups))
    means = [_mean_speedup(group) for group in groups]
    colours = ["#9ecae1" if mean >= 1 else "#fdae6b" for mean in means]
    axes.barh(places, [mean - 1 for mean in means], left=1, color=colours)
    for column, marker in zip(zip(*groups, strict=True), "os^D", strict=False):
        ratios, label = [result.speedup for result in column], str(column[0].case)
        axes.scatter(ratios, places, 12, "#333333", marker, label=label)
    axes.set_yticks(places, [f"{group[0].route}: {group[0].function}" for group in groups])
    axes.set(xscale="log", xlabel="peer's time / ours (bars: geometric mean)", ymargin=0.01)
    axes.set_xticks(ticks := [0.25, 0.5, 1, 2, 4, 8, 16, 32], map(str, ticks))
    axes.minorticks_off()
    axes.axvline(1, color="#333333", linewidth=0.8)
    axes.legend(loc="lower right", frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
