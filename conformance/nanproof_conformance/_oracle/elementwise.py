"""Definitions of the functions that work entry by entry.

Arithmetic on an infinity gives a new `Number` with no history, which makes it a constant.
"""

from math import inf

from . import tape
from .context import INF, NAN, NEG_INF, NOUGHT, Context
from .tape import Input, Number, mp


def replace_nan(_: Context, x: Number, value: Number | float = 0.0) -> Number:
    if not x.is_nan:
        return x
    return value if isinstance(value, Number) else Number(value)


def nan_to_num(
    context: Context,
    x: Number,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Number:
    if x.value == inf:
        return Number(context.dtype.max if posinf is None else posinf)
    if x.value == -inf:
        return Number(-context.dtype.max if neginf is None else neginf)
    return replace_nan(context, x, nan)


def log_where(_: Context, condition: bool, x: Number, fill: float = 0.0) -> Number:
    """Define `apply_where` for the logarithm, which the suite applies to positive numbers."""
    return tape.log(x) if condition else Number(fill)


def multiply_no_nan(context: Context, x: Number, y: Number) -> Number:
    if x.is_finite and y.is_finite:
        return x * y
    if y.value == 0:
        return context.singular("zero times a number that is not finite")
    return Number(x.value * y.value)


def divide_no_nan(context: Context, x: Number, y: Number) -> Number:
    if y.value == 0:
        return context.singular("a zero denominator")
    return x / y if x.is_finite and y.is_finite else Number(x.value / y.value)


def xlogx(context: Context, x: Number) -> Number:
    return xlogy(context, x, x)


def xlogy(context: Context, x: Number, y: Number) -> Number:
    if x.is_nan or y.is_nan:
        return NAN
    if x.is_finite and 0 < y.value < inf:
        return x * tape.log(y)
    if x.value == 0:
        return context.singular("zero times a logarithm that is not finite")
    return NAN if y.value < 0 else Number(x.value * mp.log(y.value))


def log1mexp(_: Context, x: Number) -> Number:
    if x.is_nan or x.value > 0:
        return NAN
    if x.value == 0:
        return NEG_INF
    if x.value == -inf:
        return NOUGHT
    return tape.log(-tape.expm1(x), excess=-tape.exp_of(x.value) if x.value < -1 else None)


def logaddexp(_: Context, x: Number, y: Number) -> Number:
    if x.is_nan or y.is_nan:
        return NAN
    low, high = sorted((x, y), key=lambda number: number.value)
    if not (low.is_finite and high.is_finite):
        return high
    return high + tape.log1p(tape.exp(low - high))


def logsubexp(context: Context, x: Number, y: Number) -> Number:
    if x.is_nan or y.is_nan or y.value > x.value or y.value == inf:
        return NAN
    if x.value == inf or y.value == -inf:
        return x
    return NEG_INF if x.value == y.value else x + log1mexp(context, context.divisor(y - x))


def softplus(context: Context, x: Number) -> Number:
    return logaddexp(context, x, NOUGHT)


def log_sigmoid(context: Context, x: Number) -> Number:
    if not x.is_finite:
        return NOUGHT if x.value == inf else x
    return -softplus(context, -x)


def sqrt(context: Context, x: Number) -> Number:
    if x.is_nan or x.value < 0:
        return NAN
    if x.value == 0:
        return context.singular("the square root of zero")
    return tape.sqrt(x) if x.is_finite else INF


def log_softplus(context: Context, x: Number) -> Number:
    if not x.is_finite or x.value < -50_000:  # there the difference from x is out of any range
        return x
    return tape.log(softplus(context, x))


def inverse_softplus(context: Context, x: Number) -> Number:
    return logsubexp(context, x, NOUGHT)


def log_cosh(context: Context, x: Number) -> Number:
    if not x.is_finite:
        return Number(abs(x.value))
    if abs(x.value) > 1:
        return logaddexp(context, x, -x) - Number(mp.log(2))
    twice_sinh = tape.expm1(x * 0.5) - tape.expm1(x * -0.5)
    return tape.log1p(twice_sinh * twice_sinh * 0.5)


def atan2(context: Context, y: Input, x: Input) -> Number:
    if x.is_nan or y.is_nan:
        return NAN
    across, up = (-each if each.has_minus_sign else each for each in (x, y))
    if not (x.is_finite and y.is_finite):
        angle = Number(mp.atan2(not y.is_finite, not x.is_finite))
    elif x.value == y.value == 0:
        angle = context.singular("the origin")
    elif up.value <= across.value:
        angle = tape.atan(up / context.divisor(across))
    else:
        angle = -tape.atan(across / context.divisor(up)) + mp.pi / 2
    angle = -angle + mp.pi if x.has_minus_sign else angle
    return -angle if y.has_minus_sign else angle


def kl_estimate(context: Context, log_p: Number, log_q: Number, where: bool = True) -> Number:
    if not where:
        return NOUGHT
    if log_p.value == log_q.value == -inf:
        return context.by_convention("a draw that neither allows")
    d = log_q - log_p
    if not d.is_finite or d.value > 1000:
        return NAN if d.is_nan else INF
    return tape.expm1(d) - d
