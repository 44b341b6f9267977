"""On random programs, the report agrees with what the framework computes when nothing watches."""

import functools
import os

import numpy as np
import pytest

from nanproof import explain

# A larger number searches that many times as long, among other programs.
SCALE = SEED = int(os.environ.get("NANPROOF_TEST_SCALE", "1"))
STEPS = [
    lambda ops, a, b, keep: ops.log(a),
    lambda ops, a, b, keep: ops.exp(a * 30),
    lambda ops, a, b, keep: ops.sqrt(a),
    lambda ops, a, b, keep: a * b,
    lambda ops, a, b, keep: a / b,
    lambda ops, a, b, keep: ops.where(keep, a, b),
    lambda ops, a, b, keep: ops.where(keep, a, 0.0),
    lambda ops, a, b, keep: ops.transpose(a),
    lambda ops, a, b, keep: ops.matmul(a, b),
    lambda ops, a, b, keep: ops.softmax(a),
]


def value_and_gradient(name, fn, x):
    module = pytest.importorskip(name)
    if name == "jax":
        return module.value_and_grad(fn)(x)
    if name == "torch":
        x = x.clone().requires_grad_()
        value = fn(x)
        return value.detach(), module.autograd.grad(value, x)[0]
    with module.GradientTape() as tape:
        tape.watch(x)
        value = fn(x)
    return value, tape.gradient(value, x)


def test_the_phase_is_that_of_the_plain_run(ops):
    rng, seen = np.random.default_rng(0), set()
    for _ in range(20):
        steps = rng.choice(STEPS, 3)
        x = ops.array(rng.choice([0.0, -1.0, 0.5, 1.0, 1.0, 2.0, 4.0], (3, 3)))
        keep = ops.array(rng.random((3, 3)) < 0.5)

        def program(x, steps=steps, keep=keep):
            value = x
            for step in steps:
                value = step(ops, value, x, keep)
            return ops.sum(value[0])

        sound = [np.isfinite(np.asarray(y)).all() for y in value_and_gradient(ops.name, program, x)]
        expected = None if all(sound) else "backward" if sound[0] else "forward"
        report = explain(program, x)
        assert report.phase == expected, str(report)
        seen.add(expected)
    assert seen == {None, "forward", "backward"}


def has_nan(*arrays):
    return any(np.isnan(np.asarray(x)).any() for x in arrays)


def assert_sound(verdicts):
    """Each verdict is whether the plain call gave a NaN, and the report."""
    assert [str(report) for is_nan, report in verdicts if is_nan and report.ok] == []
    assert any(is_nan for is_nan, _ in verdicts)
    assert any(report.ok for _, report in verdicts)


def test_no_nan_of_a_compiled_program_with_metrics_is_missed(ops):
    rng, verdicts = np.random.default_rng(SEED), []
    module = pytest.importorskip(ops.name)
    for _ in range(SCALE * {"jax": 5, "tensorflow": 10, "torch": 30}[ops.name]):
        steps, keep = list(rng.choice(STEPS, 2)), ops.array(rng.random((3, 3)) < 0.5)
        x = ops.array(
            rng.choice([0.0, 0.5, 1.0, 1.0, 2.0, 2.0, 4.0, rng.choice([-1, 1e-30])], (3, 3))
        )

        def program(x, steps=steps, keep=keep):
            value = steps[1](ops, steps[0](ops, x, x, keep), x, keep)
            return ops.sum(value[0]), {"largest": ops.max(value[1], 0)}

        if ops.name != "torch":
            program = (
                module.jit(program)
                if ops.name == "jax"
                else module.function(program, autograph=False)
            )
        loss, metrics = program(x)
        _, gradient = value_and_gradient(ops.name, lambda x, program=program: program(x)[0], x)
        verdicts.append((has_nan(loss, metrics["largest"], gradient), explain(program, x)))
    assert_sound(verdicts)


def test_no_nan_of_a_torch_step_is_missed_and_nothing_is_changed():
    torch = pytest.importorskip("torch")
    nn, rng, verdicts = torch.nn, np.random.default_rng(SEED), []
    optimizers = [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad]

    def state(model, optimizer):
        moments = [x for own in optimizer.state.values() for x in own.values()]
        gradients = [x.grad for x in model.parameters() if x.grad is not None]
        return [x.detach().float().clone() for x in (*model.parameters(), *gradients, *moments)]

    for seed in rng.integers(2**31, size=SCALE * 40):
        torch.manual_seed(seed)
        dtype = [torch.float32, torch.float32, torch.float16, torch.bfloat16][rng.integers(4)]
        is_training = rng.random() < 0.5
        model = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).to(dtype).train(is_training)
        optimizer = optimizers[rng.integers(4)](model.parameters())
        x = (torch.randn(2, 2, 4) * rng.choice([0, 1, 1, 1, 1e3, 1e20])).to(dtype)
        padding, finish = torch.rand(2, 2) < 0.3, rng.choice([torch.abs, torch.abs, torch.sqrt])

        def step(x, model=model, optimizer=optimizer, padding=padding, finish=finish):
            output = model(x, src_key_padding_mask=padding)
            if model.training:
                finish(output.square() * (torch.rand(2, 2, 4) < 0.95)).mean().backward()
                optimizer.step()
            return None if model.training else output

        with torch.set_grad_enabled(is_training):
            before = state(model, optimizer)
            report = explain(step, x)
            torch.testing.assert_close(state(model, optimizer), before, rtol=0, atol=0)
            output = step(x)
        outputs = [] if output is None else [output.float()]
        verdicts.append((has_nan(*outputs, *state(model, optimizer)), report))
    assert_sound(verdicts)


def test_no_nan_of_a_program_on_tables_is_missed():
    pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    rng, verdicts = np.random.default_rng(SEED), []
    steps = [
        np.log,
        np.sqrt,
        np.asarray,
        lambda x: x / x,
        lambda x: x - 1,
        lambda x: np.exp(x * 400),
    ]
    for _ in range(SCALE * 60):
        make = [pd.Series, pd.DataFrame, xr.DataArray, np.array][rng.integers(4)]
        x, chosen = make(rng.choice([0.0, 1.0, 2.0, 2.0, 3.0], 2)), rng.choice(steps, 3)

        def program(x, chosen=chosen):
            return functools.reduce(lambda value, step: step(value), chosen, x)

        with np.errstate(all="ignore"):
            is_nan = has_nan(program(x))
        verdicts.append((is_nan, explain(program, x)))
    assert_sound(verdicts)
