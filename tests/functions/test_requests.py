"""Sampling for a batch of requests, each with its own settings, seed and step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import FRAMEWORKS, normal

CHOICES = {
    "temperature": [0.0, 0.5, 1.0, 2.0],
    "top_k": [0, 0, 1, 20, 10**6],
    "top_p": [1.0, 1.0, 0.875, 0.5, 0.0],
    "min_p": [0.0, 0.0, 0.0625, 1.0],
    "seed": [0, 7, 8, 2**31 - 1],
    "step": [0, 1, 2**31 - 1],
}
FILTERS = ("temperature", "top_k", "top_p", "min_p")
# The formula is the same on every framework, and slow to start on the others.
either_route = pytest.mark.parametrize(
    ("fw", "route"),
    [("numpy", "kernel"), ("numpy", "formula"), ("torch", "formula")],
    indirect=True,
)


def requests(classes=700, count=32):
    rng = np.random.default_rng(classes)
    logits = 2 * normal(count, classes)
    logits[::3] = logits[::3].round()
    logits[rng.random(logits.shape) < 0.1], logits[:, 3], logits[5, :2] = -np.inf, -1e4, np.inf
    return logits, {name: rng.choice(values, (count, 1)) for name, values in CHOICES.items()}


def one_by_one(function, logits, settings, **options):
    return [
        function(row, **{name: values[i, 0].item() for name, values in settings.items()}, **options)
        for i, row in enumerate(logits)
    ]


def on(fw, settings):
    return {name: fw.array(values) for name, values in settings.items()}


@pytest.mark.parametrize(
    ("fw", "route"),
    [*[(name, "kernel") for name in FRAMEWORKS], ("torch", "formula")],
    indirect=True,
)
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("replacement", [True, False])
def test_each_request_draws_what_it_would_alone(fw, replacement):
    logits, settings = requests()
    options = {"num_samples": 5, "replacement": replacement, "on_invalid": -1}
    draws = nf.sample(fw.array(logits), **on(fw, settings), **options)
    assert_array_equal(fw.numpy(draws), one_by_one(nf.sample, logits, settings, **options))


@pytest.mark.parametrize("mode", ["torch", "jax", "tensorflow, unknown sizes"])
def test_compiled_code_takes_the_settings_as_arrays(mode):
    fw, (logits, settings) = FRAMEWORKS[mode.partition(",")[0]](), requests()
    arrays = [fw.array(logits), *on(fw, settings).values()]

    def draw(logits, *values):
        return nf.sample(logits, **dict(zip(CHOICES, values, strict=True)), return_log_probs=True)

    if mode == "torch":
        compiled = fw.module.compile(draw, fullgraph=True, backend="aot_eager")
    elif "unknown" in mode:
        specs = [fw.module.TensorSpec([None, None], x.dtype) for x in arrays]
        compiled = fw.module.function(draw, specs, autograph=False)
    else:
        compiled = fw.compile(draw)
    expected = zip(*one_by_one(nf.sample, logits, settings, return_log_probs=True), strict=True)
    for found, alone in zip(compiled(*arrays), expected, strict=True):
        assert_allclose(fw.numpy(found), alone, 1e-5, 1e-6)


@either_route
@pytest.mark.usefixtures("route")
def test_a_seed_for_each_sequence_with_the_classes_in_the_middle(fw):
    x, seeds = normal(3, 50, 4), np.array([5, 9, 5])
    draws = nf.sample(fw.array(x), 1, seed=seeds[:, None, None], step=[[[0, 1, 2, 3]]])
    alone = [
        nf.sample(rows, 0, seed=s, step=[[0, 1, 2, 3]]) for rows, s in zip(x, seeds, strict=True)
    ]
    assert_array_equal(fw.numpy(draws), alone)


@pytest.mark.parametrize("seed", range(6))
def test_a_long_row_is_cut_where_sorting_cuts_it(taken, seed):
    """A row with no `top_k` is cut by bisection."""
    rng = np.random.default_rng(seed)
    logits = (rng.normal(size=(8, 5000)) * rng.choice([0, 0.01, 1, 30], (8, 1))).round(seed)
    top_p = rng.choice([0.0, 0.3001, 0.9001, 1 - 1e-9], (8, 1))
    order = np.argsort(-logits, stable=True)
    weights = np.exp(np.take_along_axis(logits, order, 1) - logits.max(1, keepdims=True))
    dropped = weights.cumsum(1) - weights >= top_p * weights.sum(1, keepdims=True)
    dropped[:, 0] = False
    kept = np.take_along_axis(~dropped, order.argsort(), 1)
    options = {"seed": 1, "num_samples": 20_000}
    assert_array_equal(
        nf.sample(logits, top_p=top_p, **options), nf.sample(logits, where=kept, **options)
    )
    assert {route.name for route in taken} == {"kernel"}


@either_route
@pytest.mark.usefixtures("route")
def test_filters_by_row_agree_with_transformers(fw):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    x, where = 2 * normal(3, 200), normal(3, 200, seed=1) > -1
    rows = [(0.5, 30, 0.9, 0.0), (2.0, 0, 0.5, 0.0), (1.5, 100, 1.0, 0.1)]
    settings = dict(
        zip(FILTERS, (np.array(c)[:, None] for c in zip(*rows, strict=True)), strict=True)
    )
    found = nf.filter_logits(fw.array(np.where(where, x, np.nan)), where=where, **settings)
    for i, (temperature, top_k, top_p, min_p) in enumerate(rows):
        scores = torch.tensor(np.where(where, x, -np.inf)[i : i + 1].astype(float) / temperature)
        for name, value in {"TopK": top_k or 200, "TopP": top_p, "MinP": min_p}.items():
            scores = getattr(transformers, f"{name}LogitsWarper")(value)(None, scores)
        assert_array_equal(fw.numpy(found)[i], np.where(scores[0].isfinite(), x[i], -np.inf))


@either_route
@pytest.mark.usefixtures("route")
def test_filters_by_row_are_those_of_each_row_alone(fw):
    logits, settings = requests()
    settings = {name: settings[name] for name in FILTERS}
    found = nf.filter_logits(fw.array(logits), **on(fw, settings))
    assert_array_equal(fw.numpy(found), one_by_one(nf.filter_logits, logits, settings))
    cold = nf.filter_logits(fw.array([1.0, 3.0, 3.0]), temperature=0)
    assert fw.numpy(cold).tolist() == [-np.inf, 3, 3]


def test_log_probs_are_those_of_the_filtered_distribution(fw):
    x = fw.array(np.log([[1, 4, 2, 0.5], [1, 1, 1, np.nan]]), "float16")
    options = {"temperature": 0.5, "top_k": 2, "num_samples": 3, "replacement": False}
    draws, log_probs = nf.sample(x, seed=0, on_invalid=0, return_log_probs=True, **options)
    kept = 2 * fw.numpy(x)[0, 1:3].astype(float)
    expected = (kept - np.logaddexp(*kept))[fw.numpy(draws)[0, :2] - 1]
    assert fw.dtype(log_probs) == "float32"
    assert_allclose(fw.numpy(log_probs), [[*expected, -np.inf], [np.nan] * 3], 1e-6)


def test_log_probs_have_the_score_function_as_their_gradient(ad):
    x, options = ad.array(np.log([1, 3, 1e-3])), {"seed": 3, "top_k": 2}
    (found,) = ad.gradients(lambda x: nf.sample(x, return_log_probs=True, **options)[1], x)
    assert_allclose(
        ad.numpy(found), np.eye(3)[int(nf.sample(x, **options))] - [0.25, 0.75, 0], 1e-6
    )


@either_route
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("top_k", 1, -1), ("top_p", 0.5, 1.5), ("min_p", 0.5, np.nan), ("temperature", 1.0, -1.0)],
)
def test_a_bad_setting_spoils_its_own_row(fw, name, good, bad):
    x, setting = fw.array([[0.0, 99.0]] * 2), {name: fw.array([[good], [bad]])}
    with pytest.raises(ValueError, match=f"`{name}` has a bad row at index 1: it must be"):
        nf.sample(x, seed=0, **setting)
    assert fw.numpy(nf.sample(x, seed=0, on_invalid=-3, **setting)).tolist() == [1, -3]
    assert np.isnan(fw.numpy(nf.filter_logits(x, **setting))).tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("top_k", [1, 2, 3], ValueError, r"has shape \(3,\).*\(3, 1\)"),
        ("top_k", [[1.5]], TypeError, "must hold integers"),
        ("top_p", np.ones((3, 4)), ValueError, "has shape"),
        ("seed", [1, 2, 3], ValueError, r"has shape \(3,\).*\(3, 1\)"),
        ("seed", [[1], [-2], [3]], ValueError, "has the value -2"),
        ("step", [[-1]], ValueError, "has the value -1"),
        ("step", 0.5, TypeError, "must .* integer"),
    ],
)
def test_an_error_names_the_setting(fw, name, value, error, message):
    for given in (value, fw.array(value)):
        with pytest.raises(error, match=f"`{name}` {message}"):
            nf.sample(fw.array(np.zeros((3, 4))), **{"seed": 0, name: given})
