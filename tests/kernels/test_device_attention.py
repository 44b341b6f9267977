"""Attention as it runs on a device and in compiled code, where it may read no value."""

import math

import pytest

import nanproof as nf
from nanproof._core import routes

torch = pytest.importorskip("torch")

EPS = {torch.float32: 2.0**-23, torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10}


@pytest.fixture(params=["together", "by group"])
def as_on_a_device(request, monkeypatch):
    """Send eager CPU calls the way of a device's, which takes heads in either of two ways."""
    from nanproof._backends.torch import attention, device_attention

    def run(backend, task, arrays):
        return routes.Ran(device_attention.attend(backend, task, arrays), "native")

    monkeypatch.setattr(attention, "_on_the_cpu", run)
    if request.param == "by group":
        monkeypatch.setattr(device_attention, "_takes_groups", lambda *_: False)


def random_call(seed, dtype):
    """Any mix of shapes and options, with NaN in whatever takes no part."""
    generator = torch.Generator().manual_seed(seed)

    def pick(*choices):
        return choices[int(torch.randint(len(choices), (), generator=generator))]

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    (queries, keys), batch = (
        pick((6, 6), (6, 6), (1, 5), (4, 9), (9, 4), (2, 20)),
        pick((), (2,), (2, 3)),
    )
    heads, shared = pick((1, 1), (4, 4), (4, 2), (4, 1))
    features = pick(3, 8)
    q, k = normal(*batch, heads, queries, features), normal(*batch, shared, keys, features)
    v = normal(*batch, shared, keys, pick(features, 5))
    shapes = [(keys,), (*batch, 1, 1, keys), (queries, keys), (heads, 1, keys), (queries, 1)]
    options = {"causal": pick(False, "upper_left", "lower_right"), "scale": pick(None, 0.3, -2.0)}
    if pick(True, True, False):
        options["where"] = normal(*pick(*shapes)) > 0
    if pick(True, False, False):
        bias = normal(*pick(*shapes)).to(pick(dtype, torch.float32, torch.bfloat16))
        options["bias"] = bias.masked_fill(bias < -0.5, -math.inf)
    weights = nf.attention(q * 0, k, v, return_weights=True, **options)[1] > 0
    seen = weights.any(-2).unflatten(-2, (shared, -1)).any(-2)[..., None]
    padded = q.where(weights.any(-1, True), math.nan), *(x.where(seen, math.nan) for x in (k, v))
    return [*padded, options.pop("bias", None)], options


def results(arrays, options, attend=nf.attention):
    q, k, v, bias = leaves = [x if x is None else x.detach().requires_grad_() for x in arrays]
    output = attend(q, k, v, bias=bias, **options)
    weights = (
        torch.arange(output.numel()).reshape(output.shape).remainder(5).sub(2).to(output.dtype)
    )
    return output, *torch.autograd.grad(output, [x for x in leaves if x is not None], weights)


def assert_as_the_formula(arrays, options, attend=nf.attention):
    with nf.record_routes() as taken:
        found = results(arrays, options, attend)
    assert taken[0][::2] == ("attention", "native", 0)
    with routes.suspended():
        exact = results([x if x is None else x.double() for x in arrays], options)
    assert found[0].dtype == arrays[0].dtype
    for limit, got, wanted in zip([8, 64, 64, 64, 64], found, exact, strict=False):
        size = max(1.0, float(wanted.detach().abs().max()))
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=limit * EPS[got.dtype] * size)


@pytest.mark.parametrize("dtype", EPS, ids=str)
def test_it_gives_what_the_formula_does(as_on_a_device, dtype):
    for seed in range(150):
        assert_as_the_formula(*random_call(seed, dtype))


@pytest.mark.parametrize("seed", range(4))
def test_compiled_it_gives_what_the_formula_does(seed):
    torch.compiler.reset()
    compiled = torch.compile(nf.attention, backend="aot_eager", fullgraph=True, dynamic=seed > 1)
    assert_as_the_formula(*random_call(seed, torch.float32), compiled)


@pytest.mark.parametrize("size", [1e2, 1e3, 1e4, 1e6, 1e9, 1e30])
def test_at_large_tied_scores_a_gradient_is_right_or_nan(as_on_a_device, size):
    q, k, v = torch.ones(2, 1), torch.full((4, 1), size), torch.eye(4).requires_grad_()
    output = nf.attention(q, k, v)
    assert output.tolist() == [[0.25] * 4] * 2
    output.sum().backward()
    assert v.grad.isnan().all() if size > 2**12 else (v.grad - 0.5).abs().max() < 1e-4


def test_an_overflow_is_nan_in_its_own_query_alone(as_on_a_device):
    q = torch.tensor([[-math.inf], [1e30], [0.0]])
    output = nf.attention(q, torch.tensor([[1e30], [1.0]]), torch.tensor([[1.0], [3.0]]))
    assert output[:2].isnan().all()
    assert output[2] == 2


def test_a_row_of_the_least_float_as_bias_keeps_its_scores(as_on_a_device):
    q, k, v = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))
    bias = torch.full((5, 5), torch.finfo(torch.float32).min)
    exact = (q.double() @ k.double().T / 2).softmax(-1) @ v.double()
    torch.testing.assert_close(nf.attention(q, k, v, bias=bias), exact.float())


@pytest.mark.parametrize("place", ["meta", "compiled"])
@pytest.mark.parametrize("causal", [False, True, "lower_right"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_it_saves_no_scores_and_expands_no_heads(place, causal, is_padded):
    device, length = "meta" if place == "meta" else "cpu", 512
    queries = length // 2 if causal == "lower_right" else length
    q, k, v = (
        torch.zeros(2, heads, n, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
        for heads, n in ((8, queries), (2, length), (2, length))
    )
    mask = torch.ones(2, 1, 1, length, dtype=torch.bool, device=device) if is_padded else None
    torch.compiler.reset()
    attend = nf.attention if place == "meta" else torch.compile(nf.attention, backend="aot_eager")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        attend(q, k, v, where=mask, causal=causal).sum().backward()
    largest = max(x.untyped_storage().nbytes() for x in saved)
    assert largest <= 2 * 8 * length * 16 * 2  # the queries, with their features padded
    assert not [x for x in saved if x.dtype == torch.float32 and x.ndim == 4 and x.shape[-1] > 1]
    assert k.grad.shape == k.shape
