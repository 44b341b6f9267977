"""The output layer on TensorFlow: a loop over chunks of rows, and another for the gradient.

Under a tape, a mean or a sum makes its gradient in the first loop, and needs no second.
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
from nanproof._formulas.guards import masked
from nanproof._formulas.projection import (
    EMPTY,
    ROW_FIELDS,
    Layer,
    LayerOp,
    factor_weights,
    live_weight,
    seeds_with_headroom,
)

_DIFFERENTIABLE = ("hidden", "weight", "bias", "smoothing", "temperature")


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if internals.has_tangents([array for array in arrays if array is not None]):
        return Refusal("forward mode has to see the operations")
    if internals.is_saving():
        return Refusal("a SavedModel is being traced")
    if 0 in (*arrays[0].shape, *arrays[1].shape):
        return Refusal(EMPTY)
    layer = Layer(*(backend.operand(task, x, arrays[0]) for x in arrays))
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
        """Fold `step(rows, is_new, chunk, products, *sums)` over the chunks.

        The last chunk is filled up with copies of a row, for which `is_new` is false.
        """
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
            chunk = layer._replace(counts=None).with_rows(lambda x: tf.gather(x, rows))
            found = step(rows[:, None], (places < count)[:, None], chunk, _products(chunk), *sums)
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
        def step(
            rows: Tensor, _: Tensor, chunk: Layer, products: Tensor, scores: Tensor
        ) -> list[Tensor]:
            found = self._score(self._backend, products, chunk, self._settings)
            return [tf.tensor_scatter_nd_update(scores, rows, found)]

        shares = self._layer.shares
        if shares is None or internals.MISSING or not internals.is_on_a_tape(self._moving):
            (scores,), ahead = self._loop(step, [self._no_scores()]), None
        else:
            seeds = tf.stop_gradient(seeds_with_headroom(self._backend, self._layer))
            scores, *guessed = self._sweep(seeds)
            ahead = factor_weights(self._backend, seeds, scores), guessed
        return with_gradients([scores], self._moving, lambda g: self._gradients(g, ahead))[0]

    def _no_scores(self) -> Tensor:
        shape = self._backend.sizes(self._layer.hidden)[0], self._settings.width
        return tf.zeros(shape, self._task.dtype)

    def _sweep(self, seeds: Tensor) -> list[Tensor]:
        """The scores, and then the gradients of their sum by `seeds`."""
        backend, names = self._backend, self._names[2:]
        weight = tf.stop_gradient(live_weight(backend, self._layer))

        def step(
            rows: Tensor, is_new: Tensor, chunk: Layer, products: Tensor, *sums: Tensor
        ) -> list[Tensor]:
            scores = []

            def score(products: Tensor, *others: Tensor) -> list[Tensor]:
                own = chunk._replace(**dict(zip(names, others, strict=True)))
                scores.append(self._score(backend, products, own, self._settings))
                return scores

            sources = [products, *(getattr(chunk, name) for name in names)]
            own_seeds = masked(backend, tf.gather(seeds, rows[:, 0]), is_new)
            slopes, *others = _pull_back(score, sources, [own_seeds])
            of_weight = tf.matmul(slopes, chunk.hidden, transpose_a=True)
            found = masked(backend, tf.stop_gradient(scores[0]), is_new)
            parts = [found, tf.matmul(slopes, weight), of_weight, *others]
            by_row = [True, *(name in ROW_FIELDS for name in self._names)]
            return [
                tf.tensor_scatter_nd_add(total, rows, part) if is_by_row else total + part
                for is_by_row, total, part in zip(by_row, sums, parts, strict=True)
            ]

        zeros = [tf.zeros_like(tf.stop_gradient(x)) for x in self._moving]
        return self._loop(step, [self._no_scores(), *zeros])

    def _gradients(
        self, incoming: Tensor, ahead: tuple[Tensor, list[Tensor]] | None
    ) -> list[Tensor]:
        # This may be a graph of its own, whose gradient can reach none of the value's tensors.
        moving, incoming = [tf.identity(x) for x in self._moving], tf.identity(incoming)
        if internals.is_saving():
            return self._formula_gradients(*moving, incoming)
        note(self._task.op.name, "backward", "chunked", "", 0)
        seeds = tf.stop_gradient(incoming)
        if ahead is None:
            found = self._sweep(seeds)[1:]
        else:
            factor = tf.reduce_sum(tf.math.multiply_no_nan(seeds, ahead[0]))
            found = [gradient * factor for gradient in ahead[1]]
            found[0] = tf.where(self._layer.counts, found[0], 0)  # the factor may have overflowed

        def second(*outer: Tensor) -> list[Tensor]:
            return _pull_back(self._formula_gradients, [*moving, incoming], outer)

        return with_gradients(found, [*moving, incoming], second)

    def _formula_gradients(self, *arrays: Tensor) -> list[Tensor]:
        """From the arrays that move, and then the incoming gradient."""

        def formula(*moving: Tensor) -> list[Tensor]:
            layer = self._layer._replace(**dict(zip(self._names, moving, strict=True)))
            with suspended():
                return [self._task.op.formula(self._backend, *layer, self._settings)]

        return _pull_back(formula, arrays[:-1], arrays[-1:])


def _products(chunk: Layer) -> Tensor:
    if internals.is_under_xla():
        return tf.matmul(chunk.hidden, chunk.weight, transpose_b=True)
    # TensorFlow's own product is twice as fast with the large operand first.
    return tf.transpose(tf.matmul(chunk.weight, chunk.hidden, transpose_b=True))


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
