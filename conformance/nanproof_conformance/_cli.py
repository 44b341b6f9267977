"""The `nanproof conformance` command."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ._catalogue import FAMILIES
from ._matrix import BACKEND_ALIASES, framework_named
from ._report import Report
from ._reports import html, junit, support, text
from ._runner import run
from ._selection import CHOICES, Selection

_WRITERS: dict[str, Callable[[Report], str]] = {
    "json": Report.to_json,
    "junit": junit.render,
    "html": html.render,
}
_BAR_WIDTH = 30
#: By option, what its other names stand for.
_ALIASES = {"backend": BACKEND_ALIASES, "device": {"gpu": "cuda,mps"}}
_OTHERS = {"backend": ["or any array API library that is installed"]}


def _names(option: str) -> Callable[[str], list[str]]:
    def parse(value: str) -> list[str]:
        names, aliases = [], _ALIASES.get(option, {})
        for name in map(str.strip, value.split(",")):
            kind = re.sub(r":\d+$", "", name) if option == "device" else name
            if option == "backend" and (framework := framework_named(name)):
                names.append(framework.name)
                continue
            if kind not in (known := [*CHOICES[option], *aliases]):
                choices = ", ".join([*known, *_OTHERS.get(option, ())])
                raise argparse.ArgumentTypeError(f"unknown name {name!r}; choose from {choices}")
            names += [each + name[len(kind) :] for each in aliases.get(kind, kind).split(",")]
        return names

    return parse


def _at_least(least: int) -> Callable[[str], int]:
    def parse(value: str) -> int:
        if not value.isdecimal() or int(value) < least:
            raise argparse.ArgumentTypeError(f"{value!r} is not a whole number of at least {least}")
        return int(value)

    return parse


def _writable(value: str) -> Path:
    path = Path(value)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {value!r}")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nanproof conformance",
        description="Check nanproof against exact arithmetic on every framework and device found.",
        epilog="The exit status is 0 if all that ran passed, 1 on a failure and 2 on bad usage.",
    )
    choose = parser.add_argument_group("selection", "Each takes names, separated by commas.")
    for option, names in CHOICES.items():
        listed = [f"{n} ({FAMILIES[n]})" for n in names] if option == "inputs" else names
        aliases = [f"{alias} (for {meant})" for alias, meant in _ALIASES.get(option, {}).items()]
        choose.add_argument(
            f"--{option}",
            type=_names(option),
            action="extend",
            metavar="NAMES",
            help=", ".join([*listed, *aliases, *_OTHERS.get(option, ())]),
        )
    add = parser.add_argument
    add("--full", action="store_true", help="run every mode, dtype, input and derivative")
    add("--native", action="store_true", help="grade the frameworks' own functions too")
    add("--seed", type=_at_least(0), default=0, help="seed of the random inputs (default: 0)")
    jobs = min(os.cpu_count() or 1, 4)
    add("--jobs", type=_at_least(1), default=jobs, help=f"workers at a time (default: {jobs})")
    for form in _WRITERS:
        add(f"--{form}", type=_writable, metavar="FILE", help=f"write the report as {form}")
    add("--load", type=Path, metavar="FILE", help="show a report saved by --json; run nothing")
    add("--list", action="store_true", help="show the functions and modes covered; run nothing")
    return parser


class _ProgressBar:
    """Redraws one line on a terminal, and writes a line for each tenth to anything else."""

    def __init__(self) -> None:
        self.on_terminal = sys.stderr.isatty()
        self.tenths = 0

    def __call__(self, done: int, total: int) -> None:
        bar = f"[{'#' * (_BAR_WIDTH * done // total):<{_BAR_WIDTH}}] {done}/{total}"
        if self.on_terminal:
            print(f"\r{bar}", end="" if done < total else "\n", file=sys.stderr, flush=True)
        elif 10 * done // total > self.tenths:
            self.tenths = 10 * done // total
            print(bar, file=sys.stderr, flush=True)


def _why_nothing_ran(report: Report) -> str:
    usable = [name for name, reason in report.targets.items() if reason != "not installed"]
    reasons = dict.fromkeys(note.message for result in report.ours for note in result.notes)
    if "no such inputs" in report.targets.values():
        reasons["the selected modes and functions have no inputs of this kind and dtype"] = None
    missing = [sentence for sentence in report.not_run if "not found" in sentence]
    choices = f"The choices here, as backend/mode/device, are {', '.join(usable)}"
    return "\n  ".join(["this selection runs nothing.", *reasons, *missing, choices])


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the conformance suite, as `nanproof conformance` does.

    Parameters
    ----------
    arguments : sequence of str, optional
        The command's options. By default, those of this process.

    Returns
    -------
    int
        0 if all that ran passed, and 1 on a failure. Bad usage raises ``SystemExit(2)``.
    """
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.list:
        print(support.functions(), support.modes(), sep="\n\n")
        return 0
    if options.load:
        try:
            report = Report.from_json(options.load.read_bytes())
        except (OSError, ValueError) as error:
            parser.error(f"cannot load {options.load}: {error}")
    else:
        names = {name: tuple(dict.fromkeys(getattr(options, name) or ())) for name in CHOICES}
        selection = Selection(**names, seed=options.seed, full=options.full, native=options.native)
        try:
            report = run(selection, options.jobs, _ProgressBar())
        except KeyboardInterrupt:
            return 130
        if not report.ran_anything:
            parser.error(_why_nothing_ran(report))
    for form, render in _WRITERS.items():
        if path := getattr(options, form):
            path.write_text(render(report), encoding="utf-8")
    print(text.render(report), end="")
    return 1 if report.failures else 0
