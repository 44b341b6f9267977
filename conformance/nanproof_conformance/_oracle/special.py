"""Definitions of the power, the normal distribution's tails and the rising factorial."""

from functools import cache
from math import inf

from . import tape
from .context import INF, NAN, NEG_INF, NOUGHT, Context, UnspecifiedError
from .elementwise import logsubexp
from .tape import Input, Number, Real, mp

#: The gamma functions are slow at the precision that the widest inputs get.
_GAMMA_BITS = 320


def power(context: Context, x: Input, p: Input) -> Number:
    is_whole = p.is_finite and p.value == mp.floor(p.value)
    if x.is_nan or p.is_nan or (x.value < 0 and not is_whole):
        return NAN
    sign = -1 if x.has_minus_sign and is_whole and p.value % 2 else 1
    if x.value == 0 and p.value in (1, 2):
        return x if p.value == 1 else x * x
    if x.value == 0 or not (x.is_finite and p.is_finite):
        context.singular("a base of 0")
        if p.value == 0 or abs(x.value) == 1:
            return Number(1)
        return Number(sign * inf) if (abs(x.value) > 1) == (p.value > 0) else NOUGHT
    log = mp.log(abs(x.value))
    if abs(p.value * log - mp.log(context.dtype.max)) < 8 * context.dtype.working.eps:
        raise UnspecifiedError  # rounding decides whether it overflows, and so has gradient 0
    if p.value * log > 1000:
        return Number(sign * inf)
    if x.value < 0:  # the exponent cannot move, though its rounding counts in the bound
        context.singular("a negative base")
        doubt = Input(float(p.value))
        return context.result(_positive_power(-x, doubt)) * sign
    return context.result(_positive_power(x, p))


def _positive_power(x: Number, p: Number) -> Number:
    return tape.exp(p * tape.log(x))


def log_ndtr(_: Context, x: Number) -> Number:
    if not x.is_finite:
        return NOUGHT if x.value == inf else x
    z = abs(x.value)
    # mpmath's erfc fails far out, where three more terms of the series leave less than z**-8.
    hazard = z + 1 / z - 2 / z**3 + 10 / z**5 if z > 1e6 else mp.npdf(z) / mp.ncdf(-z)
    log_density = -z * z / 2 - mp.log(2 * mp.pi) / 2
    if x.value < 0:
        value, slope = log_density - mp.log(hazard), hazard
    else:
        tail = tape.exp_of(log_density) / hazard
        value, slope = mp.log1p(-tail), tail * hazard / (1 - tail)
    second = -slope * (x.value + slope)
    return tape.of_one(x, value, slope, second, -slope - second * (x.value + 2 * slope))


def log_ndtr_interval(context: Context, lo: Number, hi: Number) -> Number:
    if not lo.value <= hi.value:
        return NAN
    if lo.value == hi.value:
        return NEG_INF
    if lo.value > 0:
        lo, hi = (-each if each.is_finite else Number(-each.value) for each in (hi, lo))
    return context.result(logsubexp(context, log_ndtr(context, hi), log_ndtr(context, lo)))


def log_rising_factorial(context: Context, x: Number, n: Number) -> Number:
    if x.value == 0 and 0 <= n.value < inf:
        context.singular("a base of 0")
        return NEG_INF if n.value else NOUGHT
    if not (x.value > 0 and n.value >= 0):
        return NAN
    if not (x.is_finite and n.is_finite):
        return INF if n.value else NOUGHT

    @cache
    def of_log_gamma(order: int, point: Real) -> Real:
        return mp.psi(order - 1, point) if order else mp.loggamma(point)

    def derivative(by_x: int, by_n: int) -> Real:
        with mp.workprec(_GAMMA_BITS):
            if by_n:
                return of_log_gamma(by_x + by_n, x.value + n.value)
            if n.value < x.value * 2.0**-120:
                return n.value * of_log_gamma(by_x + 1, x.value)
            return of_log_gamma(by_x, x.value + n.value) - of_log_gamma(by_x, x.value)

    return context.result(tape.of_two(x, n, derivative))
