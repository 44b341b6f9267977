"""Tables and a chart of the results."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.calls import SUBJECTS
from benchmarks.contest import Result


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def _grouped(results: Iterable[Result], key: Callable[[Result], object]) -> dict:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def _by_contest(results: Sequence[Result]) -> list[list[Result]]:
    return list(_grouped(results, lambda result: (result.way, result.label)).values())


def _mean_speedup(group: Iterable[Result]) -> float:
    return statistics.geometric_mean(result.speedup for result in group)


def _peaks(result: Result) -> str:
    return f"{max(result.our_peak, 0):.1f} / {max(result.peer_peak, 0):.1f}"


def functions(results: Sequence[Result], *, memory: bool) -> str:
    """For each function and column, the speed-up alone and with the gradient."""
    several = len({result.way for result in results}) > 1
    columns = _grouped(results, lambda r: r.way if several else str(r.case))

    def cell(found: Sequence[Result], summary: Callable[[list[Result]], float]) -> str:
        pair = _grouped(found, lambda result: result.gradient).values()
        return " / ".join(number(summary(group)) for group in pair)

    rows, by_name = [], _grouped(results, lambda result: result.subject)
    for name in filter(by_name.__contains__, SUBJECTS):
        own = by_name[name]
        cells = [
            cell([r for r in own if r in column], _mean_speedup) for column in columns.values()
        ]
        largest = [result for result in own if result.case == own[0].case][-1]
        rows.append([f"`{name}`", *cells, *[_peaks(largest)] * memory])
    for name, summary in [("mean", _mean_speedup), ("least", lambda g: min(r.speedup for r in g))]:
        cells = [f"**{cell(column, summary)}**" for column in columns.values()]
        rows.append([f"**{name}**", *cells, *[""] * memory])
    return table(["function", *columns, *["memory"] * memory], rows)


def speedups(results: Sequence[Result]) -> str:
    """Peer time over ours on each input, and the peak memory of both on the largest."""
    groups, rows = _by_contest(results), []
    for group in groups:
        ratios = [number(result.speedup) for result in group]
        largest = max(group, key=lambda result: result.copy)
        mean = f"**{number(_mean_speedup(group))}**"
        rows.append([group[0].way, f"`{group[0].label}`", *ratios, mean, _peaks(largest)])
    cases = [str(result.case) for result in groups[0]]
    return table(["on", "function", *cases, "mean", "memory"], rows)


def each_input(results: Sequence[Result]) -> str:
    """The speed-up, and the peak memory of both, on each input."""
    groups = _by_contest(results)
    rows = [
        [f"`{group[0].label}`", *(cell for r in group for cell in (number(r.speedup), _peaks(r)))]
        for group in groups
    ]
    return table(["function", *(c for r in groups[0] for c in (str(r.case), "memory"))], rows)


def one_function(results: Sequence[Result]) -> str:
    cells = {(str(r.case), r.way): number(r.speedup) for r in results}
    cases, ways = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    rows = [[case, *(cells.get((case, way), "") for way in ways)] for case in cases]
    return table(["input", *ways], rows)


def each_way(results: Sequence[Result]) -> str:
    """The speed-up of each function, in each way, on inputs of one shape."""
    columns = _grouped(results, lambda r: f"{r.way}, {str(r.case).partition(', ')[2]}")
    rows = [
        [f"`{name}`", *(number(result.speedup) for result in own)]
        for name, own in _grouped(results, lambda result: result.subject).items()
    ]
    return table(["function", *columns], rows)


def bandwidth(results: Sequence[Result]) -> str:
    """A copy's time over ours and over the peer's, for calls that move as much as a copy does."""
    groups = _by_contest(results)
    rows = [
        [
            g[0].way,
            f"`{g[0].label}`",
            *(f"{r.copy / r.ours:.0%} / {r.copy / r.peer:.0%}" for r in g),
        ]
        for g in groups
    ]
    return table(["on", "function", *(str(result.case) for result in groups[0])], rows)


def scaling(results: Sequence[Result]) -> str:
    rows = [
        [
            f"`{small.label}`",
            f"{large.ours / small.ours:.1f}",
            f"{large.copy / small.copy:.1f}",
            f"{small.our_peak:.1f}, {large.our_peak:.1f}",
        ]
        for small, large in _by_contest(results)
    ]
    return table(["function", "time ratio", "a copy's time ratio", "peak memory, in inputs"], rows)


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
    axes.set_yticks(places, [f"{group[0].way}: {group[0].label}" for group in groups])
    axes.set(xscale="log", xlabel="peer's time / ours (bars: geometric mean)", ymargin=0.01)
    axes.set_xticks(ticks := [0.25, 0.5, 1, 2, 4, 8, 16, 32], map(str, ticks))
    axes.minorticks_off()
    axes.axvline(1, color="#333333", linewidth=0.8)
    axes.legend(loc="lower right", frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
