"""The softmax family in a few in-place steps, on torch tensors, for devices with no kernels.

Outside a kernel every selection is a pass over memory. So these treat a row's top with a gather and
a scatter, and its edges with a few numbers a row. They give first derivatives, by the logits alone.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nanproof._core.dtypes import HALF_OVERFLOW, SMALLEST_NORMAL, working
from nanproof._core.typing import Tensor

inf = math.inf


class Totals(NamedTuple):
    """What the forward pass finds of each row."""

    peak: Tensor
    top: Tensor  # where the peak first stands; for a loss, the target
    rest: Tensor  # the sum of the weights, less 1; NaN in a NaN row
    mean: Tensor | None = None  # of the shifted logits


class LeanForm:
    """One block of rows. `value` and `gradient` write to `out`, which may hold halves."""

    # Whether a row that holds `+inf` is NaN. If not, only its gradient is.
    strict = False

    def __init__(self, arrays: Sequence[Tensor], dtype: str, totals: Totals | None = None) -> None:
        import torch

        self._torch, self._dtype, self._wide = torch, dtype, getattr(torch, working(dtype))
        self._logits, self._mask, *self._options = arrays
        self._temperature = self._options[0] if self._options else None
        self._totals = totals
        if self._temperature is not None:
            self._cold = self._temperature < SMALLEST_NORMAL[working(dtype)]

    def value(self, out: Tensor) -> Totals:
        raise NotImplementedError

    def gradient(self, incoming: Tensor, out: Tensor) -> None:
        raise NotImplementedError

    def _shifted(self, room: Tensor | None = None) -> Tensor:
        """`(logits - peak) / temperature`, in `room` if that can hold it. A NaN row gives zeros."""
        x = self._logits if self._mask is None else self._logits.where(self._mask, -inf)
        self._peak, self._top = (self._totals or self._find_peak(x))[:2]
        self._peak = self._peak.to(self._wide)
        # For its gradient, an overflowed row stays as it is, so that only `-inf` is dead in it.
        unshifted = self._peak.isinf() if self._totals else self._peak == -inf
        origin = self._peak.masked_fill(unshifted, 0)
        room = room if room is not None and room.dtype == self._wide else None
        if self._temperature is None:
            return self._torch.sub(x, origin, out=room).nan_to_num_(0, inf, -inf)
        # A high temperature can bring a difference that would overflow back into range.
        before = self._torch.ones_like(origin).masked_fill_(self._temperature > 1, 0.25)
        gap = self._torch.mul(x, before, out=room).sub_(origin * before)
        divisor = (self._temperature.masked_fill(self._cold, 0) * before).masked_fill_(unshifted, 1)
        return gap.div_(divisor).nan_to_num_(0, inf, -inf)

    def _find_peak(self, x: Tensor) -> tuple[Tensor, Tensor]:
        peak, top = x.max(-1, keepdim=True)
        return peak, top

    def _without_top(self, terms: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's term at the top, and the sum of the others."""
        at_top = terms.gather(-1, self._top)
        others = terms.scatter_(-1, self._top, 0.0).sum(-1, keepdim=True)
        terms.scatter_(-1, self._top, at_top)
        return at_top, others

    def _add_up(self, weights: Tensor) -> Totals:
        spoilt = ~(self._peak < inf) if self.strict else self._peak.isnan()
        if self._temperature is not None:
            spoilt = spoilt | ~((self._temperature >= 0) & (self._temperature < inf))
        rest = self._without_top(weights)[1].masked_fill_(spoilt, math.nan)
        return Totals(self._peak, self._top, rest)

    def _write(self, result: Tensor, out: Tensor, masked: float | None = None) -> None:
        """Excluded entries keep their value even in a NaN row."""
        if self._mask is not None and masked is not None:
            result.masked_fill_(~self._mask, masked)
        if result is not out:
            out.copy_(result)

    def _frozen(self) -> Tensor:
        """True in the rows that pass no gradient."""
        frozen = self._peak.isinf()
        frozen = frozen if self._temperature is None else frozen | self._cold
        return frozen & ~self._rest.isnan()

    def _still(self, shifted: Tensor) -> Tensor:
        """True at the dead classes, and throughout the frozen rows."""
        return shifted <= self._torch.full_like(self._peak, -inf).masked_fill_(self._frozen(), inf)

    def _weights_times(self, shifted: Tensor, factor: Tensor, still: Tensor) -> Tensor:
        """In place, with 0 at the dead classes and in the rows that are `still`.

        A selection is slow. So a row is sent to an infinity, where a dead class alone turns NaN,
        and one pass then swaps the two.
        """
        is_loud = ~factor.isfinite()
        offset = self._torch.zeros_like(factor).masked_fill_(is_loud, inf).masked_fill_(still, -inf)
        weights = shifted.add_(offset).nan_to_num_(-inf, math.nan, -inf).exp_()
        return weights.mul_(factor.masked_fill(is_loud | still, 1))

    def _finish(self, of_shifted: Tensor, still: Tensor, out: Tensor) -> None:
        if self._temperature is not None:
            of_shifted.div_(self._temperature)
        of_shifted.masked_fill_(still, 0)
        self._write(of_shifted, out)

    @functools.cached_property
    def _rest(self) -> Tensor:
        """For the gradient, which is NaN in an overflowed row."""
        assert self._totals is not None
        return self._totals.rest.masked_fill(self._totals.peak == inf, math.nan)


class Softmax(LeanForm):
    def value(self, out: Tensor) -> Totals:
        weights = self._shifted(out).exp_()
        totals = self._add_up(weights)
        self._write(weights.div_(1 + totals.rest), out, 0)
        return totals

    def gradient(self, incoming: Tensor, out: Tensor) -> None:
        shifted, total = self._shifted(out), 1 + self._rest
        still, weights = self._still(shifted), shifted.exp_()
        g = incoming.to(self._wide, copy=True).masked_fill_(weights == 0, 0)
        at_top, others = self._without_top(weights * g)
        g.sub_((at_top + others) / total).scatter_(
            -1, self._top, (at_top * self._rest - others) / total
        )
        self._finish(weights.div_(total).mul_(g), still, out)


class LogSoftmax(LeanForm):
    def value(self, out: Tensor) -> Totals:
        shifted = self._shifted(out)
        totals = self._add_up(shifted.exp())
        self._write(shifted.sub_(totals.rest.log1p()), out, -inf)
        return totals

    def gradient(self, incoming: Tensor, out: Tensor) -> None:
        shifted, total = self._shifted(out), 1 + self._rest
        still = infinite = self._still(shifted)
        if self._dtype in HALF_OVERFLOW:
            infinite = still | (shifted - self._rest.log1p() <= -HALF_OVERFLOW[self._dtype])
        g = incoming.masked_fill(infinite, 0).to(self._wide)
        at_top, others = self._without_top(g)
        of_shifted = shifted.exp_().mul_((at_top + others) / -total).add_(g)
        of_shifted.scatter_(-1, self._top, at_top * (self._rest / total) - others / total)
        self._finish(of_shifted, still, out)


class StrictSoftmax(Softmax):
    strict = True


class StrictLogSoftmax(LogSoftmax):
    strict = True


class LogSumExp(LeanForm):
    def value(self, out: Tensor) -> Totals:
        totals = self._add_up(self._shifted().exp_())
        out.copy_(totals.peak + totals.rest.log1p())
        return totals

    def gradient(self, incoming: Tensor, out: Tensor) -> None:
        shifted = self._shifted(out)
        value = self._peak + self._rest.log1p()
        still = self._frozen() | (value.abs() >= HALF_OVERFLOW.get(self._dtype, inf))
        self._write(self._weights_times(shifted, incoming / (1 + self._rest), still), out)


class Entropy(LeanForm):
    def value(self, out: Tensor) -> Totals:
        shifted = self._shifted()
        weights = shifted.exp()
        totals = self._add_up(weights)
        mean = weights.mul_(shifted.nan_to_num_(0, 0, 0)).sum(-1, keepdim=True) / (1 + totals.rest)
        out.copy_(totals.rest.log1p() - mean)
        return totals._replace(mean=mean)

    def gradient(self, incoming: Tensor, out: Tensor) -> None:
        assert self._totals is not None
        shifted = self._shifted(out)
        still, weights = self._still(shifted), shifted.exp()
        of_shifted = (
            shifted.sub_(self._totals.mean).mul_(weights).mul_(incoming / -(1 + self._rest))
        )
        self._finish(of_shifted, still, out)


class NllOfClass(LeanForm):
    strict = True

    def _find_peak(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A loss is small only where the target is the top, so that serves, and needs no search."""
        return x.amax(-1, keepdim=True), self._options[1].long().expand(*x.shape[:-1], 1)

    def _nll(self, at_target: Tensor, rest: Tensor) -> Tensor:
        return (rest.log1p() - at_target).masked_fill_(~self._options[2], inf)

    def value(self, out: Tensor) -> Totals:
        shifted = self._shifted()
        at_target = shifted.gather(-1, self._top)
        totals = self._add_up(shifted.exp_())
        rest = totals.rest.add_(at_target.expm1()).clamp_(min=0)
        out.copy_(self._nll(at_target, rest))
        return totals

    def gradient(self, incoming: Tensor, out: Tensor) -> None:
        shifted, total = self._shifted(out), 1 + self._rest
        at_target = shifted.gather(-1, self._top)
        still = self._frozen() | self._nll(at_target, self._rest).isinf()
        own = (-self._rest / total).where(at_target == 0, at_target.exp() / total - 1) * incoming
        of_shifted = self._weights_times(shifted, incoming / total, still)
        of_shifted.scatter_(-1, self._top, own.masked_fill_(still | (at_target == -inf), 0))
        if self._temperature is not None:
            of_shifted.div_(
                self._temperature.masked_fill(self._cold | self._temperature.isnan(), 1)
            )
        self._write(of_shifted, out)
