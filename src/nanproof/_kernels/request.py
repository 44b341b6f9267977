"""From a task and the layouts of its arrays to a program and the shapes of its results."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nanproof._core.dtypes import FLOATS, working
from nanproof._core.graph import Kind, Node, Program
from nanproof._formulas import closed_forms as programs
from nanproof._kernels import ITEM_SIZES, Layout

if TYPE_CHECKING:
    from nanproof._core.op import Task


class Operand(NamedTuple):
    """An array as rows: its strides in bytes, 0 where it is broadcast."""

    dtype: str
    batch_strides: tuple[int, ...]
    entry_stride: int


class Request(NamedTuple):
    """A program, over `batch` rows of `length` entries."""

    program: Program
    working: str
    batch: tuple[int, ...]
    length: int
    operands: tuple[Operand, ...]  # the inputs, then the outputs
    results: tuple[Layout, ...] = ()


def contiguous(dtype: str, shape: tuple[int, ...]) -> Layout:
    strides, step = [], ITEM_SIZES[dtype]
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return Layout(dtype, shape, tuple(reversed(strides)))


def make_request(
    task: Task, layouts: tuple[Layout | None, ...], wanted: tuple[int, ...] | None
) -> Request | None:
    """The request for a task's value; None if no program serves.

    With `wanted`, it is for the gradients of those operands, and the last layout is that of the
    incoming gradient.
    """
    lead = layouts[0]
    assert lead is not None
    shape, given = lead.shape, [layout for layout in layouts if layout is not None]
    if not shape or 0 in shape or any(layout.dtype not in ITEM_SIZES for layout in given):
        return None
    axis = len(shape) + (-1 if task.axis is None else task.axis)
    if wanted is not None and task.squeeze:
        given[-1] = _with_axis(given[-1], axis)
    if np.broadcast_shapes(*(layout.shape for layout in given)) != shape:
        return None
    if task.axis is not None and shape[axis] >= 2**31:
        return None

    operands = [_as_rows(layout, shape, axis) for layout in given]
    described = iter(
        (kind_of(operand.dtype), i == 0 or operand.entry_stride != 0)
        for i, operand in enumerate(operands)
    )
    signature = tuple(None if layout is None else next(described) for layout in layouts)
    program = record_program(task.name, task.dtype, signature, wanted)
    if program is None or any(given[i].shape != shape for i in wanted or ()):
        return None
    if wanted is not None:
        results = [contiguous(given[i].dtype, shape) for i in wanted]
    else:
        results = [
            contiguous(task.dtype, shape if program.outputs[0].varies else _reduced(shape, axis))
        ]

    operands += [_as_rows(result, shape, axis) for result in results]
    if wanted is None and task.squeeze:
        results = [contiguous(task.dtype, shape[:axis] + shape[axis + 1 :])]
    batch = shape[:axis] + shape[axis + 1 :]
    return Request(
        program, working(task.dtype), batch, shape[axis], tuple(operands), tuple(results)
    )


@functools.cache
def record_program(
    name: str,
    dtype: str,
    signature: tuple[tuple[Kind, bool] | None, ...],
    wanted: tuple[int, ...] | None,
) -> Program | None:
    """`signature` gives each array's kind, and whether it varies along a row."""
    arguments = [
        None if part is None else Node("input", part[0], varies=part[1]) for part in signature
    ]
    inputs = tuple(node for node in arguments if node is not None)
    build = getattr(programs, name)
    if wanted is None:
        return Program(inputs, (build(dtype, *arguments).value,))
    gradients = build(dtype, *arguments[:-1]).gradients
    found = () if gradients is None else gradients(inputs[-1])
    if any(i >= len(found) or not found[i].varies for i in wanted):
        return None
    return Program(inputs, tuple(found[i] for i in wanted))


def kind_of(dtype: str) -> Kind:
    return "float" if dtype in FLOATS else "bool" if dtype == "bool" else "int"


def _reduced(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _with_axis(layout: Layout, axis: int) -> Layout:
    shape, strides = layout.shape, layout.strides
    return Layout(
        layout.dtype, (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:])
    )


def _as_rows(layout: Layout, shape: tuple[int, ...], axis: int) -> Operand:
    strides = [0] * (len(shape) - len(layout.shape))
    strides += [0 if n == 1 else s for n, s in zip(layout.shape, layout.strides, strict=True)]
    entry_stride = strides.pop(axis)
    return Operand(layout.dtype, tuple(strides), entry_stride)


def merge_batch(request: Request) -> Request:
    """The same rows on as few batch axes as their strides allow, and at least one."""
    sizes: list[int] = []
    columns: list[tuple[int, ...]] = []
    for axis, size in enumerate(request.batch):
        strides = tuple(operand.batch_strides[axis] for operand in request.operands)
        if size == 1:
            continue
        if columns and columns[-1] == tuple(stride * size for stride in strides):
            sizes[-1], columns[-1] = sizes[-1] * size, strides
        else:
            sizes.append(size)
            columns.append(strides)
    operands = tuple(
        operand._replace(batch_strides=tuple(column[i] for column in columns) or (0,))
        for i, operand in enumerate(request.operands)
    )
    return request._replace(batch=tuple(sizes) or (1,), operands=operands)
