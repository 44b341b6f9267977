"""The losses are at least as safe as Keras's own, on the current backend."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import nanproof as nf
from integrations.keras_models import numpy
from nanproof.keras import BinaryCrossEntropy, CrossEntropy, KLDivergence, LogSoftmax, Softmax
from nanproof.keras._masks import set_keras_mask

BACKEND = keras.backend.backend()
ONE = np.ones((1, 1), "float32")


def head(logits, activation=None, *after):
    """Return a model that makes these logits of the input 1."""
    dense = keras.layers.Dense(len(logits), activation, use_bias=False)
    model = keras.Sequential([keras.Input((1,)), dense, *after])
    dense.kernel.assign([logits])
    return model


SATURATED = {
    "logits": (CrossEntropy, {}, [0]),
    "probabilities": (CrossEntropy, {"from_logits": False}, [0]),
    "KL": (KLDivergence, {}, [[1.0, 0.0]]),
}


@pytest.mark.parametrize(("kind", "options", "target"), SATURATED.values(), ids=SATURATED)
@pytest.mark.parametrize("ours", [False, True])
def test_a_saturated_softmax_costs_what_its_logits_do(kind, options, target, ours):
    model = head([0, 100], None, Softmax(temperature=0.5)) if ours else head([0, 200], "softmax")
    loss, target = kind(**options), np.array(target)
    assert_allclose(numpy(loss(target, model(ONE))), 200)
    if ours or BACKEND != "jax":  # Keras cannot note the logits on a traced array
        model.compile(keras.optimizers.SGD(1.0), loss)
        assert_allclose(model.train_on_batch(ONE, target), 200)
        assert_allclose(model.get_weights()[0], [[2, 98]] if ours else [[1, 199]])


def test_a_target_is_taken_as_given_beside_the_logits():
    target, probs = np.array([[0.5, 1.0]]), special.softmax([1, 2])
    found = KLDivergence()(target, head([1, 2], "softmax")(ONE))
    assert_allclose(numpy(found), special.rel_entr(target, probs).sum(), 1e-6)


def test_the_logits_of_another_activation_are_not_used():
    shares = special.expit([1, 2]) / special.expit([1, 2]).sum()
    found = CrossEntropy(from_logits=False)(np.array([0]), head([1, 2], "sigmoid")(ONE))
    assert_allclose(numpy(found), -np.log(shares[0]), 1e-6)
    found = BinaryCrossEntropy(from_logits=False)(np.ones((1, 2)), head([1, 2], "softmax")(ONE))
    assert_allclose(numpy(found), -special.log_softmax([1, 2]).mean(), 1e-6)


@pytest.mark.parametrize("from_logits", [True, False])
def test_a_saturated_sigmoid_costs_what_its_logit_does(from_logits):
    found = BinaryCrossEntropy(from_logits=from_logits)(np.zeros(1), head([200], "sigmoid")(ONE))
    assert_allclose(numpy(found), 200)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", None])
@pytest.mark.parametrize("units", [1, 3])
def test_the_binary_loss_agrees_with_keras(reduction, units):
    rng = np.random.default_rng(0)
    logits, weights = rng.normal(size=(4, 5, units)).astype("float32"), rng.random((4, 5))
    target = rng.random(logits.shape).round()
    own, focal = keras.losses.BinaryCrossentropy, keras.losses.BinaryFocalCrossentropy
    for theirs, options, y_pred in [
        (own(True, 0.2, reduction=reduction), {"label_smoothing": 0.2}, logits),
        (own(reduction=reduction), {"from_logits": False}, special.expit(logits)),
        (focal(gamma=2, from_logits=True, reduction=reduction), {"focal_gamma": 2}, logits),
    ]:
        config = keras.losses.serialize(BinaryCrossEntropy(reduction=reduction, **options))
        ours = keras.losses.deserialize(config)
        found, expected = (numpy(loss(target, y_pred, weights)) for loss in (ours, theirs))
        assert_allclose(found, expected, 1e-5, strict=True)
        assert_allclose(numpy(ours(target.squeeze(), y_pred, weights)), found)


def test_the_binary_loss_leaves_out_what_is_masked_or_has_no_weight():
    logits = keras.ops.convert_to_tensor([[0.0, np.nan], [np.inf, np.nan]])
    target = np.array([[1, 7], [7, 7]])
    set_keras_mask(logits, keras.ops.convert_to_tensor([[True, False], [True, True]]))
    found = BinaryCrossEntropy(reduction=None)(target, logits, np.array([1.0, 0.0]))
    assert_allclose(numpy(found), [np.log(2), 0], 1e-6)


@pytest.mark.parametrize("loss", [CrossEntropy(), KLDivergence(from_logits=True)])
def test_a_head_of_one_unit_is_refused(loss):
    with pytest.raises(ValueError, match=r"use nanproof\.keras\.BinaryCrossEntropy"):
        loss(np.array([[0], [1]]), np.array([[5], [-5]], "float32"))


def test_a_binary_target_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"`y_true` has shape \(2,\)"):
        BinaryCrossEntropy()(np.zeros(2), np.zeros((2, 2)))


@pytest.mark.parametrize("shape", [(), (2,), (2, 1), (2, 5)])
def test_a_weighted_mean_divides_by_the_weight_of_every_row(shape):
    labels, loss = np.zeros((2, 5), int), CrossEntropy(reduction="mean_with_sample_weight")
    for target in (labels, np.eye(3)[labels]):
        assert_allclose(
            numpy(loss(target, np.zeros((2, 5, 3)), np.full(shape, 3))), np.log(3), 1e-6
        )


def test_a_function_that_is_an_activation_loads_again(tmp_path):
    head([1, 2], nf.log_softmax, keras.layers.Activation("softmax")).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert model.layers[0].activation is nf.log_softmax
    assert model.layers[1].activation is keras.activations.softmax


HEADS = {
    "logits": (None, None, CrossEntropy()),
    "softmax": (keras.layers.Softmax, Softmax, CrossEntropy(from_logits=False)),
    "log_softmax": (lambda: keras.layers.Activation("log_softmax"), LogSoftmax, CrossEntropy()),
    "binary": (None, None, BinaryCrossEntropy()),
}


@pytest.mark.parametrize("name", HEADS)
def test_an_overflow_is_as_loud_as_with_keras(name):
    """A step is loud if its loss is not finite, or if the loss scaler skips it."""
    rng, (their_last, our_last, our_loss) = np.random.default_rng(0), HEADS[name]
    kind = keras.losses.BinaryCrossentropy
    kind = kind if name == "binary" else keras.losses.SparseCategoricalCrossentropy
    keras.config.set_dtype_policy("mixed_float16")
    try:
        models = []
        for last, loss in ((their_last, kind(from_logits=name != "softmax")), (our_last, our_loss)):
            layers = [
                keras.layers.Dense(4, "relu"),
                keras.layers.Dense(1 if name == "binary" else 3),
            ]
            models.append(
                keras.Sequential([keras.Input((4,)), *layers, *([last()] if last else [])])
            )
            optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**-4)
            models[-1].compile(optimizer, loss)
    finally:
        keras.config.set_dtype_policy("float32")
    x, labels, loud = 8 * rng.normal(size=(4, 4)), np.array([0, 1, 1, 0]), 0
    for _ in range(12):
        weights = [rng.normal(size=w.shape) for w in models[0].get_weights()]
        weights[rng.choice([0, 2])].flat[rng.integers(4)] = rng.choice([-6e4, 6e4])
        outcomes = []
        for model in models:
            model.set_weights(weights)
            before, _ = model.optimizer.iterations.numpy(), model.reset_metrics()
            loss = model.train_on_batch(x, labels)
            outcomes.append((np.isnan(loss), bool(model.optimizer.iterations.numpy() == before)))
        assert all(np.greater_equal(outcomes[1], outcomes[0])), outcomes
        loud += any(outcomes[0])
    assert loud >= 3
