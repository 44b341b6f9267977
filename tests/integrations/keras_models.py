"""Keras models and data for the checks that run once on each backend."""

import keras
import numpy as np

from nanproof.keras import (
    CrossEntropy,
    EntropyRegularizer,
    KLDivergence,
    LogSoftmax,
    ReplaceNaN,
    Softmax,
)

MODES = ["normalized_abs", "abs", "positive", "softmax"]
FEATURES, CLASSES = 6, 3


def numpy(tensor):
    return keras.ops.convert_to_numpy(tensor)


def data(samples=16):
    """Return inputs and labels. Feature 0 is always 0, so only the penalty can move its weights."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(samples, FEATURES)).astype("float32")
    x[:, 0] = 0
    return x, x[:, 1 : 1 + CLASSES].argmax(axis=1).astype("int32")


def edgy_kernel(seed=0):
    """Return weights of both signs, with a row and a column of exact zeros."""
    kernel = np.random.default_rng(seed).normal(0, 0.5, (FEATURES, CLASSES)).astype("float32")
    kernel[0] = kernel[:, 0] = 0
    return kernel


def regularized(**compile_options):
    """Return a classifier that sums one regularized layer for each mode."""
    inputs = keras.Input((FEATURES,))
    layers = [
        keras.layers.Dense(
            CLASSES,
            kernel_regularizer=EntropyRegularizer(0.01, mode=mode),
            bias_regularizer=EntropyRegularizer(0.01, mode=mode),
            activity_regularizer=EntropyRegularizer(0.001, mode=mode, axis=-1),
        )
        for mode in MODES
    ]
    model = keras.Model(inputs, sum(layer(inputs) for layer in layers))
    for seed, layer in enumerate(layers):
        layer.kernel.assign(edgy_kernel(seed))
    model.compile(keras.optimizers.SGD(0.05), CrossEntropy(), **compile_options)
    return model


def train(model, **options):
    """Take 200 steps of ``fit``, and return the mean loss of each hundred."""
    x, y = (np.concatenate([array] * 100) for array in data())
    run = model.fit(x, y, batch_size=16, epochs=2, shuffle=False, verbose=0, **options)
    return run.history["loss"]


def adjustable(strength, temperature):
    """Return a compiled classifier whose two regularizers share `strength`."""
    dense = keras.layers.Dense(
        CLASSES,
        kernel_regularizer=EntropyRegularizer(strength),
        activity_regularizer=EntropyRegularizer(strength, mode="softmax", axis=-1),
    )
    model = keras.Sequential([keras.Input((FEATURES,)), dense, LogSoftmax(temperature=temperature)])
    dense.kernel.assign(edgy_kernel())
    model.compile("sgd", CrossEntropy())
    return model


def showcase():
    """Return a compiled model that uses every class, mostly with options that are not defaults."""
    inputs = keras.Input((FEATURES,))
    dense = keras.layers.Dense(
        CLASSES,
        kernel_regularizer=EntropyRegularizer(0.3, axis=(0,)),
        bias_regularizer=EntropyRegularizer(-0.2, mode="softmax"),
        activity_regularizer=EntropyRegularizer(0.1, mode="abs", axis=-1),
        kernel_constraint=ReplaceNaN(0.5),
    )
    logits = dense(inputs)
    dense.kernel.assign(edgy_kernel())
    model = keras.Model(inputs, [LogSoftmax(temperature=2.0)(logits), Softmax()(logits)])
    model.compile("sgd", [CrossEntropy(label_smoothing=0.1), KLDivergence(reduction="sum")])
    return model
