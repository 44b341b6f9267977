import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import FRAMEWORKS, normal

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
def test_scores_that_overflow_share_the_weight(fw):
    q, k, v = fw.array([[1e30]]), fw.array([[1e30], [1.0], [2e30]]), fw.array([[2.0], [9.0], [4.0]])
    assert fw.numpy(nf.attention(q, k, v)).tolist() == [[3]]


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
