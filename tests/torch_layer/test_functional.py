"""`functional` beyond torch's samples: the edges, every option, and what is left to torch."""

import inspect
import itertools
import math
import random

import numpy as np
import pytest

import nanproof as nf

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import nanproof.torch as nft  # noqa: E402
from nanproof.torch import functional as safe  # noqa: E402

pytestmark = pytest.mark.usefixtures("formulas")

INF, NAN, LN2 = math.inf, math.nan, math.log(2)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
REDUCTIONS = ["none", "sum", "mean"]


def floats(values):
    return torch.tensor(values, dtype=torch.float64)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def torchs(name):
    owner = next(owner for owner in (F, torch, torch.special, torch.linalg) if hasattr(owner, name))
    return getattr(owner, name)


def with_gradients(function, moving, *args, **kwargs):
    moving = [x.clone().requires_grad_() for x in moving]
    torch.manual_seed(1)
    result = function(*moving, *args, **kwargs)
    incoming = torch.linspace(1, 2, result.numel()).reshape(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, moving, incoming, materialize_grads=True)


def assert_as_torch(name, moving, *args, **kwargs):
    expected = with_gradients(torchs(name), moving, *args, **kwargs)
    with nf.record_routes() as routes:
        actual = with_gradients(getattr(safe, name), moving, *args, **kwargs)
    assert routes
    assert all(x.isfinite().all() for x in actual)
    if all(x.isfinite().all() for x in expected):
        assert_close(actual, expected, rtol=1e-11, atol=1e-12)


def test_it_has_every_name_and_signature_of_torchs():
    for name in dir(F):
        ours, theirs = getattr(safe, name, None), getattr(F, name)
        if name not in safe.__all__:
            assert name.startswith("__") or ours is theirs
        elif inspect.isfunction(theirs):
            shown = [inspect.signature(f).parameters.values() for f in (ours, theirs)]
            assert [(p.name, p.kind, p.default) for p in shown[0]] == [
                (p.name, p.kind, p.default) for p in shown[1]
            ]
    assert set(dir(F)) <= set(dir(safe))


def some_zeros(tensor):
    return tensor * (torch.rand(tensor.shape) > 0.3)


@pytest.mark.parametrize("seed", range(4))
def test_class_losses_agree_for_any_mix_of_options(seed):
    pick = random.Random(seed).choice
    for _ in range(30):
        shape = pick([(3,), (4, 3), (4, 1), (3, 3, 3), (2, 3, 1, 2), (0, 3), (2, 3, 0)])
        x, classes, rows = normal(*shape), shape[len(shape) > 1], shape[:1] + shape[2:]
        weight = pick([None, some_zeros(normal(classes)), some_zeros(normal(classes).abs() / 4)])
        options = {"weight": weight, "reduction": pick(REDUCTIONS)}
        smoothing, ignored = pick([0, 0.2, 1]), pick([-100, 0])
        labels = torch.randint(classes, rows if len(shape) > 1 else ())
        labels = labels.masked_fill(torch.rand(labels.shape) < 0.3, ignored)
        assert_as_torch("nll_loss", [x], labels, ignore_index=ignored, **options)
        options["label_smoothing"] = smoothing
        assert_as_torch("cross_entropy", [x], labels, ignore_index=ignored, **options)
        target = some_zeros(pick([normal(*shape), normal(*shape).sigmoid()]))
        assert_as_torch("cross_entropy", [x, target], **options)
        assert_as_torch("cross_entropy", [x], target, **options)


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("seed", range(2))
def test_entrywise_losses_agree_for_any_mix_of_options(seed):
    pick = random.Random(seed).choice
    for _ in range(30):
        shape, reduction = pick([(), (3,), (4, 3), (0, 3)]), pick(REDUCTIONS)
        x, probs = normal(*shape), normal(*shape).sigmoid()
        target = some_zeros(pick([normal(*shape), probs, probs.round()]))
        factors = [None, None, some_zeros(normal(*shape)), some_zeros(normal(*shape[1:]))]
        factors.append(normal(*shape[1:]).exp())
        options = {"weight": pick(factors), "pos_weight": pick(factors), "reduction": reduction}
        assert_as_torch("binary_cross_entropy_with_logits", [x, target], **options)
        assert_as_torch("binary_cross_entropy_with_logits", [x], target, **options)
        reduction = pick([*REDUCTIONS, "batchmean"])
        assert_as_torch("kl_div", [x, probs], reduction=reduction, log_target=pick([False, True]))
        assert_as_torch("kl_div", [x], some_zeros(probs), reduction=reduction)


@pytest.mark.parametrize("seed", range(2))
def test_attention_agrees_for_any_mix_of_options(seed):
    pick = random.Random(seed).choice
    for _ in range(30):
        batch, heads, keys = pick([(), (2,), (2, 1)]), pick([1, 2, 4]), pick([2, 3, 5])
        operands = [
            normal(*batch, 4, 3, 2),
            normal(*batch, heads, keys, 2),
            normal(*batch, heads, keys, pick([2, 3])),
        ]
        visible = torch.rand(pick([(3, keys), (4, 1, keys)])) < 0.5
        bias = normal(*visible.shape).masked_fill(~visible, -INF)
        mask = pick([None, None, visible, bias, visible.double().log()])
        assert_as_torch(
            "scaled_dot_product_attention",
            [*operands, bias] if mask is bias else operands,
            *([] if mask is bias else [mask]),
            dropout_p=pick([0, 0.3]),
            is_causal=mask is None and pick([False, True]),
            scale=pick([None, -0.7]),
            enable_gqa=heads == 2 or pick([False, True]),
        )


@pytest.mark.parametrize("length", [0, 0.05, 1])
def test_an_epsilon_acts_as_in_torch(length):
    x, y = normal(3, 4) * length, normal(3, 4)
    for eps in (0.5, 1e-8):
        assert_as_torch("normalize", [x], eps=eps)
        assert_as_torch("cosine_similarity", [x, y], eps=eps)


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_the_norm_layers_agree_with_no_epsilon(shape):
    x, weight = normal(2, 3, 4), normal(*shape)
    assert_as_torch("layer_norm", [x], shape, weight, normal(*shape), eps=0)
    assert_as_torch("rms_norm", [x], shape, weight, eps=0)


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss", "kl_div"])
@pytest.mark.parametrize(("size_average", "reduce"), [(False, None), (True, None), (None, False)])
def test_the_deprecated_reductions(name, size_average, reduce):
    target = normal(4, 3).exp() if name == "kl_div" else torch.tensor([0, 1, 2, 0])
    with pytest.warns(UserWarning, match="size_average and reduce"):
        assert_as_torch(name, [normal(4, 3)], target, size_average=size_average, reduce=reduce)


@pytest.mark.parametrize("rank", range(5))
def test_softmax_with_no_dimension_warns_at_the_callers_line(rank):
    x = normal(*[2] * rank)
    with pytest.warns(UserWarning, match="Implicit dimension") as caught:
        assert_close(safe.softmax(x), F.softmax(x))
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_softmax_is_contiguous_and_takes_any_integer():
    x = floats([[-INF, 0.0], [-INF, 0.0]]).t()
    assert safe.softmax(x, np.int64(1)).view(-1).tolist() == [0, 0, 0.5, 0.5]


BINARY, ATTENTION = "binary_cross_entropy_with_logits", "scaled_dot_product_attention"
EDGES = {
    "no label": (
        lambda x: safe.cross_entropy(x, torch.tensor([-100])),
        [[NAN, INF]], 0, [[0, 0]],
    ),
    "no label, with weights and smoothing": (
        lambda x: safe.cross_entropy(x, torch.tensor([-100]), floats([1, 2]), label_smoothing=0.1),
        [[NAN, INF]], 0, [[0, 0]],
    ),
    "a class of weight 0": (
        lambda x: safe.cross_entropy(x, torch.tensor([0, 1]), floats([0, 2])),
        [[NAN, 0], [0, 0]], LN2, [[0, 0], [0.5, -0.5]],
    ),
    "smoothing with a dead class": (
        lambda x: safe.cross_entropy(x, torch.tensor([0]), floats([2, 2, 2]), label_smoothing=0.5),
        [[0, 0, -INF]], LN2, [[-0.25, 0.25, 0]],
    ),
    "a dead class with no target": (
        lambda x: safe.cross_entropy(x, floats([[2, 0, 0], [0, 0, 0]])),
        [[0, 0, -INF], [NAN, 0, 0]], LN2, [[-0.5, 0.5, 0], [0, 0, 0]],
    ),
    "a dead class with a target": (
        lambda x: safe.cross_entropy(x, floats([[2, 0, 1], [2, 0, 0]])),
        [[0, 0, -INF], [0, 0, -INF]], INF, [[0, 0, 0], [-0.5, 0.5, 0]],
    ),
    "no label for log-probabilities": (
        lambda x: safe.nll_loss(x, torch.tensor([-100]), floats([1, 2])),
        [[NAN, -INF]], 0, [[0, 0]],
    ),
    "certain and right": (
        lambda x: getattr(safe, BINARY)(x, floats([1, 0, 1])),
        [INF, -INF, 0], LN2 / 3, [0, 0, -1 / 6],
    ),
    "an entry of weight 0": (
        lambda x: getattr(safe, BINARY)(x, floats([1, NAN, 1]), floats([1, 0, 3])),
        [INF, NAN, 0], LN2, [0, 0, -0.5],
    ),
    "KL with a class absent from both": (
        lambda x: safe.kl_div(x, floats([1, 0]), reduction="sum"),
        [-LN2, -INF], LN2, [-1, 0],
    ),
    "KL in its target": (
        lambda p: safe.kl_div(floats([-LN2, -LN2]), p, reduction="sum"),
        [1, 0], LN2, [1 + LN2, 0],
    ),
    "KL in its logarithmic target": (
        lambda t: safe.kl_div(floats([-LN2, -INF]), t, reduction="sum", log_target=True),
        [0, -INF], LN2, [1 + LN2, 0],
    ),
    "softplus": (lambda x: safe.softplus(x, 2).sum(), [INF, -INF, 0], INF, [0, 0, 0.5]),
    "logaddexp": (lambda x: safe.logaddexp(x[0], x[1]), [-INF, -INF], -INF, [0, 0]),
    "xlogy": (lambda x: safe.xlogy(x[0], x[1]), [0, 0], 0, [0, 0]),
    "entr": (lambda x: safe.entr(x).sum(), [0, 1], 0, [0, -1]),
    "sqrt": (lambda x: safe.sqrt(x).sum(), [0, 4], 2, [0, 0.25]),
    "atan2": (lambda x: safe.atan2(x[0], x[1]), [1, INF], 0, [0, 0]),
    "logcumsumexp": (lambda x: safe.logcumsumexp(x, 0).exp().sum(), [-INF, 0], 1, [0, 1]),
    "mean of nothing": (lambda x: safe.mean(x[x < 0]), [1], 0, [0]),
    "layer_norm": (lambda x: safe.layer_norm(x, [2], eps=0)[0], [3, 3], 0, [0, 0]),
    "rms_norm": (lambda x: safe.rms_norm(x, [2], eps=0)[0], [0, 0], 0, [0, 0]),
    "var of one": (safe.var, [3], 0, [0]),
    "std of one": (safe.std, [3], 0, [0]),
    "normalize with no epsilon": (lambda x: safe.normalize(x, 2, 0, 0).sum(), [0, 0], 0, [0, 0]),
    "a hard gumbel_softmax": (lambda x: safe.gumbel_softmax(x, hard=True).sum(), [-INF], 0, [0]),
    "gumbel_softmax": (lambda x: safe.gumbel_softmax(x).sum(), [-INF, -INF], 0, [0, 0]),
}  # fmt: skip


@pytest.mark.parametrize(("function", "x", "value", "gradient"), EDGES.values(), ids=EDGES)
def test_the_rules_apply_where_torch_is_not_finite(function, x, value, gradient):
    assert_close(with_gradients(function, [floats(x)]), (floats(value), floats(gradient)))


@pytest.mark.parametrize("weight", [None, [1.0, 2.0]])
def test_a_nan_that_counts_is_not_hidden(weight):
    x, weight = floats([[NAN, 0], [0, 0]]), weight and floats(weight)
    for target, smoothing in itertools.product([torch.tensor([1, 1]), x.isfinite() * 2.0], [0, 1]):
        losses = safe.cross_entropy(x, target, weight, reduction="none", label_smoothing=smoothing)
        assert losses.isnan().tolist() == [True, False]


def test_a_zero_vector_of_float16_stays_zero():
    x = torch.zeros(1, 2, dtype=torch.float16)
    assert F.normalize(x).isnan().all()
    assert_close(with_gradients(safe.normalize, [x]), (x, x))
    assert_close(with_gradients(safe.cosine_similarity, [x], x + 1), (x[:, 0], x))


@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("as_on_a_device", [False, True])
def test_hidden_keys_and_values_may_hold_anything(dropout, additive, as_on_a_device, monkeypatch):
    monkeypatch.setattr(nft._attention, "_has_safe_empty_rows", lambda _: not as_on_a_device)
    visible = torch.tensor([[True, True, False], [False, False, False]])
    mask = normal(2, 3).masked_fill(~visible, -INF) if additive else visible
    query, key, value = normal(4, 2, 3), normal(2, 3, 3), normal(2, 3, 3)
    options = {"attn_mask": mask, "dropout_p": dropout, "enable_gqa": True}
    expected = with_gradients(F.scaled_dot_product_attention, [query, key, value], **options)
    query[:, 1], key[:, 2], value[:, 2] = NAN, INF, NAN
    actual = with_gradients(safe.scaled_dot_product_attention, [query, key, value], **options)
    assert_close(actual, expected)


def calls(a, b):
    """A call of each function, on operands of two dtypes."""
    x, y, labels = torch.rand(2, 3).to(a), torch.rand(2, 3).to(b), torch.tensor([0, 1])
    for name in ("softmax", "log_softmax", "logsumexp", "softplus", "normalize", "std"):
        yield name, (x, 2 if name == "normalize" else 1)
    for name in ("logaddexp", "xlogy", "kl_div", "cosine_similarity", "cross_entropy", BINARY):
        yield name, (x, y)
    for name in ("logaddexp", "xlogy", "atan2", "kl_div", "cosine_similarity"):
        yield name, (x, y[0, 0])
    for name in ("cross_entropy", "nll_loss"):
        yield name, (x, labels, y[0])
    yield "cross_entropy", (x[0], labels[:1])
    yield "vector_norm", (x,)
    yield "cross_entropy", (x, x, y[0])
    yield BINARY, (x, x, y)
    yield "scaled_dot_product_attention", (x, y, y)
    yield "scaled_dot_product_attention", (x, x, x, y[:, :2], 0.5)


def dtype_or_error(function, args):
    try:
        return function(*args).dtype
    except RuntimeError as error:
        return str(error)


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("autocast", [False, True])
def test_dtypes_are_torchs(autocast):
    for a, b in itertools.product(FLOATS, repeat=2):
        for name, args in calls(a, b):
            with torch.autocast("cpu", enabled=autocast):
                expected = dtype_or_error(torchs(name), args)
                assert dtype_or_error(getattr(safe, name), args) == expected, (name, a, b)


def test_out_is_written_and_resized():
    x, out = floats([[-INF, -INF], [0, 0]]), floats([])
    assert safe.logsumexp(x, 1, out=out) is out
    assert out.tolist() == [-INF, LN2]
    with nft.patched():
        assert torch.softmax(x, 1, out=x.clone()).tolist() == [[0, 0], [0.5, 0.5]]


class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func.__name__


def test_what_is_not_covered_goes_to_torch(taken):
    x = torch.rand(2, 3)
    assert_close(safe.normalize(x, p=1), F.normalize(x, p=1))
    assert_close(safe.logsumexp(x * 1j, 1), torch.logsumexp(x * 1j, 1))
    assert safe.softmax(x.as_subclass(Loud), 1) == "softmax"
    ragged = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    assert_close(safe.softmax(ragged, -1).values(), F.softmax(ragged, -1).values())
    assert [route.name for route in taken] == ["native"] * 4
    assert taken[0].reason == "left to torch, since the norm is not the Euclidean"


def test_an_error_of_nanproofs_is_not_handed_to_torch(python):
    code = """
        import torch
        from nanproof.torch import functional
        try:
            functional.softmax(torch.zeros(2), 0)
        except ValueError as error:
            print(error)
    """
    assert python(code, NANPROOF_KERNELS="0").startswith("NANPROOF_KERNELS is '0'")


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("softmax", (torch.ones(2), 1)),
        ("softmax", (torch.ones(2, dtype=torch.int64), 0)),
        ("softmax", (torch.ones(2, 2), (0, 1))),
        ("logsumexp", (torch.ones(2), (0, 0))),
        ("cross_entropy", (torch.ones(2, 3), torch.tensor([0, 3]))),
        ("cross_entropy", (torch.ones(2, 3), torch.tensor([0, -1]), torch.ones(3))),
        ("cross_entropy", (torch.ones(2, 3), torch.tensor([[0], [1]]))),
        ("cross_entropy", (torch.ones(2, 3), torch.tensor([0.0, 1.0]))),
        ("nll_loss", (torch.ones(2, 3), torch.tensor([0, 1]), torch.ones(2))),
        ("nll_loss", (torch.ones(2, 3), torch.tensor([0, 3]), torch.zeros(3))),
        ("kl_div", (torch.ones(2), torch.ones(3))),
        ("logaddexp", (torch.ones(2), torch.ones(3))),
        ("xlogy", (torch.ones(2), torch.ones(3))),
        ("xlogy", (torch.ones(2), None)),
        ("atan2", (torch.ones(2), torch.ones(3))),
        ("sqrt", ([1.0],)),
        ("logsumexp", (torch.ones(2), 0, 1)),
        ("logcumsumexp", (torch.ones(2), 1)),
        ("gumbel_softmax", (torch.ones(2), 1, False, 1e-10, 1)),
        ("mean", (torch.ones(2), 1)),
        ("std", (torch.ones(2, 2), (1, -1))),
        ("normalize", (torch.ones(2),)),
        ("cosine_similarity", (torch.ones(2, 2), torch.ones(2, 3))),
        ("cosine_similarity", (torch.ones(2), torch.ones(2))),
        ("vector_norm", (torch.ones(2), 2, 1)),
        ("layer_norm", (torch.ones(2), [3], None, None, 0)),
        (BINARY, (torch.ones(2), torch.ones(2), torch.ones(3))),
        (ATTENTION, (torch.ones(8, 5, 4), torch.ones(2, 5, 4), torch.ones(2, 5, 4))),
        (ATTENTION, (torch.ones(8, 5, 4), *torch.ones(2, 2, 5, 4), torch.ones(8, 1, 5) < 0)),
        (ATTENTION, (*torch.ones(3, 2, 5, 4), torch.ones(3, 1, 5) < 0)),
        (ATTENTION, (*torch.ones(3, 2, 5, 4), torch.ones(4, 4) < 0)),
        (ATTENTION, (*torch.ones(3, 2, 5, 4), torch.zeros(5, 5, dtype=torch.int64))),
        ("kl_div", (torch.ones(2), torch.ones(2), None, None, "average")),
        (BINARY, (torch.ones(2, 1), torch.ones(2))),
        (BINARY, (torch.ones(2), torch.ones(2), [1, 1])),
        ("scaled_dot_product_attention", (torch.ones(2, 3), torch.ones(2, 2), torch.ones(2, 2))),
    ],
)
def test_a_bad_call_gets_torchs_error(name, args):
    errors = []
    for function in (torchs(name), getattr(safe, name)):
        with pytest.raises((TypeError, ValueError, IndexError, RuntimeError)) as caught:
            function(*args)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_transforms_give_torchs_derivatives():
    x, target, weight = normal(2, 3), normal(2, 3).sigmoid(), normal(3)

    def loss(functions, x, mask):
        attended = functions.scaled_dot_product_attention(x, x, x, mask)
        return functions.cross_entropy(attended, target, weight, label_smoothing=0.1)

    for transform in (torch.func.jacfwd, torch.func.hessian):
        ours, theirs = (transform(loss, (1, 2))(f, x, normal(2, 2) * 0) for f in (safe, F))
        assert_close(ours, theirs)


def test_the_modules_are_torchs_with_the_rules():
    x, weight, labels = normal(4, 3), normal(3).exp(), torch.tensor([0, 1, 2, 2])
    for name, target, options in [
        ("CrossEntropyLoss", labels, {"ignore_index": 1, "label_smoothing": 0.1}),
        ("BCEWithLogitsLoss", normal(4, 3).sigmoid(), {"pos_weight": weight + 1}),
    ]:
        ours, theirs = (getattr(o, name)(weight, reduction="sum", **options) for o in (nft, nn))
        assert isinstance(ours, type(theirs))
        assert_close(ours.state_dict(), theirs.state_dict())
        assert_close(ours(x, target), theirs(x, target))
    assert nft.CrossEntropyLoss()(x, torch.full((4,), -100)) == 0
    assert nft.BCEWithLogitsLoss()(floats([INF]), floats([1])) == 0
