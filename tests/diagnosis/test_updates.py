"""A NaN in the state that a step updates is a fault, and the state is put back."""

import copy
import types
from math import nan

import numpy as np
import pytest

from nanproof import explain

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("foreach", [False, True])
def test_adam_makes_a_nan_in_float16(blames, foreach):
    model = torch.nn.Linear(2, 1, bias=False).half()
    adam, before = torch.optim.Adam(model.parameters(), foreach=foreach), model.weight.tolist()

    def step(x):
        model(x).sum().backward()
        adam.step()  # fault

    report = explain(step, torch.tensor([[1.0, 0.0]]).half())
    blames(report, "update")
    assert "Updated state affected: model.weight" in str(report)
    assert foreach or "add(0.0, 1e-08) = 0.0, an underflow in float16" in str(report)
    assert "Fix" not in str(report)
    assert (model.weight.tolist(), dict(adam.state)) == (before, {})


@pytest.mark.parametrize("spoiled", ["used", "unused"])
def test_a_nan_that_was_in_the_state_of_an_optimizer(spoiled):
    weights = {name: torch.ones(2, requires_grad=True) for name in ("used", "unused")}
    adam = torch.optim.Adam(weights.values())

    def step(names):
        adam.zero_grad()
        sum(weights[name].sum() for name in names).backward()
        adam.step()

    step(weights)
    assert explain(step, ["used"]).ok
    adam.state[weights[spoiled]]["exp_avg"][1] = nan
    report = explain(step, ["used"])
    assert report.phase == "input"
    assert f"Adam's exp_avg of weights['{spoiled}'] holds 1 NaN" in str(report)


def test_an_update_by_hand(blames):
    w, average = torch.ones(2, requires_grad=True), torch.zeros(2)

    def step(state):
        (gradient,) = torch.autograd.grad(w[0] * 2, w)
        with torch.no_grad():
            direction = gradient / gradient.abs()  # fault
        if state == "data":
            w.data = w.data - direction
        else:
            (w.data if state == "weight" else average).sub_(direction)

    for state in ("data", "weight", "average"):
        blames(explain(step, state), "update", "div")
        assert (w.tolist(), average.tolist()) == ([1, 1], [0, 0])


def test_a_nan_that_a_write_leaves_as_it_was_is_no_fault():
    def total(x):
        x[0] = 0
        return x[:2].sum()

    assert explain(total, torch.tensor([1.0, 2.0, nan])).ok
    assert explain(total, np.array([1.0, 2.0, nan])).ok


def test_an_input_that_a_step_only_moves_is_no_fault(any_ops):
    batches = [any_ops.array([1.0]), any_ops.array([nan])]
    assert explain(lambda: batches.pop(0) * 2).ok
    assert len(batches) == 2


def test_arrays_that_a_step_replaces(any_ops, blames):
    first = weights = any_ops.array([0.0, 1.0])
    state, model = {"w": first}, types.SimpleNamespace(w=first, steps=0)

    def step(x, place):
        nonlocal weights
        new = x / x  # fault
        if place == "variable":
            weights = new
        elif place == "entry":
            state["w"] = new
        else:
            model.w, model.steps = new, model.steps + 1

    for place in ("variable", "entry", "attribute"):
        blames(explain(step, any_ops.array([0.0, 1.0]), place), "update", "div")
        assert weights is state["w"] is model.w is first
        assert model.steps == 0


def test_numpy_arrays_and_generators_that_a_step_changes(blames):
    weights, rng = np.ones(2), np.random.default_rng(0)

    def step(x):
        weights[:] -= np.log(x) * rng.random()  # fault

    blames(explain(step, np.array([-1.0, 2.0])), "update", "log")
    assert weights.tolist() == [1, 1]
    assert rng.random() == np.random.default_rng(0).random()


def test_a_tensorflow_variable_that_a_step_spoils(blames):
    tf = pytest.importorskip("tensorflow")
    weight = tf.Variable([1.0, 1.0])

    @tf.function(autograph=False)
    def step(x):
        weight.assign_sub(x / x)  # fault

    report = explain(step, tf.constant([0.0, 1.0]))
    blames(report, "update", "div")
    assert "Updated state affected: weight" in str(report)
    assert explain(step, tf.constant([2.0, 1.0])).ok
    assert weight.numpy().tolist() == [1, 1]


def test_a_nan_in_the_state_of_a_keras_optimizer():
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    if keras.backend.backend() != "tensorflow":
        pytest.skip("Keras runs on another backend")
    weight, adam = keras.Variable([1.0, 1.0], name="w"), keras.optimizers.Adam(0.5)
    adam.build([weight])

    def step():
        adam.apply([tf.ones(2)], [weight])
        adam.learning_rate = 0.25

    assert explain(step).ok
    assert (weight.numpy().tolist(), float(adam.learning_rate)) == ([1, 1], 0.5)
    adam.variables[-1].assign([0, nan])
    report = explain(step)
    assert report.phase == "input"
    assert "w_velocity holds 1 NaN" in str(report)


def test_a_nan_in_the_state_of_optax():
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    adam = optax.adam(0.1)

    def step(w, state):
        updates, state = adam.update(jax.grad(lambda w: w[0])(w), state)
        return optax.apply_updates(w, updates), state

    w = jax.numpy.ones(2)
    moments, scaling = adam.init(w)
    report = explain(step, w, (moments._replace(nu=w * nan), scaling))
    assert report.phase == "input"
    assert "state[0].nu holds 2 NaN" in str(report)


class Halving:
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] /= 2

    def state_dict(self):
        return {"steps": self.steps}


def in_sequence(sgd):
    schedules = [torch.optim.lr_scheduler.ExponentialLR(sgd, rate) for rate in (0.5, 0.1)]
    return torch.optim.lr_scheduler.SequentialLR(sgd, schedules, [1])


@pytest.mark.parametrize("rate", [0.125, torch.tensor(0.125)])
@pytest.mark.parametrize(
    "make", [Halving, in_sequence, lambda sgd: torch.optim.lr_scheduler.OneCycleLR(sgd, 1, 9)]
)
def test_the_learning_rate_and_the_scheduler_are_put_back(make, rate):
    w = torch.ones(2, requires_grad=True)
    sgd = torch.optim.SGD([w], copy.deepcopy(rate), momentum=0.5)
    schedule = make(sgd)
    before = copy.deepcopy((sgd.state_dict(), schedule.state_dict()))
    assert explain(lambda: (w.sum().backward(), sgd.step(), schedule.step())).ok
    assert (sgd.state_dict(), schedule.state_dict()) == before


def test_an_update_that_only_the_second_run_makes_is_undone():
    model, calls = torch.nn.Linear(2, 1), []
    adam, average = torch.optim.Adam(model.parameters()), torch.zeros(1)
    before = copy.deepcopy(model.state_dict())

    def step(x):
        model(x).sum().backward()
        calls.append(1)
        if len(calls) % 2 == 0:
            adam.step()
            average.add_(1)

    assert explain(step, torch.ones(2)).ok
    assert (len(calls), dict(adam.state), average.item(), model.bias.grad) == (2, {}, 0, None)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
