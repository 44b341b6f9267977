"""Checks of nanproof.keras on the current backend. test_keras.py runs them once on each."""

import gc
import json
import math
import os
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import nanproof as nf
from integrations.keras_models import (
    CLASSES,
    FEATURES,
    MODES,
    data,
    edgy_kernel,
    numpy,
    regularized,
    showcase,
    train,
)
from nanproof.keras import (
    CrossEntropy,
    EntropyRegularizer,
    KLDivergence,
    LogSoftmax,
    ReplaceNaN,
    Softmax,
)

gc.set_threshold(100_000)  # as in conftest.py, which this process skips

tensor = keras.ops.convert_to_tensor
REDUCTIONS = ["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", None]


def exact_entropy(w, mode, axis=None):
    w = np.asarray(w, "float64")
    if mode == "normalized_abs":
        total = abs(w).sum(axis, keepdims=True)
        return special.entr(abs(w) / np.where(total > 0, total, 1)).sum()
    masses = {"abs": abs(w), "positive": w.clip(0), "softmax": special.softmax(w, axis)}
    return special.entr(masses[mode]).sum()


def gradient(function, x):
    x = tensor(x)
    if keras.backend.backend() == "jax":
        import jax

        return numpy(jax.grad(function)(x))
    if keras.backend.backend() == "torch":
        function(x.requires_grad_()).backward()
        return numpy(x.grad)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(x)
        value = function(x)
    return numpy(tape.gradient(value, x))


def masked(values):
    """Return `values` with the Keras mask that hides each vector of -1s."""
    return keras.layers.Masking(-1.0)(tensor(values, "float32"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("strength", "axis"), [(0.5, None), (-2.0, 0)])
def test_the_penalty_is_strength_times_the_summed_entropy(mode, strength, axis):
    penalty = EntropyRegularizer(strength, mode=mode, axis=axis)(keras.Variable(edgy_kernel()))
    assert keras.ops.is_tensor(penalty)
    assert_allclose(numpy(penalty), strength * exact_entropy(edgy_kernel(), mode, axis), rtol=1e-5)


@pytest.mark.parametrize("batch_size", [2, 16])
def test_an_activity_penalty_does_not_depend_on_batch_size(batch_size):
    layer = keras.layers.Identity(activity_regularizer=EntropyRegularizer(0.5, axis=-1))
    layer(np.tile(edgy_kernel()[1:3], (batch_size // 2, 1)))
    expected = 0.5 * exact_entropy(edgy_kernel()[1:3], "normalized_abs", -1) / 2
    assert_allclose(numpy(layer.losses[0]), expected, rtol=1e-5)


@pytest.fixture
def without_inductor():
    """Let torch trace and differentiate compiled code, but skip minutes in the C++ compiler."""
    if keras.backend.backend() != "torch":
        yield
        return
    import torch

    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(
    ("policy", "jit_compile"), [("float32", "auto"), ("float32", True), ("mixed_float16", "auto")]
)
def test_200_steps_of_fit_stay_finite_in_every_mode(policy, jit_compile):
    keras.config.set_dtype_policy(policy)
    try:
        model = regularized(jit_compile=jit_compile)
    finally:
        keras.config.set_dtype_policy("float32")
    assert jit_compile == "auto" or model.jit_compile == jit_compile
    losses = train(model)
    assert np.isfinite(losses).all()
    assert losses[1] < losses[0]
    assert all(np.isfinite(weights).all() for weights in model.get_weights())
    # A loss scaler keeps weights finite by skipping steps, so count those that were taken.
    assert numpy(getattr(model.optimizer, "inner_optimizer", model.optimizer).iterations) >= 195
    assert_array_equal(model.get_weights()[0][0], 0)


def test_the_default_mode_makes_weights_sparser():
    def small_share(regularizer):
        keras.utils.set_random_seed(0)
        hidden = keras.layers.Dense(16, "relu", kernel_regularizer=regularizer)
        model = keras.Sequential([keras.Input((FEATURES,)), hidden, keras.layers.Dense(CLASSES)])
        model.compile(keras.optimizers.Adam(0.01), CrossEntropy())
        train(model)
        x, y = data()
        assert_array_equal(numpy(model(x)).argmax(axis=1), y)
        sizes = abs(numpy(hidden.kernel))
        return np.mean(sizes < 0.02 * sizes.max())

    plain, penalised = small_share(None), small_share(EntropyRegularizer(0.1))
    print(f"share of small weights: {plain:.2f} without the penalty, {penalised:.2f} with it")
    assert penalised > plain + 0.4


def test_replace_nan_repairs_a_variable_in_the_training_step():
    layer = keras.layers.Dense(1, kernel_constraint=ReplaceNaN(0.25), kernel_initializer="ones")
    model = keras.Sequential([keras.Input((2,)), layer])
    model.compile(keras.optimizers.SGD(0.5), lambda _, y_pred: y_pred)
    model.train_on_batch(np.array([[np.nan, 1]], "float32"), np.zeros(1, "float32"))
    assert_array_equal(numpy(layer.kernel), [[0.25], [0.5]])


def test_masked_entries_and_empty_rows_of_the_layers():
    logits = np.array([[0, np.nan, math.log(3)], [1, 2, 3], [-2e9, 0, -np.inf]], "float32")
    mask = np.array([[1, 0, 1], [0, 0, 0], [1, 0, 1]], bool)
    expected = np.array([[0.25, 0, 0.75], [0, 0, 0], [1, 0, 0]])
    inputs = [keras.Input((3,)), keras.Input((3,), dtype="bool")]
    outputs = [layer(inputs[0], mask=inputs[1]) for layer in (Softmax(), LogSoftmax())]
    probs, log_probs = keras.Model(inputs, outputs).predict_on_batch([logits, mask])
    assert_allclose(probs, expected, rtol=1e-6)
    assert_allclose(log_probs, special.xlogy(1, expected), rtol=1e-6)
    slopes = gradient(lambda x: keras.ops.sum(Softmax()(x, mask=mask)[:, 0]), logits)
    assert_allclose(slopes, [[3 / 16, 0, -3 / 16], [0, 0, 0], [0, 0, 0]], rtol=1e-6)


def test_a_mask_passed_by_hand_broadcasts_and_is_not_passed_on():
    probs = Softmax()(keras.ops.zeros((2, 2, 2)), mask=np.tri(2, dtype="int32"))
    assert_array_equal(numpy(probs), [[[1, 0], [0.5, 0.5]]] * 2)
    assert numpy(keras.layers.GlobalAveragePooling1D()(probs)).tolist() == [[0.75, 0.25]] * 2
    with pytest.raises(TypeError, match="additive"):
        Softmax()(keras.ops.zeros((2, 2)), mask=np.zeros((2, 2), "float32"))


@pytest.mark.parametrize("axis", [1, 2])
def test_a_sequence_mask_covers_the_leading_axes_and_reaches_the_loss(axis):
    # Every axis has size 2, so a mask on the wrong axes would still broadcast.
    tokens, labels = np.array([[1, 0], [1, 1]]), np.zeros((2, 2), "int32")
    embedding = keras.layers.Embedding(2, 2, "ones", mask_zero=True)
    model = keras.Sequential([keras.Input((2,), dtype="int32"), embedding, Softmax(axis)])
    first = [[1, 1], [0, 0]] if axis == 1 else [[0.5, 0.5], [0, 0]]
    assert_array_equal(model.predict_on_batch(tokens), [first, [[0.5, 0.5]] * 2])
    model.compile("sgd", CrossEntropy(from_logits=False, axis=axis))
    assert_allclose(model.test_on_batch(tokens, labels), math.log(2) / (3 - axis), rtol=1e-6)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weight_shape", [None, (), (4, 1), (4, 5), (4, 5, 1)])
def test_weights_masks_and_reductions_agree_with_keras(reduction, weight_shape):
    rng = np.random.default_rng(0)
    probs, targets = rng.dirichlet([3] * 3, (2, 4, 5)).astype("float32")
    labels = rng.integers(0, 3, (4, 5))
    weights = (
        None if weight_shape is None else rng.choice([0, 0.5, 2], weight_shape, p=[0.2, 0.4, 0.4])
    )
    padded = np.where(rng.random((4, 5, 1)) < 0.3, -1, probs)
    sparse, dense = keras.losses.SparseCategoricalCrossentropy, keras.losses.CategoricalCrossentropy
    for ours, theirs, options, y_true, y_pred in [
        (CrossEntropy, sparse, {"from_logits": True}, labels[..., None], masked(padded)),
        (CrossEntropy, sparse, {"from_logits": True, "ignore_class": 2}, labels, masked(padded)),
        (CrossEntropy, sparse, {"from_logits": False, "ignore_class": None}, labels, probs),
        (CrossEntropy, dense, {"from_logits": True, "label_smoothing": 0.2}, targets, probs),
        (KLDivergence, keras.losses.KLDivergence, {}, targets, probs),
        (KLDivergence, keras.losses.KLDivergence, {}, targets, masked(padded)),
    ]:
        # Unless there is a mask, Keras's weighted mean counts a weight that rows share only once.
        by_row = weights if weight_shape in (None, (4, 5, 1)) else weights * np.ones((4, 5))
        actual, expected = (
            numpy(loss(reduction=reduction, **options)(y_true, y_pred, given))
            for loss, given in ((ours, weights), (theirs, by_row))
        )
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_one_weight_for_each_sample_covers_its_time_steps():
    loss = CrossEntropy(reduction=None)(np.zeros((2, 2)), np.zeros((2, 2, 2)), np.array([1, 3]))
    assert_allclose(numpy(loss), math.log(2) * np.array([[1, 1], [3, 3]]), rtol=1e-6)


@pytest.mark.parametrize(
    ("loss", "y_true", "first_row", "slope"),
    [
        (CrossEntropy(), [0, 99, 1], [0, 0, -np.inf], [-0.5, 0.5, 0]),
        (CrossEntropy(from_logits=False), [0, 99, 1], [0.5, 0.5, 0], [-1, 1, 0]),
        (KLDivergence(), [[1, 0, 0], [np.nan] * 3, [0, 1, 0]], [0.5, 0.5, 0], [-2, 0, 0]),
        (KLDivergence(from_logits=True), [[1, 0, 0]] * 3, [0, 0, -np.inf], [-0.5, 0.5, 0]),
    ],
)
def test_rows_of_weight_zero_may_hold_anything(loss, y_true, first_row, slope):
    y_pred = np.array([first_row, [np.nan] * 3, [-np.inf] * 3], "float32")

    def value(y_pred):
        return loss(np.array(y_true), y_pred, np.array([3.0, 0, 0]))

    assert_allclose(numpy(value(y_pred)), math.log(2), rtol=1e-6)
    assert_allclose(gradient(value, y_pred), [slope, [0] * 3, [0] * 3], rtol=1e-6)


def test_losses_neither_clip_nor_hide_nan():
    y_pred = np.array([[1e-30, 1], [0, 1], [np.nan, 1], [np.nan, 1]], "float32")
    loss = CrossEntropy(from_logits=False, reduction=None)(np.array([0, 0, 1, -100]), y_pred)
    assert_allclose(numpy(loss), [30 * math.log(10), np.inf, np.nan, 0], rtol=1e-6)
    assert numpy(CrossEntropy()(np.array([-100] * 4), y_pred)) == 0
    with pytest.raises(ValueError, match="target"):
        CrossEntropy()(np.array([2]), np.zeros((1, 2)))


@pytest.mark.parametrize(
    ("loss", "true_shape", "weight_shape", "message"),
    [
        (CrossEntropy(), (1,), (), r"class indices need shape \(2,\)"),
        (CrossEntropy(), (4,), (), "pass axis=0"),
        (CrossEntropy(), (2,), (3,), r"`sample_weight` has shape \(3,\)"),
        (CrossEntropy(axis=2), (2,), (), "`axis` is 2"),
        (KLDivergence(), (2,), (), r"`y_true` has shape \(2,\)"),
        (KLDivergence(), (2, 4), (2, 4), r"`sample_weight` has shape \(2, 4\)"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(loss, true_shape, weight_shape, message):
    with pytest.raises(ValueError, match=message):
        loss(np.zeros(true_shape), np.zeros((2, 4)), np.ones(weight_shape))


def test_one_target_distribution_serves_every_row():
    loss = KLDivergence(reduction=None)(np.array([1.0, 0]), np.full((2, 2), 0.5), np.array([1, 0]))
    assert_allclose(numpy(loss), [math.log(2), 0], rtol=1e-6)


def test_a_half_loss_keeps_large_class_indices():
    logits = np.where(np.arange(3000) == 2049, 0, -np.inf)[None].astype("float16")
    assert numpy(CrossEntropy(dtype="float16")(np.array([2049]), logits)) == 0


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: EntropyRegularizer(mode="l1"), ValueError, "'normalized_abs'.*got 'l1'"),
        (lambda: EntropyRegularizer(math.nan), ValueError, "`strength` must be a finite number"),
        (lambda: EntropyRegularizer(-math.inf), ValueError, "`strength` must be a finite number"),
        (lambda: EntropyRegularizer("0.1"), TypeError, "`strength` must be a finite number"),
        (lambda: EntropyRegularizer(axis=0.5), TypeError, "`axis` must be an int"),
        (lambda: ReplaceNaN(math.nan), ValueError, "`value` must be a finite number"),
        (lambda: Softmax(temperature=-1), ValueError, "`temperature` must be finite"),
        (lambda: CrossEntropy(label_smoothing=2), ValueError, r"`label_smoothing` must be in \[0"),
        (lambda: KLDivergence(reduction="max"), ValueError, "reduction"),
    ],
)
def test_bad_options_are_refused_at_construction(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (EntropyRegularizer, {"strength": np.float32(-0.5), "mode": "abs", "axis": (0, 1)}),
        (ReplaceNaN, {"value": 2}),
        (Softmax, {"axis": (1, 2), "temperature": 0.5, "name": "probs"}),
        (LogSoftmax, {"axis": None}),
        (CrossEntropy, {"from_logits": False, "label_smoothing": 0.5, "ignore_class": None}),
        (KLDivergence, {"from_logits": True, "axis": 1, "reduction": "sum"}),
    ],
)
def test_options_survive_serialisation(cls, options):
    text = json.dumps(keras.saving.serialize_keras_object(cls(**options)))
    restored = keras.saving.deserialize_keras_object(json.loads(text))
    assert type(restored) is cls
    assert {name: getattr(restored, name) for name in options} == options


def test_what_the_error_for_a_symbolic_tensor_advises_works(tmp_path):
    inputs = keras.Input((FEATURES,))
    with pytest.raises(TypeError, match=r"nanproof\.keras\.Softmax"):
        nf.softmax(inputs)
    with pytest.raises(TypeError, match=r"keras\.layers\.Lambda"):
        nf.entropy_from_logits(inputs)
    outputs = [Softmax()(inputs), keras.layers.Lambda(nf.entropy_from_logits)(inputs)]
    assert [output.shape for output in outputs] == [(None, FEATURES), (None,)]
    keras.Model(inputs, outputs).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    x, _ = data()
    probs, entropies = model.predict_on_batch(x)
    assert_allclose(probs, special.softmax(x, axis=1), rtol=1e-5)
    assert_allclose(entropies, stats.entropy(probs, axis=1), rtol=1e-5)


def showcase_loss(kernel, x, targets):
    """Return the loss of `showcase`, worked out with SciPy."""
    logits = x.astype("float64") @ kernel
    smoothed = 0.9 * targets + 0.1 / CLASSES
    return (
        -(smoothed * special.log_softmax(logits / 2, axis=1)).sum(axis=1).mean()
        + special.rel_entr(targets, special.softmax(logits, axis=1)).sum()
        + 0.3 * exact_entropy(kernel, "normalized_abs", 0)
        - 0.2 * math.log(CLASSES)
        + 0.1 * exact_entropy(logits, "abs") / len(x)
    )


def test_files_saved_by_other_backends_and_releases_give_the_same_loss(tmp_path):
    """The backends run in turn with one folder, and each opens what the earlier ones left."""
    folder = Path(os.environ.get("NANPROOF_KERAS_FILES", tmp_path))
    showcase().save(folder / f"{keras.backend.backend()}.keras")
    fixture = Path(__file__).with_name("fixtures") / "saved_by_0.1.0_on_jax.keras"
    x, labels = data()
    targets = np.eye(CLASSES, dtype="float32")[labels]
    for path in [fixture, *folder.glob("*.keras")]:
        model = keras.saving.load_model(path)
        loss = model.test_on_batch(x, [labels, targets], return_dict=True)["loss"]
        kernel = model.get_weights()[0]
        assert_allclose(loss, showcase_loss(kernel, x, targets), rtol=1e-6, err_msg=path.name)
        assert_allclose(kernel, edgy_kernel(), err_msg=path.name)
        assert model.layers[1].kernel_constraint.value == 0.5
