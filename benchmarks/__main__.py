"""Time nanproof beside the calls that it replaces, and print the tables of the docs."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from benchmarks import inputs, measure, near_ties, report, startup
from benchmarks.calls import SUBJECTS
from benchmarks.contest import Result, Timer
from benchmarks.frameworks import Framework

FRAMEWORKS = {"numpy": "scipy", "torch": "torch", "jax": "jax", "tensorflow": "tensorflow"}
SECTIONS = {
    "cpu": (
        *("functions", "shapes", "others", "unusual", "penalty"),
        *("edges", "portable", "scaling", "startup", "ties"),
    ),
    "cuda": ("check", "functions", "shapes"),
}

EVERY = [(name, gradient) for name in SUBJECTS for gradient in (False, True)]
#: What is timed on every shape: on all frameworks, and then on some.
COMMON = [("log_softmax", False), ("cross_entropy", True)]
FAMILY = [("softmax", False), ("logsumexp", False)]
GRAPHS = ("tf.function", "TensorFlow XLA")
MORE = {
    **{name: [("log_softmax", True)] for name in GRAPHS},
    "NumPy": FAMILY,
    "torch": [
        *FAMILY,
        ("log_softmax", True),
        ("entropy_from_logits", False),
        ("kl_divergence_from_logits", False),
        ("xlogx", False),
        ("nan_to_num", False),
        *((name, False) for name in SUBJECTS if name.partition(",")[0] == "sample"),
    ],
}
LEAN = ["cross_entropy", "entropy_from_logits", "log_softmax", "softmax", "logsumexp"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", choices=SECTIONS, default="cpu")
    add("--backend", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    add("--section", nargs="+", choices=sorted({s for own in SECTIONS.values() for s in own}))
    add("--match", default="", help='keep the rows whose "framework: function" matches this regex')
    add("--seconds", type=float, default=0.3, help="least time for each cell (default: 0.3)")
    add("--chart", type=Path, help="draw the shapes section in this SVG or PNG file")
    options = parser.parse_args()
    options.backend = [name for name in options.backend if find_spec(FRAMEWORKS[name])]
    options.section = options.section or SECTIONS[options.device]
    if options.device == "cuda":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if not find_spec("torch") or not import_module("torch").cuda.is_available():
            parser.error("--device cuda needs torch and a GPU that it can use")
    return options


def show(
    title: str, render: Callable[..., str], results: Iterable[Result], **options: bool
) -> None:
    if results := list(results):
        print(f"## {title}\n\n{render(results, **options)}\n", flush=True)


def every_function(timer: Timer, ways: Sequence[Framework], device: str) -> None:
    title = "peer's time over ours, alone / with the gradient"
    for way in (way for way in ways if way.name == "torch"):
        results = timer.run(way, EVERY, inputs.SIZES[device])
        show(f"On torch: {title}", report.functions, results, memory=True)
    # Eager JAX differs little from jax.jit, and torch.compile calls the same kernels as torch.
    # Name one in --match to have it.
    left_out = ["torch", *(name for name in ("JAX", "torch.compile") if name not in timer.match)]
    large = inputs.SIZES[device][:1]
    results = (r for way in ways if way.name not in left_out for r in timer.run(way, EVERY, large))
    show(f"Elsewhere, on {large[0]}: {title}", report.functions, results, memory=False)


def every_shape(timer: Timer, ways: Sequence[Framework], options: argparse.Namespace) -> None:
    cases, results = inputs.SHAPES[options.device], []
    for way in ways:
        subjects = [*COMMON, *MORE.get(way.name, ())]
        if options.device == "cuda":  # sorting these inputs would take gigabytes
            subjects = [pair for pair in subjects if SUBJECTS[pair[0]].moving]
        results += timer.run(way, subjects, cases)
    show(
        "Peer's time over ours; peak memory, ours / the peer's, in inputs", report.speedups, results
    )
    if options.device == "cuda":
        copies = (
            r for r in results if r.label in ("log_softmax", "softmax", "xlogx", "nan_to_num")
        )
        show("Share of a copy's bandwidth, ours / the peer's", report.bandwidth, copies)
    if options.chart and results:
        report.chart(results, options.chart)


def portable(timer: Timer, torch: Framework) -> None:
    """The route is chosen once for a process, so this section runs in one of its own."""
    if os.environ.get("NANPROOF_KERNELS") != "portable":
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--section", "portable"]
        subprocess.run(command, env=os.environ | {"NANPROOF_KERNELS": "portable"}, check=True)
        return
    subjects = [(name, True) for name in (*LEAN, "kl_divergence_from_logits")]
    results = timer.run(torch, subjects, inputs.PORTABLE, peer_dtype="float32")
    show("The portable route, beside torch computing in float32", report.each_input, results)


def main() -> None:
    measure.keep_freed_memory()
    options = parse()
    timer, sections = Timer(options.seconds, options.match), options.section
    if "check" in sections:
        backends = ",".join(name for name in options.backend if name in ("torch", "jax"))
        suite = ["conformance", "--full", "--device", options.device, "--backend", backends]
        subprocess.run([sys.executable, "-m", "nanproof", *suite], check=True)
    modules = [import_module(f"benchmarks.frameworks.{name}") for name in options.backend]
    ways = [way for module in modules for way in module.ways(options.device)]
    torch = next((way for way in ways if way.name == "torch"), None)
    if "functions" in sections:
        every_function(timer, ways, options.device)
    if "shapes" in sections:
        every_shape(timer, ways, options)
    if "others" in sections:
        results = (r for way in ways for r in timer.run(way, COMMON[:1], inputs.OTHERS))
        show("log_softmax on other inputs: peer's time over ours", report.one_function, results)
    graphs = [way for way in ways if way.name in GRAPHS]
    if "unusual" in sections:
        subjects = [(name, True) for name in LEAN[1:]]
        results = (r for way in graphs for r in timer.run(way, subjects, inputs.UNUSUAL))
        show("Unusual rows in TensorFlow graphs, with the gradient", report.each_way, results)
    if "penalty" in sections:
        results = (
            r for way in graphs for r in timer.run(way, [("weight_entropy", True)], inputs.WEIGHTS)
        )
        show("The entropy penalty with its gradient, in graphs", report.one_function, results)
    if "edges" in sections and torch:
        subjects = [(name, True) for name in SUBJECTS if name.startswith("segment")]
        show("A million edges", report.each_input, timer.run(torch, subjects, inputs.EDGES[:1]))
    if "portable" in sections and torch:
        portable(timer, torch)
    if "scaling" in sections and torch:
        results = timer.run(torch, [*COMMON, ("logsumexp", False)], inputs.TENFOLD)
        subjects = [("segment_softmax", True), ("logcumsumexp", True)]
        results = chain(results, timer.run(torch, subjects, inputs.EDGES))
        show("Ten times the input", report.scaling, results)
    if "startup" in sections and "numpy" in options.backend:
        print(f"## A short script\n\n{startup.short_script()}\n", flush=True)
    if "startup" in sections and torch:
        print(f"## The first call\n\n{startup.measure(options.match)}\n", flush=True)
    if "ties" in sections:
        print(f"## Draws in a million that differ\n\n{near_ties.measure(options.backend)}\n")


if __name__ == "__main__":
    main()
