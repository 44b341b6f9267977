"""Closed forms, as in `closed_forms`, of the functions that sum squares."""

import math

from nanproof._core import graph
from nanproof._core.dtypes import LARGEST, SMALLEST_NORMAL
from nanproof._core.graph import ClosedForm, Node, isinf, lift, row_max, row_sum, sqrt, where
from nanproof._formulas.closed_forms import Option, masked
from nanproof._formulas.moments import LARGEST_UNSCALED, scale_for_squares


def norm(dtype: str, x: Node) -> ClosedForm:
    """Only a row whose squares could leave the range is scaled, and by a product."""
    peak, tiny = row_max(abs(x)), SMALLEST_NORMAL[dtype]
    ordinary = (peak > tiny**0.25) & (peak < tiny**-0.25)
    scale = where(
        ordinary, 1.0, 1.0 / where(peak < tiny, tiny, where(peak > 1 / tiny, 1 / tiny, peak))
    )
    rows = x * scale
    length = sqrt(row_sum(rows * rows))
    value = length / scale
    fixed, fixed_slope = length.equals(0.0) | isinf(value), where(isinf(peak), math.nan, 0.0)
    return ClosedForm(value, lambda g: [where(fixed, fixed_slope, rows * (1.0 / length) * g)])


def standardize(dtype: str, x: Node, mask: Option, eps: Option, correction: Node) -> ClosedForm:
    """The deviations from a first mean, and their squares, are summed in the same pass.

    The gradient is `(g - mean(g) - y * sum(g * y) / freedom) / sqrt(var + eps)`.
    """
    count, largest = row_sum(masked(mask, lift(1.0), 0.0)), LARGEST[dtype]
    high, low = row_max(masked(mask, x, -math.inf)), -row_max(masked(mask, -x, -math.inf))
    flat, peak = ~(high > low), where(high > -low, high, -low)
    infinite, share = peak.equals(math.inf), 1.0 / where(count > 0.0, count, 1.0)
    eps = lift(0.0) if eps is None else where((eps >= 0.0) & (eps < math.inf), eps, math.nan)
    size = where(sqrt(eps) > peak, sqrt(eps), peak)
    scale = where(infinite, 0.0, scale_for_squares(graph, size, lift(1.0)))

    # A sum that has overflowed gives way to one that has lost only what is too small to matter.
    plain, shrunk = (row_sum(masked(mask, terms, 0.0)) for terms in (x, x * (1 / LARGEST_UNSCALED)))
    mean = where(abs(plain) < math.inf, plain * share * scale, shrunk * share)
    mean = where(flat, high * scale, mean)
    mean = where(infinite, where(flat, where(high > 0.0, 1.0, -1.0), 0.0), mean)
    width, floor = where(flat, 0.0, high * scale - low * scale), sqrt(eps) * scale
    width = where(infinite, 1.0, where(floor > width, floor, width))
    unit = where(width < SMALLEST_NORMAL[dtype], 0.0, 1.0 / width)

    rows = where(x.equals(math.inf), 1.0, where(x.equals(-math.inf), -1.0, x * scale)) - mean
    small = masked(mask, rows * unit, 0.0)
    error = row_sum(masked(mask, rows, 0.0)) * share
    squares = row_sum(small * small) - error * unit * (error * unit) * count
    # The two extremes alone give this much, whatever the subtraction has lost.
    least = where(flat | infinite, 0.0, (high * scale - low * scale) * unit)
    squares = where(squares < 0.5 * least * least, 0.5 * least * least, squares)
    freedom = where(count > correction, count - correction, where(flat, math.inf, math.nan))
    factor = where(scale * unit > largest, largest, scale * unit)
    square = squares / freedom + eps * factor * factor
    inverse = 1.0 / sqrt(where(square.equals(0.0), 1.0, square))

    def gradients(g: Node) -> list[Option]:
        g = masked(mask, g, 0.0)
        y = masked(mask, (x * scale - mean - error) * (unit * inverse), 0.0)
        along = row_sum(g * y)
        of_x = (g - row_sum(g) * share - y * (along / freedom)) * (unit * inverse) * scale
        of_eps = -0.5 * along * (factor * inverse) * (factor * inverse)
        of_x, of_eps = (where(infinite, math.nan, gradient) for gradient in (of_x, of_eps))
        return [masked(mask, of_x, 0.0), None, of_eps]

    return ClosedForm(masked(mask, (rows - error) * (unit * inverse), 0.0), gradients)
