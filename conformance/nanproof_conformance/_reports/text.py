"""The report for a terminal. Its tables are Markdown, so they can be pasted as they are."""

from collections.abc import Iterator, Sequence

from .._dtypes import FLOAT_TYPES
from .._grades import GRADES
from .._report import AGREEMENT, Report, Result, as_number, grouped, tally, worst_status

_FAILURES_SHOWN = 20
_MARKS = {"passed": "ok", "failed": "FAILED", "expected": "ok*"}


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _by_backend(results: list[Result], backends: Sequence[str], blank: str) -> str:
    rows = []
    for function, own in grouped(results, lambda result: result.function).items():
        cells = grouped(own, lambda result: result.backend)
        statuses = [worst_status(cells.get(backend, ())) for backend in backends]
        rows.append([function, *(blank if s == "not run" else _MARKS.get(s, s) for s in statuses)])
    return table(["function", *backends], rows)


def matrix(report: Report) -> str:
    backends = dict.fromkeys(target.partition("/")[0] for target in report.targets)
    return _by_backend(report.ours, [*backends, AGREEMENT], "not run")


def native_table(report: Report) -> str:
    graded = [result for result in report.natives if result.status != "not run"]
    order = list(grouped(report.natives, lambda result: result.function))
    graded.sort(key=lambda result: order.index(result.function))
    shown = {result.function for result in graded}
    ours = [
        Result("nanproof", result.function, result.dtype, "", "", result.status)
        for result in report.ours
        if result.function in shown
    ]
    backends = list(grouped(report.natives, lambda result: result.backend))
    return _by_backend([*graded, *ours], ["nanproof", *backends], "")


def error_table(report: Report) -> str:
    """Tabulate the worst errors: of values, then of each derivative that was checked."""
    worst = report.worst_errors()
    dtypes = [name for name in FLOAT_TYPES if any(dtype == name for _, dtype in worst)]

    def cell(errors: dict[str, float]) -> str:
        return " / ".join(f"{errors[name]:.1f}" for name in report.limits if name in errors)

    functions = dict.fromkeys(function for function, _ in worst)
    rows = [[name, *(cell(worst.get((name, d), {})) for d in dtypes)] for name in functions]
    return table(["function", *dtypes], rows)


def describe(result: Result) -> str:
    lines = [
        f"{result.function} on {result.target}, {result.dtype}, {result.inputs}: {result.problem}"
    ]
    for note in result.notes:
        lines += [f"  {line}" for line in note.message.splitlines()]
        lines += [f"    {note.example}"] if note.example else []
    return "\n".join([*lines, *([f"  repeat: {result.repeat}"] if result.repeat else [])])


def _targets(report: Report) -> Iterator[str]:
    by_target = grouped(report.ours, lambda result: result.target)
    width = max(map(len, [*report.targets, AGREEMENT]))
    for name, results in by_target.items():
        yield f"{name:<{width}}  {tally(results)}"
    compared = by_target.get(AGREEMENT, [])
    if draws := [as_number(r.errors["draws"]) for r in compared if "draws" in r.errors]:
        yield f"{'':<{width}}  draws that differ between targets: {sum(draws):g}"


def _not_run(report: Report) -> Iterator[str]:
    reasons: dict[str, list[str]] = {}
    for name, reason in report.targets.items():
        if reason and reason != "not installed":
            reasons.setdefault(reason, []).append(name.removesuffix("/cpu"))
    yield from report.not_run
    yield from (f"{reason}: {', '.join(names)}" for reason, names in reasons.items())
    skipped = [result for result in report.ours if result.status == "not run"]
    for (target, reason), own in grouped(skipped, lambda r: (r.target, r.reason)).items():
        yield f"{len(own)} on {target}: {reason}"


def _failures(report: Report) -> Iterator[str]:
    # One of each function comes first, so that a fault on many targets does not hide the others.
    by_function = grouped(report.failures, lambda result: result.function).values()
    ranked = sorted(
        (pair for own in by_function for pair in enumerate(own)), key=lambda pair: pair[0]
    )
    yield from (f"FAILED {describe(result)}" for _, result in ranked[:_FAILURES_SHOWN])
    if len(ranked) > _FAILURES_SHOWN:
        yield f"and {len(ranked) - _FAILURES_SHOWN} more; --html and --json list them all"


def _summary(report: Report) -> Iterator[str]:
    """Say how it went, what ran, and what to try next."""
    verdict = "FAILED" if report.failures else "PASSED"
    yield f"{verdict}: {tally(report.ours)} in {report.seconds:.0f} s"
    ran = [r for r in report.ours if r.status != "not run" and r.target != AGREEMENT]
    count = len({result.function for result in ran})
    dtypes = ", ".join(grouped(ran, lambda result: result.dtype))
    backends = ", ".join(grouped(ran, lambda result: result.backend))
    devices = ", ".join(grouped(ran, lambda result: result.target.rpartition("/")[2]))
    yield f"Checked {count} function{'s' * (count != 1)} in {dtypes} on {backends} ({devices})."
    options = report.command.split()
    if report.failures:
        yield f"Next, repeat the first failure: {report.failures[0].repeat or report.command}"
    elif "--full" not in options:
        yield f"Next, a longer run that leaves out less: {report.command} --full"
    elif "--native" not in options:
        yield f"Next, grade the frameworks' own functions too: {report.command} --native"


def _sections(report: Report) -> Iterator[str]:
    yield ", ".join(f"{name} {version}" for name, version in report.versions.items())
    yield matrix(report)
    if worst := report.worst_errors():
        limits = {q: n for q, n in report.limits.items() if any(q in c for c in worst.values())}
        allowed = " / ".join(f"{quantity} ({limit:g})" for quantity, limit in limits.items())
        yield f"Worst error, in units of eps times the scale: {allowed}"
        yield error_table(report)
    if report.natives:
        yield "The frameworks' own functions:\n" + "\n".join(
            f"  {name}: {meaning}" for name, meaning in GRADES.items()
        )
        yield native_table(report)
    yield "\n".join(_targets(report))
    if omissions := list(_not_run(report)):
        yield "\n  ".join(["Not run:", *omissions])
    if expected := [result for result in report.ours if result.status == "expected"]:
        reasons = dict.fromkeys(f"{r.function}: {n.message}" for r in expected for n in r.notes)
        yield "\n  ".join(["* Failed as expected:", *reasons])
    yield from _failures(report)
    yield "\n".join(_summary(report))


def render(report: Report) -> str:
    return "\n\n".join(_sections(report)) + "\n"
