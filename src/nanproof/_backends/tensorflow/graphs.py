"""The route of TensorFlow graphs: plain steps first, and the formula for the rows that need it.

An op's plain form gives its value and its gradients, and says in which rows they are right. A loop
then redoes the other rows with the formula. On ordinary input that loop makes no turn.

A plain form must not be differentiated. So the value has the form's gradient as a custom gradient,
and that has the formula's. A SavedModel cannot keep one custom gradient inside another, so whatever
is traced while saving gets the formula.
"""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nanproof._backends.tensorflow import internals
from nanproof._backends.tensorflow.gradients import is_float, pulled_back, with_gradients
from nanproof._backends.tensorflow.operations import OPERATIONS, TensorFlowOperations
from nanproof._backends.tensorflow.plain.steps import Plain, Steps, has_any
from nanproof._core.backend import Backend
from nanproof._core.op import Op, Task
from nanproof._core.routes import Outcome, Ran, Refusal
from nanproof._core.typing import ArrayLike, Tensor

# A turn of the loop redoes this share of the rows, or this many entries if that is more.
_MOST_TURNS = 64
_LEAST_ENTRIES = 2**16


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if tf.executing_eagerly() or not task.op.has_kernel:
        return None
    if refusal := needs_formula(arrays):
        return refusal
    operations = _OrdinaryFirst()
    result = operations.evaluate(task, arrays)
    return Ran(result, "graph" if operations.was_used else "formula", 0)


def needs_formula(arrays: Sequence[ArrayLike]) -> Refusal | None:
    """Why a custom gradient will not do, if it will not."""
    if internals.has_tangents([array for array in arrays if tf.is_tensor(array)]):
        return Refusal("forward mode has to see the operations")
    return Refusal("a SavedModel is being traced") if internals.is_saving() else None


class _OrdinaryFirst(TensorFlowOperations):
    was_used = False

    def apply(self, op: Op, *arguments: Any) -> Tensor:
        ranks = [a.shape.rank for a in arguments if tf.is_tensor(a)]
        if op.plain_form is not None and None not in ranks and max(ranks) > 0:
            rows = _Rows(op, arguments)
            steps = Steps(rows.arguments[0])
            form = pkgutil.resolve_name(f"{__package__}.plain.{op.plain_form}")
            with internals.as_written():
                plain = form(steps, *[_constant(a) for a in rows.arguments])
            if plain is not None:
                self.was_used = True
                return rows.restored(_Mended(op, rows, steps, plain).value())
        return super().apply(op, *arguments)


def _constant(argument: Any) -> Any:
    return tf.stop_gradient(argument) if is_float(argument) else argument


class _Rows:
    """An op's arguments with one batch axis. All but the first may have one entry a row."""

    def __init__(self, op: Op, arguments: Sequence[Any]) -> None:
        arrays = [a for a in arguments if tf.is_tensor(a)]
        shape = functools.reduce(tf.broadcast_static_shape, (a.shape for a in arrays))
        sizes = shape.as_list()
        if None in sizes:
            late = functools.reduce(tf.broadcast_dynamic_shape, map(tf.shape, arrays))
            sizes = [late[i] if n is None else n for i, n in enumerate(sizes)]
        *self._batch, self._length = sizes
        self._count = functools.reduce(lambda a, b: a * b, self._batch, 1)
        # A scalar becomes one number a row, which has a gradient in each. Integer ones stay.
        self.arguments = [
            self._as_rows(a, whole=i == 0 or (op.kind == "elementwise" and a.shape.rank > 0))
            if tf.is_tensor(a) and (a.shape.rank or is_float(a))
            else a
            for i, a in enumerate(arguments)
        ]

    def _as_rows(self, array: Tensor, *, whole: bool) -> Tensor:
        own = OPERATIONS.length(array) if array.shape.rank else 1
        length = self._length if whole else own
        array = _shaped(tf.broadcast_to, array, [*self._batch, length])
        return _shaped(tf.reshape, array, [self._count, length])

    def restored(self, value: Tensor) -> Tensor:
        return _shaped(tf.reshape, value, [*self._batch, OPERATIONS.length(value)])


def _shaped(change: Callable[..., Tensor], array: Tensor, sizes: list[Any]) -> Tensor:
    is_so = not any(map(tf.is_tensor, sizes)) and array.shape == sizes
    return array if is_so else change(array, sizes)


class _Mended:
    """A plain form, made right in every row."""

    def __init__(self, op: Op, rows: _Rows, steps: Steps, plain: Plain) -> None:
        self._arguments, self._steps, self._plain = rows.arguments, steps, plain
        self._formula = functools.partial(OPERATIONS.apply, op)
        self._moving = [i for i, a in enumerate(rows.arguments) if is_float(a)]
        self._ordinary, self._block = steps.ordinary, _rows_in_a_turn(rows.arguments[0])

    def value(self) -> Tensor:
        (value,) = self._redone(
            [self._plain.value], self._ordinary, lambda *row: [self._formula(*row)], self._arguments
        )
        if not is_float(value):
            return value
        sources = [self._arguments[i] for i in self._moving]
        return with_gradients([value], sources, self._gradients)[0]

    def _gradients(self, incoming: Tensor) -> list[Tensor | None]:
        given = [*self._arguments, incoming]
        of_formula = pulled_back(self._formula, self._moving)
        if internals.is_saving():
            return of_formula(*given)
        self._steps.ordinary = self._ordinary
        with internals.as_written():
            found = dict(enumerate(self._plain.gradients(tf.stop_gradient(incoming))))
        wanted = [i for i in self._moving if found.get(i) is not None]
        of_formula = pulled_back(self._formula, wanted)
        quick = [_summed_like(found[i], self._arguments[i]) for i in wanted]
        right = self._redone(quick, self._steps.ordinary, of_formula, given) if wanted else []
        sources = [*self._moving, len(self._arguments)]
        # This may be a graph of its own, whose gradient can reach none of the value's tensors.
        own = [tf.identity(a) if tf.is_tensor(a) else a for a in given]

        def attached(i: int, gradient: Tensor) -> Tensor:
            first = pulled_back(self._formula, [i])
            second = pulled_back(lambda *arguments: first(*arguments)[0], sources)
            inputs = [own[n] for n in sources]
            return with_gradients([gradient], inputs, lambda outer: second(*own, outer))[0]

        by_position = dict(zip(wanted, right, strict=True))
        return [attached(i, by_position[i]) if i in by_position else None for i in self._moving]

    def _redone(
        self,
        results: list[Tensor],
        ordinary: Tensor,
        formula: Callable[..., Sequence[Tensor]],
        arguments: Sequence[Any],
    ) -> list[Tensor]:
        """`results`, with those of `formula` in the rows that are not `ordinary`.

        XLA and `vectorized_map` need fixed shapes, so each turn takes as many rows, and repeats one
        if it has too few.
        """
        arguments = [_constant(a) for a in arguments]

        def turn(pending: Tensor, *so_far: Tensor) -> list[Tensor]:
            is_pending, rows = tf.math.top_k(pending, self._block)
            rows = tf.where(is_pending > 0, rows, rows[:1])
            taken = [
                tf.gather(a, rows) if tf.is_tensor(a) and a.shape.rank else a for a in arguments
            ]
            fresh = [tf.zeros_like(is_pending), *formula(*taken)]
            pairs = zip((pending, *so_far), fresh, strict=True)
            return [tf.ensure_shape(_with_rows(old, rows, new), old.shape) for old, new in pairs]

        # TensorFlow's optimiser would turn `~(a < b)` into `a >= b`, which passes over NaN.
        pending = 1 - tf.cast(tf.squeeze(ordinary, 1), tf.float32)
        state = [pending, *results]
        if pending.shape[0] == 1:  # XLA would hoist a lone row's formula out of a loop
            return list(tf.cond(_any_left(*state), lambda: turn(*state), lambda: state)[1:])
        return list(tf.while_loop(_any_left, turn, state)[1:])


def _with_rows(array: Tensor, rows: Tensor, new: Tensor) -> Tensor:
    update = functools.partial(tf.tensor_scatter_nd_update, array, rows[:, None], new)
    if array.shape.rank == 1 or array.shape[1]:
        return update()
    return tf.cond(tf.size(array, tf.int64) > 0, update, lambda: array)  # it refuses empty rows


def _any_left(pending: Tensor, *_: Tensor) -> Tensor:
    return has_any(pending > 0)


def _rows_in_a_turn(rows: Tensor) -> Any:
    count, length = OPERATIONS.sizes(rows)
    larger, smaller = (max, min) if rows.shape.is_fully_defined() else (tf.maximum, tf.minimum)
    return smaller(larger(_LEAST_ENTRIES // larger(length, 1), count // _MOST_TURNS + 1), count)


def _summed_like(gradient: Tensor, array: Tensor) -> Tensor:
    """The gradient of an argument that has one entry a row, or that may turn out to."""
    own = array.shape[1]
    if own is not None:
        return gradient if own != 1 else tf.reduce_sum(gradient, -1, keepdims=True)
    axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(array), s1=tf.shape(gradient)).r0
    return tf.reshape(tf.reduce_sum(gradient, axes), tf.shape(array))
