"""Flax's variables are taken wherever a JAX array is."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import normal
from nanproof_conformance._records import RECORDS
from suite_calls import suite_calls

jax, nnx, optax = map(pytest.importorskip, ("jax", "flax.nnx", "optax"))


@pytest.mark.parametrize("name", [name for name in RECORDS if name != "apply_where"][::3])
def test_every_array_may_be_a_parameter(name):
    call = [*suite_calls(name).values()][-1]
    function = call.bind(getattr(nf, name))
    with nf.checks("off"), np.errstate(all="ignore"):
        arrays = [jax.numpy.asarray(x) for x in call.arrays.values()]
        assert_array_equal(function(*map(nnx.Param, arrays)), function(*arrays), strict=True)


def test_a_training_step_reaches_the_parameters():
    hidden, labels = normal(5, 2), np.array([0, 2, 1, 1, 0])
    head = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    head.temperature = nnx.Param(jax.numpy.array(2.0))

    def ours(head):
        options = {"bias": head.bias, "temperature": head.temperature}
        return nf.linear_cross_entropy(hidden, head.kernel.T, labels, **options)

    def theirs(head):
        logits = head(hidden) / head.temperature[...]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    found, expected = (
        jax.tree.leaves(nnx.jit(nnx.value_and_grad(f))(head)) for f in (ours, theirs)
    )
    assert len(found) == 4
    for mine, reference in zip(found, expected, strict=True):
        assert_allclose(mine, reference, 1e-5, 1e-7)
