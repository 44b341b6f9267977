"""The report as one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from math import log10

from .._dtypes import FLOAT_TYPES
from .._grades import GRADES
from .._report import AGREEMENT, Report, Result, as_number, grouped, tally, worst_status

_MARKS = {"passed": "✓", "failed": "✗", "expected": "✓*", "not run": "·"}
_TITLES = {
    "value": "Values",
    "reverse": "Gradients",
    "forward": "Forward derivatives",
    "second": "Second derivatives",
}


class _Markup(str):
    """Text that is already HTML. Any other text is escaped on its way into a tag."""


def _tag(name: str, /, *children: str | Iterable[str], **attributes: object) -> _Markup:
    settings = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    inside = "".join(part if isinstance(part, _Markup) else escape(part) for part in parts)
    return _Markup(f"<{name}{settings}>{inside}</{name}>")


def _style(status: str) -> str:
    return status.replace(" ", "-")


def _anchor(function: str, target: str) -> str:
    return f"{function}/{target}"


def _matrix(results: list[Result], targets: dict[str, str]) -> _Markup:
    """Tabulate functions against targets, each cell a link to its problems."""
    backends: dict[str, list[str]] = {}
    for target in targets:
        backends.setdefault(target.partition("/")[0], []).append(target)
    targets = {target: targets[target] for own in backends.values() for target in own}

    def cell(function: str, target: str, own: list[Result]) -> _Markup:
        status = worst_status(own)
        mark, title = _MARKS.get(status, status), f"{target}: {targets[target] or tally(own)}"
        link = _tag("a", mark, href=f"#{_anchor(function, target)}") if own else mark
        return _tag("td", link, class_=_style(status), title=title)

    rows = []
    for function, own in grouped(results, lambda result: result.function).items():
        cells = grouped(own, lambda result: result.target)
        marks = [cell(function, target, cells.get(target, [])) for target in targets]
        rows.append(_tag("tr", _tag("th", function), marks))
    names = [_tag("th", name, colspan=len(own)) for name, own in backends.items()]
    modes = [
        _tag("th", _tag("span", target.partition("/")[2].removesuffix("/cpu")))
        for target in targets
    ]
    head = _tag("thead", _tag("tr", _tag("td"), names), _tag("tr", _tag("td"), modes))
    return _tag("div", _tag("table", head, _tag("tbody", rows), class_="matrix"), class_="wide")


def _notes(result: Result) -> Iterator[_Markup]:
    for note in result.notes:
        yield _tag("div", note.message, class_="note")
        if note.example:
            yield _tag("code", note.example)
    if result.repeat:
        yield _tag("code", result.repeat, class_="repeat")


def _problems(function: str, target: str, results: list[Result]) -> _Markup:
    """List one cell's problems. The style sheet shows them while the address points here."""
    quantities = list(dict.fromkeys(name for result in results for name in result.errors))

    def row(result: Result) -> _Markup:
        errors = [
            f"{as_number(result.errors[q]):g}" if q in result.errors else "" for q in quantities
        ]
        texts = (result.dtype, result.inputs, result.problem, *errors)
        status = _tag("td", result.status, class_=_style(result.status))
        return _tag("tr", status, [_tag("td", text) for text in texts], _tag("td", _notes(result)))

    names = ("", "dtype", "inputs", "problem", *quantities, "")
    ordered = sorted(results, key=lambda result: result.status not in ("failed", "wrong"))
    return _tag(
        "section",
        _tag("a", "Close", href="#closed", class_="close"),
        _tag("h2", f"{function} on {target}"),
        _tag("p", f"{tally(results)}. Errors are in units."),
        _tag("table", _tag("tr", [_tag("th", name) for name in names]), map(row, ordered)),
        id=_anchor(function, target),
        class_="problems",
    )


def _plot(quantity: str, limit: float, worst: dict[tuple[str, str], dict[str, float]]) -> _Markup:
    """Draw each function's worst error in each dtype, on a logarithmic axis from 0.01 to 1000."""
    functions = list(dict.fromkeys(f for (f, _), cell in worst.items() if quantity in cell))
    left, decade, step = 175, 60, 17
    bottom = 24 + step * len(functions)

    def across(error: float) -> float:
        return round(left + decade * (log10(min(max(error, 0.01), 1000)) + 2), 1)

    def rule(error: float, name: str, y: float, style: str) -> Iterator[_Markup]:
        yield _tag("line", x1=across(error), x2=across(error), y1=16, y2=bottom, class_=style)
        yield _tag("text", name, x=across(error), y=y, text_anchor="middle")

    shapes = [*rule(limit, f"limit {limit:g}", 11, "limit")]
    for error, name in ((0.01, "≤0.01"), (0.1, "0.1"), (1, "1"), (10, "10"), (100, "100")):
        shapes += rule(error, name, bottom + 14, "grid")
    shapes += rule(1000, "≥1000", bottom + 14, "grid")
    for number, function in enumerate(functions):
        y = 28 + step * number
        shapes.append(_tag("line", x1=left, x2=across(1000), y1=y, y2=y, class_="grid"))
        shapes.append(_tag("text", function, x=left - 10, y=y + 4, text_anchor="end"))
        for offset, dtype in enumerate(FLOAT_TYPES):
            if (found := worst.get((function, dtype), {}).get(quantity)) is not None:
                title = _tag("title", f"{function}, {dtype}: {found:g} units")
                cy = y + 2 * offset - 3
                shapes.append(_tag("circle", title, cx=across(found), cy=cy, r=3.5, class_=dtype))
    picture = _tag("svg", shapes, viewBox=f"0 0 {across(1000) + 25} {bottom + 20}", role="img")
    return _tag("figure", _tag("figcaption", _TITLES.get(quantity, quantity)), picture)


def _errors(report: Report) -> Iterator[_Markup]:
    worst = report.worst_errors()
    if not worst:
        return
    yield _tag("h2", "Worst errors")
    yield _tag(
        "p",
        "A unit is eps times the scale of the exact result: its size, plus how far it moves when "
        "each input moves by its own size. ",
        [_tag("span", f"● {name}", class_=f"key {name}") for name in FLOAT_TYPES],
    )
    checked = [q for q in report.limits if any(q in cell for cell in worst.values())]
    yield _tag("div", [_plot(q, report.limits[q], worst) for q in checked], class_="plots")


def _body(report: Report) -> Iterator[_Markup]:
    verdict = "failed" if report.failures else "passed"
    yield _tag("h1", "nanproof conformance ", _tag("span", verdict, class_=verdict))
    yield _tag(
        "p", f"{tally(report.ours)}, in {report.seconds:.0f} s: ", _tag("code", report.command)
    )
    yield _tag("p", ", ".join(map(" ".join, report.versions.items())), class_="quiet")
    yield _tag("h2", "Functions by backend and mode")
    legend = "✓ passed, ✓* with an expected failure, ✗ failed, · not run."
    yield _tag("p", f"{legend} Choose a cell to see its problems.")
    native = {name: reason for name, reason in report.targets.items() if "/native/" in name}
    ours = {name: reason for name, reason in report.targets.items() if name not in native}
    yield _matrix(report.ours, {**ours, AGREEMENT: ""})
    if report.not_run:
        yield _tag("h2", "Not run")
        yield _tag("ul", [_tag("li", sentence) for sentence in report.not_run])
    yield from _errors(report)
    graded = {result.function for result in report.natives if result.status != "not run"}
    natives = [result for result in report.natives if result.function in graded]
    if natives:
        yield _tag("h2", "The frameworks' own functions")
        yield _tag(
            "ul", [_tag("li", _tag("b", name), f": {text}") for name, text in GRADES.items()]
        )
        yield _matrix(natives, native)
    for key, results in grouped([*report.ours, *natives], lambda r: (r.function, r.target)).items():
        yield _problems(*key, results)


def render(report: Report) -> str:
    sheet = _Markup(files(__package__).joinpath("report.css").read_text(encoding="utf-8"))
    meta = _Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    head = _tag("head", meta, _tag("title", "nanproof conformance"), _tag("style", sheet))
    return f"<!doctype html>\n{_tag('html', head, _tag('body', _body(report)), lang='en')}\n"
