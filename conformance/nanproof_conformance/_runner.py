"""Run a selection: start the workers, judge what they return, and fill in the report."""

import platform
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from math import isfinite

import nanproof

from ._agreement import Agreement
from ._calls import QUANTITIES, Outcome
from ._draws import judge_draws
from ._grades import grade
from ._judge import Miss, Verdict, judge, measure
from ._matrix import DEVICES, FRAMEWORKS, Target
from ._modes import NATIVE, Framework
from ._problems import Problem
from ._process import CrashError, RoundTrip, Worker
from ._records import LIMITS
from ._report import AGREEMENT, Report, Result
from ._selection import CHOICES, Selection

_DEPENDENCIES = ("array-api-compat", "numba", "mpmath")
#: After this many crashes a target is given up.
_CRASHES = 3
_SLOWEST = ("torch/compile", "jax/", "tensorflow/function", "tensorflow/reloaded")

#: Is told how many calls are done, out of how many.
Progress = Callable[[int, int], None]


def run(selection: Selection, jobs: int = 1, progress: Progress = lambda *_: None) -> Report:
    """Run what is selected, in `jobs` workers at a time."""
    return _Run(selection, progress).report(jobs)


def _versions(frameworks: list[Framework]) -> dict[str, str]:
    found = {
        "nanproof": nanproof.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
    }
    for name in [*(name for each in frameworks for name in each.distributions), *_DEPENDENCIES]:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


class _Run:
    def __init__(self, selection: Selection, progress: Progress) -> None:
        self.selection, self.progress = selection, progress
        self.wanted = frozenset(selection.quantities)
        self.agreement = Agreement()
        self.done = self.total = 0
        self.judging = threading.Lock()  # the oracle's precision and caches are shared
        self.stopping = threading.Event()

    def report(self, jobs: int) -> Report:
        started = time.monotonic()
        report = Report(self.selection.command, _versions(self.selection.frameworks), dict(LIMITS))
        problems = self.selection.problems()
        with ThreadPoolExecutor(jobs) as pool:
            try:
                found = list(pool.map(self._devices, self.selection.frameworks))
                plan = self._plan(found, problems, report.targets)
                self.total = sum(len(own) for _, own in plan.values())
                # The slowest go first, so that they do not end up running alone.
                order = sorted(plan, key=lambda name: not name.startswith(_SLOWEST))
                running = {name: pool.submit(self._run_target, *plan[name]) for name in order}
                report.results = [result for name in plan for result in running[name].result()]
            finally:
                self.stopping.set()
        report.results += self._agreement(problems)
        report.not_run = list(self._omissions({d for each in found for d in each}))
        report.seconds = round(time.monotonic() - started, 1)
        return report

    def _plan(
        self, devices: list[list[str]], problems: list[Problem], reasons: dict[str, str]
    ) -> dict[str, tuple[Target, list[Problem]]]:
        """Give each target its problems, or else note in `reasons` why it has none."""
        plan = {}
        for framework, found in zip(self.selection.frameworks, devices, strict=True):
            for target, reason in self._targets(framework, found):
                own = [] if reason else self.selection.share_of(target.mode, problems)
                reasons[target.name] = reason or ("" if own else "no such inputs")
                if own:
                    plan[target.name] = target, own
        return plan

    def _devices(self, framework: Framework) -> list[str]:
        if not (framework.is_installed and self.selection.modes(framework)):
            return []
        named = [DEVICES[name.partition(":")[0]] for name in self.selection.device]
        emulated = [device.kind for device in named if device.emulated_by == framework.name]
        on_cpu = named and all(device.kind == "cpu" or device.emulated_by for device in named)
        if on_cpu or not framework.has_accelerators:
            return ["cpu", *emulated]
        try:
            with closing(Worker(Target(framework, framework.modes[0]))) as worker:
                return [*worker.devices, *emulated]
        except CrashError:
            return ["cpu", *emulated]  # where the crash happens again, and is reported

    def _targets(self, framework: Framework, devices: list[str]) -> Iterator[tuple[Target, str]]:
        """Yield each of a framework's targets, with the reason not to run it, if any."""
        chosen = self.selection.modes(framework)
        for device in devices or ["cpu"]:
            for mode in (*framework.modes, *([NATIVE] if NATIVE in chosen else [])):
                selected = mode in chosen and self.selection.wants_device(device)
                reason = "" if selected else "not selected"
                if (target := Target(framework, mode, device)).exists:
                    yield target, reason if framework.is_installed else "not installed"

    def _omissions(self, devices: set[str]) -> Iterator[str]:
        selection, kinds = self.selection, {device.partition(":")[0] for device in devices}
        absent = [kind for kind in DEVICES if kind not in kinds]
        real = {kind for kind, device in DEVICES.items() if not device.emulated_by}
        asked = {name.partition(":")[0] for name in selection.device} or real
        left_out = {
            "frameworks not found": [name for name, f in FRAMEWORKS.items() if not f.is_installed],
            "devices not found": [kind for kind in absent if kind in asked],
            "devices not selected": [kind for kind in DEVICES if kind not in asked],
            "dtypes not selected": [d for d in CHOICES["dtype"] if d not in selection.dtypes],
            "inputs not selected": [f for f in CHOICES["inputs"] if f not in selection.families],
            "derivatives left to --full": [q for q in QUANTITIES if q not in self.wanted],
        }
        for reason, names in left_out.items():
            if names:
                yield f"{reason}: {', '.join(names)}"
        if skipped := len(CHOICES["function"]) - len(selection.functions):
            yield f"functions not selected: {skipped} of {len(CHOICES['function'])}"

    def _run_target(self, target: Target, problems: list[Problem]) -> list[Result]:
        results, crashes = [], 0
        worker: Worker | RoundTrip | None = None
        start = RoundTrip if target.mode.reloads else Worker
        try:
            for problem in problems:
                if self.stopping.is_set():
                    break
                allowed = self.wanted.intersection(target.mode.quantities)
                quantities = tuple(name for name in problem.quantities if name in allowed)
                outcome = Outcome(not_run="the worker keeps crashing")
                if crashes < _CRASHES:
                    try:
                        worker = worker or start(target)
                        outcome = worker.run(problem.call(quantities))
                    except CrashError as crash:
                        # One that cannot even start will do no better a second time.
                        crashes += 1 if worker else _CRASHES
                        outcome, worker = Outcome(fault=str(crash)), None
                with self.judging:
                    results.append(self._judged(target, problem, outcome))
                    self.done += 1
                    self.progress(self.done, self.total)
        finally:
            if worker is not None:
                worker.close()
        return results

    def _judged(self, target: Target, problem: Problem, outcome: Outcome) -> Result:
        if outcome.not_run:
            return _result(target.name, problem, "not run", [Miss("call", outcome.not_run)])
        if target.mode == NATIVE:
            return _result(target.name, problem, *grade(problem, outcome, self.wanted))
        if outcome.fault:
            verdict = Verdict(misses=[Miss("call", outcome.fault, problem.describe(0))])
        elif problem.record.form == "draw":
            verdict = judge_draws(problem, outcome)
            self.agreement.add_draws(problem, target.name, outcome.arrays["value"][0])
        else:
            parts = measure(problem, outcome, self.wanted)
            verdict = judge(problem, outcome, parts)
            self.agreement.add_parts(problem, target.name, parts)
        status = "failed" if verdict.misses else "passed"
        alone = replace(
            self.selection.narrowed_to(problem),
            backend=(target.framework.name,),
            mode=(target.mode.name,),
            device=(target.device,),
        )
        return _result(target.name, problem, status, verdict.misses, verdict.errors, alone.command)

    def _agreement(self, problems: list[Problem]) -> Iterator[Result]:
        for problem in problems:
            if verdict := self.agreement.verdict(problem):
                status = "failed" if verdict.misses else "passed"
                command = self.selection.narrowed_to(problem).command
                yield _result(AGREEMENT, problem, status, verdict.misses, verdict.errors, command)


def _result(
    target: str,
    problem: Problem,
    status: str,
    notes: list[Miss],
    errors: dict[str, float] | None = None,
    repeat: str = "",
) -> Result:
    return Result(
        target,
        problem.record.name,
        problem.samples.dtype.name,
        problem.family,
        problem.name,
        status,
        {name: float(f"{e:.3g}") if isfinite(e) else None for name, e in (errors or {}).items()},
        notes,
        repeat if status == "failed" else "",
    )
