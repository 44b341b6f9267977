"""Time nanproof beside the calls that it replaces."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import nanproof as nf
from benchmarks import inputs, measure, near_ties, report, startup
from benchmarks.routes import Contest

FRAMEWORKS = {"numpy": "scipy", "torch": "torch", "jax": "jax", "tensorflow": "tensorflow"}
SECTIONS = ("main", "others", "ties", "scaling", "startup")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", choices=inputs.MAIN, default="cpu")
    add("--backend", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    add("--section", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--match", default="", help='keep the rows whose "route: function" holds this text')
    add("--seconds", type=float, default=0.5, help="least time for each cell (default: 0.5)")
    add("--chart", type=Path, help="draw the main section in this SVG or PNG file")
    options = parser.parse_args()
    options.backend = [name for name in options.backend if find_spec(FRAMEWORKS[name])]
    if options.device == "cuda":
        os.environ.setdefault("NANPROOF_KERNELS", "triton")
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if not find_spec("torch") or not import_module("torch").cuda.is_available():
            parser.error("--device cuda needs torch and a GPU that it can use")
    return options


def run(
    options: argparse.Namespace,
    cases: Sequence[inputs.Input],
    wanted: Callable[[Contest], bool] = lambda _: True,
) -> list[report.Result]:
    on_cpu, results = options.device == "cpu", []
    clock = measure.wall_clock if on_cpu else measure.cuda_events
    for name in options.backend:
        for case in cases:
            for contest in import_module(f"benchmarks.routes.{name}").contests(
                case, options.device
            ):
                label = f"{contest.route}: {contest.function}"
                if options.match not in label or not wanted(contest):
                    continue
                print(f"{label}, {case}", file=sys.stderr)
                calls = contest.ours, contest.peer, contest.copy
                # Value checks wait for a GPU, which the peers do not.
                with nf.checks("eager" if on_cpu else "off"):
                    times = measure.interleaved(calls, clock, options.seconds)
                    peaks = [measure.peak_bytes(c) if on_cpu else float("nan") for c in calls[:2]]
                results.append(report.Result(*contest[:3], contest.target, case, *times, *peaks))
    return results


def show(title: str, render: Callable[..., str], results: Sequence[report.Result]) -> None:
    if results:
        print(f"## {title}\n\n{render(results)}\n", flush=True)


def main() -> None:
    options, results = parse(), []
    if "main" in options.section:
        results = run(options, inputs.MAIN[options.device])
        show("Peer's time over ours; peak memory, ours / peer, in inputs", report.speedups, results)
        if options.chart and results:
            report.chart(results, options.chart)
    if "others" in options.section:
        results += run(options, inputs.OTHERS, lambda contest: contest.function == "log_softmax")
    results = [result for result in results if result.function == "log_softmax"]
    show("log_softmax in ms: ours / peer / a copy", report.times, results)
    if options.device == "cuda":
        show("Share of a device-to-device copy's bandwidth", report.bandwidth, results)
        return
    if "ties" in options.section:
        print(f"## Draws in a million that differ\n\n{near_ties.measure(options.backend)}\n")
    if "scaling" in options.section and "torch" in options.backend:
        options.backend, functions = ["torch"], ("log_softmax", "logsumexp", "cross_entropy")
        results = run(
            options,
            inputs.TENFOLD,
            lambda contest: contest.route == "torch" and contest.function.startswith(functions),
        )
        show("Ten times the input", report.scaling, results)
    if "startup" in options.section:
        print(f"## Start-up\n\n{startup.measure()}")


if __name__ == "__main__":
    main()
