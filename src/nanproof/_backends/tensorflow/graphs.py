"""A faster route for TensorFlow graphs: ops' closed forms, as TensorFlow operations.

They take a fraction of the formula's passes, but must not be differentiated. So the value has the
closed-form gradient as its custom gradient, and that has the formula's. A SavedModel cannot keep
one custom gradient inside another, so whatever is traced while saving gets the formula.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nanproof._backends.tensorflow import internals
from nanproof._backends.tensorflow.gradients import with_gradients
from nanproof._backends.tensorflow.operations import TensorFlowOperations
from nanproof._core.backend import Backend
from nanproof._core.graph import Level, Node
from nanproof._core.op import Op, Task
from nanproof._core.routes import Outcome, Ran, Refusal
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._kernels.recorder import kind_of

_PLAIN = TensorFlowOperations()
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "lt": tf.less,
    "le": tf.less_equal,
    "eq": tf.equal,
    "and": tf.logical_and,
    "or": tf.logical_or,
    "not": tf.logical_not,
    "where": tf.where,
    "abs": tf.abs,
    "sign": tf.sign,
    "floor": tf.floor,
    "at_least": tf.maximum,
    "exp_of_gap": tf.exp,
    "log": tf.math.log,
    "log1p": tf.math.log1p,
    "convert": lambda index: tf.cast(index, tf.int64),  # int32 would be compared on the host
    "pick": _PLAIN.pick,
    "sum": _PLAIN.sum,
    "max": lambda terms: tf.reduce_max(terms, -1, keepdims=True),
}


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if tf.executing_eagerly() or not task.op.has_kernel:
        return None
    if internals.has_tangents([array for array in arrays if tf.is_tensor(array)]):
        return Refusal("forward mode has to see the operations")
    if internals.is_saving():
        return Refusal("a SavedModel is being traced")
    closed = _ClosedOperations()
    result = closed.evaluate(task, arrays)
    return Ran(result, "graph" if closed.was_used else "formula", 0)


class _ClosedOperations(TensorFlowOperations):
    was_used = False

    def apply(self, op: Op, *arguments: Any) -> Tensor:
        if not op.in_graphs or (op.kind != "elementwise" and not self.shape(arguments[0])):
            return super().apply(op, *arguments)
        self.was_used = True
        return _ClosedGraph(op, arguments).value()


class _ClosedGraph:
    def __init__(self, op: Op, arrays: Sequence[Tensor | None]) -> None:
        self._op, self._arrays, first = op, list(arrays), arrays[0]
        assert op.closed_form is not None
        assert first is not None
        self._moving = [i for i, a in enumerate(arrays) if a is not None and a.dtype.is_floating]
        for i in self._moving[1:]:  # a temperature has a gradient in each row
            self._arrays[i] = tf.broadcast_to(arrays[i], tf.concat([tf.shape(first)[:-1], [1]], 0))
        nodes = [None if a is None else self._node(i, a) for i, a in enumerate(arrays)]
        self._form = op.closed_form(first.dtype.name, *nodes)
        # The gradient uses again what the value computes on its way.
        self._known = {
            node: tf.stop_gradient(a)
            for node, a in zip(nodes, self._arrays, strict=True)
            if node is not None
        }

    def _node(self, position: int, array: Tensor) -> Node:
        level = Level.ROW if position in self._moving[1:] else Level.ENTRY
        return Node("input", kind_of(array.dtype.name), level)

    def value(self) -> Tensor:
        value = _compute(self._form.value, self._known)
        return with_gradients([value], [self._arrays[i] for i in self._moving], self._gradients)[0]

    def _gradients(self, incoming: Tensor) -> list[Tensor]:
        # This may be a graph of its own, whose gradient can reach none of the value's tensors.
        *arrays, incoming = (a if a is None else tf.identity(a) for a in (*self._arrays, incoming))
        if internals.is_saving():
            return self._formula_gradients(arrays, incoming)
        seed = Node("input", "float", self._form.value.level)
        known = self._known | {seed: tf.stop_gradient(incoming)}
        gradients = self._form.gradients(seed)
        inputs = [*(arrays[i] for i in self._moving), incoming]

        def attached(n: int, i: int) -> Tensor:
            def second(outer: Tensor) -> list[Tensor]:
                *own, seed = (a if a is None else tf.identity(a) for a in (*arrays, incoming))
                sources = [*(own[i] for i in self._moving), seed]
                first = self._formula_gradients(own, seed)[n]
                return list(tf.gradients(first, sources, outer, stop_gradients=sources))

            return with_gradients([_compute(gradients[i], known)], inputs, second)[0]

        return [attached(n, i) for n, i in enumerate(self._moving)]

    def _formula_gradients(self, arrays: Sequence[Tensor | None], incoming: Tensor) -> list[Tensor]:
        """No tape records while the gradient of a whole `tf.function` is being built."""
        sources = [arrays[i] for i in self._moving]
        value = self._op.formula(_PLAIN, *arrays)
        return list(tf.gradients(value, sources, incoming, stop_gradients=[*sources, incoming]))


def _compute(node: Node, known: dict[Node, Tensor]) -> Tensor:
    """A node's tensor. `known` starts with the first input, and gains each node computed."""
    if node in known:
        return known[node]

    def in_full(known: dict[Node, Tensor]) -> Tensor:
        first = next(iter(known.values()))
        if node.op == "constant":
            return tf.constant(node.data, first.dtype)
        if node.op == "position":
            return tf.range(_PLAIN.length(first), dtype=tf.int64)
        return _OPERATIONS[node.op](*[_compute(arg, known) for arg in node.args])

    cheaper, provided = node.shortcut or (None, None)
    if cheaper is not None and provided is None:
        result = _compute(cheaper, known)
    elif cheaper is None or provided is None or internals.is_under_xla():
        result = in_full(known)  # XLA fuses selections, and cannot fuse across a branch
    else:
        shortcut, holds = _compute(cheaper, known), tf.reduce_all(_compute(provided, known))
        result = tf.cond(holds, lambda: shortcut, lambda: in_full(dict(known)))
    known[node] = result
    return result
