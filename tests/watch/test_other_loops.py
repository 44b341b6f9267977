"""`nf.watch` on JAX, TensorFlow and NumPy, where a step is read when it has ended."""

import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import nanproof as nf

BAD = 5


def batches(bad):
    data = 1 + np.random.default_rng(0).random((9, 4, 3), "float32")
    data[BAD, 2] = bad
    return data


def loss_of(xp, outputs, x):
    return xp.mean(xp.sqrt(outputs**2 * x))  # fault


FAULTS = pytest.mark.parametrize(("bad", "phase"), [(-1, "forward"), (0, "backward")])


def skipping_errors(step, data):
    errors = []
    for x in data:
        try:
            step(x)
        except nf.NonFiniteError as error:
            errors.append(error)
    (error,) = errors
    return error


def optax_step(**options):
    jax, optax = map(pytest.importorskip, ("jax", "optax"))
    adam, weights = optax.adam(0.1), {"w": jax.numpy.ones(3), "best": jax.numpy.array(np.inf)}

    def step(weights, state, x, key):
        def loss(weights):
            noise = jax.random.uniform(key, (3,))
            return loss_of(jax.numpy, weights["w"] + noise, x)

        value, gradients = jax.value_and_grad(loss)(weights)
        updates, state = adam.update(gradients, state)
        metrics = {"loss": value, "grad_norm": optax.tree.norm(gradients)}
        return (optax.apply_updates(weights, updates), state), metrics

    return jax, jax.jit(step, **options), [weights, adam.init(weights)]


@FAULTS
def test_a_jitted_optax_step(bad, phase, stopped_at):
    def run(wrap, loop, data):
        jax, step, state = optax_step()
        step = wrap(step)

        def advance(x):
            state[:] = step(*state, x, jax.random.key(1))[0]

        return loop(advance, data), jax.tree.map(np.asarray, state)

    error, found = run(nf.watch, skipping_errors, batches(bad))
    stopped_at(error, BAD, phase, "sqrt")
    assert "Recent gradient norms" in str(error)
    assert "batch of 4: 2\n" in str(error)
    plain = run(lambda f: f, lambda f, data: [*map(f, data)], np.delete(batches(bad), BAD, 0))
    assert_equal(found, plain[1])


@pytest.mark.parametrize("outermost", [False, True])
def test_donated_state_is_said_to_be_gone(outermost):
    jax, step, state = optax_step(donate_argnums=(0, 1))
    step = step if outermost else nf.watch(step)

    def advance(x):
        state[:], metrics = step(*state, x, jax.random.key(1))
        return metrics

    with pytest.raises(nf.NonFiniteError, match=r"donated, so the state .* is gone") as caught:
        [*map(nf.watch(advance) if outermost else advance, batches(0))]
    assert (caught.value.step, caught.value.explanation.ok) == (BAD, False)


@FAULTS
@pytest.mark.parametrize("passed", [True, False])
def test_a_flax_step_that_changes_its_model(bad, phase, passed, stopped_at):
    jax, nnx, optax = map(pytest.importorskip, ("jax", "flax.nnx", "optax"))

    @nnx.jit
    def step(model, optimizer, x):
        value, gradients = nnx.value_and_grad(lambda m: loss_of(jax.numpy, 9 + m(x), x))(model)
        optimizer.update(model, gradients)
        return value

    def made():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.BatchNorm(3, rngs=rngs))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    ours, plain = made(), made()
    watched = nf.watch(step if passed else lambda x: step(*ours, x))
    error = skipping_errors(lambda x: watched(*ours * passed, x), batches(bad))
    stopped_at(error, BAD, phase, "sqrt")
    for x in np.delete(batches(bad), BAD, 0):
        step(*plain, x)
    states = (jax.tree.leaves(nnx.state(x, nnx.Not(nnx.RngKey))) for x in (ours, plain))
    for found, expected in zip(*states, strict=True):
        assert_array_equal(found, expected)


def test_the_watcher_refuses_to_be_compiled():
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match=r"watch\(jit\(step\)\)"):
        jax.jit(nf.watch(jax.numpy.sum))(np.ones(2))
    with pytest.raises(TypeError, match="`step` must be callable"):
        nf.watch(3)


def tensorflow_step(jit_compile):
    tf, keras = map(pytest.importorskip, ("tensorflow", "keras"))
    weight, generator = tf.Variable(tf.ones(3)), tf.random.Generator.from_seed(0)
    optimizer, best = keras.optimizers.Adam(0.1), tf.Variable(np.inf)

    @tf.function(jit_compile=jit_compile, autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(tf.experimental.numpy, weight + generator.uniform((3,)), x)
        optimizer.apply(tape.gradient(loss, [weight]), [weight])
        return loss

    return step, lambda: [x.numpy() for x in (weight, generator.state, best, *optimizer.variables)]


@FAULTS
@pytest.mark.parametrize(("jit_compile", "first"), [(False, 0), (True, 0), (False, BAD)])
def test_a_tf_function_step(bad, phase, jit_compile, first, stopped_at):
    tf = pytest.importorskip("tensorflow")
    step, state = tensorflow_step(jit_compile)
    error = skipping_errors(nf.watch(step), tf.constant(batches(bad)[first:]))
    stopped_at(error, BAD - first, phase, "sqrt")
    plain, expected = tensorflow_step(jit_compile)
    [*map(plain, tf.constant(np.delete(batches(bad), BAD, 0)[first:]))]
    assert_equal(state(), expected())


@pytest.mark.parametrize("in_place", [True, False])
@np.errstate(all="ignore")
def test_a_numpy_step(in_place, stopped_at):
    def made():
        model, rng = types.SimpleNamespace(w=np.ones(3)), np.random.default_rng(0)

        def step(x):
            roots = np.sqrt(x * rng.random(3))  # fault
            if in_place:
                model.w -= 0.1 * roots.mean(0)
            else:
                model.w = model.w - 0.1 * roots.mean(0)

        return model, step

    (model, step), (twin, plain) = made(), made()
    stopped_at(skipping_errors(nf.watch(step), batches(-1)), BAD, "update", "sqrt")
    [*map(plain, np.delete(batches(-1), BAD, 0))]
    assert_array_equal(model.w, twin.w)


def test_a_fault_that_does_not_recur_is_still_reported():
    losses = iter([1.0, np.nan, 1.0])
    watched = nf.watch(lambda: next(losses))
    with pytest.raises(nf.NonFiniteError, match="The replay names no line") as caught:
        [watched() for _ in range(2)]
    assert (caught.value.step, caught.value.explanation.ok) == (1, False)


def test_an_error_that_only_the_replay_raises_comes_first():
    jax = pytest.importorskip("jax")
    step = nf.watch(jax.jit(nf.cross_entropy))
    with pytest.raises(nf.NonFiniteError) as caught:
        step(jax.numpy.zeros((1, 2)), jax.numpy.array([2]))
    assert "class index" in str(caught.value.explanation).splitlines()[0]
