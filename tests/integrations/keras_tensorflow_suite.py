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

import nanproof as nf
from integrations.keras_models import MODES, data, edgy_kernel, regularized, train
from nanproof.keras import EntropyRegularizer, ReplaceNaN, Softmax

# This has to come before TensorFlow's first operation.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
v1 = tf.compat.v1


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


def test_the_example(capsys):
    example = Path(__file__).parents[2] / "examples" / "entropy_regularizer.py"
    runpy.run_path(str(example), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [line.endswith(" 0 NaN") for line in lines] == [True] * 3 + [False] * 4
