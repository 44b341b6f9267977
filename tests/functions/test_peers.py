"""On ordinary input, the statistics, log-space functions and loss options agree with others."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import FRAMEWORKS, normal

special, stats = pytest.importorskip("scipy.special"), pytest.importorskip("scipy.stats")
X, Y = 3 * normal(4, 37), normal(4, 37, seed=1)
LABELS = np.array([3, 0, 36, 8])


def test_logsumexp_is_scipys(fw):
    value, sign = nf.logsumexp(fw.array(X), 0, weights=Y, return_sign=True, keepdims=True)
    expected = special.logsumexp(X, 0, b=Y, return_sign=True, keepdims=True)
    assert_allclose(fw.numpy(value), expected[0], 1e-4, 1e-5, strict=True)
    assert_array_equal(fw.numpy(sign), expected[1], strict=True)
    assert {-1, 1} == set(expected[1].flat)


def test_signs_at_the_edges(route):
    x = [[0, 0, 0], [-np.inf] * 3, [np.inf, 0, 0], [np.inf, np.inf, 0], [np.nan, 0, 0]]
    value, sign = nf.logsumexp(x, weights=[-3, 1, 2], return_sign=True)
    assert_array_equal(value, [-np.inf, -np.inf, np.inf, np.nan, np.nan])
    assert_array_equal(sign, [0, 0, -1, np.nan, np.nan])
    assert_array_equal(nf.logsumexp(x, return_sign=True)[1], [1, 0, 1, 1, np.nan])
    assert np.isnan(nf.logsumexp([0.0], weights=-1))


def test_entropies_of_counts_are_scipys(fw):
    p, q = np.random.default_rng(0).integers([[[0]], [[1]]], 9, (2, 4, 37)).astype("float32")
    entropy = nf.entropy(fw.array(p), normalize=True, base=2)
    assert_allclose(fw.numpy(entropy), stats.entropy(p, base=2, axis=-1), 1e-5)
    divergence = nf.kl_divergence(fw.array(p), q, normalize=True, base=10)
    assert_allclose(fw.numpy(divergence), stats.entropy(p, q, base=10, axis=-1), 1e-5)


def test_jensen_shannon_is_scipys_even_with_a_bfloat16_teacher():
    torch, distance = pytest.importorskip("torch"), pytest.importorskip("scipy.spatial.distance")
    teacher = torch.tensor(X).bfloat16()
    student = teacher.float() + 0.01 * torch.tensor(Y)
    probs = [special.softmax(logits.double().numpy(), -1) for logits in (teacher, student)]
    expected = distance.jensenshannon(*probs, axis=-1) ** 2
    assert_allclose(nf.js_divergence_from_logits(teacher, student), expected, 1e-3)


def torch_pairs(torch):
    functional, targets, weights = torch.nn.functional, special.expit(Y), np.abs(Y[0])
    return {
        "logcumsumexp": (nf.logcumsumexp, lambda x: x.logcumsumexp(-1)),
        "standardize": (
            lambda x: nf.standardize(x, eps=0.5),
            lambda x: functional.layer_norm(x, [37], eps=0.5),
        ),
        "rms_normalize": (
            lambda x: nf.rms_normalize(x, eps=0.5),
            lambda x: functional.rms_norm(x, [37], eps=0.5),
        ),
        "pos_weight": (
            lambda x: nf.sigmoid_cross_entropy(x, targets, pos_weight=weights),
            lambda x: functional.binary_cross_entropy_with_logits(
                x, torch.tensor(targets), pos_weight=torch.tensor(weights)
            ),
        ),
    }


def assert_same_with_gradient(fw, ours, peer, theirs):
    found = []
    for framework, function in ((fw, ours), (peer, theirs)):
        value = function(framework.array(X))
        weights = framework.array(Y) if value.shape == X.shape else 1
        weighted = lambda x, function=function, weights=weights: function(x) * weights  # noqa: E731
        gradients = framework.gradients(weighted, framework.array(X))
        found.append([framework.numpy(part) for part in (value, *gradients)])
    for mine, reference in zip(*found, strict=True):
        assert_allclose(mine, reference, 1e-4, 1e-5, strict=True)


@pytest.mark.parametrize("name", ["logcumsumexp", "standardize", "rms_normalize", "pos_weight"])
def test_they_agree_with_torch(ad, name):
    peer = FRAMEWORKS["torch"]()
    ours, theirs = torch_pairs(peer.module)[name]
    assert_same_with_gradient(ad, ours, peer, theirs)


def test_the_focal_loss_is_optaxs(ad):
    optax, targets = pytest.importorskip("optax"), (Y > 0).astype("float32")
    assert_same_with_gradient(
        ad,
        lambda x: nf.sigmoid_cross_entropy(x, targets, focal_gamma=1.5, reduction="none"),
        FRAMEWORKS["jax"](),
        lambda x: optax.sigmoid_focal_loss(x, targets, gamma=1.5),
    )


def focal(x, gamma):
    log_probs = special.log_softmax(x, -1)[np.arange(4), LABELS]
    return -((1 - np.exp(log_probs)) ** gamma * log_probs).sum()


def smoothed(x, share):
    return -(((1 - share) * np.eye(37)[LABELS] + share / 37) * special.log_softmax(x, -1)).sum()


SCALAR_OPTIONS = {
    "focal_gamma": (
        lambda x, v: nf.cross_entropy(x, LABELS, focal_gamma=v, reduction="sum"),
        focal,
    ),
    "label_smoothing": (
        lambda x, v: nf.cross_entropy(x, LABELS, label_smoothing=v, reduction="sum"),
        smoothed,
    ),
    "eps of standardize": (
        lambda x, v: nf.standardize(x, eps=v)[0, 0],
        lambda x, v: (x[0, 0] - x[0].mean()) / np.sqrt(x[0].var() + v),
    ),
    "eps of rms_normalize": (
        lambda x, v: nf.rms_normalize(x, eps=v)[0, 0],
        lambda x, v: x[0, 0] / np.sqrt((x[0] ** 2).mean() + v),
    ),
}


@pytest.mark.parametrize("name", SCALAR_OPTIONS)
def test_a_numeric_option_may_be_a_tensor_and_has_a_gradient(name, route):
    fw, (ours, exact), x = FRAMEWORKS["torch"](), SCALAR_OPTIONS[name], X.astype(float)
    for value in (0.0, 0.25):
        assert_allclose(ours(fw.array(X), fw.array(value)), exact(x, value), 1e-5)
        slope = fw.gradients(ours, fw.array(X), fw.array(value))[1]
        assert_allclose(slope, (exact(x, value + 1e-6) - exact(x, value - 1e-6)) / 2e-6, 1e-4)
    assert ours(fw.array(X), fw.array(-1.0)).isnan()


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: nf.standardize(X, eps=-1.0), ValueError, "`eps` must be finite and at least 0"),
        (lambda: nf.rms_normalize(X, eps=Y[0]), ValueError, r"`eps` has shape \(37,\)"),
        (lambda: nf.mean(X, weights=Y[:, 0]), ValueError, "`weights` has shape"),
        (lambda: nf.entropy(X, base=1), ValueError, "`base` must be positive and not 1"),
        (lambda: nf.js_divergence_from_logits(X, Y, beta=1), ValueError, "strictly between"),
        (lambda: nf.log_prob(X, Y), ValueError, "`index` has shape"),
        (lambda: nf.log_prob(X, LABELS + 1), ValueError, "`index` has the value 37 at index 2"),
        (lambda: nf.cross_entropy(X, LABELS, focal_gamma="2"), TypeError, "`focal_gamma` must be"),
        (lambda: nf.sigmoid_cross_entropy(X, 1, pos_weight=-1), ValueError, "`pos_weight` has the"),
        (lambda: nf.logcumsumexp(X, None), TypeError, "`axis` must be an integer"),
    ],
)
def test_a_bad_option_is_named(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
