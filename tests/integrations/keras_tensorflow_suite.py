"""Checks of nanproof.keras that need its TensorFlow backend, and a process of their own."""

import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import nanproof as nf
from integrations.keras_models import MODES, adjustable, data, edgy_kernel, regularized, train
from nanproof.keras import (
    BinaryCrossEntropy,
    CrossEntropy,
    EntropyRegularizer,
    KLDivergence,
    ReplaceNaN,
    Softmax,
)

# This has to come before TensorFlow's first operation.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
v1 = tf.compat.v1
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("use_resource", [True, False])
def test_200_steps_in_a_v1_session_stay_finite(mode, use_resource):
    with tf.Graph().as_default(), v1.Session() as session:
        weights = v1.get_variable(
            "weights",
            initializer=edgy_kernel(),
            regularizer=EntropyRegularizer(0.1, mode=mode),
            use_resource=use_resource,
        )
        penalty = v1.losses.get_regularization_loss()
        step = v1.train.GradientDescentOptimizer(0.1).minimize(penalty)
        session.run(weights.initializer)
        penalties = [session.run([penalty, step])[0] for _ in range(200)]
        assert np.isfinite(session.run(weights)).all()
    assert np.isfinite(penalties).all()
    assert penalties[-1] < penalties[0]


def test_replace_nan_constrains_a_v1_variable():
    with tf.Graph().as_default(), v1.Session() as session:
        weights = v1.get_variable("weights", initializer=[1.0, 1.0], constraint=ReplaceNaN(0.25))
        step = v1.train.GradientDescentOptimizer(0.5).minimize(weights * [math.nan, 1])
        session.run(weights.initializer)
        session.run(step)
        assert_array_equal(session.run(weights), [0.25, 0.5])


def test_each_of_200_steps_on_two_replicas_matches_one_device():
    """Both start each step from the same weights.

    Left alone they drift apart, as one device does from itself when the batch is reversed: a
    weight that hops across the kink at 0 amplifies rounding.
    """
    single, batch, differences = regularized(), data(), []
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    assert strategy.num_replicas_in_sync == 2

    class Compare(keras.callbacks.Callback):
        def on_train_batch_begin(self, step, logs=None):
            single.set_weights(self.model.get_weights())

        def on_train_batch_end(self, step, logs=None):
            single.train_on_batch(*batch)
            pairs = zip(self.model.get_weights(), single.get_weights(), strict=True)
            differences.append(np.max([abs(actual - expected).max() for actual, expected in pairs]))

    with strategy.scope():
        mirrored = regularized()
    losses = train(mirrored, callbacks=[Compare()])
    print("largest difference:", np.max(differences))
    assert len(differences) == 200
    assert np.max(differences) < 1e-5
    assert losses[1] < losses[0]


SERVE = """
import json, sys
import tensorflow as tf
x = tf.constant([[0, 0, -float("inf")], [-float("inf")] * 3])
outputs = tf.saved_model.load(sys.argv[1]).serve(x)
assert not [name for name in sys.modules if name.startswith("nanproof")]
print(json.dumps([output.numpy().tolist() for output in outputs]))
"""


def test_a_saved_model_runs_without_nanproof(tmp_path):
    inputs = keras.Input((3,))
    probs = Softmax()(inputs)
    outputs = [
        probs,
        keras.layers.Lambda(nf.entropy_from_logits)(inputs),
        keras.layers.Lambda(nf.weight_entropy, arguments={"axis": -1})(probs),
    ]
    keras.Model(inputs, outputs).export(tmp_path, verbose=False)
    served = subprocess.run(
        [sys.executable, "-c", SERVE, tmp_path], capture_output=True, text=True, check=False
    )
    assert served.returncode == 0, served.stderr
    probs, *entropies = json.loads(served.stdout.splitlines()[-1])
    assert probs == [[0.5, 0.5, 0], [0, 0, 0]]
    assert_allclose(entropies, [[math.log(2), 0]] * 2, rtol=1e-6)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("variable", [tf.Variable, keras.Variable])
def test_a_traced_step_follows_a_variable_without_tracing_again(variable, jit_compile):
    strength, temperature = variable(1.0, trainable=False), variable(1.0, trainable=False)
    regularizer, layer = EntropyRegularizer(strength), Softmax(temperature=temperature)

    @tf.function(jit_compile=jit_compile)
    def step(w):
        with tf.GradientTape() as tape:
            tape.watch(w)
            penalty = regularizer(w)
        return penalty, tape.gradient(penalty, w), layer(tf.math.log(w))

    for value in (0.5, 2.0):
        strength.assign(value)
        temperature.assign(value)
        penalty, slopes, probs = step(tf.constant([1.0, 3.0]))
        assert_allclose(penalty, value * (math.log(4) - 0.75 * math.log(3)), 1e-6)
        assert_allclose(slopes, value * math.log(3) * np.array([3, -1]) / 16, 1e-5)
        assert_allclose(probs[0], 1 / (1 + 3 ** (1 / value)), 1e-6)
    assert step.experimental_get_tracing_count() == 1


def test_a_strength_may_be_a_v1_variable():
    with tf.Graph().as_default(), v1.Session() as session:
        strength = v1.get_variable("strength", initializer=1.0, trainable=False)
        penalty = EntropyRegularizer(strength)(tf.ones(2))
        session.run(strength.assign(3.0))
        assert_allclose(session.run(penalty), 3 * math.log(2), 1e-6)


@pytest.mark.parametrize("variable", [tf.Variable, keras.Variable])
def test_a_model_with_variables_saves_and_exports_their_values(variable, tmp_path):
    strength, temperature = variable(1.0, trainable=False), variable(1.0, trainable=False)
    model = adjustable(strength, temperature)
    strength.assign(0.25)
    temperature.assign(2.0)
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", verbose=False)
    x, _ = data()
    exported = tf.saved_model.load(tmp_path / "exported")
    assert_allclose(
        exported.serve(x), special.log_softmax(x @ edgy_kernel() / 2, axis=1), 1e-5, 1e-6
    )
    dense, last = keras.saving.load_model(tmp_path / "model.keras").layers
    loaded = [dense.kernel_regularizer.strength, last.temperature]
    assert all(isinstance(one, variable) for one in loaded)
    assert [one.numpy() for one in loaded] == [0.25, 2]


def test_the_annealing_example():
    main = runpy.run_path(str(EXAMPLES / "annealed_regularizer.py"))["main"]
    (annealed, loaded_strength), (plain, _) = main(0.25), main(0)
    assert loaded_strength == 0.25
    assert annealed[0] == plain[0]
    assert np.less(annealed[1:], plain[1:]).all()


def test_the_example(capsys):
    runpy.run_path(str(EXAMPLES / "entropy_regularizer.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [line.endswith(" 0 NaN") for line in lines] == [True] * 3 + [False] * 4


@pytest.mark.parametrize("loss", [CrossEntropy(), KLDivergence(), BinaryCrossEntropy()])
def test_ragged_input_is_refused(loss):
    ragged = tf.ragged.constant([[[1.0, 0.0], [0.0, 1.0]], [[0.0, 1.0]]], ragged_rank=1)
    with pytest.raises(TypeError, match="`y_true` is a ragged tensor"):
        loss(ragged, ragged)
    with pytest.raises(TypeError, match="`y_pred` is a ragged tensor"):
        loss(ragged.to_tensor(), ragged)


def test_a_graph_shows_the_logits_of_tensorflows_own_softmax():
    loss = tf.function(lambda x: CrossEntropy(from_logits=False)([0], tf.nn.softmax(x)))
    assert loss(tf.constant([[0.0, 200.0]])) == 200
