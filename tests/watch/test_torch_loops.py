"""`nf.watch` in loops that are written by hand on torch."""

import copy
import inspect
import pickle

import pytest

import nanproof as nf

torch = pytest.importorskip("torch")

BAD = 7


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5)
        self.body, self.head = torch.nn.Sequential(*layers), torch.nn.Linear(8, 1)

    def forward(self, x):
        logs = torch.log(x)  # fault
        return self.head(self.body(logs)).float().square().mean()


def batches(count=12, bad=BAD):
    data = 1 + torch.rand(count, 5, 3, generator=torch.Generator().manual_seed(1))
    if bad is not None:
        data[bad, 2, 1] = -1
    return data


def loop(kind="plain"):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=kind == "fused scaler")
    scaler = torch.amp.GradScaler("cpu", 2.0**30, enabled="scaler" in kind)
    forward = torch.compile(model, backend="aot_eager") if kind == "compiled model" else model

    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled="scaler" in kind):
            loss = forward(x)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    def state():
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])

    torch.compiler.reset()
    return torch.compile(step, backend="aot_eager") if kind == "compiled" else step, state, scaler


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


KINDS = ["plain", "compiled model", "compiled", "scaler", "fused scaler"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_skips_the_bad_batch_is_the_run_without_it(kind, stopped_at):
    data = batches(30, 25)
    step, state, scaler = loop(kind)
    expected = [step(x) for x in [*data[:25], *data[26:]]], state(), torch.get_rng_state()
    assert "scaler" not in kind or scaler.get_scale() < 2.0**25, "routine skips"

    step, state, _ = loop(kind)
    watched, losses, errors = nf.watch(step), [], []
    for x in data:
        try:
            losses.append(watched(x))
        except nf.NonFiniteError as error:
            errors.append(error)
    (error,) = errors
    stopped_at(error, 25, "forward", "log")
    assert_same((losses, state(), torch.get_rng_state()), expected)
    assert_same(error.arguments, (data[25],))
    for words in ("Step 25: the loss is nan", "batch of 5: 2\n", "Recent gradient norms: "):
        assert words in str(error)
    assert f"{losses[24]:.4g}\n" in str(error)
    assert "growing" not in str(error)


@pytest.mark.parametrize("own_generator", [False, True])
def test_the_replay_draws_the_same_mask(own_generator, stopped_at):
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(0) if own_generator else None
    weight = torch.ones(6, requires_grad=True)

    @nf.watch
    def step():
        kept = weight * (torch.rand(6, generator=generator) < 0.5)
        kept.square().sum().sqrt().backward()  # fault
        with torch.no_grad():
            weight.sub_(1e-4 * weight.grad)
        weight.grad = None

    masks = torch.rand(1000, 6, generator=torch.Generator().manual_seed(0)) < 0.5
    with pytest.raises(nf.NonFiniteError, match="a gradient is not finite") as caught:
        [step() for _ in masks]
    stopped_at(caught.value, masks.any(1).tolist().index(False), "backward", "sqrt")
    assert weight.isfinite().all()


def test_the_guilty_pass_of_several_is_named_and_no_handler_swallows_the_stop(stopped_at):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @nf.watch
    def step(parts):
        try:
            for x in parts:
                model(x).backward()
        except Exception:
            pytest.fail("the step caught it")
        optimizer.step()
        optimizer.zero_grad()

    with pytest.raises(nf.NonFiniteError, match="Step 1, backward pass 4: ") as caught:
        [step(parts) for parts in batches().split(4)]
    stopped_at(caught.value, 1, "forward", "log")
    nf.check_finite(model)


def test_a_scaler_that_skips_for_ever_is_reported(stopped_at):
    weight = torch.zeros(2, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.1), torch.amp.GradScaler("cpu")

    @nf.watch
    def step():
        optimizer.zero_grad()
        scaler.scale(weight.square().sum().sqrt()).backward()  # fault
        scaler.step(optimizer)
        scaler.update()

    with pytest.raises(nf.NonFiniteError, match="keeps skipping steps") as caught:
        [step() for _ in range(40)]
    stopped_at(caught.value, 25, "backward", "sqrt")


def test_divergence_is_called_so():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 2.0)

    @nf.watch
    def step():
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()

    with pytest.raises(nf.NonFiniteError, match="losses and gradient norms had been growing"):
        [step() for _ in range(100)]


def test_a_fault_of_the_update_shows_in_the_next_step():
    weight = torch.ones(2, dtype=torch.float16, requires_grad=True)
    adam = torch.optim.Adam([weight])

    @nf.watch
    def step(weight, x):
        (weight @ x).backward()
        adam.step()

    with pytest.raises(nf.NonFiniteError, match="An earlier update spoiled") as caught:
        [step(weight, torch.tensor([1.0, 0.0]).half()) for _ in range(3)]
    assert (caught.value.step, caught.value.explanation.phase) == (1, "input")


def test_it_says_if_one_of_two_optimizers_had_stepped():
    weights = [torch.tensor(value, requires_grad=True) for value in (1.0, 0.0)]
    optimizers = [torch.optim.SGD([weight], 0.1) for weight in weights]

    def step():
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.sqrt().backward()
            optimizer.step()

    with pytest.raises(nf.NonFiniteError, match="already stepped"):
        nf.watch(step)()


@pytest.mark.parametrize("way", ["reentrant", "autograd.grad"])
def test_gradients_that_no_graph_leads_to_are_read_before_the_update(way):
    weight = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)

    def step(x):
        if way == "reentrant":
            checkpoint = torch.utils.checkpoint.checkpoint
            checkpoint(lambda x: x + weight.sqrt(), x, use_reentrant=True).sum().backward()
        else:
            (weight.grad,) = torch.autograd.grad(weight.sqrt().sum(), weight)
        optimizer.step()

    with pytest.raises(nf.NonFiniteError) as caught:
        nf.watch(step)(torch.ones(2, requires_grad=True))
    assert (caught.value.explanation.op, weight.tolist()) == ("sqrt", [0, 0])


def test_a_finite_gradient_whose_norm_overflows_is_no_fault():
    weight = torch.zeros(2, requires_grad=True)
    nf.watch(lambda: (3e38 * weight).sum().backward())()
    assert weight.grad.tolist() == pytest.approx([3e38] * 2)


def test_a_step_waits_once_and_leaves_torch_as_it_was(monkeypatch):
    step, _, _ = loop()
    hooks = torch.autograd.backward, torch.amp.GradScaler.scale
    watched, reads = nf.watch(step), []
    watched(batches()[0])
    for name in ("tolist", "numpy", "cpu", "__bool__", "__float__"):
        own = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, own=own: reads.append(own) or own(x))
    watched(batches()[1])
    assert len(reads) == 1
    assert hooks == (torch.autograd.backward, torch.amp.GradScaler.scale)
    assert inspect.signature(watched) == inspect.signature(step)


def test_the_error_can_be_sent_to_another_process_and_explain_sees_through_the_watcher():
    watched = nf.watch(loop()[0])
    assert nf.explain(watched, batches()[BAD]).op == "log"
    with pytest.raises(FloatingPointError) as caught:
        watched(x=batches()[BAD])
    sent = pickle.loads(pickle.dumps(caught.value))
    assert (sent.step, str(sent), sent.explanation.op) == (0, str(caught.value), "log")
    assert list(caught.value.keywords) == ["x"]


@pytest.mark.parametrize("kind", ["plain", "scaler"])
def test_a_compiled_step_is_not_compiled_again_at_each_call(kind):
    counter = pytest.importorskip("torch._dynamo.testing").CompileCounter()
    watched, counts = nf.watch(torch.compile(loop(kind)[0], backend=counter)), []
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for x in batches(40, None):
            watched(x)
            counts.append(counter.frame_count)
    assert counts[25] == counts[-1] > 0
