"""What a torch program may rely on besides values: layouts, edits in place, memory and alarms."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from nanproof.torch import functional as safe  # noqa: E402
from nanproof.torch import patch, patched  # noqa: E402

LABELS = torch.tensor([0, 2, 1]).repeat(40)[: 2 * 4 * 5].reshape(2, 4, 5)
SHAPE = 2, 3, 4, 5


def like(x):
    return torch.linspace(0.1, 0.9, x.numel()).reshape(x.shape)


# Each takes the namespace of its function, and an input of `SHAPE`.
CALLS = {
    "softmax": lambda f, x: f.softmax(x, 1),
    "log_softmax": lambda f, x: f.log_softmax(x, -1),
    "softmin": lambda f, x: f.softmin(-x, 2),
    "gumbel_softmax": lambda f, x: f.gumbel_softmax(x, 0.5, dim=1),
    "logsumexp": lambda f, x: f.logsumexp(x, 1),
    "logcumsumexp": lambda f, x: f.logcumsumexp(x, 1),
    "cross_entropy": lambda f, x: f.cross_entropy(x, LABELS, reduction="none"),
    "cross_entropy, smoothed": lambda f, x: f.cross_entropy(
        x, LABELS, torch.ones(3), label_smoothing=0.1
    ),
    "cross_entropy, soft": lambda f, x: f.cross_entropy(x, like(x)),
    "cross_entropy, signed": lambda f, x: f.cross_entropy(x, like(x) - 0.5),
    "scaled_dot_product_attention": lambda f, x: f.scaled_dot_product_attention(
        x, x, x, like(x)[..., :4] > 0.2
    ),
    "normalize": lambda f, x: f.normalize(x),
    "normalize, no eps": lambda f, x: f.normalize(x, eps=0),
    "cosine_similarity": lambda f, x: f.cosine_similarity(x, like(x)),
    "vector_norm": lambda f, x: f.vector_norm(x, dim=1),
    "layer_norm": lambda f, x: f.layer_norm(x, [5], eps=0),
    "rms_norm": lambda f, x: f.rms_norm(x, [5], eps=0),
    "var": lambda f, x: f.var(x, 1),
    "std": lambda f, x: f.std(x, 1),
}
QUIET = {
    "nll_loss": lambda f, x: f.nll_loss(x, LABELS, reduction="none"),
    "binary_cross_entropy_with_logits": lambda f, x: f.binary_cross_entropy_with_logits(
        x, like(x), reduction="none"
    ),
    "kl_div": lambda f, x: f.kl_div(x, like(x), reduction="none"),
    "mean": lambda f, x: f.mean(x, 1),
    "softplus": lambda f, x: f.softplus(x),
    "logsigmoid": lambda f, x: f.logsigmoid(x),
    "logaddexp": lambda f, x: f.logaddexp(x, x),
    "xlogy": lambda f, x: f.xlogy(x, x),
    "atan2": lambda f, x: f.atan2(x, like(x)),
    "entr": lambda f, x: f.entr(x),
    "sqrt": lambda f, x: f.sqrt(x),
}


def both(name, program):
    """What a program gives with torch's function, and with nanproof's."""
    function = name.partition(",")[0]
    owner = next(
        each for each in (F, torch, torch.special, torch.linalg) if hasattr(each, function)
    )
    results = []
    for namespace in (owner, safe):
        torch.manual_seed(0)
        results.append(program(lambda x, namespace=namespace: (CALLS | QUIET)[name](namespace, x)))
    return results


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("name", CALLS | QUIET)
def test_a_result_has_torchs_layout(name, order):
    x = torch.empty_permuted(SHAPE, order).uniform_(0.1, 1)
    expected, found = both(name, lambda call: call(x))
    assert_close(found, expected, check_stride=True)


@pytest.mark.parametrize("edited", ["input", "input's data", "result"])
@pytest.mark.parametrize("name", CALLS | QUIET)
def test_what_torch_lets_change_in_place_may_change(name, edited):
    def program(call):
        leaf = torch.rand(SHAPE).add(0.1).requires_grad_()
        x = leaf * 1
        result = call(x)
        {"input": x.detach(), "input's data": x.data, "result": result}[edited].mul_(2)
        return torch.autograd.grad(result, leaf, like(result))[0]

    def unless_refused(call):
        try:
            return program(call)
        except RuntimeError:
            return None

    expected, found = both(name, unless_refused)
    untouched = both(name, lambda call: program(lambda x: call(x * 1) * 1))[0]
    # Through `.data`, torch itself is silently wrong about what it has saved.
    if expected is not None and torch.allclose(expected, untouched):
        assert_close(found, expected)
    assert untouched.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", CALLS)
def test_an_overflow_is_not_finite_wherever_it_is_not_in_torch(name, dtype):
    def program(call):
        x = torch.rand(SHAPE).to(dtype)
        x[1, 2, 1, 1] = x[0, :, 3] = math.inf
        with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
            result = call(x.requires_grad_())
        return result, torch.autograd.grad(result, x, like(result).to(result.dtype))[0]

    for expected, found in zip(*both(name, program), strict=True):
        assert not expected.isfinite().all()
        assert not (found.isfinite() & ~expected.isfinite()).any()


@pytest.mark.parametrize("tau", [1e-4, torch.tensor(1e-30), torch.full((1, 1), 1e-4).half()])
@pytest.mark.parametrize("hard", [False, True])
def test_a_small_tau_picks_the_largest_logit(tau, hard):
    logits = torch.tensor([[20.0, 60.0, 21.0]]).half()
    with patched():
        assert F.gumbel_softmax(logits, tau, hard).tolist() == [[0, 1, 0]]


def test_a_learned_tau_has_torchs_gradient():
    def program(functions):
        torch.manual_seed(0)
        x, tau = torch.randn(2, 3), torch.tensor([0.7], requires_grad=True)
        result = functions.gumbel_softmax(x, tau, hard=True)
        return result, torch.autograd.grad(result, tau, like(x))

    assert_close(program(safe), program(F))


def saved_bytes(function, *arguments):
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
        kept.append(tensor)
        return tensor

    kept = []
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*arguments)
    return sum(sizes.values())


class Attend(torch.nn.Module):
    def forward(self, x, mask):
        for _ in range(3):
            x = F.scaled_dot_product_attention(x, x * 2, x * 3, mask, is_causal=mask is None)
        return x


LENGTH = 512
KEPT = (torch.arange(LENGTH) >= 5).reshape(1, 1, 1, -1)
MASKS = {
    "causal": None,
    "padding": KEPT,
    "expanded": KEPT.float().log().expand(1, 4, LENGTH, LENGTH),
    "finfo.min": ~KEPT.expand(1, 1, LENGTH, LENGTH).tril() * torch.finfo(torch.float32).min,
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_attention_saves_no_scores(mask, is_compiled):
    x, module, sizes = torch.randn(1, 4, LENGTH, 8, requires_grad=True), Attend(), []
    for _ in range(2):
        torch.compiler.reset()
        function = torch.compile(module, backend="aot_eager") if is_compiled else module
        function(x, mask)
        sizes.append(saved_bytes(function, x, mask))
        patch(module)
    assert sizes[1] <= sizes[0] + 4 * x.nbytes


@pytest.mark.parametrize("mask", list(MASKS.values())[1:], ids=list(MASKS)[1:])
def test_attention_on_a_device_is_torchs_and_waits_for_nothing(mask, taken):
    x = torch.empty(1, 4, LENGTH, 8, device="meta", requires_grad=True)
    with patched():
        Attend()(x, mask.to("meta")).sum().backward()
    assert [(route.name, route.reason) for route in taken] == [("native", "")] * 3


def test_eager_attention_saves_what_it_saves_in_torch():
    def attend(x):
        return (x @ x.mT).softmax(-1) @ x

    x = torch.randn(64, 4, requires_grad=True)
    expected = saved_bytes(attend, x)
    with patched():
        assert saved_bytes(attend, x) == expected


def test_a_compiled_loss_raises_for_a_bad_label_as_torchs_does():
    torch.compiler.reset()
    loss = torch.compile(safe.cross_entropy, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="label is out of range"):
        loss(torch.zeros(2, 3), torch.tensor([0, 3]))
