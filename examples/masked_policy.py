"""One policy penalty, with illegal actions masked, used from torch, JAX and TensorFlow."""

import numpy as np

import nanproof as nf

LOGITS = np.array([[2.0, 0.5, -1.0], [0.0, np.nan, 1.0], [1.0, 2.0, 3.0]], "float32")
OLD_LOGITS = np.zeros((3, 3), "float32")
# The second state has junk at an illegal action, and the last has no legal action at all.
LEGAL = np.array([[True, True, True], [True, False, True], [False, False, False]])


def penalty(logits):
    """Stay near the old policy, and keep exploring."""
    drift = nf.kl_divergence_from_logits(OLD_LOGITS, logits, where=LEGAL)
    entropy = nf.entropy_from_logits(logits, where=LEGAL)
    return nf.array_namespace(logits).mean(drift - 0.01 * entropy)


def on_torch():
    import torch

    logits = torch.tensor(LOGITS, requires_grad=True)
    value = penalty(logits)
    value.backward()
    return value.detach(), logits.grad


def on_jax():
    import jax

    return jax.jit(jax.value_and_grad(penalty))(LOGITS)


def on_tensorflow():
    import tensorflow as tf

    logits = tf.Variable(LOGITS)
    with tf.GradientTape() as tape:
        value = tf.function(penalty)(logits)
    return value, tape.gradient(value, logits)


if __name__ == "__main__":
    for run in (on_torch, on_jax, on_tensorflow):
        value, gradient = run()
        print(f"{run.__name__}: {float(value):.6f}\n{np.asarray(gradient)}")
