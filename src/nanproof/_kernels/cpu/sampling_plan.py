"""Plans for the samplers and filters, which rank a row's classes and so fit no graph.

They are one launch. For each tile of rows, a recorded program reads the logits and the options, in
whatever dtypes and strides, into a thread's own memory. Code for one row at a time takes it from
there.
"""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from nanproof._core import graph
from nanproof._core.draws import FAN_OUT, filters_in_range
from nanproof._core.dtypes import ITEM_SIZES, SMALLEST_NORMAL, working
from nanproof._core.graph import Level, Node, Program, lift, where
from nanproof._core.op import Task
from nanproof._core.routes import Refusal
from nanproof._formulas.closed_forms import class_weights
from nanproof._kernels.cpu.tiling import LANES, tile_rows
from nanproof._kernels.plan import Frame, Plan
from nanproof._kernels.request import Layout, Operand, Request
from nanproof._kernels.simplify import Simplifier

# What the first program writes for each row of a tile: the options, and then the entries.
TEMPERATURE, TAIL, MIN_P, TOP_K, KEY_0, KEY_1, ROW, ENTRIES = range(8)
OPTION_BYTES = 8 * LANES
# A thread's memory holds the options, and then these arrays. The tree takes the room of two.
TILE, LOGITS, WEIGHTS, CLASSES, ORDER, TREE = range(6)
_ARRAYS = TREE + 2


class Sampling(NamedTuple):
    """One launch of a sampler. With no `draws` it finds the last class that is kept."""

    read: Request  # writes weights, or logits if the rows have to be `ranked`
    weigh: Request  # from some logits of a row, and its temperature, to their weights
    ranked: bool
    draws: int
    replacement: bool
    result: Layout
    threads: int
    array_bytes: int

    @property
    def thread_bytes(self) -> int:
        return ENTRIES * OPTION_BYTES + _ARRAYS * self.array_bytes

    @property
    def batch(self) -> tuple[int, ...]:
        return self.read.batch


def plan_draws(task: Task, layouts: Sequence[Layout | None]) -> Plan | Refusal:
    """The arrays are the scores, mask, temperature, filters, the key's words and row counter."""
    count, replacement, are_probs = task.options
    if count == 0:
        return Refusal("there is nothing to draw")
    return _plan(task, layouts, count=count, replacement=replacement, are_probs=are_probs)


def plan_last_kept(task: Task, layouts: Sequence[Layout | None]) -> Plan:
    """The arrays are the logits, mask, temperature and filters."""
    return _plan(task, [*layouts, None, None, None])


def _plan(
    task: Task,
    layouts: Sequence[Layout | None],
    *,
    count: int = 0,
    replacement: bool = False,
    are_probs: bool = False,
) -> Plan:
    inputs = tuple(layout for layout in layouts if layout is not None)
    frame, dtype = Frame(task, inputs), working(task.dtype)
    nodes = [None if s is None else Node("input", *s) for s in frame.signatures(layouts)]
    scores, mask, temperature, top_k, tail, min_p, key_0, key_1, counter = nodes
    assert scores is not None
    logits = graph.log(scores) if are_probs else scores
    logits = logits if mask is None else where(mask, logits, -math.inf)
    sound = filters_in_range(top_k, tail, min_p)
    ranked = not replacement or sound is not None

    # A negative row counter stands for the row's index.
    defaults = [lift(1.0), lift(0.0), lift(0.0), *[lift(0, "long")] * 3, lift(-1, "long")]
    given = [temperature, tail, min_p, top_k, key_0, key_1, counter]
    options = [
        default if node is None else node for node, default in zip(given, defaults, strict=True)
    ]
    if sound is not None:
        options[TEMPERATURE] = where(sound, options[TEMPERATURE], math.nan)
    if count == 0 and temperature is not None:  # at temperature 0 only the largest logits stay
        options[MIN_P] = where(temperature < SMALLEST_NORMAL[dtype], 1.0, options[MIN_P])
    entries = logits if ranked else class_weights(dtype, logits, temperature)
    workspace, size = len(inputs) + 1, ITEM_SIZES[dtype]
    sources = [frame.operand(i, layout) for i, layout in enumerate(inputs)]
    program = _program([node for node in nodes if node is not None], [*options, entries])
    read = Request(program, dtype, frame.batch, frame.length, frame.length, tuple(sources)).merged()
    padded = frame.length + -frame.length % FAN_OUT
    outer = (0,) * (len(read.batch) - 1)
    places = [
        Operand(workspace, i * OPTION_BYTES, dtype, (*outer, size), 0)
        if node.kind == "float"
        else Operand(workspace, i * OPTION_BYTES, "int64", (*outer, 8), 0)
        for i, node in enumerate(options)
    ]
    places.append(Operand(workspace, ENTRIES * OPTION_BYTES, dtype, (*outer, padded * size), size))
    read = read._replace(operands=(*read.operands, *places))

    some, own = Node("input", "float", Level.ENTRY), Node("input", "float", Level.ROW)
    program = _program(
        [some, own], [class_weights(dtype, some, None if temperature is None else own)]
    )
    row, number = Operand(workspace, 0, dtype, (0,), size), Operand(workspace, 0, dtype, (0,), 0)
    weigh = Request(program, dtype, (1,), frame.length, frame.length, (row, number, row))

    result = frame.result()
    threads = min(os.cpu_count() or 1, math.prod(frame.batch))
    array_bytes = size * padded * tile_rows(frame.length)
    request = Sampling(read, weigh, ranked, count, replacement, result, threads, array_bytes)
    return Plan((request,), inputs, (result,), threads * request.thread_bytes, {})


def _program(inputs: Sequence[Node], outputs: Sequence[Node]) -> Program:
    return Program(tuple(inputs), tuple(map(Simplifier(), outputs)))
