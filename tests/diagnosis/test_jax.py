"""What is particular to JAX: compiled functions, control flow, custom rules and pytrees."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest

from nanproof import explain

jax = pytest.importorskip("jax")
jnp = jax.numpy

WRAPPERS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "checkpoint": jax.checkpoint,
    "map": lambda f: lambda x: jax.lax.map(f, x),
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, row: (c + f(row), None), 0.0, x)[0],
    "cond": lambda f: lambda x: jax.lax.cond(x[0] > 0, f, jnp.negative, x),
    "while": lambda f: (
        lambda x: jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]
    ),
    "cond in checkpoint": lambda f: jax.checkpoint(WRAPPERS["cond"](f)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("bad", "phase"), [(0.0, "backward"), (-1.0, "forward")])
def test_inside_transformations(blames, wrapper, bad, phase):
    def root(x):
        doubled = x * 2
        result = jnp.sqrt(doubled)  # fault
        return result + 1

    wrapped = WRAPPERS[wrapper](root)
    blames(explain(lambda x: wrapped(x).sum(), jnp.array([1.0, bad])), phase, "sqrt")


def test_a_function_that_was_compiled_before(blames):
    @jax.jit
    def loss(x):
        return jnp.linalg.norm(x)  # fault

    x = jnp.zeros(2)
    assert np.isnan(jax.grad(loss)(x)).all()
    report = explain(loss, x)
    blames(report, "backward", "norm")
    assert "nf.norm" in str(report)
    assert "apply_where" not in str(report)


def test_custom_rules_are_respected(blames):
    @jax.custom_jvp
    def safe_root(x):
        return jnp.sqrt(x)

    safe_root.defjvps(lambda t, y, x: t * jnp.where(x > 0, 0.5 / y, 0))
    assert explain(safe_root, jnp.array(0.0)).ok

    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, x), lambda x, g: (g / x,))

    def loss(x):
        return identity(x)  # fault

    blames(explain(loss, jnp.array(0.0)), "backward")


def test_a_training_step_that_takes_its_own_gradient(blames):
    def loss(params):
        return jnp.sqrt(params["w"]).sum()  # fault

    @jax.jit
    def step(params):
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params))

    blames(explain(step, {"w": jnp.zeros(2)}), "backward", "sqrt")


def test_a_shard_map_is_one_operation(blames):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("i",))
    log = jax.shard_map(jnp.log, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))

    def loss(x):
        logs = log(x)  # fault
        return logs.sum()

    blames(explain(loss, -jnp.ones(2)), "forward")


def test_pytrees_keys_and_static_arguments():
    @jax.tree_util.register_pytree_node_class
    class Layer:
        def __init__(self, weight):
            self.weight = weight

        def tree_flatten(self):
            return (self.weight,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        layer: Layer
        bias: object

    def loss(model, key, mode, rate):
        assert (mode, rate) == ("train", 0.5)
        return (jnp.sqrt(model.layer.weight) + model.bias * jax.random.normal(key)).sum()

    model = Model(Layer(jnp.zeros(2)), np.ones(2, np.float32))
    (name,) = explain(loss, model, jax.random.key(0), "train", rate=0.5).parameters
    assert name.startswith("model.layer")


@pytest.mark.parametrize("x", [0.0, np.zeros(2)])
def test_numbers_and_numpy_arrays_are_differentiated(blames, x):
    def loss(x):
        return jnp.sqrt(x).sum()  # fault

    blames(explain(loss, x), "backward", "sqrt")


def test_settings_are_left_alone():
    with jax.debug_nans(True):
        assert explain(jnp.log, jnp.array([-1.0, 1.0])).op == "log"
        assert (jax.config.jax_debug_nans, jax.config.jax_disable_jit) == (True, False)
    with pytest.raises(ZeroDivisionError):
        explain(lambda x: 1 / 0, jnp.ones(2))
    assert not jax.config.jax_disable_jit
    assert jax.jit(jax.grad(jnp.sin))(0.0) == 1


def test_a_keras_model_on_jax():
    pytest.importorskip("keras")
    code = """if True:
        import jax.numpy as jnp, keras, numpy as np
        from nanproof import explain
        layers = keras.layers
        model = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.BatchNormalization()])
        before = model.get_weights()
        report = explain(lambda x: jnp.sqrt(0 * model(x, training=True)).sum(), np.ones((3, 2)))
        assert (report.phase, report.op, len(report.parameters)) == ("backward", "sqrt", 5), report
        np.testing.assert_equal(model.get_weights(), before)
    """
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"KERAS_BACKEND": "jax"}
    )
