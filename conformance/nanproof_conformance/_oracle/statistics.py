"""Definitions of the sums, means and spreads, for one row."""

from collections.abc import Mapping
from math import inf

from . import tape
from .context import INF, NAN, NOUGHT, Context, Mask, Row, UnspecifiedError, if_infinite, kept
from .distributions import total_or_limit
from .tape import Number, mp
from .vectors import by_entry

Entries = Mapping[int, Number]


def _count(context: Context, entries: Entries) -> int:
    return sum(map(context.count, entries))


def _is_flat(entries: Entries) -> bool:
    return len({entry.value for entry in entries.values()}) <= 1


def _is_finite(entries: Entries) -> bool:
    return all(entry.is_finite for entry in entries.values())


def _squares(context: Context, entries: Entries) -> Number:
    return context.total({index: entry * entry for index, entry in entries.items()})


def _deviations(context: Context, entries: Entries) -> Entries:
    middle = context.total(entries) / _count(context, entries)
    if _is_flat(entries):  # a third, say, is rounded even here
        middle.value = next(iter(entries.values())).value
    return {index: entry - middle for index, entry in entries.items()}


def total(context: Context, x: Row, where: Mask = None) -> Number:
    return total_or_limit(context, kept(x, where))


def mean(context: Context, x: Row, where: Mask = None, weights: Row | None = None) -> Number:
    entries = {i: e for i, e in kept(x, where).items() if weights is None or weights[i].value != 0}
    if not entries:
        return context.by_convention("an empty row")
    if weights is not None and not all(0 < weights[i].value < inf for i in entries):
        return context.by_convention("a bad weight", NAN)
    if weights is None or not _is_finite(entries):
        return total_or_limit(context, entries) / _count(context, entries)
    share = tape.reciprocal(context.total({i: weights[i] for i in entries}))
    return context.total({i: context.probability(weights[i] * share) * entries[i] for i in entries})


def _weighted_var(context: Context, entries: Entries, weights: Row, correction: float) -> Number:
    whole = context.total({i: weights[i] for i in entries})
    shares = {i: weights[i] / whole for i in entries}
    middle = context.total({i: shares[i] * entries[i] for i in entries})
    if _is_flat(entries):
        middle.value = next(iter(entries.values())).value
    squares = {i: (entry - middle) * (entry - middle) for i, entry in entries.items()}
    spread = context.total({i: context.probability(shares[i]) * squares[i] for i in entries})
    return spread * whole / (whole - correction) if correction else spread


def var(
    context: Context, x: Row, where: Mask = None, weights: Row | None = None, correction: float = 0
) -> Number:
    entries = {i: e for i, e in kept(x, where).items() if weights is None or weights[i].value != 0}
    if weights is not None and not all(0 < weights[i].value < inf for i in entries):
        return context.by_convention("a bad weight", NAN)
    whole = mp.fsum(
        context.count(i) * (1 if weights is None else weights[i].value) for i in entries
    )
    freedom = whole - correction
    if any(entry.is_nan for entry in entries.values()):
        return NAN
    if 0 < abs(freedom) < 8 * context.dtype.working.eps * whole:
        raise UnspecifiedError(may_be_nan=True)  # rounding decides the sign
    if freedom > 0 and _is_finite(entries):
        if weights is not None:
            return context.result(_weighted_var(context, entries, weights, correction))
        return _squares(context, _deviations(context, entries)) / Number(freedom)
    sources = if_infinite(entries.values())
    sources += [weights[i] for i in entries] if weights is not None and sources else []
    if _is_flat(entries):
        return context.alarm(context.by_convention("a constant row"), sources)
    return (
        context.alarm(context.by_convention("an infinite entry", INF), sources)
        if freedom > 0
        else NAN
    )


def std(
    context: Context, x: Row, where: Mask = None, weights: Row | None = None, correction: float = 0
) -> Number:
    square = var(context, x, where, weights, correction)
    if square in context.loud:
        return square
    if square.value == 0:
        return context.singular("a constant row")
    return context.result(context.divisor(tape.sqrt(square))) if square.is_finite else square


def _scaled(
    context: Context, x: Row, where: Mask, eps: float, correction: float | None
) -> list[Number]:
    return by_entry(context, _over_root(context, x, where, eps, correction), kept(x, where))


def _over_root(
    context: Context, x: Row, where: Mask, eps: float, correction: float | None
) -> list[Number]:
    """Divide a row by its root mean square, after centring it if there is a `correction`."""
    entries: Entries = kept(x, where)
    freedom = _count(context, entries) - (correction or 0)
    if any(entry.is_nan for entry in entries.values()) or (freedom <= 0 and not _is_flat(entries)):
        return [NAN if index in entries else NOUGHT for index in range(len(x))]
    if not _is_finite(entries):
        context.by_convention("an infinite vector")
        signs = {i: tape.Input(0 if e.is_finite else mp.sign(e.value)) for i, e in entries.items()}
        entries, eps = signs, 0
    if entries and correction is not None:
        entries = _deviations(context, entries)
    square = (_squares(context, entries) / freedom if freedom > 0 else NOUGHT) + eps
    if square.value == 0:
        return [context.by_convention("a constant row")] * len(x)
    scale = tape.reciprocal(context.divisor(tape.sqrt(square)))
    return [entries[index] * scale if index in entries else NOUGHT for index in range(len(x))]


def standardize(
    context: Context, x: Row, where: Mask = None, correction: float = 0, eps: float = 0.0
) -> list[Number]:
    return _scaled(context, x, where, eps, correction)


def rms_normalize(context: Context, x: Row, where: Mask = None, eps: float = 0.0) -> list[Number]:
    return _scaled(context, x, where, eps, None)
