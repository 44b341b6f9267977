"""A leaner route for TensorFlow graphs: the kernels' closed forms, as TensorFlow operations.

They take a fraction of the formula's passes over the logits, but must not be differentiated. So the
value has the closed-form gradient as its custom gradient, and that has the formula's. The graph
holds only TensorFlow's own operations, and saves and loads without nanproof.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from nanproof import _kernels
from nanproof._backends import tensorflow_kernels
from nanproof._dtypes import FLOATS, working
from nanproof._kernels.graph import Node, Program
from nanproof._kernels.request import kind_of, record_program
from nanproof._task import to_last
from nanproof._typing import Array

if TYPE_CHECKING:
    from nanproof._backends.base import Backend
    from nanproof._task import Task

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

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def value(x: Array) -> tuple[Array, Callable[[Array], Array]]:
        return _closed_form(b, task, [x, *options], None), lambda g: gradient(
            x, tf.convert_to_tensor(g)
        )

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def gradient(x: Array, incoming: Array) -> tuple[Array, Callable[[Array], list[Array]]]:
        def second(outer: Array) -> list[Array]:
            with tf.GradientTape() as tape:
                tape.watch([x, incoming])
                first = tensorflow_kernels.formula_gradients(b, task, [x, *options], (0,), incoming)
            return list(tape.gradient(first[0], [x, incoming], outer))

        column = tf.expand_dims(incoming, task.axis) if task.squeeze else incoming
        return _closed_form(b, task, [x, *options, column], (0,)), second

    return value(logits)


def _closed_form(
    b: Backend, task: Task, tensors: Sequence[Array | None], wanted: tuple[int, ...] | None
) -> Array:
    assert task.axis is not None
    dtype, lead = working(task.dtype), tensors[0]
    signature = tuple(None if t is None else (kind_of(b.dtype_of(t)), True) for t in tensors)
    program = record_program(task.name, task.dtype, signature, wanted)
    assert program is not None
    inputs = [
        to_last(b, b.cast(t, dtype) if b.dtype_of(t) in FLOATS else t, task.axis)
        for t in tensors
        if t is not None
    ]
    result = _evaluate(b, program, inputs)
    if wanted is None and task.squeeze:
        return b.cast(tf.squeeze(result, -1), task.dtype)
    return b.cast(b.xp.moveaxis(result, -1, task.axis), b.dtype_of(lead) if wanted else task.dtype)


def _evaluate(b: Backend, program: Program, inputs: Sequence[Array]) -> Array:
    lead = inputs[0]

    def compute(node: Node, known: dict[Node, Array], plain: bool) -> Array:
        if node in known:
            return known[node]
        if plain and node.plain is not None:
            return compute(node.plain, known, plain)
        args = [compute(arg, known, plain) for arg in node.args]
        known[node] = _operation(b, node, args, known.get(node.data), lead)
        return known[node]

    known = dict(zip(program.inputs, inputs, strict=True))
    peak = compute(program.rounds()[0][0], known, False)
    return tf.cond(
        tf.reduce_all(peak < math.inf),
        lambda: compute(program.outputs[0], dict(known), True),
        lambda: compute(program.outputs[0], dict(known), False),
    )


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
