"""Definitions of the vector functions, for one row, and of attention, for one head."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from math import inf

from . import tape
from .context import INF, NAN, NOUGHT, Context, Mask, Row, if_infinite, kept
from .distributions import probabilities, strict_log_probs
from .tape import Input, Number, mp


def _has_nan(*rows: Row) -> bool:
    return any(entry.is_nan for row in rows for entry in row)


def _or_zero(row: Row, where: Mask) -> Row:
    """Return a row with constant zeros for its excluded entries."""
    return [entry if where is None or where[i] else Input(0) for i, entry in enumerate(row)]


def _length(context: Context, entries: Mapping[int, Number]) -> Number:
    return tape.sqrt(context.total({index: entry * entry for index, entry in entries.items()}))


def _heading(context: Context, row: Row) -> list[Number] | None:
    """Return a finite vector that points as `row` does, or None for a zero vector."""
    if not any(entry.value for entry in row):
        context.by_convention("a zero vector")
        return None
    if all(entry.is_finite for entry in row):
        return list(row)
    context.by_convention("an infinite vector")
    return [NOUGHT if entry.is_finite else Input(mp.sign(entry.value)) for entry in row]


def _unit(context: Context, heading: Sequence[Number]) -> list[Number]:
    scale = tape.reciprocal(_length(context, dict(enumerate(heading))))
    return [entry * scale for entry in heading]


def by_entry(context: Context, results: list[Number], vector: Mapping[int, Number]) -> list[Number]:
    """Return a result for each entry, with NaN derivatives if the vector holds an infinity."""
    sources = if_infinite(vector.values())
    return [context.alarm(y, sources if i in vector else []) for i, y in enumerate(results)]


def norm(context: Context, x: Row, where: Mask = None) -> Number:
    x = _or_zero(x, where)
    if _has_nan(x):
        return NAN
    if not all(entry.is_finite for entry in x):
        return context.alarm(INF, x)
    if not any(entry.value for entry in x):
        return context.singular("a zero vector")
    return _length(context, kept(x))


def normalize(context: Context, x: Row, where: Mask = None) -> list[Number]:
    x, inside = _or_zero(x, where), kept(x, where)
    heading = None if _has_nan(x) else _heading(context, x)
    unit = [NAN if _has_nan(x) else NOUGHT] * len(x) if heading is None else _unit(context, heading)
    return by_entry(context, [y if i in inside else NOUGHT for i, y in enumerate(unit)], inside)


def _of_pair(of_rows: Callable[[Context, Row, Row], Number]) -> Callable[..., Number]:
    def definition(context: Context, a: Row, b: Row, where: Mask = None) -> Number:
        a, b = _or_zero(a, where), _or_zero(b, where)
        if _has_nan(a, b):
            return NAN
        return context.alarm(of_rows(context, a, b), if_infinite([*a, *b]))

    return definition


@_of_pair
def cosine_similarity(context: Context, a: Row, b: Row) -> Number:
    first, second = _heading(context, a), _heading(context, b)
    if first is None or second is None:
        return NOUGHT
    pairs = zip(_unit(context, first), _unit(context, second), strict=True)
    return context.total({index: u * v for index, (u, v) in enumerate(pairs)})


@_of_pair
def angle(context: Context, a: Row, b: Row) -> Number:
    first, second = _heading(context, a), _heading(context, b)
    if first is None or second is None:
        return Number(mp.pi / 2)
    values = [(u.value, v.value) for u, v in zip(first, second, strict=True)]
    if all(u * y == v * x for (u, v), (x, y) in combinations(values, 2)):
        opposed = any(u * v < 0 for u, v in values)
        return context.singular("parallel vectors", Number(mp.pi if opposed else 0))
    pairs = list(enumerate(zip(_unit(context, first), _unit(context, second), strict=True)))
    apart = _length(context, {index: u - v for index, (u, v) in pairs})
    together = _length(context, {index: u + v for index, (u, v) in pairs})
    if apart.value <= together.value:
        return tape.atan(context.divisor(apart) / together) * 2
    return tape.atan(context.divisor(together) / apart) * -2 + Number(mp.pi)


def attention(
    context: Context,
    query: Sequence[Row],
    key: Sequence[Row],
    value: Sequence[Row],
    where: Sequence[Sequence[bool]] | None = None,
    bias: Sequence[Row] | None = None,
    scale: float | None = None,
    causal: bool | str = False,
    return_weights: bool = False,
) -> list[list[Number]]:
    """Return the output, or with `return_weights` the weights alone."""
    factor = 1 / mp.sqrt(len(query[0])) if scale is None else mp.mpf(scale)
    lead = {False: len(key), "lower_right": len(key) - len(query)}.get(causal, 0)
    results = []
    for i, asking in enumerate(query):
        scores = {}
        for j, offered in enumerate(key):
            hidden = (where and not where[i][j]) or (bias and bias[i][j].value == -inf)
            if j <= i + lead and not hidden:
                score = tape.add_up(q * k for q, k in zip(asking, offered, strict=True)) * factor
                scores[j] = score + bias[i][j] if bias else score
            elif not all(entry.is_finite for entry in (*offered, *value[j])):
                context.by_convention("padding that is not finite")
        log_weights = strict_log_probs(context, scores)
        if scores and if_infinite(asking):
            log_weights = None
            context.by_convention("an infinite query", context.alarm(NAN, asking))
        if log_weights is None:
            weights = dict.fromkeys(scores, NAN)
        else:
            weights = probabilities(context, log_weights)
        if return_weights:
            results.append([weights.get(j, NOUGHT) for j in range(len(key))])
        else:
            features = range(len(value[0]))
            results.append(
                [tape.add_up(w * value[j][d] for j, w in weights.items()) for d in features]
            )
    return results
