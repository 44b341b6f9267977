"""A variable that is not a weight of the model, in steps that JAX compiles."""

import copy
import math
import os
import subprocess
import sys

import keras
import numpy as np
from numpy.testing import assert_allclose

from nanproof.keras import EntropyRegularizer

ZEROS = np.zeros((8, 2), "float32")


def penalized(strength, **options):
    """Return a model whose loss is `strength * log(4)`."""
    penalty = EntropyRegularizer(strength)
    dense = keras.layers.Dense(2, kernel_initializer="ones", kernel_regularizer=penalty)
    model = keras.Sequential([keras.Input((2,)), dense])
    model.compile(keras.optimizers.SGD(0.0), "mse", **options)
    return model


def test_each_batch_sees_the_value_that_was_assigned_before_it():
    strength = keras.Variable(0.0, trainable=False)
    schedule = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda *_, logs: strength.assign_add(1)
    )
    model = penalized(strength, steps_per_execution=2)
    run = model.fit(ZEROS, ZEROS, batch_size=1, callbacks=[schedule], verbose=0)
    assert_allclose(run.history["loss"], 2.5 * math.log(4), 1e-6)
    other = copy.deepcopy(strength)
    other.assign(9.0)
    assert_allclose(model.evaluate(ZEROS, ZEROS, verbose=0), 4 * math.log(4), 1e-6)


def test_a_model_with_an_activity_penalty_is_exported(tmp_path):
    import tensorflow as tf

    penalty = EntropyRegularizer(keras.Variable(1.0, trainable=False), axis=-1)
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(2, activity_regularizer=penalty)]
    )
    model.predict_on_batch(ZEROS)
    model.export(str(tmp_path), verbose=False)
    assert not tf.saved_model.load(str(tmp_path)).serve(ZEROS).numpy().any()


def on_two_devices():
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    strength = keras.Variable(0.0, trainable=False)
    model = penalized(strength)
    for value in (1.0, 2.0):
        strength.assign(value)
        assert_allclose(
            model.fit(ZEROS, ZEROS, verbose=0).history["loss"], value * math.log(4), 1e-6
        )


def test_under_data_parallelism():
    code = f"import runpy; runpy.run_path({__file__!r})['on_two_devices']()"
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    subprocess.run([sys.executable, "-c", code], env=os.environ | flags, check=True)
