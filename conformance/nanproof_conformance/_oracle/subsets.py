"""Definitions of the functions that apply another to each prefix, or each segment, of one row."""

from collections.abc import Callable, Sequence

from .context import NAN, NEG_INF, NOUGHT, Context, Mask, Row
from .distributions import log_softmax, logsumexp, softmax
from .tape import Number


def logcumsumexp(
    context: Context, x: Row, where: Mask = None, reverse: bool = False
) -> list[Number]:
    def total(end: int) -> Number:
        inside = [i >= end if reverse else i <= end for i in range(len(x))]
        return logsumexp(
            context, x, [own and (not where or where[i]) for i, own in enumerate(inside)]
        )

    return [total(end) for end in range(len(x))]


def _with_excluded_as_padding(segment_ids: Sequence[int], where: Mask) -> list[int]:
    return [own if not where or where[i] else -1 for i, own in enumerate(segment_ids)]


def _members(segment_ids: Sequence[int], segment: int) -> list[bool]:
    return [own == segment for own in segment_ids]


def _by_entry(of_row: Callable[..., list[Number]], padding: Number) -> Callable[..., list[Number]]:
    def definition(
        context: Context, x: Row, segment_ids: Sequence[int], num_segments: int, where: Mask = None
    ) -> list[Number]:
        ids = _with_excluded_as_padding(segment_ids, where)
        rows = {s: of_row(context, x, _members(ids, s)) for s in {*ids} if 0 <= s < num_segments}
        return [
            padding if own < 0 else NAN if own >= num_segments else rows[own][i]
            for i, own in enumerate(ids)
        ]

    return definition


segment_softmax, segment_log_softmax = _by_entry(softmax, NOUGHT), _by_entry(log_softmax, NEG_INF)


def segment_logsumexp(
    context: Context, x: Row, segment_ids: Sequence[int], num_segments: int, where: Mask = None
) -> list[Number]:
    ids = _with_excluded_as_padding(segment_ids, where)
    totals = [logsumexp(context, x, _members(ids, s)) for s in range(num_segments)]
    return [*totals[:-1], NAN] if max(ids) >= num_segments else totals
