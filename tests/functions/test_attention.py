import functools
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import FRAMEWORKS, normal
from nanproof._core import routes

MASK = (normal(2, 1, 5, 7, seed=3) > 0) | np.eye(5, 7, dtype=bool)
BIAS = normal(3, 5, 7, seed=4)

OPTIONS = {
    "plain": ({}, {}),
    "scale": ({"scale": 0.3}, {"scale": 0.3}),
    "where": ({"where": MASK}, {"attn_mask": MASK}),
    "bias": ({"bias": BIAS}, {"attn_mask": BIAS}),
    "upper_left": ({"causal": "upper_left"}, {"is_causal": True}),
    "lower_right": ({"causal": "lower_right"}, {"attn_mask": np.tri(5, 7, 2, dtype=bool)}),
    "all": (
        {"where": MASK, "bias": BIAS, "causal": "upper_left", "scale": 2},
        {"attn_mask": np.where(MASK & np.tri(5, 7, dtype=bool), BIAS, -np.inf), "scale": 2},
    ),
}


def heads():
    return normal(2, 3, 5, 4), normal(2, 3, 7, 4, seed=1), normal(2, 3, 7, 4, seed=2)


def value_and_gradients(fw, function, arrays):
    arrays = [fw.array(x) for x in arrays]
    gradients = () if fw.name == "numpy" else fw.gradients(lambda *a: function(*a) ** 2, *arrays)
    return [fw.numpy(result) for result in (function(*arrays), *gradients)]


@pytest.mark.parametrize("name", OPTIONS)
def test_it_agrees_with_torch(fw, name):
    torch, (ours, theirs) = FRAMEWORKS["torch"](), OPTIONS[name]
    theirs = {k: torch.array(v) if isinstance(v, np.ndarray) else v for k, v in theirs.items()}
    fused = torch.module.nn.functional.scaled_dot_product_attention
    found = value_and_gradients(fw, lambda *a: nf.attention(*a, **ours), heads())
    expected = value_and_gradients(torch, lambda *a: fused(*a, **theirs), heads())
    for mine, reference in zip(found, expected, strict=False):
        assert_allclose(mine, reference, 1e-4, 1e-5)


@pytest.mark.usefixtures("route")
def test_padding_may_hold_nan(fw):
    seen = np.ones((5, 7), bool)
    seen[:, 5:] = seen[4] = False
    q, k, v = heads()
    trimmed = value_and_gradients(fw, nf.attention, (q[..., :4, :], k[..., :5, :], v[..., :5, :]))
    q[..., 4, :], k[..., 5:, :], v[..., 5, :], v[..., 6, :] = np.nan, np.nan, np.nan, np.inf
    padded = value_and_gradients(fw, lambda *a: nf.attention(*a, where=seen), (q, k, v))
    for whole, part in zip(padded, trimmed, strict=True):
        length = part.shape[-2]
        assert_allclose(whole[..., :length, :], part, 1e-4, 1e-6)
        assert_array_equal(whole[..., length:, :], 0)


@pytest.mark.usefixtures("route")
def test_scores_that_overflow_are_loud(fw):
    q, k, v = fw.array([[1e30]]), fw.array([[1e30], [1.0], [2e30]]), fw.array([[2.0], [9.0], [4.0]])
    assert np.isnan(fw.numpy(nf.attention(q, k, v))).all()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4)])
def test_empty_batches_and_sequences(fw, shape):
    query, keys = fw.array(np.ones((shape[0], 2, 4))), fw.array(np.ones(shape))
    assert_array_equal(fw.numpy(nf.attention(query, keys, keys)), np.zeros((shape[0], 2, 4)))


def test_the_weights_make_the_output(fw):
    q, k, v = heads()
    output, weights = map(
        fw.numpy, nf.attention(fw.array(q), k, v, where=MASK, return_weights=True)
    )
    assert_allclose(weights @ v, output, 1e-5, 1e-6)
    assert_array_equal(weights > 0, np.broadcast_to(MASK, weights.shape))


def grouped(queries=5):
    return normal(2, 6, queries, 4), normal(2, 2, 7, 4, seed=1), normal(2, 2, 7, 4, seed=2)


def with_repeated_heads(q, k, v, attn_mask=None):
    torch = FRAMEWORKS["torch"]().module
    k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
    mask = attn_mask if attn_mask is None else torch.as_tensor(attn_mask)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)


def assert_same(found, expected):
    for mine, reference in zip(found, expected, strict=False):
        assert_allclose(mine, reference, 1e-4, 1e-5, equal_nan=False)


def test_grouped_heads_with_a_bias_and_nan_padding(fw, taken):
    bias = normal(6, 5, 7, seed=4)
    bias[..., 6] = bias[1, 2] = -np.inf
    q, k, v = grouped()
    expected = value_and_gradients(FRAMEWORKS["torch"](), with_repeated_heads, (q, k, v, bias))
    k[..., 6, :] = v[..., 6, :] = np.nan
    assert_same(
        value_and_gradients(fw, lambda *a: nf.attention(*a[:3], bias=a[3]), (q, k, v, bias)),
        expected,
    )
    assert ({route.name for route in taken} == {"native"}) == (fw.name == "torch")


def test_heads_that_a_graph_does_not_know_may_be_grouped_or_broadcast():
    tf, (q, k, v) = pytest.importorskip("tensorflow"), grouped()
    traced = tf.function(lambda *a: nf.attention(*a), [tf.TensorSpec([None] * 4)] * 3)
    for query in (q, q[:, :2], q[:, :1]):
        assert_same([traced(query, k, v)], [nf.attention(query, k, v)])
    with pytest.raises(ValueError, match="the query's must be a multiple of the key's"):
        nf.attention(q[:, :5], k, v)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("queries", [1, 5, 7, 9])
@pytest.mark.parametrize("causal", ["upper_left", "lower_right"])
def test_the_fused_route_hides_what_a_mask_would(taken, causal, queries, padded):
    fw, where = FRAMEWORKS["torch"](), np.arange(7) >= np.reshape([0, 2], (2, 1, 1, 1))
    mask = np.tri(queries, 7, 0 if causal == "upper_left" else 7 - queries, dtype=bool)
    options, mask = ({"where": where}, mask & where) if padded else ({}, mask)
    assert_same(
        value_and_gradients(
            fw, lambda *a: nf.attention(*a, causal=causal, **options), grouped(queries)
        ),
        value_and_gradients(fw, lambda *a: with_repeated_heads(*a, mask), grouped(queries)),
    )
    assert {route.name for route in taken} == {"native"}


@pytest.mark.parametrize(
    ("queries", "options"),
    [(1024, {}), (512, {}), (1024, {"where": np.arange(1024) > 2})],
    ids=["square", "cached", "padded"],
)
def test_causal_attention_keeps_no_mask(queries, options):
    torch, sizes = pytest.importorskip("torch"), []
    x = torch.ones(1024, 2, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.untyped_storage().nbytes()), id
    ):
        nf.attention(x[:queries], x, x, causal="lower_right", **options)
    assert max(sizes) < 2**15


@pytest.mark.parametrize("where_shape", [(1,), (6,), (6, 1), (2, 1, 1, 6), (4, 6, 6)])
@pytest.mark.parametrize("features", [1, 3])
def test_a_causal_mask_takes_strided_and_grouped_operands(where_shape, features, taken):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    shapes = (2, 4, features, 6), (1, 2, features, 6), (1, 2, features, 6)
    leaves = [torch.tensor(rng.normal(size=shape), requires_grad=True) for shape in shapes]
    q, k, v = (x.mT for x in leaves)
    where = torch.tensor(rng.random(where_shape) < 0.7)
    found = nf.attention(q, k, v, where=where, causal=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, where & torch.ones(6, 6, dtype=torch.bool).tril(), enable_gqa=True
        )
    torch.testing.assert_close(
        *[(y, torch.autograd.grad(y.square().sum(), leaves)) for y in (found, expected)]
    )
    assert {route.name for route in taken} == {"native"}


def test_a_bias_that_is_huge_throughout_a_row_keeps_its_gradient():
    fw, bias = FRAMEWORKS["torch"](), np.full(4, np.finfo("f4").min)
    (found,) = fw.gradients(
        lambda v: nf.attention(v[:1] * 0, v.detach(), v, bias=bias), fw.array(normal(4, 2))
    )
    assert_allclose(found, 0.25)


def test_dropout_drops_the_same_weights_everywhere(fw):
    q, k, v = heads()
    whole = nf.attention(q, k, v, return_weights=True)[1]
    kept = nf.attention(q, k, v, dropout=0.25, seed=3, return_weights=True)[1] > 0

    def attend(v):
        return nf.attention(q, k, v, dropout=0.25, seed=fw.array(3))

    weights = whole * kept / 0.75
    expected = weights @ v, weights.mT @ (2 * weights @ v)
    assert_same(value_and_gradients(fw, attend, [v]), expected)
    if fw.name in ("jax", "tensorflow"):
        assert_same([fw.compile(attend)(fw.array(v))], expected)


def test_dropout_is_independent_and_has_its_rate():
    stats, x = pytest.importorskip("scipy.stats"), np.zeros((2, 201, 1))
    kept = np.array(
        [nf.attention(x, x, x, dropout=0.3, seed=s, return_weights=True)[1] > 0 for s in (0, 1)]
    )
    for axis in range(4):
        lined_up = np.moveaxis(kept, axis, 0)
        counts = np.bincount((2 * lined_up[:-1:2] + lined_up[1::2]).ravel())
        assert stats.chisquare(counts, counts.sum() * np.array([9, 21, 21, 49]) / 100).pvalue > 1e-4
    assert not nf.attention(x, x, x + 1, dropout=1.0).any()
    assert np.isnan(nf.attention(x * np.nan, x, x, dropout=1.0)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [2.0**power for power in (-40, -4, 0, 1, 2, 4, 7, 12, 20, 28)])
def test_the_native_route_gives_what_the_formula_does_at_every_scale(dtype, size, taken):
    """Scores of small whole numbers times a power of two are exact, and often tied."""
    fw, rng = FRAMEWORKS["torch"](), np.random.default_rng(0)
    for scale, causal, biased in itertools.product((None, 2.0, 0.0, -0.5), *[(False, True)] * 2):
        q, k = (size * rng.integers(-1, 2, (2, 6, 4)) for _ in range(2))
        bias = size**2 * rng.integers(-1, 2, (6, 6)) if biased else None
        arrays = [fw.array(x, dtype) for x in (q, k, rng.normal(size=(2, 6, 4)))]
        attend = functools.partial(nf.attention, scale=scale, causal=causal, bias=bias)
        found = [attend(*arrays), *fw.gradients(attend, *arrays)]
        assert "native" in [route.name for route in taken]
        taken.clear()
        with routes.suspended():
            expected = [attend(*arrays), *fw.gradients(attend, *arrays)]
        for mine, theirs, unit in zip(found, expected, (1, size, size, 1), strict=True):
            assert_allclose(mine, theirs, 0, 512 * np.finfo(dtype).eps * unit)


@pytest.mark.parametrize(("size", "backward"), [(1.0, "native"), (1e4, "formula")])
def test_equal_keys_share_the_gradient_however_large(size, backward, taken):
    fw = FRAMEWORKS["torch"]()
    q, k, v = (fw.array(np.full(shape, size)) for shape in ((1, 4), (5, 4), (5, 4)))
    assert_allclose(fw.gradients(nf.attention, q, k, v)[2], 0.2, 1e-6)
    assert [route.name for route in taken[:2]] == ["native", backward]
