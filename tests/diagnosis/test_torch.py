"""What is particular to torch: modules, views, in-place writes, and state."""

import copy
from math import inf, nan

import pytest

from nanproof import explain

torch = pytest.importorskip("torch")
nn = torch.nn


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


def assert_same_state(model, before):
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_module_is_blamed_with_its_layer_and_parameters(blames):
    class Root(nn.Module):
        def forward(self, x):
            return x.sqrt()  # fault

    model = nn.Sequential(nn.Linear(2, 2, bias=False), Root(), nn.Linear(2, 1))
    report = explain(lambda net, x: net(x).sum(), model, torch.zeros(1, 2))
    blames(report, "backward", "sqrt")
    assert set(report.parameters) == {"x", "net.0.weight"}
    assert "in layer 1" in str(report)


def test_a_closure_with_parameters(blames):
    weight, bias = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.ones(2))

    def loss():
        spread = weight.square().sum().sqrt()  # fault
        return spread + bias.sum()

    report = explain(loss)
    blames(report, "backward", "sqrt")
    assert report.parameters == ("weight",)


@pytest.mark.parametrize("bad", [nan, inf])
def test_a_bad_weight_is_named(blames, bad):
    model = small_model()
    model[0].weight.data[2, 1] = bad

    def loss(x):
        output = model(x)  # fault
        return output.sum()

    report = explain(loss, torch.randn(5, 3))
    blames(report, "input")
    assert "model.0.weight holds" in str(report)
    assert "first at index (2, 1)" in str(report)


def test_a_model_as_the_function(blames):
    report = explain(small_model(), torch.full((2, 3), nan))  # fault
    blames(report, "input")
    assert "input holds 6 NaN" in str(report)


def test_writes_through_views(blames):
    def result(x):
        table = torch.empty(3, 2)
        table[0] = x.log()
        table[1] = x
        table.t()[:, 1].sqrt_()  # fault
        table[2] = 1
        table[0].fill_(0)
        return table.flatten()[1:]

    report = explain(result, torch.tensor([-2.0, -3.0]))
    blames(report, "forward", "sqrt")
    assert "sqrt(-2.0)" in str(report)


def test_an_argument_may_be_written_but_is_not_changed(blames):
    def loss(x, counts):
        counts += 1
        x.exp_()  # fault
        return (x / x.sum()).sum()

    x, counts = torch.tensor([1.0, 100.0]), torch.tensor([1, 2])
    blames(explain(loss, x, counts), "forward", "exp")
    assert (x.tolist(), x.requires_grad, x.grad, counts.tolist()) == ([1, 100], False, None, [1, 2])


def test_out_arguments_and_numpy_need_no_gradient(blames):
    def loss(x):
        out = torch.full((2,), nan)
        torch.log(x, out=out)  # fault
        return torch.from_numpy(out.numpy()).sum() + x.numpy().sum()

    report = explain(loss, torch.tensor([1.0, -1.0]))
    blames(report, "forward", "log")
    assert "was not taken" in str(report)


def test_buffers_gradients_and_generators_are_left_alone():
    model, x = small_model(), torch.randn(5, 3)
    model[0].weight.grad = stored = torch.ones(4, 3)
    generator = torch.Generator().manual_seed(1)
    before, states = copy.deepcopy(model), (torch.get_rng_state(), generator.get_state())

    with torch.no_grad(), torch.autograd.set_detect_anomaly(True):
        report = explain(lambda: model(x + torch.rand(3, generator=generator)).sum())
        assert (torch.is_grad_enabled(), torch.is_anomaly_enabled()) == (False, True)
    assert "6 checked" in str(report)
    assert_same_state(model, before)
    assert model[0].weight.grad is stored
    assert stored.eq(1).all()
    assert model[0].bias.grad is None
    torch.testing.assert_close((torch.get_rng_state(), generator.get_state()), states)


@pytest.mark.parametrize("foreach", [False, True])
def test_a_whole_training_step_is_explained_and_undone(blames, foreach):
    model, x = small_model(), torch.randn(5, 3)
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)
    model(x).sum().backward()
    optimizer.step()
    before, state = copy.deepcopy(model), copy.deepcopy(optimizer.state_dict()["state"])
    stored = [(p.grad, p.grad.clone()) for p in model.parameters()]

    def step():
        optimizer.zero_grad()
        loss = (model(x) * 0).sqrt().sum()  # fault
        loss.backward()
        optimizer.step()
        model[0].bias.data = torch.zeros(4)
        return loss.item()

    report = explain(step)
    blames(report, "backward", "sqrt")
    assert len(report.parameters) == 6
    assert_same_state(model, before)
    torch.testing.assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0)
    for parameter, (gradient, values) in zip(model.parameters(), stored, strict=True):
        assert parameter.grad is gradient
        assert torch.equal(gradient, values)


def test_rebound_buffers_and_new_optimizer_state_are_undone():
    class Average(nn.LazyLinear):
        def forward(self, x):
            self.average = self.average + x.mean().detach()
            return nn.functional.linear(x, self.weight, self.bias)

    model = Average(1)
    model.register_buffer("average", torch.zeros(()))
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    assert explain(step, torch.ones(2, 3)).ok
    assert (model.average.item(), dict(optimizer.state)) == (0, {})
    assert model.weight.shape == (1, 3)


def test_the_samplers_complaint_is_traced_to_the_overflow(blames):
    def draw(logits):
        weights = logits.exp()  # fault
        probs = weights / weights.sum()
        (-logits).log()  # later, and of no consequence
        return torch.multinomial(probs, 1)

    with pytest.raises(RuntimeError, match="probability tensor") as caught:
        explain(draw, torch.tensor([1.0, 100.0]))
    blames(caught.value.explanation, "forward", "exp")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("x", [0.0, -1.0])
def test_checkpointing(blames, reentrant, x):
    from torch.utils.checkpoint import checkpoint

    def block(x):
        root = (x * 2).sqrt()  # fault
        return root.sin()

    report = explain(lambda x: checkpoint(block, x, use_reentrant=reentrant), torch.tensor(x))
    blames(report, "forward" if x else "backward", "sqrt")


def test_a_custom_function(blames):
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sqrt()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (2 * ctx.saved_tensors[0].sqrt())

    def loss(x):
        roots = Root.apply(x + 0)  # fault
        return roots.sum()

    blames(explain(loss, torch.zeros(2)), "backward", "Root")


def test_compile_vmap_and_autocast(blames):
    def row(x):
        return (x @ x).exp()  # fault

    @torch.compile
    def loss(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return torch.vmap(row)(x).softmax(0).sum()

    blames(explain(loss, torch.tensor([[1.0, 2.0], [10.0, 10.0]])), "forward", "exp")


def test_a_gradient_taken_by_torch_func(blames):
    def loss(x):
        roots = x.sqrt()  # fault
        return roots.sum()

    blames(explain(torch.func.grad(loss), torch.zeros(2)), "backward", "sqrt")


def test_the_backward_of_a_write_to_a_view(blames):
    def loss(x):
        x[1:].sqrt_()  # fault
        return x.sum()

    blames(explain(loss, torch.zeros(2)), "backward", "sqrt")


def test_a_gradient_penalty(blames):
    def loss(x):
        (slope,) = torch.autograd.grad((x**2).sum(), x, create_graph=True)
        return slope.square().sum().sqrt()  # fault

    blames(explain(loss, torch.zeros(2)), "backward", "sqrt")


def test_attention_with_a_padded_out_row(blames):
    attention, x = nn.MultiheadAttention(4, 2, batch_first=True), torch.randn(2, 3, 4)

    def loss(x, padding):
        output, _ = attention(x, x, x, key_padding_mask=padding)  # fault
        return output.sum()

    padding = torch.tensor([[False, False, True], [False, True, True]])
    assert explain(loss, x, padding).ok
    padding[1] = True
    blames(explain(loss, x, padding), "forward", "softmax")


def test_sparse_gradients_and_complex_values(blames):
    embedding = nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)

    def loss(tokens):
        roots = embedding(tokens).sqrt()  # fault
        return torch.fft.fft(roots).real.sum()

    report = explain(loss, torch.tensor([1]))
    blames(report, "backward", "sqrt")
    assert report.parameters == ("embedding.weight",)


def test_a_fault_in_one_layer_of_distilgpt2(blames):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = torch.tensor([[464, 2068, 7586, 21831, 18045, 625, 262, 16931]])

    def step(tokens):
        return model(tokens, labels=tokens).loss

    assert explain(step, tokens).ok
    report = explain(lambda: model(tokens[:, :2], labels=torch.full((1, 2), -100)).loss.item())
    assert "nanproof.torch.patch" in str(report)

    class NaiveSwish(nn.Module):
        def forward(self, x):
            large = torch.exp(100 * x)  # fault
            return x * large / (1 + large)

    model.transformer.h[3].mlp.act = NaiveSwish()
    report = explain(step, tokens)
    blames(report, "forward", "exp")
    assert "in layer transformer.h.3.mlp.act" in str(report)
    assert all(parameter.grad is None for parameter in model.parameters())
