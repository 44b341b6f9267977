"""Lengths and directions of rows, with no overflow or underflow on the way."""

from nanproof._core.backend import Backend
from nanproof._core.typing import Array
from nanproof._formulas.guards import (
    division_headroom,
    is_zero,
    with_value,
    zero_unless_nan,
)
from nanproof._formulas.overflow import alarm

# Brings what a tiny angle is made of out of the subnormal range, which XLA and TensorFlow flush.
MAGNIFICATION = 2.0**40


def largest_magnitude(backend: Backend, x: Array) -> Array:
    return backend.max(
        backend.xp.where(backend.xp.isnan(x), 0.0, backend.xp.abs(backend.stop_gradient(x)))
    )


class Scaled:
    """Rows divided by their largest magnitude, so that their squares stay in range."""

    def __init__(self, backend: Backend, x: Array) -> None:
        xp, value = backend.xp, backend.stop_gradient(x)
        self._backend, self._x, self._value = backend, x, value
        self.peak = largest_magnitude(backend, x)
        self.zero = is_zero(backend, self.peak)
        self.fixed = self.zero | xp.isinf(self.peak)
        limit = xp.where(xp.isinf(value), backend.sign(value), zero_unless_nan(backend, value))
        shrink = division_headroom(backend, self.peak)
        divisor = xp.where(self.fixed, 1.0, self.peak * shrink)
        rows = xp.where(self.fixed, limit, backend.divide(x * shrink, divisor))
        # A reciprocal also rounds, and the largest entry has to come out as exactly 1.
        largest = xp.equal(xp.abs(value), self.peak) & ~self.fixed
        self.rows = with_value(
            backend, xp.where(largest, backend.sign(value), backend.stop_gradient(rows)), rows
        )
        squares = backend.sum(self.rows * self.rows)
        self.length = xp.sqrt(xp.where(xp.equal(squares, 0.0), 1.0, squares))

    def direction(self) -> Array:
        return self.rows / self.length

    def alarm(self, *others: "Scaled") -> Array:
        """0 for each row, with NaN derivatives by all these vectors where one is not finite."""
        backend, xp = self._backend, self._backend.xp
        spoilt, source = xp.isinf(self.peak) | xp.isnan(self.length), backend.sum(self._x)
        for other in others:
            spoilt = spoilt | xp.isinf(other.peak) | xp.isnan(other.length)
            source = source + backend.sum(other._x)
        return alarm(backend, spoilt, source)

    def magnified(self) -> Array:
        """A constant multiple of `rows`, with the small entries that they may have flushed to 0."""
        xp, rows = self._backend.xp, self._backend.stop_gradient(self.rows)
        small = (xp.abs(rows) < 1 / MAGNIFICATION) & (self.peak > 1) & ~self.fixed
        divisor = xp.where(small, self.peak * (1 / MAGNIFICATION), 1.0)
        return xp.where(small, self._value / divisor, rows * MAGNIFICATION)
