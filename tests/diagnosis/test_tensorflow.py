"""What is particular to TensorFlow: variables, tf.function, tapes and Keras."""

from math import nan

import numpy as np
import pytest

from nanproof import explain

tf = pytest.importorskip("tensorflow")


@pytest.fixture
def model():
    keras = pytest.importorskip("keras")
    if keras.backend.backend() != "tensorflow":
        pytest.skip("Keras runs on another backend")
    layers = [keras.layers.Dense(4, name="hidden"), keras.layers.BatchNormalization()]
    return keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dropout(0.5)])


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(("bad", "phase"), [(0.0, "backward"), (-1.0, "forward")])
def test_inside_a_function_with_control_flow(blames, jit_compile, bad, phase):
    @tf.function(jit_compile=jit_compile)
    def loss(x):
        for _ in tf.range(1):
            if x[0] > 0:
                x = tf.sqrt(x)  # fault
        return tf.reduce_sum(tf.identity(x))

    blames(explain(loss, tf.constant([1.0, bad])), phase, "sqrt")
    assert not tf.config.functions_run_eagerly()


def test_variables_are_differentiated_and_left_alone(blames):
    weight, steps = tf.Variable([0.0, 1.0]), tf.Variable(7)
    generator = tf.random.Generator.from_seed(0)
    state = generator.state.numpy()

    def loss():
        steps.assign(0)
        roots = tf.sqrt(weight)  # fault
        weight.scatter_nd_update([[1]], [5.0])
        return tf.reduce_sum(roots + generator.normal([2]))

    report = explain(loss)
    blames(report, "backward", "sqrt")
    assert report.parameters == ("weight",)
    assert (weight.numpy().tolist(), int(steps)) == ([0, 1], 7)
    np.testing.assert_array_equal(generator.state, state)


def test_a_fault_is_followed_through_a_variable(blames):
    store = tf.Variable([1.0, 1.0])

    def result(x):
        store.assign(tf.math.log(x))  # fault
        return store * 2

    blames(explain(result, tf.constant([1.0, -1.0])), "forward", "log")


def test_a_bad_embedding_row_counts_only_if_it_is_used():
    table = tf.Variable([[1.0], [nan]])

    def loss(tokens):
        return tf.reduce_sum(tf.gather(table, tokens))

    assert explain(loss, tf.constant([0])).ok
    report = explain(loss, tf.constant([1]))
    assert report.phase == "input"
    assert "table holds 1 NaN" in str(report)


def test_a_bad_keras_weight_is_named(blames, model):
    kernel = model.layers[0].kernel
    kernel.assign(np.where(np.eye(3, 4), nan, 1))

    def loss(x):
        output = model(x)  # fault
        return tf.reduce_sum(output)

    report = explain(loss, np.ones((2, 3), np.float32))
    blames(report, "input", "matmul")
    assert "hidden/kernel holds 3 NaN" in str(report)
    of_method = explain(model.call, tf.ones((2, 3)))
    assert f"matmul: {kernel.path} holds 3 NaN" in str(of_method)


@pytest.mark.parametrize("returns_loss", [False, True])
def test_a_whole_keras_training_step_is_explained_and_undone(blames, model, returns_loss):
    optimizer = pytest.importorskip("keras").optimizers.Adam()
    state = [*model.variables, *optimizer.variables]
    before = [variable.numpy() for variable in state]

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.sqrt(0 * tf.reduce_sum(model(x, training=True)))  # fault
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss if returns_loss else None

    report = explain(step, tf.random.normal((5, 3)))
    blames(report, "backward")
    assert len(report.parameters) == 4 + returns_loss
    np.testing.assert_equal([variable.numpy() for variable in state], before)
    assert not any(np.any(moment.numpy()) for moment in optimizer.variables[2:])


def test_a_custom_gradient_is_blamed_on_its_own_line(blames):
    @tf.custom_gradient
    def identity(x):
        return tf.identity(x), lambda gradient: gradient / x  # fault

    blames(explain(identity, tf.constant(0.0)), "backward")


@pytest.mark.parametrize("x", [0.0, np.zeros(2)])
def test_numbers_and_numpy_arrays_are_differentiated(blames, x):
    def loss(x):
        return tf.reduce_sum(tf.sqrt(x))  # fault

    blames(explain(loss, x), "backward", "sqrt")


def test_an_assertion_is_passed_on_with_the_findings(blames):
    def checked(x):
        logs = tf.math.log(x)  # fault
        return tf.debugging.check_numerics(logs, "logs")

    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        explain(checked, tf.constant([-1.0]))
    blames(caught.value.explanation, "forward", "log")
    assert not tf.config.functions_run_eagerly()
