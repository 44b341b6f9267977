"""Graphs: ordinary rows first, constants, saving and loading, and their size."""

import logging
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import normal
from nanproof._functions import scans, vectors, weights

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


def value_and_gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = function(x)
    return value, tape.gradient(value, x, tf.ones_like(value))


@pytest.mark.parametrize("xla", [False, True])
def test_only_unusual_rows_reach_the_formula_however_many_there_are(xla, monkeypatch):
    """The formula is made to give -1, so that its rows show. A turn of the loop takes 64 rows."""
    x = normal(300, 1024)
    huge = np.random.default_rng(0).random(300) < 0.5
    mixed = np.where(huge[:, None], np.float32(1e30), np.float32(1)) * x

    def traced():
        step = tf.function(value_and_gradient, autograph=False, jit_compile=xla)
        return lambda x: step(nf.norm, tf.constant(x))

    lengths, slopes = traced()(mixed)
    assert_allclose(lengths, np.linalg.norm(mixed.astype(float), axis=-1), 1e-6)
    assert_allclose(slopes, x / np.linalg.norm(x, axis=-1, keepdims=True), 1e-5, 1e-7)
    marker = lambda backend, x, *_: 0 * x[:, :1] - 1  # noqa: E731
    monkeypatch.setattr(vectors._length, "formula", marker)
    marked = traced()
    assert_array_equal(marked(mixed)[0] == -1, huge)
    assert not np.any(marked(x)[0] == -1)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(
    ("function", "op", "edge"),
    [
        (nf.logcumsumexp, scans._logcumsumexp, -np.inf),
        (nf.weight_entropy, weights._normalized_abs_entropy, np.nan),
    ],
)
def test_an_edge_that_would_send_a_whole_array_to_the_formula_is_ordinary(
    function, op, edge, xla, monkeypatch
):
    x = tf.constant([[edge, 1.0, 0.0, edge, 2.0]])
    expected = value_and_gradient(function, x)
    formula = op.formula
    monkeypatch.setattr(op, "formula", lambda b, x, *rest: formula(b, tf.ones_like(x), *rest))
    found = tf.function(value_and_gradient, autograph=False, jit_compile=xla)(function, x)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, 1e-6)


def test_the_fused_softmax_keeps_the_rule_for_a_row_of_a_million():
    x = np.tile(np.float32([0, -0.1, -0.3, -0.7]), (1, 250_000))
    weights = np.exp(x.astype(float))
    found = tf.function(nf.softmax, autograph=False)(tf.constant(x))
    assert_allclose(found, weights / weights.sum(), 1e-5)


def test_known_sizes_do_not_let_grappler_regroup_a_product():
    x, weights = np.float32([[3e38, 0, 0, 0]] * 2), np.full((2, 4), 1e-28, "float32")
    found = tf.function(lambda x, w: nf.std(x, weights=w), autograph=False)(x, weights)
    assert_allclose(found, x.astype(float).std(-1), 1e-6)


@pytest.mark.parametrize("temperature", [1.0, 0.5, 3.0])
def test_a_constant_seed_does_not_let_grappler_cancel_the_noise_of_large_ties(temperature):
    def draw(logits):
        return nf.sample(logits, seed=7, num_samples=3, replacement=False, temperature=temperature)

    # Equal logits are equally likely at any size, so they draw as zeros do.
    found = tf.function(draw, autograph=False)(tf.fill((16, 4), 1e30))
    assert_array_equal(found, draw(np.zeros((16, 4), "float32")))


def test_a_jacobian_and_a_vectorized_map_go_through_the_loop():
    x = tf.constant([[3.0, 4.0], [3e30, 4e30], [0.0, 0.0]])

    @tf.function(autograph=False)
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = nf.norm(x, keepdims=True)
        return tape.batch_jacobian(value, x), tf.vectorized_map(nf.norm, x)

    jacobian, lengths = both(x)
    assert_allclose(jacobian[:, 0], [[0.6, 0.8], [0.6, 0.8], [0, 0]], 1e-6)
    assert_allclose(lengths, [5, 5e30, 0], 1e-6)
    uneven = tf.gather(x, [[0, 2], [0, 1], [1, 1]])
    lengths = tf.function(lambda x: tf.vectorized_map(nf.norm, x), autograph=False)(uneven)
    assert_allclose(lengths, [[5, 0], [5, 5e30], [5e30, 5e30]], 1e-6)


@pytest.fixture
def check_numerics():
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nf.softmax(x, where=x > 0),
        lambda x: nf.cross_entropy(x, LABELS, label_smoothing=0.1),
        lambda x: nf.linear_cross_entropy(x, x, [0, 1], sample_weight=[1.0, 2.0]),
        nf.std,
    ],
    ids=["softmax", "cross_entropy", "linear_cross_entropy", "std"],
)
def test_check_numerics_passes_ordinary_input_and_sees_a_bad_result(function, check_numerics):
    step = tf.function(lambda x: value_and_gradient(function, x), autograph=False)
    assert all(np.isfinite(part).all() for part in step(X))
    tf.debugging.disable_check_numerics()
    overflowed = tf.constant(np.where(np.eye(2, 3), math.inf, X))
    with pytest.raises(tf.errors.InvalidArgumentError, match="Detected Infinity or NaN"):
        step(overflowed)


def test_shape_gives_a_tensor_for_a_size_that_is_unknown():
    def halves(x):
        rows, columns = nf.shape(x)
        assert (tf.is_tensor(rows), columns) == (True, 4)
        return nf.array_namespace(x).reshape(x, (rows * 2, columns // 2))

    traced = tf.function(halves, [tf.TensorSpec([None, 4])], autograph=False)
    assert traced(tf.zeros((3, 4))).shape == (6, 2)
    with pytest.raises(ValueError, match="rank"):
        tf.function(nf.shape).get_concrete_function(tf.TensorSpec(None))
