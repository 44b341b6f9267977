"""Graph attention in JAX, with a node that has no neighbour and edges that are only padding."""

import jax
import jax.numpy as jnp
import numpy as np

import nanproof as nf

NODES, FEATURES = 5, 4
# No edge leads to node 4. The last two edges fill the batch up to a fixed size.
SENDERS = np.array([1, 2, 0, 3, 0, 4, 0, 0])
RECEIVERS = np.array([0, 0, 1, 2, 2, 3, -1, -1])


def attend(parameters, features):
    """Each node's mean of its neighbours' messages, weighted by attention."""
    messages = features @ parameters["messages"]
    pairs = jnp.concat([messages[SENDERS], messages[RECEIVERS]], axis=-1)
    scores = jax.nn.leaky_relu(pairs @ parameters["scores"])
    weights = nf.segment_softmax(scores, RECEIVERS, NODES)
    return jax.ops.segment_sum(weights[:, None] * messages[SENDERS], RECEIVERS, NODES)


def main():
    rng = np.random.default_rng(0)
    # Features this large give scores whose exponentials overflow.
    features = jnp.asarray(100 * rng.normal(size=(NODES, FEATURES)), "float32")
    parameters = {
        "messages": jnp.eye(FEATURES),
        "scores": jnp.asarray(rng.normal(size=2 * FEATURES), "float32"),
    }

    def loss(parameters):
        updated = attend(parameters, features)
        return nf.norm(updated).mean(), updated  # the isolated node's vector is zero

    gradients, updated = jax.jit(jax.grad(loss, has_aux=True))(parameters)
    return features, updated, gradients


if __name__ == "__main__":
    _, updated, gradients = main()
    nf.check_finite(gradients)
    print(f"the isolated node gets {updated[-1]}, and every gradient is finite")
