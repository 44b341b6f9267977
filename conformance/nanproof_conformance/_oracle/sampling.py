"""Definitions of the filters, and of the distribution that a sampler draws from."""

from math import inf, log
from typing import Any

from .context import NAN, NEG_INF, Context, Mask, Row, UnspecifiedError, kept
from .distributions import live_log_probs
from .tape import Number, Real, exp_of, mp

# A sum this close to a threshold may fall on either side of it in float32.
_NEAR_TIE = 1e-5


def _reaches(mass: Real, threshold: Real) -> bool:
    if abs(mass - threshold) < _NEAR_TIE * threshold:
        raise UnspecifiedError
    return bool(mass >= threshold)


def _as_numbers(options: dict[str, Any]) -> dict[str, Any]:
    """Take this row's own entry of each option that differs by row. A seed changes no odds."""

    def own(name: str, value: Any) -> Any:
        if name == "where" or not isinstance(value, list):
            return value
        return value[0] or None if name == "top_k" else float(value[0].value)

    return {name: own(name, v) for name, v in options.items() if name not in ("seed", "step")}


def _survivors(
    context: Context,
    logits: Row,
    where: Mask = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> dict[int, Real] | None:
    """Return the masses of the classes that pass, largest first, or None for a NaN row."""
    copies = {index: Number(logit.value) for index, logit in kept(logits, where).items()}
    log_probs = live_log_probs(context, copies, temperature)
    if log_probs is None:
        return None
    live = [index for index, entry in log_probs.items() if not context.overflows(entry)]
    ranked = sorted(live, key=lambda index: (-logits[index].value, index))[:top_k]
    masses = [exp_of(log_probs[index].value) for index in ranked]
    if top_p is not None:
        goal = top_p * mp.fsum(masses)
        masses = [m for n, m in enumerate(masses) if not _reaches(mp.fsum(masses[:n]), goal)]
    if min_p is not None:
        masses = [mass for mass in masses if _reaches(mass, min_p * masses[0])]
    return dict(zip(ranked, masses, strict=False))


def filter_logits(context: Context, logits: Row, **filters: Any) -> list[Number]:
    passed = _survivors(context, logits, **_as_numbers(filters))
    if passed is None:
        present = kept(logits, filters.get("where"))
        return [NAN if index in present else NEG_INF for index in range(len(logits))]
    if filters.keys() == {"top_k"}:
        # It goes by rank alone, so it can keep a class that has no mass beside a logit of +inf.
        ranked = sorted(range(len(logits)), key=lambda index: -logits[index].value)
        passed = dict.fromkeys(ranked[: filters["top_k"]])
    return [logit if index in passed else NEG_INF for index, logit in enumerate(logits)]


def _log_shares(context: Context, masses: dict[int, Real] | None, length: int) -> list[Number]:
    """Return log-probabilities, finite for every live class however unlikely."""
    if masses is None:
        return [NAN] * length
    total = mp.fsum(mass * context.count(index) for index, mass in masses.items())
    return [
        Number(log(max(float(masses[index] / total), 1e-300))) if index in masses else NEG_INF
        for index in range(length)
    ]


def sample(context: Context, logits: Row, **options: Any) -> list[Number]:
    """Return the log-probability that a draw is each class."""
    return _log_shares(context, _survivors(context, logits, **_as_numbers(options)), len(logits))


def sample_probs(context: Context, probs: Row) -> list[Number]:
    """Return the log-probability that a draw is each class."""
    if any(prob.is_nan or prob.value < 0 for prob in probs):
        return _log_shares(context, None, len(probs))
    infinite = {index: mp.mpf(1) for index, prob in enumerate(probs) if prob.value == inf}
    positive = {index: prob.value for index, prob in enumerate(probs) if prob.value > 0}
    return _log_shares(context, infinite or positive, len(probs))
