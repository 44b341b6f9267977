"""The kernel under `jax.jit` keeps every transform working."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nanproof as nf
from frameworks import normal
from nanproof._core.routes import Refusal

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
    program = step.lower(jax.device_put(normal(*SHAPE), jax.devices("cpu")[0])).compile().as_text()
    assert program.count('custom_call_target="nanproof_kernel') == 2


def test_a_row_that_is_split_is_one_call():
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


def test_a_gradient_does_not_trust_notes_that_no_kernel_made(taken, monkeypatch):
    x, weights = (jnp.asarray(normal(*SHAPE, seed=seed)) for seed in (0, 1))
    with monkeypatch.context() as patch:
        patch.setattr("nanproof._backends.jax.ffi.caller", lambda plan: Refusal("not here"))
        pull_back = jax.vjp(nf.normalize, x)[1]
    expected = jax.vjp(lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True), x)[1](weights)
    assert_allclose(pull_back(weights), expected, 1e-4, 1e-7)
    assert [route.name for route in taken] == ["formula", "kernel"]


def test_a_serialised_executable_runs_or_says_what_to_do(python, tmp_path):
    head = f"""
        import pathlib, pickle, jax, nanproof as nf
        from jax.experimental import serialize_executable as executables
        x, file = jax.numpy.ones((128, 256)), pathlib.Path({str(tmp_path / "saved")!r})
        compile_it = jax.jit(nf.log_softmax).lower
    """
    python(
        head + "    file.write_bytes(pickle.dumps(executables.serialize(compile_it(x).compile())))"
    )
    printed = python(f"""{head}
        for prepare in (lambda x: None, nf.softmax, compile_it):
            prepare(x)
            try:
                print(executables.deserialize_and_load(*pickle.loads(file.read_bytes()))(x)[0, 0])
            except jax.errors.JaxRuntimeError as error:
                print("compile_with_NANPROOF_KERNELS_off" in str(error))
    """)
    assert printed.split()[:2] == ["True", "True"]
    assert_allclose(float(printed.split()[2]), -np.log(256), 1e-6)


@pytest.mark.parametrize("shape", [(2, 4, 8), (2, 16, 512)], ids=["formula", "kernel"])
def test_rank_promotion_may_be_forbidden(shape):
    x, mask = jnp.asarray(normal(*shape)), jnp.arange(shape[-1]) > 0
    labels, weights = jnp.ones(shape[:-1], int), jnp.ones(shape[-1])

    def step(x):
        loss = nf.cross_entropy(x, labels, where=mask, class_weight=weights, label_smoothing=0.1)
        loss += nf.attention(x, x, x, causal=True).sum() + nf.filter_logits(x, top_k=2).max()
        loss += nf.apply_where(mask, jnp.sin, x).sum() + nf.entropy_from_logits(x, (0, 2)).sum()
        return loss, nf.sample(x, seed=0, where=mask, top_p=0.9, num_samples=2)

    expected = jax.jit(jax.value_and_grad(step, has_aux=True))(x)
    with jax.numpy_rank_promotion("raise"):
        found = jax.jit(jax.value_and_grad(step, has_aux=True))(x)
        with pytest.raises(ValueError, match="`target` has the value -1"):
            nf.cross_entropy(x, -jnp.ones_like(x), where=mask, class_weight=weights)
    jax.tree.map(assert_allclose, found, expected)
