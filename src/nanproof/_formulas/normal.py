"""The standard normal distribution's tails, and its mass between two points.

All of it follows from the *hazard*, the density over the mass beyond a point. The hazard is close
to the point itself far out, so what is fitted is its *excess* over the point.
"""

import math

from nanproof._core.backend import Backend
from nanproof._core.series import polynomial
from nanproof._core.typing import Array

_ROOT_TAU = math.sqrt(math.tau)
_LOG_ROOT_TAU = math.log(_ROOT_TAU)

# A centre `c`, and `excess(z) * (z + c)` in powers of `(z - c) / (z + c)`, from `mpmath.chebyfit`.
_EXCESS_FITS = {
    "float32": (3.0, (
        1.698591929582619, -0.8415379255503918, 0.017163427038706273, 0.18567501691441662,
        -0.02544274724652664, -0.05443752547201655, 0.007766774664394796, 0.017711925810579388,
        -0.0011931170073906602, -0.00507739756712605, -0.00014786695593376975,
        0.0008391167334572625, 8.84545500150451e-05,
    )),
    "float64": (4.0, (
        1.8048571559157687, -1.1822045015192797, 0.40195670380623516, 0.06751792792283014,
        -0.13822449147914684, 0.0337036676512472, 0.0316565274896319, -0.020800454273858873,
        -0.004488589888986743, 0.00796141079607631, -0.00037358598026898405,
        -0.0024857901680142395, 0.0005948560376954562, 0.0006654877420034621,
        -0.0002892919343453747, -0.0001503099414745899, 0.00010488780723204895,
        2.5559015582861455e-05, -3.170894333965478e-05, -1.4060247434863265e-06,
        8.114491573713766e-06, -1.1708386948108753e-06, -1.6907513438144842e-06,
        5.856091601311411e-07, 2.5575598560518874e-07, -1.4360935380845031e-07,
        -2.0720960346813525e-08, 1.6032788795386732e-08,
    )),
}  # fmt: skip
_HERMITE_TERMS = {"float32": 5, "float64": 10}
# Keeps the width of an interval near 0 out of the subnormal range, which XLA flushes.
_MAGNIFIED = 2.0**60


def _excess(backend: Backend, z: Array) -> Array:
    """For a constant `z >= 0`."""
    centre, fit = _EXCESS_FITS[backend.dtype_of(z)]
    inverse = 1.0 / (z + centre)
    return polynomial(1.0 - 2 * centre * inverse, fit) * inverse


def log_mass_below(backend: Backend, x: Array) -> Array:
    xp, at = backend.xp, backend.stop_gradient(x)
    z, left = xp.abs(at), at < 0
    excess, exponent = _excess(backend, z), -0.5 * z * z
    hazard, density = z + excess, xp.exp(exponent) * (1 / _ROOT_TAU)
    tail = density / hazard
    # XLA's `log1p` loses digits near -0.4, so it is given the odds.
    logarithm = xp.log1p(xp.where(left, hazard - 1.0, tail / (1.0 - tail)))
    value = xp.where(left, exponent - _LOG_ROOT_TAU, 0.0) - logarithm

    fixed = xp.isinf(at) | xp.isinf(value)
    slope = xp.where(fixed, 0.0, xp.where(left, hazard, density / (1.0 - tail)))
    decay = xp.where(fixed, 0.0, xp.where(left, excess, at + slope))
    step = backend.change(xp.where(fixed, 0.0, x))
    return value + step * slope * (1.0 - 0.5 * step * decay)


def _mean_density(backend: Backend, u: Array, v: Array) -> Array:
    """The mean of the density within `h` of `m`, over that at `m`, for `u = m h` and `v = h h`.

    It is the sum of `He_n(m) h**n / (n + 1)!` over the even Hermite polynomials.
    """
    even, odd, total = u * u - v, u, backend.xp.zeros_like(u)
    for n in range(2, 2 * _HERMITE_TERMS[backend.dtype_of(u)] + 1, 2):
        total = total + even * (1 / math.factorial(n + 1))
        odd = u * even - n * v * odd
        even = u * odd - (n + 1) * v * even
    return 1.0 + total


def log_mass_between(backend: Backend, lo: Array, hi: Array) -> Array:
    """An interval is *narrow*, or else lies in the *tail* on one side, or else straddles 0."""
    xp, stop = backend.xp, backend.stop_gradient
    lo, hi = backend.broadcast_pair(lo, hi)
    is_proper = lo < hi
    improper = xp.where(xp.equal(lo, hi), xp.zeros_like(stop(lo)) - math.inf, math.nan)
    # By symmetry the bound that is nearer to 0 comes first.
    mirrored = hi < -lo
    near = xp.where(is_proper, xp.where(mirrored, -hi, lo), 0.0)
    far = xp.where(is_proper, xp.where(mirrored, -lo, hi), 1.0)
    a, b = stop(near), stop(far)

    scale = xp.where(b < 1 / _MAGNIFIED, _MAGNIFIED, xp.ones_like(b))
    width, middle = b * scale - a * scale, 0.5 * a + 0.5 * b
    is_narrow = (b - a <= 1.0) & ((b - a) * middle <= 1.0)
    half = xp.where(is_narrow, 0.5 * (b - a), 0.0)
    u, v = half * xp.where(is_narrow, middle, 0.0), half * half
    in_tail, straddles = ~is_narrow & (a >= 0), ~is_narrow & (a < 0)

    excess = _excess(backend, xp.abs(a))
    hazards = xp.abs(a) + excess, b + _excess(backend, b)
    # Where the interval straddles 0 these are the bounds' densities, times the same constant.
    at_near = xp.exp(xp.where(is_narrow, u - 0.5 * v, -0.5 * a * a))
    fall = xp.exp(xp.where(straddles, -0.5 * b * b, (a - b) * middle))
    outside = xp.where(straddles, (at_near / hazards[0] + fall / hazards[1]) * (1 / _ROOT_TAU), 0.0)
    beyond = xp.where(in_tail & (fall > 0), fall * (hazards[0] / hazards[1]), 0.0)
    # The mass, over the density at `point`.
    point = xp.where(is_narrow, middle, a)
    span = xp.where(is_narrow, width * _mean_density(backend, u, v), (1.0 - beyond) / hazards[0])
    offset = xp.where(scale > 1, _LOG_ROOT_TAU + math.log(_MAGNIFIED), _LOG_ROOT_TAU * scale)
    odds = outside / (1.0 - outside)
    value = xp.where(straddles, -xp.log1p(odds), xp.log(span) - offset - 0.5 * point * point)

    fixed = ~is_proper | xp.isinf(value) | xp.isinf(a)
    divisor = xp.where(fixed, 1.0, xp.where(straddles, (1.0 - outside) * _ROOT_TAU, span))
    by_near = xp.where(fixed, 0.0, xp.where(in_tail, 1.0, at_near) / divisor)
    by_far = xp.where(fixed, 0.0, xp.where(straddles, fall / divisor, by_near * fall))
    a, b = xp.where(by_near > 0, a, 0.0), xp.where(by_far > 0, b, 0.0)
    da, db = (
        backend.change(xp.where(fixed | xp.isinf(bound), 0.0, bound)) for bound in (near, far)
    )
    lost, gained = da * scale * by_near, db * scale * by_far
    # `by_near - a`, which would cancel in a tail.
    ahead = xp.where(in_tail & ~fixed, (excess + a * beyond) / (1.0 - beyond), 0.0)
    bend = lost * xp.where(in_tail, da * ahead, lost - da * a) + gained * (
        gained + db * b - 2.0 * lost
    )
    return xp.where(is_proper, value, improper) + (gained - lost - 0.5 * bend)
