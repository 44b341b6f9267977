"""Grade anyone's function by the oracle, telling a wrong result from another convention.

Both `--native` and `assert_accurate(..., like=...)` go by this.
"""

from math import sqrt

import numpy as np

from ._calls import Outcome
from ._dtypes import Array
from ._judge import Miss, Part, explain, measure, plainest
from ._problems import Problem
from ._records import LIMITS

#: From worst to best.
GRADES = {
    "wrong": "mathematics gives an answer, and this is not it",
    "inexact": "outside nanproof's error bound, but by less than sqrt(eps), absolute or relative",
    "differs": "another convention, where mathematics gives no answer",
    "same": "within nanproof's error bound",
}


def _conventions(problem: Problem, part: Part, wanted: frozenset[str]) -> Array:
    """Name, for each entry, the convention that its expected value rests on, if any."""
    answers = problem.samples.readings(wanted)[0]
    is_value = part.quantity == "value"
    reasons = np.array([a.value_convention if is_value else a.slope_convention for a in answers])
    reasons = np.broadcast_to(reasons.reshape(-1, *[1] * (part.got.ndim - 1)), part.got.shape)
    if is_value:
        return reasons
    argument = problem.samples.arrays[list(problem.samples.tangents)[part.number]]
    return np.where(np.isfinite(argument), reasons, "an input that is not finite")


def grade(problem: Problem, outcome: Outcome, wanted: frozenset[str]) -> tuple[str, list[Miss]]:
    """Return the worst grade that any entry earns, and the plainest example of each that occurs."""
    if outcome.fault:
        return "differs", [Miss("call", outcome.fault)]
    found: dict[str, Miss] = {}
    for part in measure(problem, outcome, wanted):
        if isinstance(part, Miss):
            found.setdefault("wrong", part)
            continue
        off = part.errors > LIMITS[part.quantity]
        reasons, want = _conventions(problem, part, wanted), part.exact.value
        with np.errstate(all="ignore"):
            eps = problem.precision(part.quantity, part.number).eps
            slack = sqrt(eps) * np.maximum(np.abs(want), 1)
            near = np.isfinite(want) & (np.abs(part.got - want) <= slack)
        defined = off & (reasons == "")
        marks = {"wrong": defined & ~near, "inexact": defined & near, "differs": off & ~defined}
        for name, marked in marks.items():
            if marked.any() and name not in found:
                marked = plainest(problem, marked)
                miss = explain(problem, part, marked)
                reason = reasons.flat[np.where(marked, part.errors, -1).argmax()]
                prefix = f"{name} at {reason}" if reason else name
                found[name] = miss._replace(message=f"{prefix}: {miss.message}")
    earned = [name for name in GRADES if name in found]
    return (earned[0] if earned else "same"), [found[name] for name in earned]
