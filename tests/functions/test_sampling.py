"""Draws follow the distribution, and never leave it."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nanproof as nf
from frameworks import normal

LOGITS = np.array([0.5, -np.inf, 2, 0, 1.5, -1, 1])
# Each with the classes that it keeps; the probabilities are .09, 0, .42, .06, .25, .02, .15.
FILTERS = {
    "none": ({}, [0, 2, 3, 4, 5, 6]),
    "where": ({"where": np.arange(7) != 2}, [0, 3, 4, 5, 6]),
    "temperature": ({"temperature": 2.5}, [0, 2, 3, 4, 5, 6]),
    "top_k": ({"top_k": 3}, [2, 4, 6]),
    "top_p": ({"top_p": 0.9}, [0, 2, 4, 6]),
    "min_p": ({"min_p": 0.1}, [0, 2, 3, 4, 6]),
}


def assert_follows(outcomes, probs):
    """No outcome of probability 0, and a chi-square test at the level 1e-4."""
    counts, live = np.bincount(outcomes.ravel(), minlength=len(probs)), probs > 0
    assert counts[live].sum() == outcomes.size
    expected = probs[live] / probs.sum() * outcomes.size
    assert pytest.importorskip("scipy.stats").chisquare(counts[live], expected).pvalue > 1e-4


def ordered_pairs(probs):
    """The probability of each pair of first and second draw without replacement, flattened."""
    return (probs[:, None] * probs / (1 - probs[:, None]) * (1 - np.eye(len(probs)))).ravel()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("fw", ["numpy"], indirect=True)
def test_pairs_of_draws_follow_the_distribution(fw, dtype, name, replacement):
    (options, kept), probs = FILTERS[name], np.zeros(7)
    probs[kept] = np.exp(LOGITS[kept] / options.get("temperature", 1))
    probs /= probs.sum()
    x = fw.array(np.tile(LOGITS, (20_000, 1)), dtype)
    draws = nf.sample(x, seed=5, num_samples=2, replacement=replacement, **options)
    pairs = np.outer(probs, probs).ravel() if replacement else ordered_pairs(probs)
    assert_follows(draws @ [7, 1], pairs)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_many_draws_from_a_row_of_many_classes(fw, dtype):
    x = fw.array(normal(300) / 2, dtype)
    draws = nf.sample(x, seed=1, num_samples=100_000)
    assert fw.dtype(draws) == fw.index_dtype
    assert_follows(fw.numpy(draws), np.exp(fw.numpy(x).astype(float)))


@pytest.mark.parametrize("replacement", [True, False])
def test_weights_of_any_total(fw, replacement):
    weights = np.array([3e37, 0, 1e38, 2e38, 3e38])
    draws = nf.sample_probs(
        fw.array(np.tile(weights, (20_000, 1))), seed=2, num_samples=1, replacement=replacement
    )
    assert_follows(fw.numpy(draws), weights)


def test_infinite_entries_share_the_mass(fw):
    for sampler in (nf.sample, nf.sample_probs):
        draws = sampler(fw.array([np.inf, 3e38, np.inf]), seed=0, num_samples=2000)
        assert_follows(fw.numpy(draws), np.array([1.0, 0, 1]))


@pytest.mark.parametrize(
    ("route", "replacement"),
    [("kernel", True), ("kernel", False), ("formula", True)],
    indirect=["route"],
)
def test_more_than_2_to_the_24_classes(route, replacement):
    classes = 2**24 + 2**22
    draws = nf.sample(np.zeros(classes, "f4"), seed=3, num_samples=20_000, replacement=replacement)
    assert_follows(draws // 2**20, np.ones(20))
    assert_follows(draws[draws >= 2**24] % 16, np.ones(16))


@pytest.mark.usefixtures("route")
def test_a_million_draws_hit_no_dead_class(fw):
    live = normal(250) > 0
    live[[0, -1]] = False
    x = np.where(live, 5 * normal(250, seed=1), np.nan)
    draws = nf.sample(fw.array(x), seed=4, num_samples=1_000_000, where=live)
    assert live[fw.numpy(draws)].all()


@pytest.mark.usefixtures("route")
def test_each_row_has_its_own_temperature(fw):
    x = fw.array([[0.0, 2.0, 2.0]] * 2)
    cold, warm = fw.numpy(nf.sample(x, seed=0, num_samples=3000, temperature=[[0.0], [2.0]]))
    assert set(cold) == {1}
    assert_follows(warm, np.exp([0, 1, 1]))


@pytest.mark.usefixtures("route")
def test_draws_without_replacement_reach_classes_whose_probability_underflows(fw):
    x = fw.array([-1e30, 0, -np.inf, -500])
    draws = nf.sample(x, seed=0, num_samples=5, replacement=False, on_invalid=-7)
    assert fw.numpy(draws).tolist() == [1, 3, 0, -7, -7]


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    ("sampler", "row", "options", "cause"),
    [
        (nf.sample, [0, np.nan], {}, "NaN"),
        (nf.sample, [-np.inf, -np.inf], {}, "no class left"),
        (nf.sample, [0, -np.inf], {"num_samples": 2, "replacement": False}, "no class left"),
        (nf.sample_probs, [0.0, 0.0], {}, "no class left"),
        (nf.sample_probs, [2.0, -1.0], {}, "negative probability"),
    ],
)
def test_an_invalid_row_raises_or_is_filled(fw, sampler, row, options, cause):
    healthy, faulty = fw.array([[1.0, 1.0]] * 4), fw.array([[1, 1], row, [1, 1], [np.nan, 1]])
    with pytest.raises(ValueError, match=f"bad row at index 1: .*{cause}"):
        sampler(faulty, seed=0, **options)
    filled = fw.numpy(sampler(faulty, seed=0, on_invalid=-5, **options))
    assert_array_equal(filled[::2], fw.numpy(sampler(healthy, seed=0, **options))[::2])
    assert filled[1].min() == filled[3].max() == -5


def test_the_shape_of_the_draws(fw):
    x = fw.array(normal(2, 3, 4))
    for (axis, shape), count in itertools.product({0: (3, 4), 1: (2, 4)}.items(), (None, 0, 5)):
        draws = nf.sample(x, axis, seed=0, num_samples=count)
        assert tuple(draws.shape) == (shape if count is None else (*shape, count))


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    "options",
    [{"top_k": 30}, {"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 200, "top_p": 0.8, "min_p": 0.1}],
    ids=str,
)
def test_filters_agree_with_transformers(fw, options):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    names = {"top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    x = 2 * normal(16, 1000)
    expected = torch.tensor(x, dtype=torch.float64)
    for name, value in options.items():
        expected = getattr(transformers, f"{names[name]}LogitsWarper")(value)(None, expected)
    assert_array_equal(fw.numpy(nf.filter_logits(fw.array(x), **options)), expected)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.5}, {"top_p": 0.26}])
def test_filters_give_ties_to_the_lower_index(fw, options):
    kept = nf.filter_logits(fw.array([1.0] * 4), **options)
    assert fw.numpy(kept).tolist() == [1, 1, -np.inf, -np.inf]
