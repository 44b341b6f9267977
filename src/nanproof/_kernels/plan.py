"""From a task and the layouts of its arrays to the launches that compute it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nanproof._core.dtypes import ITEM_SIZES, working
from nanproof._core.graph import ARRAY_REDUCTIONS, NO_POSITION, REDUCTIONS, Level, Node
from nanproof._core.op import Task
from nanproof._core.routes import Refusal
from nanproof._kernels.recorder import Recording, Signature, kind_of, record
from nanproof._kernels.request import Layout, Operand, dense
from nanproof._kernels.schedule import Launches, Rows, StretchRule

# How many plans each backend keeps.
PLANS_KEPT = 1024
# The backward pass reuses the reductions of rows this long. For shorter ones, keeping them would
# take much memory beside the input's, and save little time.
_SHORTEST_KEPT_ROW = 128


class Plan(NamedTuple):
    """Launches over numbered buffers: the arrays that are present, the results, and a workspace.

    A backward plan has, after the arrays, the incoming gradient and the forward pass's workspace.
    A gradient may come in a shape that the operand broadcasts to, and has then to be summed.
    """

    requests: tuple[Any, ...]
    inputs: tuple[Layout, ...]
    results: tuple[Layout, ...]
    workspace: int  # in bytes; there is no such buffer if it is 0
    kept: Mapping[Node, Operand]  # what stays in the workspace for the backward pass

    @property
    def outputs(self) -> tuple[Layout, ...]:
        """The buffers to allocate: the results, and any workspace."""
        return (
            (*self.results, dense("uint8", (self.workspace,))) if self.workspace else self.results
        )


def forward_plan(
    task: Task, layouts: Sequence[Layout | None], stretch_rule: StretchRule, *, keep: bool = False
) -> Plan | Refusal:
    """The plan for a task's value, or why there is none. `keep` prepares for a backward pass."""
    if reason := _unfit(task, layouts):
        return Refusal(reason)
    if task.op.planner is not None:
        return task.op.planner(task, layouts)  # type: ignore[no-any-return]
    inputs = tuple(layout for layout in layouts if layout is not None)
    frame = Frame(task, inputs)
    recording, known = frame.record(layouts)
    launches = Launches(working(task.dtype), stretch_rule, len(inputs) + 1)
    rows = frame.rows(launches, known)
    result = frame.result()
    output = recording.at(recording.value, frame.result_level)
    rows.compute(
        [(output, frame.operand(len(inputs), frame.with_axis(result)))],
        keep_reductions=keep and rows.length >= _SHORTEST_KEPT_ROW,
    )
    kept = {n: o for n, o in rows.known.items() if n.op in (*REDUCTIONS, *ARRAY_REDUCTIONS)}
    return Plan(tuple(launches.requests), inputs, (result,), launches.workspace, kept)


def backward_plan(
    task: Task,
    layouts: Sequence[Layout | None],
    stretch_rule: StretchRule,
    *,
    incoming: Layout,
    wanted: Sequence[int],
    forward: Plan | None = None,
) -> Plan | Refusal:
    """The plan for the gradients of the `wanted` arrays, using what `forward` kept, if given."""
    if reason := _unfit(task, [*layouts, incoming]):
        return Refusal(reason)
    if task.op.planner is not None:
        kept = () if forward is None or not forward.kept else (forward,)
        return task.op.planner(task, layouts, incoming, *kept)  # type: ignore[no-any-return]
    inputs = (*(layout for layout in layouts if layout is not None), incoming)
    frame = Frame(task, inputs[:-1], incoming)
    recording, known = frame.record(layouts)
    seed, gradients = recording.gradients(frame.result_level)
    known[seed] = frame.operand(len(inputs) - 1, frame.with_axis(incoming))
    if forward is not None:
        known |= {n: operand._replace(buffer=len(inputs)) for n, operand in forward.kept.items()}
        inputs = (*inputs, dense("uint8", (forward.workspace,)))
    launches = Launches(working(task.dtype), stretch_rule, len(inputs) + len(wanted))
    rows = frame.rows(launches, known)
    results, outputs = [], []
    for buffer, i in enumerate(wanted, len(inputs)):
        node, layout = recording.inputs[i], layouts[i]
        assert node is not None
        assert layout is not None
        result, operand = frame.gradient(buffer, layout, None if node.varies else rows.parts)
        results.append(result)
        outputs.append((gradients[node], operand))
    rows.compute(outputs)
    return Plan(tuple(launches.requests), inputs, tuple(results), launches.workspace, {})


def _unfit(task: Task, layouts: Sequence[Layout | None]) -> str:
    for layout in filter(None, layouts):
        if layout.dtype not in ITEM_SIZES or layout.dtype == "uint64":
            return f"no kernel reads {layout.dtype}"
        if 0 in layout.shape:
            return "an array is empty"
        if task.axis is not None and max(layout.shape, default=0) > NO_POSITION:
            return "an axis has 2**31 entries or more"
    return ""


class Frame:
    """The shape that a task's arrays broadcast to, seen as a batch of rows.

    A row runs along the task's axis. An elementwise task takes the axes in the order in which they
    lie in memory, as does its result, and makes a row of as many as the strides allow.
    """

    def __init__(
        self, task: Task, inputs: Sequence[Layout], incoming: Layout | None = None
    ) -> None:
        self._task = task
        self.shape = np.broadcast_shapes(*(layout.shape for layout in inputs))
        self._order = axes = list(range(len(self.shape)))
        if task.axis is not None:
            self._row = [axes[task.axis]] if axes else []
        else:
            lead = next((a for a in inputs if a.shape == self.shape and all(a.strides)), None)
            if lead is not None and 1 not in self.shape:
                self._order = sorted(axes, key=lambda axis: -abs(lead.strides[axis]))
            self._row = self._joined_axes([*inputs, *filter(None, [incoming])])
        self._batch = [axis for axis in self._order if axis not in self._row]
        self.batch = tuple(self.shape[axis] for axis in self._batch)
        self.length = math.prod(self.shape[axis] for axis in self._row)
        by_row = task.op.kind == "reduction"
        self.result_level = Level.ARRAY if task.scalar else Level.ROW if by_row else Level.ENTRY

    def _padded(self, layout: Layout) -> tuple[list[int], list[int]]:
        """The shape at full rank, and the strides, with 0 where it is broadcast."""
        missing = len(self.shape) - len(layout.shape)
        strides = [0 if n == 1 else s for n, s in zip(layout.shape, layout.strides, strict=True)]
        return [1] * missing + list(layout.shape), [0] * missing + strides

    def _joined_axes(self, layouts: Sequence[Layout]) -> list[int]:
        """The innermost axes that every array steps through as it would through one."""
        padded, joined = [self._padded(layout) for layout in layouts], list[int]()
        for axis in reversed([axis for axis in self._order if self.shape[axis] > 1]):
            inner = joined[0] if joined else None
            if inner is not None and not all(
                (shape[axis] == 1) == (shape[inner] == 1)
                and strides[axis] == strides[inner] * shape[inner]
                for shape, strides in padded
            ):
                break
            joined.insert(0, axis)
        return joined

    def operand(self, buffer: int, layout: Layout) -> Operand:
        strides = self._padded(layout)[1]
        batch_strides = tuple(strides[axis] for axis in self._batch)
        return Operand(
            buffer, 0, layout.dtype, batch_strides, strides[self._row[-1]] if self._row else 0
        )

    def signatures(self, layouts: Sequence[Layout | None]) -> tuple[Signature | None, ...]:
        def signature(layout: Layout, is_first: bool) -> Signature:
            varies = self._padded(layout)[0][self._row[-1]] > 1 if self.length > 1 else is_first
            return Signature(kind_of(layout.dtype), Level.ENTRY if varies else Level.ROW)

        return tuple(None if a is None else signature(a, i == 0) for i, a in enumerate(layouts))

    def record(self, layouts: Sequence[Layout | None]) -> tuple[Recording, dict[Node, Operand]]:
        """The task's graph, and where its inputs lie."""
        task = self._task
        recording = record(task.op, task.dtype, task.options, self.signatures(layouts))
        nodes = [node for node in recording.inputs if node is not None]
        present = enumerate(zip(nodes, filter(None, layouts), strict=True))
        return recording, {node: self.operand(i, layout) for i, (node, layout) in present}

    def rows(self, launches: Launches, known: Mapping[Node, Operand]) -> Rows:
        return Rows(launches, self.batch, self.length, known, elementwise=self._task.axis is None)

    def result(self) -> Layout:
        shape, dtype = (
            self._task.result_shape(self.shape),
            self._task.index_dtype or self._task.dtype,
        )
        return dense(dtype, shape, self._order if shape == self.shape else None)

    def with_axis(self, layout: Layout) -> Layout:
        """A layout of the result's shape, with the axis back that the task drops."""
        if not self._task.squeeze:
            return layout
        axis, shape, strides = self._row[0], layout.shape, layout.strides
        return layout._replace(
            shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:])
        )

    def gradient(self, buffer: int, of: Layout, parts: int | None) -> tuple[Layout, Operand]:
        """Room for an array's gradient: at each entry, or else in `parts` sums for each row."""
        shape = list(self.shape)
        if parts is not None:
            for axis in self._row:
                shape[axis] = parts if axis == self._row[-1] else 1
        is_final = tuple(shape) == of.shape
        layout = dense(of.dtype if is_final else working(self._task.dtype), shape, self._order)
        return layout, self.operand(buffer, layout)
