"""No size or number that changes during training makes torch.compile start again."""

import pytest

import nanproof as nf

torch = pytest.importorskip("torch")
testing = pytest.importorskip("torch._dynamo.testing")

X = torch.rand(6, 4, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([0, 1, 1, 0, 2, 1])
SHARES, COUNTS = (0.1, 0.25, 0.3, 0.45, 0.7), (3, 4, 5, 6, 7)
LAYER = (X[:3], IDS)

# The function, its arguments after the first, its fixed options, and those that change.
CALLS = [
    ("softmax", (), {}, "temperature"),
    ("nan_to_num", (), {}, "nan posinf neginf"),
    ("replace_nan", (), {}, "value"),
    ("entropy", (), {}, "base"),
    ("js_divergence_from_logits", (X.flip(0),), {}, "beta temperature"),
    ("standardize", (), {}, "eps correction"),
    ("mean", (), {}, "weights"),
    ("cross_entropy", (IDS,), {}, "label_smoothing temperature focal_gamma sample_weight"),
    ("sigmoid_cross_entropy", (X,), {}, "pos_weight focal_gamma sample_weight"),
    ("linear_cross_entropy", LAYER, {}, "label_smoothing softcap temperature chunk_size"),
    ("linear_log_prob", LAYER, {}, "softcap temperature"),
    ("attention", (X, X), {"seed": 1}, "dropout scale"),
    ("attention", (X, X), {"dropout": 0.5}, "seed"),
    ("filter_logits", (), {}, "top_k top_p min_p temperature"),
    ("sample", (), {"return_log_probs": True}, "seed step num_samples top_k top_p temperature"),
    ("sample_probs", (), {"seed": 1}, "num_samples on_invalid"),
    *[
        (f"segment_{n}", (IDS,), {}, "num_segments")
        for n in ("softmax", "log_softmax", "logsumexp")
    ],
]
_INTEGERS = ("seed", "step", "top_k", "num_samples", "num_segments", "chunk_size", "on_invalid")


def compiled(function, **options):
    torch.compiler.reset()
    counter = testing.CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def outcome(function, *arguments):
    x = X.clone().requires_grad_()
    result = function(x, *arguments)
    last = result[-1] if isinstance(result, tuple) else result
    return result, last.requires_grad and torch.autograd.grad(last, x, torch.ones_like(last))


@pytest.mark.parametrize(("name", "others", "fixed", "changing"), CALLS, ids=[c[0] for c in CALLS])
def test_a_number_is_fixed_at_first_and_then_left_open(name, others, fixed, changing):
    def call(x, numbers):
        return getattr(nf, name)(x, *others, **fixed, **numbers)

    function, counter = compiled(call)
    for share, count in zip(SHARES, COUNTS, strict=True):
        numbers = {key: count if key in _INTEGERS else share for key in changing.split()}
        torch.testing.assert_close(outcome(function, numbers), outcome(call, numbers))
    assert counter.frame_count <= 2


def test_sizes_are_left_open_from_the_start_if_asked():
    def step(x, ids, nodes, temperature):
        totals = nf.segment_logsumexp(x, ids, len(nodes))
        return nf.softmax(totals, temperature=temperature)

    (function, counter), counts = compiled(step, dynamic=True), set()
    for edges, nodes, temperature in [(9, 4, 0.5), (20, 7, 0.7), (300, 33, 3.0)]:
        arguments = torch.rand(edges, 3), torch.arange(edges) % nodes, torch.zeros(nodes)
        torch.testing.assert_close(function(*arguments, temperature), step(*arguments, temperature))
        counts.add(counter.frame_count)
    assert len(counts) == 1
