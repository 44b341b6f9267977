"""A strength or a temperature that is a keras.Variable, on the current backend."""

import math

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from integrations.keras_models import adjustable, data, edgy_kernel, numpy
from nanproof.keras import EntropyRegularizer, Softmax

ON_JAX = keras.backend.backend() == "jax"


def fixed(value, **options):
    return keras.Variable(value, trainable=False, **options)


def assert_loss(model, strength, temperature):
    """Check the loss of `adjustable` against SciPy."""
    x, labels = data()
    logits = x.astype("float64") @ edgy_kernel()
    penalty = stats.entropy(abs(edgy_kernel()).ravel())
    penalty += stats.entropy(special.softmax(logits, axis=1), axis=1).mean()
    nll = -special.log_softmax(logits / temperature, axis=1)[np.arange(len(x)), labels].mean()
    assert_allclose(model.evaluate(x, labels, verbose=0), nll + strength * penalty, 1e-5)


def test_a_step_follows_the_temperature():
    temperature = fixed(1.0)
    model = adjustable(0.1, temperature)
    for value in (1.0, 0.25):
        temperature.assign(value)
        assert_loss(model, 0.1, value)


@pytest.mark.filterwarnings("error:`strength` is a variable")
def test_a_step_follows_a_strength_that_is_a_weight_of_the_model():
    shared = fixed(1.0)
    model = adjustable(shared, shared)
    for value in (1.0, 0.25):
        shared.assign(value)
        assert_loss(model, value, value)


def test_a_step_follows_any_other_strength_or_warns_with_advice_that_works():
    strength = fixed(1.0)
    model = adjustable(strength, 1.0)
    if ON_JAX:
        with pytest.warns(UserWarning, match="Call `model.compile` again"):
            assert_loss(model, 1.0, 1.0)
    assert_loss(model, 1.0, 1.0)
    strength.assign(-0.5)
    if ON_JAX:
        model.compile(model.optimizer, model.loss)
    assert_loss(model, -0.5, 1.0)


def test_a_trainable_temperature_is_learned(tmp_path):
    temperature = keras.Variable(1.0)
    model = adjustable(0.0, temperature)
    x, labels = data()
    logits = x.astype("float64") @ edgy_kernel()
    expected_logits = (special.softmax(logits, axis=1) * logits).sum(axis=1)
    slope = (logits[np.arange(len(x)), labels] - expected_logits).mean()
    model.train_on_batch(x, labels)
    assert_allclose(numpy(temperature), 1 - 0.01 * slope, 1e-6)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").layers[-1]
    assert [numpy(weight) for weight in loaded.trainable_weights] == [numpy(temperature)]


def test_a_loaded_model_has_variables_of_its_own_that_are_still_shared(tmp_path):
    strength, temperature = fixed(1.0), fixed(1.0)
    model = adjustable(strength, temperature)
    strength.assign(0.25)
    temperature.assign(2.0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_loss(loaded, 0.25, 2.0)
    dense, last = loaded.layers
    assert dense.kernel_regularizer.strength is dense.activity_regularizer.strength
    assert dense.kernel_regularizer.strength is not strength
    last.temperature.assign(0.5)
    assert_loss(loaded, 0.25, 0.5)


def test_a_tf_variable_in_a_config_loads_on_every_backend():
    config = EntropyRegularizer(fixed(0.25)).get_config()
    config["strength"]["config"]["framework"] = "tensorflow"
    penalty = EntropyRegularizer.from_config(config)(keras.ops.ones(2))
    assert_allclose(numpy(penalty), 0.25 * math.log(2), 1e-6)


def test_mixed_precision_does_not_round_a_variable():
    regularizer = EntropyRegularizer(fixed(1e-9), axis=-1)
    layer = Softmax(temperature=fixed(1e5), activity_regularizer=regularizer, dtype="mixed_float16")
    probs = layer(np.array([[0, 6e4]], "float16"))
    assert_allclose(numpy(probs), special.softmax([[0, 0.6]]), 1e-3)
    assert_allclose(numpy(layer.losses[0]), 1e-9 * stats.entropy(special.softmax([0, 0.6])), 1e-3)


@pytest.mark.parametrize("build", [EntropyRegularizer, lambda given: Softmax(temperature=given)])
def test_only_a_scalar_float_variable_is_taken(build):
    with pytest.raises(ValueError, match="must be a scalar variable"):
        build(fixed([1.0, 2.0]))
    with pytest.raises(TypeError, match="must be a float variable, got dtype int32"):
        build(fixed(1, dtype="int32"))
