"""Graphs: ordinary rows first, constants, saving and loading, and their size."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nanproof as nf
from frameworks import normal

tf = pytest.importorskip("tensorflow")

LABELS = np.array([2, 0])


def _entropy_of_sizes(x):
    p = tf.abs(x) / tf.reduce_sum(tf.abs(x))
    return -tf.reduce_sum(p * tf.math.log(p))


PAIRS = {
    "log_softmax": (
        lambda x: nf.log_softmax(x, temperature=x[0, 0] ** 2 + 1, where=np.ones(3, bool)),
        lambda x: tf.nn.log_softmax(x / (x[0, 0] ** 2 + 1)),
    ),
    "cross_entropy": (
        lambda x: nf.cross_entropy(x, LABELS),
        lambda x: -tf.reduce_sum(tf.nn.log_softmax(x) * np.eye(3)[LABELS]) / 2,
    ),
    "weight_entropy": (nf.weight_entropy, _entropy_of_sizes),
    "xlogx": (lambda x: nf.xlogx(x * x), lambda x: x * x * tf.math.log(x * x)),
}
X = tf.constant(normal(2, 3, dtype="float64"))
SPEC = tf.TensorSpec([None, 3], tf.float64)


def derivatives(function):
    with tf.GradientTape() as outer:
        outer.watch(X)
        with tf.GradientTape() as inner:
            inner.watch(X)
            value = tf.reduce_sum(tf.sin(function(X)))
        first = inner.gradient(value, X)
        square = tf.reduce_sum(first * first)
    return np.concatenate([[value], np.ravel(first), np.ravel(outer.gradient(square, X))])


def reloaded(model, folder, custom_gradients=True):
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=custom_gradients)
    tf.saved_model.save(model, str(folder), options=options)
    return tf.saved_model.load(str(folder))


@pytest.mark.parametrize(
    "saved", ["function", "function, no custom gradients", "concrete function"]
)
@pytest.mark.parametrize("name", PAIRS)
def test_a_saved_model_keeps_two_derivatives_and_saves_again(name, saved, tmp_path, caplog, taken):
    ours, theirs = PAIRS[name]
    model = tf.Module()
    model.f = tf.function(lambda x: ours(x), [SPEC], autograph=False)
    model.f(X)
    assert [route.name for route in taken] == ["graph"]
    if saved == "concrete function":
        model.f = model.f.get_concrete_function()
    with caplog.at_level(logging.WARNING):
        for folder in ("first", "second"):
            model = reloaded(model, tmp_path / folder, "no custom" not in saved)
            assert_allclose(derivatives(model.f), derivatives(theirs), 1e-9, 1e-12)
    assert "custom gradient" not in caplog.text


def test_a_graph_that_lost_its_gradient_raises(python, tmp_path):
    model = tf.Module()
    model.f = tf.function(lambda x: nf.log_softmax(x), autograph=False).get_concrete_function(SPEC)
    assert_allclose(reloaded(model, tmp_path, False).f(X), tf.nn.log_softmax(X), 1e-12)
    printed = python(f"""
        import tensorflow as tf
        loaded = tf.saved_model.load({str(tmp_path)!r})
        x = tf.Variable([[1, 2, 3]], dtype="float64")
        try:
            with tf.GradientTape() as tape:
                value = loaded.f(x + 0)
            print(tape.gradient(value, x))
        except LookupError as error:
            print(error)
    """)
    assert printed.startswith("No gradient defined")


def test_a_constant_that_is_watched_keeps_its_gradient():
    x, p, t = tf.constant([[1.0, 2, 3]]), tf.constant([[0.2, 0.3, 0.5]]), tf.constant(2.0)

    @tf.function(autograph=False)
    def slopes(cross_entropy):
        with tf.GradientTape() as tape:
            tape.watch([p, t])
            loss = cross_entropy(x, p, t)
        return tape.gradient(loss, [p, t])

    ours = slopes(lambda x, p, t: nf.cross_entropy(nf.log_softmax(x, temperature=t), p))
    theirs = slopes(lambda x, p, t: -tf.reduce_sum(p * tf.nn.log_softmax(x / t)))
    for got, wanted in zip(ours, theirs, strict=True):
        assert_allclose(got, wanted, 1e-5)


def test_the_default_penalty_takes_at_most_150_nodes():
    def step(w):
        with tf.GradientTape() as tape:
            tape.watch(w)
            penalty = nf.weight_entropy(w)
        return penalty, tape.gradient(penalty, w)

    for compiled in (False, True):
        traced = tf.function(step, autograph=False, jit_compile=compiled)
        graph = traced.get_concrete_function(tf.TensorSpec([256, 256])).graph
        assert len(graph.get_operations()) <= 150


def test_shape_gives_a_tensor_for_a_size_that_is_unknown():
    def halves(x):
        rows, columns = nf.shape(x)
        assert (tf.is_tensor(rows), columns) == (True, 4)
        return nf.array_namespace(x).reshape(x, (rows * 2, columns // 2))

    traced = tf.function(halves, [tf.TensorSpec([None, 4])], autograph=False)
    assert traced(tf.zeros((3, 4))).shape == (6, 2)
    with pytest.raises(ValueError, match="rank"):
        tf.function(nf.shape).get_concrete_function(tf.TensorSpec(None))
