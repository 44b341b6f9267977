"""On random programs, the phase agrees with what the framework computes when nothing watches."""

import numpy as np
import pytest

from nanproof import explain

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
