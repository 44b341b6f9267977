"""A patched distilgpt2, which is downloaded on first use."""

import contextlib
import copy

import pytest

import nanproof as nf

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.testing import assert_close  # noqa: E402

from nanproof.torch import patch, patched  # noqa: E402

TOKENS = torch.tensor([[464, 582, 318, 257, 922], [0, 0, 40, 588, 340]])
MASK = TOKENS != 0
LABELS, NO_LABELS = TOKENS.masked_fill(~MASK, -100), torch.full_like(TOKENS, -100)


@pytest.fixture(scope="module")
def pretrained():
    """In training, and cut to its first two layers and thousand tokens, for time."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    del model.transformer.h[2:]
    model.resize_token_embeddings(1000)
    model.loss_type = "ForCausalLM"  # or transformers logs its guess, which breaks the graph
    return model.train()


@pytest.fixture
def model(pretrained):
    """A copy that shares the parameters."""
    return copy.deepcopy(pretrained, {id(p): p for p in pretrained.parameters()})


def step(model, labels, block=contextlib.nullcontext):
    model.zero_grad()
    torch.manual_seed(0)
    with block():
        loss = model(TOKENS, attention_mask=MASK, labels=labels, use_cache=False).loss
    loss.backward()
    gradients = [p.grad.flatten() for p in model.parameters()]
    return loss.detach(), torch.cat(gradients)


def assert_usual(actual, expected, tolerance=1e-4):
    for got, want in zip(actual, expected, strict=True):
        assert (got - want).norm() <= tolerance * want.norm()


def assert_no_label_costs_nothing(model, block=contextlib.nullcontext):
    loss, gradient = step(model, NO_LABELS, block)
    assert loss == 0
    assert not gradient.any()


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(
    ("attention", "reentrant", "by_block"),
    [("sdpa", None, False), ("sdpa", False, True), ("eager", True, True), ("eager", False, False)],
)
def test_the_usual_step_and_no_loss_without_labels(model, attention, reentrant, by_block):
    model.set_attn_implementation(attention)
    expected = step(model, LABELS)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    block = patched if by_block else contextlib.nullcontext
    if not by_block:
        patch(model)
    with nf.record_routes() as routes:
        assert_usual(step(model, LABELS, block), expected)
    ran = {(route.operation, route.name) for route in routes}
    fused = attention == "sdpa"
    attended = ("scaled_dot_product_attention", "native") if fused else ("strict_softmax", "kernel")
    assert ran - {("softmax_gradient", "kernel")} == {attended, ("cross_entropy", "kernel")}
    assert_no_label_costs_nothing(model, block)


def test_with_autocast(model):
    def autocast():
        return torch.autocast("cpu")

    exact, expected = step(model, LABELS), step(model, LABELS, autocast)
    patch(model)
    for got, want, better in zip(step(model, LABELS, autocast), expected, exact, strict=True):
        assert (got - want).norm() <= (want - better).norm()
    assert_no_label_costs_nothing(model, autocast)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_with_compile_and_checkpoints(model):
    del model.transformer.h[1:]
    expected = step(model, LABELS)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    patch(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_usual(step(compiled, LABELS), expected)
    assert_no_label_costs_nothing(compiled)


def test_it_generates_saves_and_is_restored(model, tmp_path):
    options = {"attention_mask": MASK, "max_new_tokens": 2, "use_cache": False, "pad_token_id": 0}
    expected = model.eval().generate(TOKENS, **options)
    handle = patch(model)
    assert torch.equal(model.generate(TOKENS, **options), expected)
    model.config.n_layer = len(model.transformer.h)
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())
    handle.remove()
    assert step(model, NO_LABELS)[0].isnan()
