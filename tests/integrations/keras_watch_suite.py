"""`Watch` and `explain` on `fit`. `test_keras.py` runs this on each backend."""

import gc
import linecache

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import nanproof as nf
from nanproof.keras import Watch

BATCH, BAD = 4, 7
# Torch's compiler takes minutes, and `keras_suite.py` has its own way around that.
CAN_COMPILE = keras.backend.backend() != "torch"


@pytest.fixture(autouse=True)
def _small_heap():
    gc.freeze()
    yield
    gc.unfreeze()


def root_loss(target, outputs):
    return keras.ops.sqrt((9 + keras.ops.cast(outputs, "float32")) ** 2 * target)  # fault


def undefined(target, outputs):
    return np.nan * outputs


def model_with(optimizer=None, loss=root_loss, dtype=None, **options):
    keras.utils.set_random_seed(0)
    layers = keras.layers.Dense(3, dtype=dtype), keras.layers.Dropout(0.5, dtype=dtype)
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.BatchNormalization()])
    model.compile(optimizer or keras.optimizers.Adam(0.01), loss, **options)
    return model


def data(bad=1, batches=10):
    x = 1 + np.random.default_rng(0).random((batches * BATCH + 1, 3), "float32")
    y = x.copy()
    y[BAD * BATCH + 2] = bad
    return x, y


def fit(model, x, y, *callbacks, epochs=1):
    options = {"shuffle": False, "verbose": 0, "callbacks": list(callbacks), "epochs": epochs}
    return model.fit(x, y, BATCH, **options).history


def state_of(model):
    return [v.numpy() for v in (*model.weights, *model.optimizer.variables)]


SETTINGS = [{}, {"jit_compile": CAN_COMPILE, "steps_per_execution": 3}]


@pytest.mark.parametrize("options", SETTINGS, ids=["plain", "compiled"])
@pytest.mark.parametrize(("bad", "phase"), [(-1, "forward"), (0, "backward")])
def test_fit_stops_with_the_state_of_the_steps_before(options, bad, phase):
    model, (x, y) = model_with(**options), data(bad)
    with pytest.raises(nf.NonFiniteError, match=f"batch of {BATCH}: 2\n") as caught:
        fit(model, x, y, Watch())
    report = caught.value.explanation
    assert (caught.value.step, report.phase, report.op) == (BAD, phase, "sqrt"), caught.value
    assert linecache.getline(report.filename, report.lineno).endswith("# fault\n")
    assert keras.ops.convert_to_numpy(caught.value.arguments[0][1])[2, 0] == bad
    fit(plain := model_with(**options), x[: BAD * BATCH], y[: BAD * BATCH])
    for found, expected in zip(state_of(model), state_of(plain), strict=True):
        assert_allclose(found, expected, 1e-5, 1e-7)
    assert np.isfinite(fit(model, x, x)["loss"]).all()


def test_a_bad_first_step_leaves_the_first_weights():
    model, (x, y) = model_with(), data(-1)
    before = model.get_weights()
    with pytest.raises(nf.NonFiniteError, match="Step 0: the loss is nan"):
        fit(model, x[BAD * BATCH :], y[BAD * BATCH :], Watch())
    assert_equal(model.get_weights(), before)
    nf.check_finite(model.optimizer)


@pytest.mark.parametrize("options", SETTINGS, ids=["plain", "compiled"])
def test_a_healthy_fit_gives_the_same_bits(options):
    found = []
    for callbacks in ([Watch()], []):
        model = model_with(**options)
        found.append([fit(model, *data(), *callbacks, epochs=2), state_of(model)])
        assert not hasattr(model.train_function, "unwatched")
    assert_equal(*found)


def test_a_loss_scaler_may_skip_steps_but_not_for_ever():
    def scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**24)

    model, (x, y) = model_with(scaled(), dtype="mixed_float16"), data(batches=40)
    fit(model, x, y, Watch())
    assert 1 < model.optimizer.dynamic_scale.numpy() < 2.0**22
    with pytest.raises(nf.NonFiniteError, match="keeps skipping steps") as caught:
        fit(model_with(scaled()), x, 0 * y, Watch())
    assert (caught.value.step, caught.value.explanation.op) == (32, "sqrt")


@pytest.mark.parametrize("wrapped", [False, True])
def test_explain_follows_fit_and_leaves_the_model_alone(wrapped):
    model, (x, y) = model_with(), data(0)
    before, options = model.get_weights(), {"batch_size": BATCH, "shuffle": False, "verbose": 0}
    run = (lambda x, y, **options: model.fit(x, y, **options)) if wrapped else model.fit
    report = nf.explain(run, x[20:], y[20:], **options)
    assert (report.phase, report.op) == ("backward", "sqrt"), report
    x[5, 1] = np.nan
    assert "x holds 1 NaN" in str(nf.explain(run, x[:8], y[:8], **options))
    assert nf.explain(run, x[8:16], y[8:16], **options).ok
    assert_equal(model.get_weights(), before)
    nf.check_finite([model, model.optimizer])


def test_explain_names_the_layer_and_its_line():
    tokens = keras.Input((2,), dtype="int32")
    hidden = keras.layers.Embedding(9, 8, mask_zero=True)(tokens)
    model = keras.Model(tokens, keras.layers.GlobalAveragePooling1D(name="culprit")(hidden))
    report = nf.explain(model, np.array([[1, 2], [0, 0]]))
    assert (report.op, report.filename) == ("div", __file__)
    assert "global_average_pooling1d.py" in str(report)
    assert any(line.endswith("culprit") and "in layer" in line for line in str(report).splitlines())


def test_a_model_that_fit_builds_may_have_a_nan_metric_and_be_saved(tmp_path):
    model, (x, y) = keras.Sequential([keras.layers.Dense(3)]), data(0)
    model.compile("adam", root_loss, metrics=[undefined])
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    history = model.fit(x, x, BATCH, 2, 0, [Watch(), saver], validation_split=0.2).history
    assert np.isnan(history["undefined"]).all()
    with pytest.raises(nf.NonFiniteError, match=f"Step {BAD}"):
        fit(model, x, y, Watch())
