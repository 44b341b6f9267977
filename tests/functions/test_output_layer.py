"""The fused output layer against torch's unfused calls in float64."""

import itertools
import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import FRAMEWORKS, normal

torch = pytest.importorskip("torch")

ROWS, FEATURES, CLASSES, DEAD = (3, 5), 4, 11, [2, 10]
LIVE = np.setdiff1d(range(CLASSES), DEAD)
LABELS = np.random.default_rng(0).choice(LIVE, ROWS)
LABELS[0, 1] = LABELS[2, 2:] = -100
KEPT = LABELS != -100
SAMPLE_WEIGHT, COTANGENT = abs(normal(*ROWS, seed=5)), normal(*ROWS, seed=6)


def operands():
    """Whatever is excluded holds rubbish."""
    hidden, weight = normal(*ROWS, FEATURES), normal(CLASSES, FEATURES, seed=1)
    bias = normal(CLASSES, seed=2)
    hidden[~KEPT], weight[DEAD], bias[DEAD] = [np.nan, np.inf, 1, -np.inf], np.nan, -np.inf
    return hidden, weight, bias


def logits_that_count(hidden, weight, bias, softcap=None):
    logits = hidden[KEPT] @ weight[LIVE].T + bias[LIVE]
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def unfused_losses(*arrays, softcap=None, **options):
    labels = torch.tensor(np.searchsorted(LIVE, LABELS[KEPT]))
    return torch.nn.functional.cross_entropy(logits_that_count(*arrays, softcap), labels, **options)


def unfused_objective(hidden, weight, bias, temperature):
    logits = logits_that_count(hidden, weight, bias, 3.0) / temperature[KEPT]
    rows = torch.distributions.Categorical(logits=logits)
    log_probs = rows.log_prob(torch.tensor(np.searchsorted(LIVE, LABELS[KEPT])))
    return (log_probs * torch.tensor(COTANGENT[KEPT]) + rows.entropy() ** 2).sum()


def loss(hidden, weight, bias, sample_weight=None, **options):
    options = {"bias": bias, "sample_weight": sample_weight, "chunk_size": 4} | options
    return nf.linear_cross_entropy(hidden, weight, LABELS, **options)


def objective(hidden, weight, bias, temperature):
    options = {"bias": bias, "softcap": 3.0, "temperature": temperature, "chunk_size": 4}
    log_probs, entropy = nf.linear_log_prob(hidden, weight, LABELS, return_entropy=True, **options)
    return nf.array_namespace(hidden).sum(nf.multiply_no_nan(log_probs, COTANGENT) + entropy**2)


SMOOTHED = {"softcap": 2.0, "label_smoothing": 0.2, "reduction": "sum"}
# Ours, the reference, and their operands beyond the usual three.
CALLS = {
    "mean": (loss, unfused_losses, ()),
    "smoothed": (partial(loss, **SMOOTHED), partial(unfused_losses, **SMOOTHED), ()),
    "weighted": (
        loss,
        lambda *a: (
            unfused_losses(*a[:3], reduction="none") @ a[3][KEPT] / a[3][KEPT].sum().detach()
        ),
        (SAMPLE_WEIGHT,),
    ),
    "log_prob": (objective, unfused_objective, (0.5 + SAMPLE_WEIGHT[..., None],)),
}


def results(fw, function, arrays):
    gradients = () if fw.name == "numpy" else fw.gradients(lambda *a: 3 * function(*a), *arrays)
    return [function(*arrays), *gradients]


def assert_matches(fw, found, reference, arrays, rtol=2e-5, measure=results):
    wide = [torch.tensor(fw.numpy(x), dtype=torch.float64) for x in arrays]
    for mine, exact in zip(found, measure(FRAMEWORKS["torch"](), reference, wide), strict=False):
        mine, exact = fw.numpy(mine), exact.detach().numpy()
        assert_allclose(mine, exact, rtol, rtol * abs(exact).max())
        assert_array_equal(mine[exact == 0], 0)


def assert_chunked(taken):
    assert {route.name for route in taken if route.operation.startswith("linear")} == {"chunked"}


@pytest.mark.parametrize(
    ("fw", "name"),
    [
        *itertools.product(["numpy", "torch"], CALLS),
        ("jax", "weighted"),
        ("tensorflow", "weighted"),
    ],
    indirect=["fw"],
)
def test_it_matches_the_unfused_call(fw, taken, name):
    ours, reference, more = CALLS[name]
    arrays = [fw.array(x) for x in (*operands(), *more)]
    assert_matches(fw, results(fw, ours, arrays), reference, arrays)
    assert_chunked(taken)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("torch", "mean"),
        ("jax", "log_prob"),
        ("tensorflow", "log_prob"),
        ("tensorflow, unknown sizes", "mean"),
    ],
)
def test_compiled_code_runs_in_chunks(taken, mode, name):
    fw, (ours, reference, more) = FRAMEWORKS[mode.partition(",")[0]](), CALLS[name]
    arrays = [fw.array(x) for x in (*operands(), *more)]
    if mode == "torch":
        found = results(fw, torch.compile(ours, fullgraph=True, backend="aot_eager"), arrays)
    elif "unknown" in mode:
        specs = [fw.module.TensorSpec([None] * x.ndim) for x in arrays]
        found = results(fw, fw.module.function(ours, specs, autograph=False), arrays)
    else:
        found = fw.compile(lambda *arrays: results(fw, ours, arrays))(*arrays)
    assert_matches(fw, found, reference, arrays)
    assert_chunked(taken)


def test_halves_are_summed_in_float32(fw):
    half = "float16" if fw.name == "numpy" else "bfloat16"
    arrays = [fw.array(x, half) for x in operands()]
    value, *gradients = results(fw, loss, arrays)
    assert [fw.dtype(x) for x in (value, *gradients)] == ["float32", *[half] * len(gradients)]
    assert_matches(fw, [value], unfused_losses, arrays, 1e-6)
    assert_matches(fw, [value, *gradients], unfused_losses, arrays, 2**-7)


@pytest.mark.parametrize("ad", ["torch", "jax"], indirect=True)
def test_a_gradient_in_halves_does_not_stall_over_many_chunks(ad):
    hidden, weight = (ad.array(x, "bfloat16") for x in (np.ones((300, 1)), np.zeros((2, 1))))
    labels, options = np.zeros(300, int), {"reduction": "sum", "chunk_size": 1}
    (found,) = ad.gradients(lambda w: nf.linear_cross_entropy(hidden, w, labels, **options), weight)
    assert ad.numpy(found).tolist() == [[-150], [150]]


def test_second_derivatives(ad):
    def curvature(fw, function, arrays):
        def size_of_gradient(*arrays):
            if fw.name == "torch":
                slopes = torch.autograd.grad(function(*arrays), arrays, create_graph=True)
            else:
                slopes = fw.gradients(function, *arrays)
            return sum(nf.array_namespace(x).sum(x * x) for x in slopes)

        return fw.gradients(size_of_gradient, *arrays)

    arrays = [ad.array(x) for x in operands()]
    found = curvature(ad, loss, arrays)
    assert_matches(ad, found, unfused_losses, arrays, measure=curvature)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("fw", ["torch"], indirect=True)
def test_random_calls_agree_with_cross_entropy(fw, seed):
    rng = np.random.default_rng(seed)
    rows, classes = tuple(rng.integers(1, 6, seed % 3)), int(rng.choice([1, 2, 40, 1500]))
    labels = np.where(rng.random(rows) < 0.3, -100, rng.integers(classes, size=rows))
    bias = rng.choice([0.0, 1.0, -np.inf, np.inf], classes, p=[0.4, 0.4, 0.199, 0.001])
    arrays = [
        fw.array(x) for x in (rng.normal(size=(*rows, 3)), rng.normal(size=(classes, 3)), bias)
    ]
    options = {
        "sample_weight": rng.choice([0.0, 0.5, 3.0], rows),
        "reduction": str(rng.choice(["mean", "sum", "none"])),
    }

    def fused(hidden, weight, bias):
        size = int(rng.integers(1, 9))
        return nf.linear_cross_entropy(
            hidden, weight, labels, bias=bias, chunk_size=size, **options
        )

    def unfused(hidden, weight, bias):
        products = nf.array_namespace(hidden).sum(hidden[..., None, :] * weight, axis=-1)
        return nf.cross_entropy(products + bias, labels, **options)

    for mine, other in zip(*(results(fw, f, arrays) for f in (fused, unfused)), strict=True):
        assert_allclose(fw.numpy(mine), fw.numpy(other), 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("fw", "route"), [("torch", "kernel"), ("torch", "formula"), ("jax", "kernel")], indirect=True
)
@pytest.mark.usefixtures("route")
def test_an_excluded_target_is_a_constant_and_a_nan_stays_in_its_row(fw):
    weight, bias = fw.array([[1.0], [2.0], [-1.0], [0.0]]), fw.array([0, 0, 0, -np.inf])

    def losses(hidden, weight, labels=(3, 3)):
        return nf.linear_cross_entropy(hidden, weight, labels, bias=bias, reduction="none")

    value, *gradients = results(fw, losses, [fw.array([[-2.0], [1.0]]), weight])
    assert_allclose(fw.numpy(value), [np.inf, np.inf])
    assert not any(fw.numpy(gradient).any() for gradient in gradients)
    spoilt = losses(fw.array([[np.nan], [np.inf], [0.0]]), weight, [0, 0, 0])
    assert_allclose(fw.numpy(spoilt), [np.nan, np.nan, np.log(3)], 1e-6)


def test_nothing_to_learn_from_gives_zeros(fw):
    for labels in (np.zeros(0, int), np.full(3, -100)):
        arrays = [fw.array(np.full((len(labels), 2), np.nan)), fw.array(normal(5, 2))]
        found = results(fw, partial(nf.linear_cross_entropy, target=labels), arrays)
        assert not any(fw.numpy(x).any() for x in found)


def test_a_bad_label_raises_or_spoils_its_row(fw):
    call = partial(nf.linear_log_prob, fw.array(np.zeros((3, 2))), fw.array(np.ones((4, 2))))
    with pytest.raises(ValueError, match=r"`index` has the value 4 at index 1: .*\[0, 4\)"):
        call(fw.array([0, 4, -100]))
    with nf.checks("off"):
        assert_allclose(fw.numpy(call([[0], [4], [-100]])), [-np.log(4), np.nan, 0], 1e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.ones((2, 4))}, ValueError, r"`weight` \(2, 4\).*Transpose"),
        ({"target": np.ones((3, 4))}, ValueError, r"`target` has shape \(3, 4\).*\(3,\)"),
        ({"target": [0, 0.5, 1]}, ValueError, "`target` has the value 0.5 at index 1"),
        ({"bias": np.ones(3)}, ValueError, r"`bias` has shape \(3,\).*\(4,\)"),
        ({"bias": np.ones(4, bool)}, TypeError, "`bias` has dtype bool"),
        ({"softcap": 0}, ValueError, "`softcap` must be positive"),
        ({"softcap": np.nan}, ValueError, "`softcap` must be positive"),
        ({"softcap": "30"}, TypeError, "`softcap` must be a number"),
        ({"chunk_size": 0}, ValueError, "`chunk_size` must be at least 1"),
        ({"sample_weight": [1, -1, 1]}, ValueError, "`sample_weight` has the value -1"),
        ({"label_smoothing": 2}, ValueError, "`label_smoothing`"),
    ],
)
def test_an_error_names_the_argument(change, error, message):
    arguments = {"hidden": np.ones((3, 2)), "weight": np.ones((4, 2)), "target": [0, 1, 2]}
    with pytest.raises(error, match=message):
        nf.linear_cross_entropy(**arguments | change)


def test_numpy_holds_one_chunk_of_logits():
    hidden, weight, labels = normal(2000, 2), normal(4000, 2), np.zeros(2000, int)
    nf.linear_cross_entropy(hidden[:2], weight, labels[:2])
    tracemalloc.start()
    nf.linear_cross_entropy(hidden, weight, labels, chunk_size=50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 4000 * 4 / 10


def test_jax_holds_a_few_chunks_of_logits():
    jax = pytest.importorskip("jax")
    step = jax.value_and_grad(partial(nf.linear_cross_entropy, chunk_size=32), (0, 1))
    compiled = jax.jit(step).lower(normal(4096, 2), normal(4000, 2), np.zeros(4096, int)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 4000 * 4 / 10


def torch_leaves():
    return [torch.tensor(x, requires_grad=True) for x in operands()]


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("sum", 3), ("none", 4)])
def test_jax_makes_three_products_for_one_total(reduction, products):
    jax = pytest.importorskip("jax")

    def loss(hidden, weight):
        options = {"sample_weight": np.arange(6.0), "reduction": reduction, "chunk_size": 2}
        return nf.linear_cross_entropy(hidden, weight, np.arange(6), **options).sum()

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    assert step.lower(np.ones((6, 4)), np.ones((9, 4))).as_text().count("dot_general") == products


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("sum", 3), ("none", 4)])
def test_tensorflow_makes_three_products_for_one_total(reduction, products):
    tf = pytest.importorskip("tensorflow")

    @tf.function
    def step(hidden, weight):
        with tf.GradientTape() as tape:
            tape.watch([hidden, weight])
            loss = nf.linear_cross_entropy(hidden, weight, tf.range(6), reduction=reduction)
        return loss, tape.gradient(loss, [hidden, weight])

    graph = step.get_concrete_function(tf.ones((6, 4)), tf.ones((9, 4))).graph.as_graph_def()
    nodes = [node for function in graph.library.function for node in function.node_def]
    assert sum(node.op == "MatMul" for node in nodes) == products


def test_torch_makes_three_products_of_the_rows_that_count():
    from torch.utils.flop_counter import FlopCounterMode

    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **k: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        loss(*torch_leaves()).backward()
    assert counter.get_total_flops() == 3 * 2 * KEPT.sum() * FEATURES * CLASSES


def test_torch_can_go_back_twice_and_be_checkpointed():
    from torch.utils.checkpoint import checkpoint

    fw, leaves = FRAMEWORKS["torch"](), torch_leaves()
    for value in (loss(*leaves), checkpoint(loss, *leaves, use_reentrant=False)):
        for _ in range(2):
            gradients = torch.autograd.grad(3 * value, leaves, retain_graph=True)
            assert_matches(fw, [value, *gradients], unfused_losses, leaves)


def test_a_row_whose_weighted_loss_overflows_passes_nothing_back():
    hidden = torch.tensor([[1e3], [1.0]], requires_grad=True)
    options = {"sample_weight": [1e36, 1e36], "reduction": "sum"}
    nf.linear_cross_entropy(hidden, [[0.0], [1.0]], [0, 0], **options).backward()
    assert_allclose(hidden.grad, [[0], [1e36 / (1 + np.exp(-1))]], 1e-6)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_rounds_the_operands_and_a_scaler_sees_overflow(half):
    fw, leaves = FRAMEWORKS["torch"](), torch_leaves()
    with torch.autocast("cpu", half):
        value = loss(*leaves)
    rounded = [leaves[0].to(half), leaves[1].to(half), leaves[2]]
    gradients = [x / 1024 for x in torch.autograd.grad(3072 * value, leaves, retain_graph=True)]
    assert_matches(fw, [value], unfused_losses, rounded, 1e-6)
    assert_matches(fw, [value, *gradients], unfused_losses, rounded, 2**-7)
    overflowed = torch.autograd.grad(2.0**24 * value, leaves[1])[0]
    assert overflowed.isinf().any() == (half == torch.float16)


@pytest.mark.parametrize(("reduction", "factor"), [("mean", 1), ("sum", 1 / 64), ("mean", 1e-3)])
def test_the_gradient_overflows_no_sooner_than_the_unfused_one(ad, reduction, factor):
    size = 1e37 if factor > 1e-3 else 3e38
    hidden, labels = ad.array(np.full((64, 1), size)), np.zeros(64, int)
    temperature = 1.0 if factor > 1e-3 else 0.125

    def loss(weight):
        options = {"reduction": reduction, "temperature": temperature}
        return factor * nf.linear_cross_entropy(hidden, weight, labels, **options)

    (found,) = ad.gradients(loss, ad.array(np.zeros((3, 1))))
    total = size * factor / temperature * (64 if reduction == "sum" else 1)
    assert_allclose(ad.numpy(found)[:, 0], np.array([-2, 1, 1]) / 3 * total, 1e-5)


def test_a_tangent_of_a_mean_in_halves_is_not_rounded_to_a_half():
    jax = pytest.importorskip("jax")
    rng, labels = np.random.default_rng(0), np.arange(6) % 4
    halves = [jax.numpy.asarray(rng.normal(size=(n, 3)), "bfloat16") for n in (6, 4, 6, 4)]
    singles = [x.astype("float32") for x in halves]

    def plain(hidden, weight):
        return -jax.nn.log_softmax(hidden @ weight.T)[np.arange(6), labels].mean()

    found = jax.jvp(lambda h, w: nf.linear_cross_entropy(h, w, labels), halves[:2], halves[2:])
    np.testing.assert_allclose(found, jax.jvp(plain, singles[:2], singles[2:]), 1e-5)
