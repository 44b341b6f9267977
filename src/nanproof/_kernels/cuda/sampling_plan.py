"""A sampler's plan for a card, made from its plan for a CPU.

Generated kernels write each row's weights and options to the workspace. One block of threads then
filters the row and draws from it, with the kernel of `sampling_kernel.py`.
"""

import math
from typing import NamedTuple

from nanproof._core import graph
from nanproof._core.draws import FAN_OUT, HAS_NAN, NO_CLASS
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.graph import NO_POSITION, Level, Node, lift, where
from nanproof._core.routes import Refusal
from nanproof._formulas.closed_forms import class_weights
from nanproof._kernels.cpu.sampling_plan import ENTRIES, TEMPERATURE, Sampling
from nanproof._kernels.plan import Plan
from nanproof._kernels.request import Operand, dense
from nanproof._kernels.schedule import Launches, Rows, StretchRule
from nanproof._kernels.simplify import Simplifier

# Classes are counted in float32.
_MOST_CLASSES = 2**24


class Drawing(NamedTuple):
    """The last launch. `offsets` are those of its arrays in the workspace, in bytes."""

    rows: int
    length: int
    room: int  # entries from one row's weights to the next, which leaves space for its tree
    draws: int
    is_ranked: bool
    offsets: tuple[int, ...]


def on_a_card(plan: Plan, stretch_rule: StretchRule) -> Plan | Refusal:
    sampling: Sampling = plan.requests[0]
    read = sampling.read
    if sampling.draws and not sampling.replacement:
        return Refusal("no Triton kernel draws without replacement")
    if read.working != "float32" or read.length > _MOST_CLASSES:
        return Refusal("the Triton sampler takes up to 2**24 classes, in float32")
    *options, entries = read.program.outputs
    temperature = options[TEMPERATURE]
    weights = class_weights(read.working, entries, temperature) if sampling.ranked else entries
    options[TEMPERATURE] = _foregone(weights, temperature if sampling.draws else None)
    assert len(options) == ENTRIES

    launches, simplify = Launches(read.working, stretch_rule, len(plan.inputs) + 1), Simplifier()
    outputs = [(graph.spread(n, Level.ROW), launches.temporary(n, read.batch)) for n in options]
    room = _tree_size(read.length)
    for node in [weights, entries][: 1 + sampling.ranked]:
        *strides, step = dense(read.working, (*read.batch, room)).strides
        offset = launches.reserve(math.prod(read.batch) * room * step)
        place = Operand(len(plan.inputs) + 1, offset, read.working, tuple(strides), step)
        outputs.append((graph.spread(node, Level.ENTRY), place))
    known = dict(zip(read.program.inputs, read.operands, strict=False))
    Rows(launches, read.batch, read.length, known).compute([(simplify(n), o) for n, o in outputs])

    offsets = [operand.offset for _, operand in outputs]
    offsets += offsets[-1:] * (not sampling.ranked)
    sizes = math.prod(read.batch), read.length, room, sampling.draws
    requests = *launches.requests, Drawing(*sizes, sampling.ranked, tuple(offsets))
    return plan._replace(requests=requests, workspace=launches.workspace)


def _foregone(weights: Node, temperature: Node | None) -> Node:
    """A row's result where chance has no part in it, and elsewhere `NO_POSITION`."""
    total, result = graph.row_sum(weights), lift(NO_POSITION, "int")
    if temperature is not None:
        first = graph.reduce("min", where(weights.equals(1.0), graph.POSITION, NO_POSITION))
        result = where(temperature < SMALLEST_NORMAL["float32"], first, result)
        result = where(total.equals(0.0), NO_CLASS, result)
    return where(graph.isnan(total), HAS_NAN, result)


def _tree_size(length: int) -> int:
    """The weights, then their sums by `FAN_OUT`, and so on up to one node."""
    nodes = -(-length // FAN_OUT)
    return nodes * FAN_OUT + (_tree_size(nodes) if nodes > 1 else 0)
