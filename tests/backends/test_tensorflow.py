"""Unknown shapes, v1 graphs and nested tapes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nanproof as nf
from frameworks import normal

tf = pytest.importorskip("tensorflow")

LABELS = np.array([1, 0, 3])
PAIRS = {
    "log_softmax": (nf.log_softmax, tf.nn.log_softmax),
    "cross_entropy": (
        lambda x: nf.cross_entropy(x, LABELS, reduction="none"),
        lambda x: -tf.reduce_sum(tf.nn.log_softmax(x) * np.eye(4)[LABELS], -1),
    ),
}


def gradient(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = f(x)
    return tape.gradient(value, x)


def jvp(f, x):
    with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
        value = f(x)
    return accumulator.jvp(value)


def jacobian(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        values = f(x) * x[0]
    return tape.jacobian(values, x)


def in_a_session(f, x):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        given = tf.compat.v1.placeholder(x.dtype, [None, 4])
        scale = tf.compat.v1.get_variable("scale", initializer=np.float64(2))
        session.run(scale.initializer)
        return session.run(tf.hessians(f(scale * given), given)[0], {given: x.numpy()})


TRANSFORMS = {
    "second": lambda f, x: gradient(lambda x: tf.square(gradient(f, x)), x),
    "jvp": jvp,
    "jvp of gradient": lambda f, x: jvp(lambda x: gradient(f, x), x),
    "jacobian": jacobian,
    "vectorized_map": lambda f, x: tf.vectorized_map(f, tf.stack([x, 2 * x])),
    "recompute_grad": lambda f, x: gradient(tf.recompute_grad(f), x),
}


def assert_alike(name, apply):
    x = tf.constant(normal(3, 4, dtype="float64"))
    found = [apply(lambda x, f=f: tf.reduce_sum(tf.sin(f(x))), x) for f in PAIRS[name]]
    assert_allclose(*found, 1e-9, 1e-12)


@pytest.mark.parametrize("place", ["eager", "inside a function", "around a function"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PAIRS)
def test_a_transform_gives_what_it_does_on_tensorflows_own_operations(name, transform, place):
    apply = TRANSFORMS[transform]
    placed = {
        "eager": apply,
        "inside a function": lambda f, x: tf.function(lambda x: apply(f, x), autograph=False)(x),
        "around a function": lambda f, x: apply(tf.function(f, autograph=False), x),
    }
    assert_alike(name, placed[place])


@pytest.mark.parametrize("name", PAIRS)
def test_hessians_in_a_v1_graph(name):
    assert_alike(name, in_a_session)


def test_forward_mode_through_a_division_by_a_constant():
    logits = tf.constant([[0.0, 0.0], [-np.inf, 0.0]])
    with tf.autodiff.ForwardAccumulator(logits, tf.eye(2)) as accumulator:
        loss = nf.cross_entropy(logits, [0, 0])
    assert (loss.numpy(), accumulator.jvp(loss).numpy()) == (np.inf, -0.25)
    compiled = tf.function(lambda x: jvp(nf.xlogx, x), jit_compile=True, autograph=False)
    assert_allclose(compiled(tf.constant(1e-30)), np.log(1e-30) + 1, 1e-6)


def test_checks_always_asserts_in_a_v1_graph():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session, nf.checks("always"):
        labels = tf.compat.v1.placeholder(tf.int32, [1])
        loss = nf.cross_entropy(tf.zeros((1, 2)), labels)
        assert_allclose(session.run(loss, {labels: [1]}), np.log(2), 1e-6)
        with pytest.raises(tf.errors.InvalidArgumentError, match="`target` has a bad value"):
            session.run(loss, {labels: [2]})


def test_eager_calls_run_a_kernel_each_way(taken):
    gradient(nf.log_softmax, tf.Variable(normal(3, 4)))
    assert [(r.direction, r.name) for r in taken] == [("forward", "kernel"), ("backward", "kernel")]


ROW_FUNCTIONS = "softmax log_softmax logsumexp entropy entropy_from_logits xlogx norm std"


@pytest.mark.parametrize("shape", [None, [None, None]], ids=["rank", "sizes"])
@pytest.mark.parametrize("name", ROW_FUNCTIONS.split())
def test_unknown_shapes(name, shape):
    function = getattr(nf, name)
    traced = tf.function(function).get_concrete_function(tf.TensorSpec(shape))
    assert "PyFunc" not in str(traced.graph.as_graph_def())
    for x in [np.abs(normal(2, 3)), normal(2, 0), normal(0, 2), *[np.abs(normal(5))] * (not shape)]:
        assert_allclose(traced(tf.constant(x)), function(x), 1e-5, strict=True)


def test_an_unknown_rank_needs_an_axis_from_the_end():
    with pytest.raises(ValueError, match="rank is unknown"):
        tf.function(lambda x: nf.softmax(x, 0)).get_concrete_function(tf.TensorSpec(None))


def test_a_ragged_tensor_is_refused():
    with pytest.raises(TypeError, match=r"ragged.*`where`"):
        nf.softmax(tf.ragged.constant([[1.0], [1.0, 2.0]]))


def test_a_python_number_keeps_float64_precision():
    assert nf.multiply_no_nan(tf.constant(1.0, tf.float64), 0.1).numpy() == 0.1
