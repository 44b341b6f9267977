"""Definitions of the softmax family, entropies and divergences, for one row."""

from collections.abc import Mapping
from math import inf
from typing import TypeAlias

from . import tape
from .context import (
    INF,
    NAN,
    NEG_INF,
    NOUGHT,
    Context,
    Mask,
    Row,
    UnspecifiedError,
    if_infinite,
    kept,
)
from .elementwise import logaddexp, xlogx
from .tape import Input, Number, Real, mp

LogProbs: TypeAlias = dict[int, Number]
#: A number, or the one entry that an array of temperatures has for this row.
Temperature: TypeAlias = float | list[Number]

#: A sum that is this many `eps` of its terms' sizes may have no digit right.
_CANCELLED = 2048


def _log_total(context: Context, shifted: Mapping[int, Number]) -> Number:
    """Return the log of the summed exponentials of a row whose maximum is 0."""
    masses = probabilities(context, shifted)
    top = max(shifted, key=lambda index: shifted[index].value)
    rest = mp.fsum(mass.value * (context.count(i) - (i == top)) for i, mass in masses.items())
    return tape.log(context.total(masses), excess=rest)


def live_log_probs(
    context: Context, logits: Mapping[int, Number], temperature: Temperature = 1.0
) -> LogProbs | None:
    """Return the log-probabilities of the live classes, or None for a NaN row."""
    divisor = temperature[0] if isinstance(temperature, list) else temperature
    heat = divisor.value if isinstance(divisor, Number) else divisor
    if not 0 <= heat < inf:
        context.by_convention("a bad temperature")
        if not logits:
            raise UnspecifiedError(may_be_nan=True)
        return None
    if any(logit.is_nan for logit in logits.values()):
        return None
    live = {index: logit for index, logit in logits.items() if logit.value > -inf}
    if not live:
        context.by_convention("an empty row")
        return {}
    top = max(logit.value for logit in live.values())
    if top == inf or heat == 0:
        context.by_convention("a logit of +inf" if top == inf else "temperature 0")
        winners = [index for index, logit in live.items() if logit.value == top]
        return dict.fromkeys(winners, Number(-mp.log(sum(map(context.count, winners)))))
    for logit in live.values():
        if isinstance(logit, Input):
            logit.size = logit.spread = top - logit.value
    shifted = {index: (logit - top) / divisor for index, logit in live.items()}
    log_total = -_log_total(context, shifted)
    return {index: entry + log_total for index, entry in shifted.items()}


def if_overflowed(temperature: Temperature, *rows: Mapping[int, Number]) -> list[Number]:
    """Return the logits above `-inf` and their temperature if one is `+inf`, and else nothing."""
    logits = [logit for row in rows for logit in row.values() if logit.value != -inf]
    given = temperature if isinstance(temperature, list) else []
    if any(x.is_nan for x in logits) or not all(0 <= x.value < inf for x in given):
        return []
    return [*logits, *given] if if_infinite(logits) else []


def strict_log_probs(
    context: Context, logits: Mapping[int, Number], temperature: Temperature = 1.0
) -> LogProbs | None:
    """As `live_log_probs`, but a row that holds `+inf` is a NaN row."""
    if sources := if_overflowed(temperature, logits):
        context.by_convention("a logit of +inf", context.alarm(NAN, sources))
        return None
    return live_log_probs(context, logits, temperature)


def _by_entry(
    context: Context, results: list[Number], logits: Mapping[int, Number], temperature: Temperature
) -> list[Number]:
    sources = if_overflowed(temperature, logits)
    return [
        context.alarm(result, sources if logits.get(index) in sources else [])
        for index, result in enumerate(results)
    ]


def probabilities(context: Context, log_probs: Mapping[int, Number]) -> dict[int, Number]:
    return {index: context.probability(tape.exp(entry)) for index, entry in log_probs.items()}


def log_softmax(
    context: Context, x: Row, where: Mask = None, temperature: Temperature = 1.0
) -> list[Number]:
    logits = kept(x, where)
    found = live_log_probs(context, logits, temperature)
    if found is None:
        found = dict.fromkeys(logits, NAN)
    return _by_entry(context, [found.get(i, NEG_INF) for i in range(len(x))], logits, temperature)


def softmax(
    context: Context, x: Row, where: Mask = None, temperature: Temperature = 1.0
) -> list[Number]:
    probs = [
        context.probability(tape.exp(entry)) if entry.is_finite else Number(mp.exp(entry.value))
        for entry in log_softmax(context, x, where, temperature)
    ]
    return _by_entry(context, probs, kept(x, where), temperature)


def _weighted_logsumexp(
    context: Context, x: Mapping[int, Number], weights: Row, return_sign: bool
) -> Number:
    x = {index: entry for index, entry in x.items() if weights[index].value != 0}
    limits = [
        weights[i].value * (inf if entry.is_finite else mp.exp(entry.value))
        for i, entry in x.items()
        if not (entry.is_finite and weights[i].is_finite)
    ]
    if limit := sum(limits):
        if mp.isnan(limit) or (limit < 0 and not return_sign):
            return NAN
        sources = if_overflowed(1.0, x)
        return context.alarm(INF, [*sources, *(weights[i] for i in x if x[i] in sources)])
    x = {index: entry for index, entry in x.items() if entry.is_finite}
    if not x:
        return NEG_INF
    top = max(entry.value for entry in x.values())
    for entry in x.values():
        entry.spread = top - entry.value
    terms = {index: tape.exp(entry - top) * weights[index] for index, entry in x.items()}
    size = context.total({index: abs(term) for index, term in terms.items()}).value
    total = context.total({index: _share(context, term / size) for index, term in terms.items()})
    if abs(total.value) < _CANCELLED * context.dtype.working.eps:
        raise UnspecifiedError(may_be_nan=True)  # rounding decides the sign
    if total.value < 0 and not return_sign:
        return NAN
    return tape.log(abs(total)) + Number(top + mp.log(size))


def _share(context: Context, term: Number) -> Number:
    return context.probability(term) if term.value > 0 else -context.probability(-term)


def logsumexp(
    context: Context,
    x: Row,
    where: Mask = None,
    weights: Row | None = None,
    return_sign: bool = False,
) -> Number:
    """Return the logarithm alone, also with `return_sign`."""
    if weights is not None:
        return _weighted_logsumexp(context, kept(x, where), weights, return_sign)
    live = {index: entry for index, entry in kept(x, where).items() if entry.value != -inf}
    if any(entry.is_nan for entry in live.values()):
        return NAN
    top = max((entry.value for entry in live.values()), default=-inf)
    if abs(top) == inf:
        return context.alarm(Number(top), if_overflowed(1.0, live))
    for entry in live.values():
        entry.spread = top - entry.value  # a shift moves the value, but no derivative
    return _log_total(context, {index: entry - top for index, entry in live.items()}) + top


def total_or_limit(context: Context, terms: Mapping[int, Number]) -> Number:
    if all(term.is_finite for term in terms.values()):
        return context.total(terms)
    return Number(sum(term.value for term in terms.values()))


def _proportions(context: Context, counts: Mapping[int, Number]) -> dict[int, Number] | None:
    """Return the shares of the counts that have one, or None for a NaN row."""
    if not all(count.value >= 0 for count in counts.values()):
        return None
    if infinite := [index for index, count in counts.items() if not count.is_finite]:
        context.by_convention("an infinite count")
        return dict.fromkeys(infinite, Number(1 / mp.mpf(sum(map(context.count, infinite)))))
    present = {index: count for index, count in counts.items() if count.value}
    if len(present) < len(counts):
        context.singular("a probability of 0")
    share = tape.reciprocal(context.total(present)) if present else NOUGHT
    shares = {index: count * share for index, count in present.items()}
    if sum(map(context.count, shares)) == 1:  # a reciprocal is rounded even here
        next(iter(shares.values())).value = mp.mpf(1)
    return shares


def _in_base(nats: Number, base: float | None) -> Number:
    return nats if base is None else nats / mp.log(base)


def entropy(
    context: Context,
    probs: Row,
    where: Mask = None,
    normalize: bool = False,
    base: float | None = None,
) -> Number:
    nats = (_entropy_of_counts if normalize else _entropy_of)(context, kept(probs, where))
    return _in_base(nats, base)


def _entropy_of_counts(context: Context, counts: Mapping[int, Number]) -> Number:
    shares = _proportions(context, counts)
    if shares is None:
        return NAN
    return -context.total({i: context.probability(p) * tape.log(p) for i, p in shares.items()})


def _entropy_of(context: Context, probs: Mapping[int, Number]) -> Number:
    if any(prob.value < 0 for prob in probs.values()):
        return context.by_convention("a negative probability", NAN)
    return -total_or_limit(context, {i: xlogx(context, prob) for i, prob in probs.items()})


def entropy_from_logits(
    context: Context, logits: Row, where: Mask = None, temperature: Temperature = 1.0
) -> Number:
    found = live_log_probs(context, kept(logits, where), temperature)
    if found is None:
        return NAN
    nats = -context.total({i: p * found[i] for i, p in probabilities(context, found).items()})
    return context.alarm(nats, if_overflowed(temperature, kept(logits, where)))


def kl_divergence(
    context: Context,
    p: Row,
    q: Row,
    where: Mask = None,
    normalize: bool = False,
    base: float | None = None,
) -> Number:
    return _in_base((_kl_of_counts if normalize else _kl)(context, p, q, where), base)


def _kl_of_counts(context: Context, p: Row, q: Row, where: Mask) -> Number:
    ours, theirs = (_proportions(context, kept(counts, where)) for counts in (p, q))
    if ours is None or theirs is None:
        return NAN
    if not ours.keys() <= theirs.keys():
        return INF
    logs = {i: tape.log(share) - tape.log(theirs[i]) for i, share in ours.items()}
    return context.total({i: context.probability(ours[i]) * logs[i] for i in ours})


def _kl(context: Context, p: Row, q: Row, where: Mask) -> Number:
    terms = {}
    for index in kept(p, where):
        mass, other = p[index], q[index]
        if mass.is_nan or other.is_nan:
            return NAN
        if mass.value < 0 or other.value < 0:
            return context.by_convention("a negative probability", NAN)
        if mass.value == 0:
            context.singular("a probability of 0")
        else:
            terms[index] = mass * (tape.log(mass) - tape.log(other)) if other.value else INF
    return total_or_limit(context, terms)


def _pair(
    context: Context, p: Mapping[int, Number], q: Mapping[int, Number], temperature: Temperature
) -> list[LogProbs | None]:
    """Return the log-probabilities of two rows. An overflow in one reaches both gradients."""
    context.alarm(NAN, if_overflowed(temperature, p, q))
    return [strict_log_probs(context, logits, temperature) for logits in (p, q)]


def kl_divergence_from_logits(
    context: Context,
    p_logits: Row,
    q_logits: Row,
    where: Mask = None,
    temperature: Temperature = 1.0,
) -> Number:
    log_p, log_q = _pair(context, kept(p_logits, where), kept(q_logits, where), temperature)
    if log_p is None or log_q is None:
        return NAN
    if any(context.overflows(entry) for entry in (*log_p.values(), *log_q.values())):
        raise UnspecifiedError  # such a class is live in exact arithmetic, and dead once rounded
    if not log_p.keys() <= log_q.keys():
        return INF
    masses = probabilities(context, log_p)
    return context.total({i: mass * (log_p[i] - log_q[i]) for i, mass in masses.items()})


def js_divergence_from_logits(
    context: Context,
    p_logits: Row,
    q_logits: Row,
    beta: float = 0.5,
    where: Mask = None,
    temperature: Temperature = 1.0,
) -> Number:
    log_p, log_q = _pair(context, kept(p_logits, where), kept(q_logits, where), temperature)
    if log_p is None or log_q is None:
        return NAN
    if not (log_p and log_q):
        return NOUGHT

    def part(own: LogProbs, other: LogProbs, share: Real) -> Number:
        """Return `share * KL(own, m)`, where `m / own = share + (1 - share) * other / own`."""
        terms = {}
        for i, mass in probabilities(context, own).items():
            gap = other[i] - own[i] if i in other else NEG_INF
            if abs(gap.value) < 1:
                log_ratio = tape.log1p(tape.expm1(gap) * (1 - share))
            else:
                log_ratio = logaddexp(context, Number(mp.log(share)), gap + mp.log(1 - share))
            terms[i] = mass * log_ratio
        return context.total(terms) * Number(-share)

    return part(log_p, log_q, mp.mpf(beta)) + part(log_q, log_p, 1 - mp.mpf(beta))


def weight_entropy(context: Context, w: Row, mode: str = "normalized_abs") -> Number:
    if mode == "softmax":
        return entropy_from_logits(context, w)
    if any(weight.is_nan for weight in w):
        return NAN
    sizes = {
        index: abs(weight)
        for index, weight in enumerate(w)
        if weight.value > 0 or (weight.value < 0 and mode != "positive")
    }
    nats = (_entropy_of_counts if mode == "normalized_abs" else _entropy_of)(context, sizes)
    return context.alarm(nats, if_infinite(sizes.values() if mode == "positive" else w))
