"""A leaner route for TensorFlow graphs: the kernels' closed forms, as TensorFlow operations.

They take a fraction of the formula's passes over the logits, but must not be differentiated. So the
value has the closed-form gradient as its custom gradient, and that has the formula's. The graph
holds only TensorFlow's own operations, and saves and loads without nanproof.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from nanproof import _kernels
from nanproof._backends.tensorflow import kernels as tensorflow_kernels
from nanproof._core.dtypes import FLOATS, working
from nanproof._core.graph import Kind, Node
from nanproof._core.op import to_last
from nanproof._core.typing import Array
from nanproof._formulas import closed_forms as programs
from nanproof._kernels.request import kind_of

if TYPE_CHECKING:
    from nanproof._core.backend import Backend
    from nanproof._core.op import Task

_TASKS = ("softmax", "log_softmax", "logsumexp", "entropy_from_logits", "cross_entropy")

_OPERATIONS: dict[str, Callable[..., Array]] = {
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
    "floor": tf.floor,
    "exp": tf.exp,
    "log": tf.math.log,
    "log1p": tf.math.log1p,
}


def run(b: Backend, task: Task, tensors: Sequence[Array | None]) -> Array | None:
    """A task's value; None if the formula should be traced."""
    logits, options = tensors[0], tensors[1:]
    if task.name not in _TASKS or not b.shape(logits):
        return None
    # Other float operands may need gradients of their own, which only the formula has.
    floats = [t for t in options if t is not None and t.dtype.is_floating]
    if any(tf.get_static_value(t) is None for t in floats) or _kernels.setting() == "off":
        return None
    if _kernels.state.suspended or tensorflow_kernels.has_tangents([logits]):
        return None
    return _with_closed_form(b, task, logits, options)


def _with_closed_form(
    b: Backend, task: Task, logits: Array, options: Sequence[Array | None]
) -> Array:
    assert task.axis is not None
    axis = task.axis
    nodes = [None if t is None else _input(kind_of(b.dtype_of(t))) for t in (logits, *options)]
    form, incoming_node = getattr(programs, task.name)(task.dtype, *nodes), _input("float")

    def as_rows(tensor: Array) -> Array:
        wide = b.cast(tensor, working(task.dtype)) if b.dtype_of(tensor) in FLOATS else tensor
        return to_last(b, tf.stop_gradient(wide), axis)

    # The gradient uses again what the value computes on its way.
    given = zip(nodes, (logits, *options), strict=True)
    known = {node: as_rows(tensor) for node, tensor in given if node is not None}
    rows = _compute(b, form.value, known)
    value = tf.squeeze(rows, -1) if task.squeeze else b.move_axis(rows, -1, axis)

    def gradients(incoming: Array) -> list[Array]:
        column = as_rows(tf.expand_dims(incoming, axis) if task.squeeze else incoming)
        rows = _compute(b, form.gradients(incoming_node)[0], {**known, incoming_node: column})
        first = b.cast(b.move_axis(rows, -1, axis), b.dtype_of(logits))
        # This may be a graph of its own, whose gradient can reach none of the value's tensors.
        x, *own = (t if t is None else tf.identity(t) for t in (logits, *options))
        second = functools.partial(_second, b, task, [x, incoming], own)
        return [_with_gradients(first, [x, incoming], second)]

    return _with_gradients(b.cast(value, task.dtype), [logits], gradients)


def _with_gradients(
    value: Array, inputs: list[Array], gradients: Callable[[Array], list[Array]]
) -> Array:
    """`value` comes in as an argument, or TensorFlow would want gradients of v1 variables."""

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def attach(value: Array, *_: Array) -> tuple[Array, Callable[[Array], list[Array]]]:
        return tf.identity(value), lambda g: [None, *gradients(tf.convert_to_tensor(g))]

    return attach(value, *inputs)


def _second(
    b: Backend, task: Task, inputs: list[Array], options: Sequence[Array | None], outer: Array
) -> list[Array]:
    """The gradient's gradients, by the logits and by the incoming gradient."""
    x, incoming = own = [tf.identity(t) for t in inputs]
    # No tape records while the gradient of a whole `tf.function` is being built.
    first = tf.gradients(task.evaluate(b, x, *options), x, incoming, stop_gradients=own)
    return list(tf.gradients(first, own, outer, stop_gradients=own))


def _input(kind: Kind) -> Node:
    return Node("input", kind, varies=True)


def _compute(b: Backend, node: Node, known: dict[Node, Array]) -> Array:
    """A node's tensor. `known` starts with the logits, and gains each node that is computed."""
    if node in known:
        return known[node]

    def general(known: dict[Node, Array]) -> Array:
        args = [_compute(b, arg, known) for arg in node.args]
        return _operation(b, node, args, known.get(node.data), next(iter(known.values())))

    plain, provided = node.plain or (None, None)
    if plain is not None and provided is None:
        result = _compute(b, plain, known)
    elif plain is None or provided is None or not _branch_pays():
        result = general(known)
    else:
        shortcut, holds = _compute(b, plain, known), tf.reduce_all(_compute(b, provided, known))
        result = tf.cond(holds, lambda: shortcut, lambda: general(dict(known)))
    known[node] = result
    return result


def _branch_pays() -> bool:
    """XLA fuses selections, and cannot fuse across a branch."""
    return tf.__internal__.get_enclosing_xla_context() is None


def _operation(b: Backend, node: Node, args: Sequence[Array], source: Any, lead: Array) -> Array:
    if node.op == "constant":
        return tf.constant(node.data, lead.dtype if node.kind == "float" else tf.int64)
    if node.op == "position":
        return b.arange(b.length(lead), lead)
    if node.op == "take":
        entries = b.broadcast_pair(tf.cast(source, lead.dtype), lead)[0]
        return tf.cast(b.pick(entries, args[0]), source.dtype)
    if node.op == "max":
        return tf.reduce_max(args[0], -1, keepdims=True)
    return b.sum(args[0]) if node.op == "sum" else _OPERATIONS[node.op](*args)
