"""Describe a NaN or an infinity at the operation that made it."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanproof._diagnosis.reading.arrays import bad_rows, is_inexact, limits, to_numpy, unravel
from nanproof._diagnosis.tracking.causes import Cause, Clue, Kind
from nanproof._diagnosis.tracking.history import Context
from nanproof._diagnosis.tracking.operations import Operation, show_all
from nanproof._diagnosis.tracking.steps import common_name

MASK_MAKERS = {"filter_logits", "log_softmax"}
_NEVER_OVERFLOW = frozenset(
    """atanh digamma erf_inv erfinv foreach_log linalg_slogdet log log10 log1p log2
    log_matrix_determinant logit ndtri slogdet special_ndtri""".split()  # noqa: SIM905
)
_HAVE_NO_POLE = {"add", "addcmul", "lerp", "mul", "sub"}


def born(
    operation: Operation,
    output: int,
    values: NDArray[Any],
    position: int,
    *,
    parent: Cause | None,
    context: Context | None,
    time: int,
) -> Cause:
    """Return the cause of one entry of a result, whose `values` are given."""
    index = unravel(position, values.shape)
    operands = operation.operands_at(index, values.shape)
    is_nan = bool(np.isnan(values[index]))
    dtype, largest, *_ = limits(operation.results[output])
    with np.errstate(all="ignore"):
        clues = frozenset(_clues(operation, operands, context, largest))
    return Cause(
        Kind.CARRIED if parent and parent.is_nan == is_nan else _kind(operation, is_nan, clues),
        is_nan,
        operation.name,
        operation.site,
        time,
        f"{operation.primitive}({show_all(operands)}) = {values[index]!s}",
        index=index,
        **bad_rows(values),
        backward=operation.backward,
        parent=parent,
        dtype=dtype,
        largest=f"{Decimal(str(largest)):.5g}",  # a long double's is too large for a float
        context=context,
        clues=clues,
    )


def _kind(operation: Operation, is_nan: bool, clues: frozenset[Clue]) -> Kind:
    if "empty" in operation.primitive:
        return Kind.UNINITIALISED
    if operation.is_exchange:
        return Kind.INPUT
    if is_nan:
        return Kind.INVALID
    may_have_pole = operation.elementwise and common_name(operation.primitive) not in _HAVE_NO_POLE
    is_pole = operation.primitive in _NEVER_OVERFLOW or Clue.POLE_OF_GAMMA in clues
    if (Clue.ZERO_OPERAND in clues and may_have_pole) or is_pole:
        return Kind.EXACT if operation.site.function and not operation.backward else Kind.POLE
    # A log-probability too low for its dtype is a dead class like any other.
    makes_mask = operation.site.function in MASK_MAKERS and not operation.backward
    return Kind.EXACT if operation.is_whole_call or makes_mask else Kind.OVERFLOW


def _clues(
    operation: Operation, entries: list[Any], context: Context | None, largest: float
) -> Iterator[Clue]:
    numbers = [x for x in entries if np.ndim(x) == 0]
    if any(x == 0 for x in numbers):
        yield Clue.ZERO_OPERAND
    if numbers and common_name(operation.primitive) == "pow" and numbers[0].real < 0:
        yield Clue.NEGATIVE_BASE
    if numbers and operation.primitive == "lgamma" and numbers[0].real <= 0:
        yield Clue.POLE_OF_GAMMA
    if numbers and abs(abs(numbers[0]) - 1) < 0.01:
        yield Clue.ALMOST_ONE
    if (
        context is None
        or operation.backward
        or not context.step.is_a("attention|norm|square|std|var")
    ):
        return
    floats = [i for i, x in enumerate(operation.operands) if is_inexact(x)]
    arrays = [x for i in floats if (x := to_numpy(operation.values(i))).ndim]
    if context.step.is_a("attention"):
        if any((x == -np.inf).all(-1).any() for x in arrays):
            yield Clue.EMPTY_ROW
    elif arrays and np.sum(np.square(np.abs(arrays[0]) / np.float64(largest))) < 1:
        yield Clue.LENGTH_IN_RANGE
