"""Powers, normal tails and rising factorials, beside SciPy. The suite holds them to the oracle."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf

special, stats = map(pytest.importorskip, ("scipy.special", "scipy.stats"))
RNG = np.random.default_rng(0)
Z, POSITIVE, COUNTS = (
    RNG.uniform(-30, 30, 4000),
    RNG.uniform(0.01, 40, 4000),
    RNG.uniform(0, 9, 4000),
)


@pytest.mark.usefixtures("route")
def test_they_agree_with_scipy():
    assert_allclose(nf.log_ndtr(Z), special.log_ndtr(Z), 1e-12)
    assert_allclose(nf.power(POSITIVE, Z), POSITIVE**Z, 1e-14)
    logs = np.log(special.poch(POSITIVE, COUNTS))
    assert_allclose(nf.log_rising_factorial(POSITIVE, COUNTS), logs, 1e-12, 1e-13)
    inside = Z + COUNTS / 2
    mass = stats.norm.logpdf(inside) - stats.truncnorm.logpdf(inside, Z, Z + COUNTS)
    assert_allclose(nf.log_ndtr_interval(Z, Z + COUNTS), mass, 1e-11, 1e-12)


@pytest.mark.usefixtures("route")
def test_a_power_has_the_signs_and_limits_of_ieee():
    x, p = np.meshgrid([0.0, -0.0, 1.0, 0.5, np.inf], [0.0, 1.0, -1.0, -2.0, 0.5, np.inf, -np.inf])
    x, p = np.append(x, [-np.inf, -np.inf, -1.0]), np.append(p, [3.0, -3.0, 1e300])
    with np.errstate(divide="ignore"):
        expected = x**p
    assert_allclose(nf.power(x, p), expected, 1e-15)
    assert_array_equal(np.signbit(nf.power(x, p)), np.signbit(expected))
    assert np.isnan(nf.power([np.nan, 1.0, -1.0], [0.0, np.nan, 0.5])).all()


@pytest.mark.usefixtures("route")
def test_weights_that_are_counts_act_as_repeats():
    x, counts = 1e6 + RNG.normal(size=(2, 6)), np.array([3, 0, 1, 2, 5, 1])
    for correction in (0, 1):
        repeated = np.repeat(x, counts, -1).var(-1, ddof=correction)
        assert_allclose(nf.var(x, weights=counts, correction=correction), repeated, 1e-9)
        assert_allclose(nf.std(x, weights=counts, correction=correction), repeated**0.5, 1e-9)
    assert np.isnan(nf.var([1.0, 2.0, 4.0], weights=[0.25, 0.5, 0.25], correction=1))


@pytest.mark.parametrize("name", ["mean", "var", "std", "logsumexp"])
def test_the_input_broadcasts_to_the_weights(fw, name):
    x, weights = RNG.normal(size=4), RNG.uniform(0.5, 2, (3, 4))
    whole = np.broadcast_to(x, weights.shape)
    for axis in (0, 1):
        mean = np.average(whole, axis, weights, keepdims=True)
        var = np.average((whole - mean) ** 2, axis, weights)
        expected = {"mean": mean.ravel(), "var": var, "std": var**0.5}
        expected["logsumexp"] = special.logsumexp(x, axis, b=weights)
        found = getattr(nf, name)(fw.array(x), axis, weights=fw.array(weights))
        assert_allclose(fw.numpy(found), expected[name], 1e-5, 1e-6)
