"""The kernel under `jax.jit` keeps every transform working."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nanproof as nf
from frameworks import normal

jax = pytest.importorskip("jax")
jnp = jax.numpy

SHAPE = (32, 512)  # the fewest entries that a traced kernel takes
LABELS = np.arange(32) * 7
PAIRS = {
    "log_softmax": (nf.log_softmax, jax.nn.log_softmax),
    "cross_entropy": (
        lambda x: nf.cross_entropy(x, LABELS, reduction="none"),
        lambda x: -jax.nn.log_softmax(x)[np.arange(32), LABELS],
    ),
}


def exported(f, x):
    program = jax.export.export(jax.jit(f))(x)
    assert "nanproof_kernel" not in program.mlir_module()
    return jax.grad(program.call)(x)


def without_jit(f, x):
    with jax.disable_jit():
        return jax.grad(f)(x)


def of_any_batch(f, x):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32, 512"), x.dtype)
    return jax.export.export(jax.jit(jax.vmap(f)))(spec).call(x[None])


TRANSFORMS = {
    "eager grad": lambda f, x: jax.value_and_grad(f)(x),
    "grad": lambda f, x: jax.jit(jax.value_and_grad(f))(x),
    "jvp": lambda f, x: jax.jit(lambda x: jax.jvp(f, (x,), (jnp.cos(x),)))(x),
    "jvp of grad": lambda f, x: jax.jit(lambda x: jax.jvp(jax.grad(f), (x,), (x,)))(x),
    "grad of grad": lambda f, x: jax.jit(jax.grad(lambda x: jnp.vdot(jax.grad(f)(x), x)))(x),
    "vmap of grad": lambda f, x: jax.jit(jax.vmap(jax.grad(f)))(jnp.stack([x, 2 * x])),
    "checkpoint": lambda f, x: jax.jit(jax.grad(jax.checkpoint(f)))(x),
    "scan": lambda f, x: jax.grad(lambda x: jax.lax.map(f, jnp.stack([x, 2 * x])).sum())(x),
    "export": exported,
    "symbolic export": of_any_batch,
    "disable_jit": without_jit,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PAIRS)
def test_a_transform_gives_what_it_does_on_jaxs_own_operations(name, transform):
    with jax.enable_x64(True):
        x, apply = jnp.asarray(normal(*SHAPE, dtype="float64")), TRANSFORMS[transform]
        found = [apply(lambda x, f=f: jnp.sin(f(x)).sum(), x) for f in PAIRS[name]]
    for ours, theirs in zip(*map(jax.tree.leaves, found), strict=True):
        assert_allclose(ours, theirs, 1e-9, 1e-11)


@pytest.mark.parametrize("name", PAIRS)
def test_the_value_and_the_gradient_are_one_kernel_each(name):
    step = jax.jit(jax.value_and_grad(lambda x: PAIRS[name][0](x).sum()))
    program = step.lower(jax.device_put(normal(*SHAPE), jax.devices("cpu")[0])).as_text()
    assert program.count("custom_call @nanproof_kernel") == 2


def test_a_row_that_other_backends_split_is_one_kernel():
    x = jax.device_put(normal(2**20), jax.devices("cpu")[0])
    assert "@nanproof_kernel" in jax.jit(nf.log_softmax).lower(x).as_text()
    wide = np.asarray(x, "float64")
    assert_allclose(nf.log_softmax(x), wide - np.log(np.exp(wide).sum()), 1e-6)


def test_a_subnormal_bfloat16_counts_as_zero_throughout():
    faint = jnp.asarray([3e-39], jnp.bfloat16)
    assert jax.jit(nf.kl_divergence)(faint, faint) == 0
    assert jax.grad(lambda y: nf.multiply_no_nan(jnp.inf, y).sum())(faint) == 0


def test_a_recomputed_input_gives_no_positive_log_probability():
    x = jnp.asarray(100 * normal(64, 8))
    assert (jax.jit(lambda x: nf.log_softmax(0.3 * x))(x) <= 0).all()


def test_split_arrays_never_meet_a_kernel(python):
    code = """
        import jax, numpy as np, nanproof as nf
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        mesh, rows = Mesh(np.array(jax.devices("cpu")), ("d",)), PartitionSpec("d")
        x = jax.device_put(np.zeros((64, 1024), "f4"), NamedSharding(mesh, rows))
        mapped = jax.shard_map(nf.softmax, mesh=mesh, in_specs=rows, out_specs=rows)
        for result in (nf.softmax(x), jax.jit(nf.softmax)(x), mapped(x)):
            print(result.sharding.is_equivalent_to(x.sharding, 2), np.unique(result * 1024))
    """
    printed = python(code, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert printed.splitlines() == ["True [1.]"] * 3
