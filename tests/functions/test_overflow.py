"""An overflow stays loud. The suite holds each entry to the oracle; these are whole programs."""

from math import inf, nan

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import normal

LABELS, OTHER = np.array([0, 2, 1]), normal(3, 4, seed=1)
# Each takes three rows, and gives a result whose first axis is theirs.
LIMITS = {
    "softmax": nf.softmax,
    "log_softmax": lambda x: nf.log_softmax(x, temperature=0.5),
    "logsumexp": nf.logsumexp,
    "weighted logsumexp": lambda x: nf.logsumexp(x, weights=abs(OTHER)),
    "logcumsumexp": nf.logcumsumexp,
    "segment_softmax": lambda x: nf.segment_softmax(x, [0, 0, 1, 0], 2, axis=1),
    "entropy_from_logits": nf.entropy_from_logits,
    "weight_entropy": lambda x: nf.weight_entropy(x, -1),
    "norm": nf.norm,
    "normalize": nf.normalize,
    "cosine_similarity": lambda x: nf.cosine_similarity(x, OTHER),
    "angle": lambda x: nf.angle(x, OTHER),
    "var": nf.var,
    "std": nf.std,
    "standardize": nf.standardize,
    "rms_normalize": nf.rms_normalize,
}
LOSSES = {
    "cross_entropy": lambda x: nf.cross_entropy(x, LABELS, reduction="none"),
    "smoothed": lambda x: nf.cross_entropy(x, LABELS, label_smoothing=0.1, reduction="none"),
    "log_prob": lambda x: nf.log_prob(x, LABELS),
    "kl": lambda x: nf.kl_divergence_from_logits(OTHER, x),
    "js": lambda x: nf.js_divergence_from_logits(x, OTHER),
    "output layer": lambda x: nf.linear_log_prob(x, abs(OTHER), LABELS),
    "attention": lambda x: nf.attention(x, abs(OTHER), OTHER),
}


def spoiled(value):
    x = normal(3, 4)
    x[1, 1] = value
    return x


@pytest.mark.parametrize("value", [inf, nan])
@pytest.mark.parametrize("name", LIMITS | LOSSES)
def test_the_gradient_of_that_row_alone_is_nan(ad, name, value):
    """A NaN counts too, since an overflow has often become one on its way."""
    function = (LIMITS | LOSSES)[name]
    x, healthy = ad.array(spoiled(value)), ad.array(spoiled(1.0))
    gradient, expected = (ad.numpy(ad.gradients(function, each)[0]) for each in (x, healthy))
    assert np.isnan(gradient[1]).any()
    assert_allclose(gradient[::2], expected[::2], 1e-5, 1e-6)
    assert np.isnan(ad.numpy(function(x))[1]).any() == (name in LOSSES or np.isnan(value))


OPERANDS = {
    "cross_entropy": (
        lambda x, p, w, c, t, s: nf.cross_entropy(
            x, p, sample_weight=w, class_weight=c, temperature=t, label_smoothing=s
        ),
        [spoiled(inf), abs(OTHER), [1.0, 2.0, 3.0], [1.0, 2.0, 3.0, 4.0], 0.7, 0.1],
    ),
    "kl": (
        lambda p, q, t: nf.kl_divergence_from_logits(p, q, temperature=t),
        [spoiled(inf), OTHER, 0.7],
    ),
    "output layer": (
        lambda h, w, b: nf.linear_cross_entropy(h, w, LABELS, bias=b),
        [np.where(np.arange(3)[:, None] == 1, inf, OTHER), abs(OTHER), [0.0, 1.0, 2.0]],
    ),
    "capped output layer": (
        lambda h, w, b: nf.linear_cross_entropy(h, w, LABELS, bias=b, softcap=5.0),
        [OTHER, OTHER, [0.0, inf, 2.0]],
    ),
    "attention": (
        lambda q, k, v, b: nf.attention(q, k, v, bias=b),
        [OTHER, OTHER, OTHER, spoiled(inf)[:, :3]],
    ),
    "eps": (lambda x, eps: nf.rms_normalize(x, eps=eps), [spoiled(-inf), 0.1]),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_it_reaches_the_gradient_of_every_operand(ad, name, route):
    function, operands = OPERANDS[name]
    for gradient in ad.gradients(function, *map(ad.array, operands)):
        assert np.isnan(ad.numpy(gradient)).any()


def test_a_mean_loss_keeps_the_gradients_of_its_other_rows(ad, route):
    def loss(x):
        return nf.cross_entropy(x, LABELS)

    gradient, expected = (ad.gradients(loss, ad.array(spoiled(x)))[0] for x in (inf, 1.0))
    assert np.isnan(ad.numpy(loss(ad.array(spoiled(inf)))))
    assert_allclose(ad.numpy(gradient)[::2], ad.numpy(expected)[::2], 1e-6)


def test_a_sampler_takes_it_for_a_forced_class(ad, route):
    def log_probs(x, temperature):
        return nf.sample(x, seed=0, temperature=temperature, return_log_probs=True)[1]

    x = ad.array([[0.0, inf, inf]])
    assert_allclose(ad.numpy(log_probs(x, 1.0)), np.log(0.5), 1e-6)
    for gradient in ad.gradients(log_probs, x, ad.array(2.0)):
        assert_array_equal(ad.numpy(gradient), 0)
    forced, tied = (nf.sample(y, seed=0, num_samples=32) for y in (x, [[-inf, 0.0, 0.0]]))
    assert_array_equal(ad.numpy(forced), tied)
