"""Judge a sampler's draws against the exact distribution."""

import numpy as np

from ._calls import Outcome
from ._dtypes import Array
from ._judge import Miss, Verdict
from ._problems import Problem

#: A class that is missed less often than this by chance has to turn up.
_TOO_UNLIKELY = 1e-14


def _broken_rules(problem: Problem, log_probs: Array, draws: Array) -> dict[str, Array]:
    """Mark the rows that break each rule. Both arrays have one row for each distribution."""
    options, (rows, count) = problem.samples.options, draws.shape
    live = np.isfinite(log_probs)
    replacement = options.get("replacement", True)
    available = live.sum(axis=1, keepdims=True)
    valid = np.broadcast_to((0 if replacement else np.arange(count)) < available, draws.shape)
    inside = (draws >= 0) & (draws < live.shape[1])
    places = np.where(inside, draws, 0)
    broken = {
        "an invalid draw is not filled": ~valid & (draws != options["on_invalid"]),
        "a draw is out of range": valid & ~inside,
        "a dead class is drawn": valid & inside & ~np.take_along_axis(live, places, axis=1),
    }
    if not replacement:
        ordered = np.sort(np.where(valid, draws, -1 - np.arange(count)), axis=1)
        broken["a class is drawn twice"] = ordered[:, 1:] == ordered[:, :-1]
    if options.get("temperature") == 0:
        first = np.argsort(~live, axis=1, kind="stable")[:, : 1 if replacement else count]
        broken["a tie does not go to the lower index"] = valid & (draws != first)
    elif replacement:
        seen = np.zeros_like(live)
        seen[np.arange(rows)[:, None], places] = True
        missed = (-np.expm1(np.minimum(log_probs, 0))) ** count
        broken["a likely class is never drawn"] = live & ~seen & (missed < _TOO_UNLIKELY)
    return {rule: marks.any(axis=1) for rule, marks in broken.items()}


def judge_draws(problem: Problem, outcome: Outcome) -> Verdict:
    exact, *_ = problem.expected("value", 0, frozenset({"value"}))
    (draws,) = outcome.arrays["value"]
    axis, count = problem.layout.axis, problem.samples.options.get("num_samples")
    assert isinstance(axis, int)
    log_probs, unit = (np.moveaxis(problem.layout.place(x), axis, -1) for x in exact[:2])
    shape = log_probs.shape[:-1] + ((count,) if count else ())
    if draws.shape != shape:
        return Verdict(misses=[Miss("value", f"the draws have shape {draws.shape}, not {shape}")])
    width, draws = log_probs.shape[-1], draws.reshape(-1, count or 1)
    log_probs, settled = log_probs.reshape(-1, width), np.isfinite(unit.reshape(-1, width)[:, 0])
    verdict = Verdict()
    for rule, marks in _broken_rules(problem, log_probs, draws).items():
        if len(rows := np.flatnonzero(marks & settled)):
            example = problem.describe(int(problem.layout.samples.flat[rows[0]]))
            message = (
                f"{rule}: got {draws[rows[0], :8].tolist()}{' and more' * (draws.shape[1] > 8)}"
            )
            verdict.misses.append(Miss("value", message, example))
    if (dtype := outcome.dtypes["value"][0]) != outcome.index_dtype:
        verdict.misses.append(Miss("value", f"the draws are {dtype}, not {outcome.index_dtype}"))
    return verdict
