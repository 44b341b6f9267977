"""Raise an entropy penalty from 0 during Model.fit, then save the model and load it.

The data are fitted first, and the weights made sparse afterwards. The step is traced once.
Run with ``KERAS_BACKEND=tensorflow python examples/annealed_regularizer.py``.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np

import nanproof as nf
from nanproof.keras import EntropyRegularizer

EPOCHS = 8


class Anneal(keras.callbacks.Callback):
    """Give a variable the next value of a schedule before each epoch."""

    def __init__(self, variable, schedule):
        super().__init__()
        self.variable, self.schedule = variable, schedule

    def on_epoch_begin(self, epoch, logs=None):
        self.variable.assign(self.schedule[epoch])


def main(final_strength=0.25):
    keras.utils.set_random_seed(0)
    # The eight features are nearly the same, so a few of them would do.
    rng = np.random.default_rng(0)
    y = rng.normal(size=(512, 1)).astype("float32")
    x = y + rng.normal(0, 0.1, (512, 8)).astype("float32")

    strength = keras.Variable(0.0, trainable=False)
    layer = keras.layers.Dense(1, kernel_regularizer=EntropyRegularizer(strength))
    model = keras.Sequential([keras.Input((8,)), layer])
    model.compile(keras.optimizers.SGD(0.02), "mse")

    strengths, entropies = np.linspace(0, final_strength, EPOCHS), []
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: entropies.append(float(nf.weight_entropy(layer.kernel.numpy())))
    )
    model.fit(x, y, epochs=EPOCHS, callbacks=[Anneal(strength, strengths), record], verbose=0)
    for value, entropy in zip(strengths, entropies, strict=True):
        print(f"strength {value:.3f}   entropy of the weights {entropy:.3f}")

    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder) / "annealed.keras")
        loaded = keras.saving.load_model(Path(folder) / "annealed.keras")
    loaded_strength = float(loaded.layers[0].kernel_regularizer.strength.numpy())
    print(f"the loaded model has strength {loaded_strength}")
    return entropies, loaded_strength


if __name__ == "__main__":
    main()
