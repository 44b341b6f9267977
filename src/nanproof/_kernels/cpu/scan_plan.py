"""Plans for `logcumsumexp`, in which each entry needs the one before it, and so fits no graph.

A recorded program copies the rows, in whatever dtypes and strides, to the workspace. The scan works
on them in place, and another program copies them out.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nanproof._core.dtypes import ITEM_SIZES, working
from nanproof._core.graph import Level, Node, spread, where
from nanproof._core.op import Task
from nanproof._kernels.cpu import tiling
from nanproof._kernels.plan import Frame, Plan
from nanproof._kernels.request import Layout, Operand, dense
from nanproof._kernels.schedule import Launches
from nanproof._kernels.simplify import Simplifier


class Scan(NamedTuple):
    """One launch over dense rows: the entries, and for a gradient the incoming one and a spare."""

    arrays: tuple[Operand, ...]
    rows: int
    length: int
    reverse: bool
    batch: tuple[int, ...] = ()


def plan_scan(task: Task, layouts: Sequence[Layout | None], incoming: Layout | None = None) -> Plan:
    """The arrays are the entries and the mask."""
    given = [*layouts, incoming]
    inputs, dtype = tuple(filter(None, given)), working(task.dtype)
    frame = Frame(task, inputs)
    nodes = x, mask, gradient = [
        None if s is None else Node("input", *s) for s in frame.signatures(given)
    ]
    assert x is not None
    known = {
        node: frame.operand(i, inputs[i])
        for i, node in enumerate(n for n in nodes if n is not None)
    }

    workspace = len(inputs) + 1
    launches = Launches(dtype, tiling.stretch, workspace)
    *strides, size = dense(dtype, (*frame.batch, frame.length)).strides
    count = math.prod(frame.batch)
    arrays = tuple(
        Operand(
            workspace,
            launches.reserve(count * frame.length * ITEM_SIZES[dtype]),
            dtype,
            tuple(strides),
            size,
        )
        for _ in range(1 if gradient is None else 3)
    )
    read = [
        x if mask is None else where(mask, x, -math.inf),
        *([] if gradient is None else [gradient]),
    ]
    simplified = [Simplifier()(spread(node, Level.ENTRY)) for node in read]
    frame.rows(launches, known).compute(list(zip(simplified, arrays, strict=False)))
    reading = len(launches.requests)

    result, scanned = frame.result(), Node("input", "float", Level.ENTRY)
    frame.rows(launches, {scanned: arrays[0]}).compute(
        [(scanned, frame.operand(len(inputs), result))]
    )
    scan = Scan(arrays, count, frame.length, *task.options)
    requests = (*launches.requests[:reading], scan, *launches.requests[reading:])
    return Plan(requests, inputs, (result,), launches.workspace, {})
