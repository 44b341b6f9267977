"""The output layer on TensorFlow: a loop over chunks of rows, and another for the gradient.

The rows that count go first and the loops stop after them, so every shape is fixed, as XLA needs.
Neither loop may be differentiated, or it would keep every chunk. So, as in `graphs.py`, the value
has a custom gradient, and that has the formula's.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from nanproof._backends.tensorflow import internals
from nanproof._backends.tensorflow.gradients import with_gradients
from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran, Refusal, note, suspended
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._formulas.projection import EMPTY, ROW_FIELDS, Layer, LayerOp, live_weight

_DIFFERENTIABLE = ("hidden", "weight", "bias", "smoothing", "temperature")


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if internals.has_tangents([array for array in arrays if array is not None]):
        return Refusal("forward mode has to see the operations")
    if internals.is_saving():
        return Refusal("a SavedModel is being traced")
    if 0 in (*arrays[0].shape, *arrays[1].shape):
        return Refusal(EMPTY)
    layer = Layer(*(backend.operand(task, x, arrays[0]) for x in arrays))._replace(shares=None)
    shape = backend.sizes(layer.hidden)[:-1]
    layer = layer.with_rows(lambda x: tf.reshape(x, (-1, backend.length(x))))
    scores = _Chunks(backend, task, layer).value()
    return Ran(tf.reshape(scores, (*shape, task.options[0].width)), "chunked")


class _Chunks:
    def __init__(self, backend: Backend, task: Task, layer: Layer) -> None:
        assert isinstance(task.op, LayerOp)
        self._backend, self._task, self._layer, self._score = backend, task, layer, task.op.score
        (self._settings,) = task.options
        self._names = [name for name in _DIFFERENTIABLE if getattr(layer, name) is not None]
        self._moving = [getattr(layer, name) for name in self._names]

    def _loop(self, step: Callable[..., list[Tensor]], sums: list[Tensor]) -> list[Tensor]:
        """Fold `step(rows, chunk, products, *sums)` over the chunks."""
        layer = Layer(*(x if x is None else tf.stop_gradient(x) for x in self._layer))
        total = self._backend.sizes(layer.hidden)[0]
        size = self._settings.rows_in_a_chunk(*layer.weight.shape)
        size = min(size, total) if isinstance(total, int) else tf.minimum(size, total)
        counts = tf.cast(tf.reshape(layer.counts, (-1,)), tf.int32)
        count = tf.reduce_sum(counts)
        order = tf.argsort(1 - counts, stable=True)

        def body(start: Tensor, sums: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            places = start + tf.range(size)
            rows = tf.gather(order, tf.minimum(places, count - 1))
            chunk = layer.with_rows(lambda x: tf.gather(x, rows))
            chunk = chunk._replace(counts=(places < count)[:, None])
            products = tf.matmul(chunk.hidden, chunk.weight, transpose_b=True)
            found = step(rows[:, None], chunk, products, *sums)
            pairs = zip(found, sums, strict=True)
            return start + size, [tf.ensure_shape(new, old.shape) for new, old in pairs]

        if tf.executing_eagerly():  # `while_loop` would hold on to the first sums
            start = 0
            while start < count:
                start, sums[:] = body(start, sums)
            return sums
        state = tf.constant(0), sums
        return list(tf.while_loop(lambda start, _: start < count, body, state, None, 1)[1])

    def value(self) -> Tensor:
        def step(rows: Tensor, chunk: Layer, products: Tensor, scores: Tensor) -> list[Tensor]:
            found = self._score(self._backend, products, chunk, self._settings)
            return [tf.tensor_scatter_nd_add(scores, rows, found)]

        shape = self._backend.sizes(self._layer.hidden)[0], self._settings.width
        (scores,) = self._loop(step, [tf.zeros(shape, self._task.dtype)])
        return with_gradients([scores], self._moving, self._gradients)[0]

    def _gradients(self, incoming: Tensor) -> list[Tensor]:
        # This may be a graph of its own, whose gradient can reach none of the value's tensors.
        moving, incoming = [tf.identity(x) for x in self._moving], tf.identity(incoming)
        if internals.is_saving():
            return self._formula_gradients(*moving, incoming)
        note(self._task.op.name, "backward", "chunked", "", 0)
        backend, names, seeds = self._backend, self._names[2:], tf.stop_gradient(incoming)
        weight = tf.stop_gradient(live_weight(backend, self._layer))

        def step(rows: Tensor, chunk: Layer, products: Tensor, *sums: Tensor) -> list[Tensor]:
            def score(products: Tensor, *others: Tensor) -> list[Tensor]:
                own = chunk._replace(**dict(zip(names, others, strict=True)))
                return [self._score(backend, products, own, self._settings)]

            sources = [products, *(getattr(chunk, name) for name in names)]
            slopes, *others = _pull_back(score, sources, [tf.gather(seeds, rows[:, 0])])
            of_weight = tf.matmul(slopes, chunk.hidden, transpose_a=True)
            parts = zip(
                self._names, sums, [tf.matmul(slopes, weight), of_weight, *others], strict=True
            )
            return [
                tf.tensor_scatter_nd_add(total, rows, part) if name in ROW_FIELDS else total + part
                for name, total, part in parts
            ]

        def second(*outer: Tensor) -> list[Tensor]:
            return _pull_back(self._formula_gradients, [*moving, incoming], outer)

        found = self._loop(step, [tf.zeros_like(tf.stop_gradient(x)) for x in moving])
        return with_gradients(found, [*moving, incoming], second)

    def _formula_gradients(self, *arrays: Tensor) -> list[Tensor]:
        """From the arrays that move, and then the incoming gradient."""

        def formula(*moving: Tensor) -> list[Tensor]:
            layer = self._layer._replace(**dict(zip(self._names, moving, strict=True)))
            with suspended():
                return [self._task.op.formula(self._backend, *layer, self._settings)]

        return _pull_back(formula, arrays[:-1], arrays[-1:])


def _pull_back(
    function: Callable[..., list[Tensor]], sources: Sequence[Tensor], seeds: Sequence[Tensor]
) -> list[Tensor]:
    """No tape records while the gradient of a whole `tf.function` is being built."""
    own, options = [tf.identity(x) for x in sources], {"unconnected_gradients": "zero"}
    if tf.executing_eagerly():
        with tf.GradientTape() as tape:
            tape.watch(own)
            results = function(*own)
        found = tape.gradient(results, own, list(seeds), **options)
    else:
        found = tf.gradients(function(*own), own, list(seeds), stop_gradients=own, **options)
    return [tf.convert_to_tensor(gradient) for gradient in found]
