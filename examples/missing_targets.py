"""Regression in TensorFlow on targets that are partly missing, and for one output wholly."""

import numpy as np
import tensorflow as tf

import nanproof as nf

TRUE_WEIGHTS = np.array([[2.0, -1.0, 5.0], [0.5, 3.0, 5.0]], "float32")


def loss(predictions, targets):
    """The mean over outputs of each one's root mean square error, on the targets that exist."""
    known = ~tf.math.is_nan(targets)
    # Squaring a NaN and masking it afterwards would leave its gradient NaN.
    squares = nf.apply_where(known, tf.square, predictions - targets)
    return tf.reduce_mean(nf.sqrt(nf.mean(squares, axis=0, where=known)))


def main():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(64, 2)).astype("float32")
    targets = inputs @ TRUE_WEIGHTS
    targets[rng.random(targets.shape) < [0.3, 0.6, 1.0]] = np.nan
    weights = tf.Variable(tf.zeros((2, 3)))

    @tf.function
    def step(rate):
        with tf.GradientTape() as tape:
            value = loss(inputs @ weights, targets)
        weights.assign_sub(rate * tape.gradient(value, weights))

    for n in range(200):
        step(tf.constant(0.97**n))
    return weights.numpy()


if __name__ == "__main__":
    print(main().round(2))
