"""Align the corners of a cube to a turned copy. Its symmetry makes all singular values equal."""

import itertools

import jax
import jax.numpy as jnp

import nanproof as nf

CUBE = jnp.array(list(itertools.product([-1.0, 1.0], repeat=3)))
TURN = jnp.array([0.3, -0.2, 0.9])


def best_rotation(source, target):
    """Kabsch's method."""
    return nf.polar((target - target.mean(0)).T @ (source - source.mean(0)), proper=True)


def main():
    """Return the rotation vector that is found, and how it moves with each point of the target."""

    def turn_to(target):
        return nf.rotation_vector(best_rotation(CUBE, target))

    target = CUBE @ nf.rotation_matrix(TURN).T + 5
    return turn_to(target), jax.jacobian(turn_to)(target)


if __name__ == "__main__":
    turn, slopes = main()
    nf.check_finite(slopes)
    print(f"found {turn}, with finite slopes")
