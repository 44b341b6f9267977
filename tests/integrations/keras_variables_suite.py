"""A strength or a temperature that is a keras.Variable, on the current backend."""

import math

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from integrations.keras_models import adjustable, data, edgy_kernel, numpy
from nanproof.keras import CrossEntropy, EntropyRegularizer, KLDivergence, Softmax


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


def test_a_step_follows_a_strength_that_is_a_weight_of_the_model():
    shared = fixed(1.0)
    model = adjustable(shared, shared)
    for value in (1.0, 0.25):
        shared.assign(value)
        assert_loss(model, value, value)


def test_a_step_follows_any_other_strength():
    strength = fixed(1.0)
    model = adjustable(strength, 1.0)
    for value in (1.0, -0.5):
        strength.assign(value)
        assert_loss(model, value, 1.0)


def test_a_step_follows_the_option_of_a_loss():
    temperature, model = fixed(1.0), adjustable(0.0, 1.0)
    model.compile("sgd", CrossEntropy(temperature=temperature))
    for value in (1.0, 0.25):
        temperature.assign(value)
        assert_loss(model, 0.0, value)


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


def reloaded(loss):
    return keras.losses.deserialize(keras.losses.serialize(loss))


def test_cross_entropy_follows_its_options():
    logits, labels = np.array([[1.0, 3.0, -2.0], [0.5, 0.0, 0.0]], "float32"), np.array([0, 2])
    gamma = fixed(0.0)
    loss = CrossEntropy(temperature=2.0, focal_gamma=gamma, label_smoothing=fixed(0.25))
    p, target = special.softmax(logits / 2, axis=1), 0.75 * np.eye(3)[labels] + 0.25 / 3
    for value in (0.0, 2.0):
        gamma.assign(value)
        expected = -(target * (1 - p) ** value * np.log(p)).sum(1).mean()
        assert_allclose(
            [numpy(each(labels, logits)) for each in (loss, reloaded(loss))], expected, 1e-5
        )


def test_kl_divergence_takes_counts_a_base_and_a_temperature():
    p, q = np.array([[1.0, 3.0, 0.0]], "float32"), np.array([[2.0, 2.0, 6.0]], "float32")
    of_counts = reloaded(KLDivergence(normalize=True, base=2))
    assert_allclose(numpy(of_counts(p, q)), stats.entropy(p[0], q[0], base=2), 1e-5)
    cooled = reloaded(KLDivergence(from_logits=True, temperature=0.5, base=2))
    assert_allclose(numpy(cooled(p, np.log(q))), stats.entropy(p[0] ** 2, q[0] ** 2, base=2), 1e-5)
    with pytest.raises(ValueError, match="pass from_logits=True"):
        KLDivergence(temperature=0.5)
