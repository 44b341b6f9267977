"""The CPU kernels against the formulas, and the promise about a row's bits."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import FRAMEWORKS, normal
from nanproof._core import routes

# About the lane count, the block of plain sums, the tile, the stage and the split of long rows.
LENGTHS = [1, 2, 15, 16, 17, 255, 272, 4097, 2**14 + 1, 2**19 + 2**16 + 3]


def salted(rng, shape):
    """Logits with masks and ties, and in some rows nothing, `+inf` or NaN."""
    x = np.round(4 * rng.normal(size=shape), 1).astype("f4")
    x[rng.random(shape) < 0.2] = -np.inf
    rows = x.reshape(-1, shape[-1])
    rows[1::7], rows[2::7, -1], rows[3::7, rng.integers(shape[-1])] = -np.inf, np.inf, np.nan
    return x


def calls(rng, shape):
    """Functions of logits whose classes lie along `axis`, from options made for the last axis."""
    mask, heat = rng.random(shape) < 0.8, rng.choice([0, 0.5, 3], (*shape[:-1], 1))
    labels, other = rng.integers(shape[-1], size=shape[:-1]), rng.normal(size=shape)

    def at(option, axis):
        return np.ascontiguousarray(np.moveaxis(option, -1, axis))

    return {
        "log_softmax": nf.log_softmax,
        "softmax": lambda x, a: nf.softmax(x, a, where=at(mask, a), temperature=at(heat, a)),
        "logsumexp": nf.logsumexp,
        "entropy_from_logits": nf.entropy_from_logits,
        "kl": lambda x, a: nf.kl_divergence_from_logits(x, at(other, a), a),
        "cross_entropy": lambda x, a: nf.cross_entropy(x, labels, a, reduction="none"),
    }


NAMES = list(calls(np.random.default_rng(0), (1, 1)))


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients_are_the_formulas(taken, name, axis):
    fw, rng = FRAMEWORKS["torch"](), np.random.default_rng(0)
    for length in LENGTHS[: None if name in ("log_softmax", "cross_entropy") else -1]:
        shape = (2, 19, length) if length < 2**19 else (1, 5, length)
        function, logits = calls(rng, shape)[name], salted(rng, shape)
        x = fw.array(np.moveaxis(logits, -1, axis)).contiguous()

        def results(x=x, function=function):
            value = function(x, axis)
            weights = fw.array(normal(*value.shape))
            return value, fw.gradients(lambda x: function(x, axis) * weights, x)[0]

        taken.clear()
        value, gradient = results()
        assert [route.name for route in taken] == ["kernel"] * 3
        with routes.suspended():
            formula_value, formula_gradient = results()
        assert_allclose(value, formula_value, 2e-5, 1e-30)
        # The gradient of a NaN row is unspecified.
        specified = ~x.isnan().any(axis, keepdim=True).expand(x.shape)
        assert_allclose(gradient[specified], formula_gradient[specified], 1e-4, 2e-5)


@pytest.mark.parametrize(
    ("fw", "length"),
    [(name, length) for name in FRAMEWORKS for length in (5, 16, 300, 20004, LENGTHS[-1])],
    indirect=["fw"],
)
@pytest.mark.parametrize("function", [nf.log_softmax, nf.entropy_from_logits])
def test_a_rows_bits_depend_on_nothing_but_the_row(fw, function, length, monkeypatch):
    x = 3 * normal(max(3, min(2**18 // length, 70)), length)
    alone = np.array([function(row) for row in x])
    assert_array_equal(fw.numpy(function(fw.array(x))), alone)
    assert_array_equal(fw.numpy(function(fw.array(x.T.copy()), 0)).T, alone)
    assert_array_equal(function(np.repeat(x, 2, -1)[:, ::2]), alone)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    assert_array_equal(fw.numpy(function(fw.array(x))), alone)


@pytest.mark.parametrize("name", ["replace_nan", "nan_to_num", "xlogx"])
def test_elementwise_kernels_on_every_float16(name):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = x.astype(float)
        expected = {
            "replace_nan": np.where(np.isnan(x), 0, x),
            "nan_to_num": np.nan_to_num(x),
            "xlogx": np.where(x == 0, 0, wide * np.log(wide)).astype(np.float16),
        }[name]
    assert_allclose(getattr(nf, name)(x.reshape(256, 256).T).T.ravel(), expected, 2**-10)


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize("length", [1, 16, 17, 3000])
def test_draws_and_filters_are_the_formulas(length, replacement):
    rng = np.random.default_rng(length)
    x = salted(rng, (3, 20, length))
    for filters in (
        {},
        {"top_k": 5},
        {"top_p": 0.7371},
        {"top_k": 99, "top_p": 0.913, "min_p": 0.01},
    ):
        options = {"seed": 1, "num_samples": 3, "replacement": replacement, "on_invalid": -1}
        options |= {"temperature": rng.choice([0, 0.5, 3], (3, 20, 1)), **filters}
        draws, kept = nf.sample(x, **options), nf.filter_logits(x, **filters)
        with routes.suspended():
            assert_array_equal(draws, nf.sample(x, **options))
            assert_array_equal(kept, nf.filter_logits(x, **filters))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("function", "results"),
    [
        (nf.log_softmax, 1),
        (nf.logsumexp, 0),
        (nf.entropy_from_logits, 0),
        (nf.weight_entropy, 0),
        (lambda x, axis: nf.log_prob(x, np.arange(1024), axis, temperature=0.7), 0),
        (lambda x, axis: nf.cosine_similarity(x, x, axis), 0),
        (lambda x, axis: nf.cross_entropy(x, np.arange(1024), axis, label_smoothing=0.1), 0),
        (lambda x, axis: nf.sigmoid_cross_entropy(x, 0.5), 0),
    ],
)
def test_nothing_but_the_result_is_the_size_of_the_input(function, results, axis):
    x = normal(1024, 1024)
    function(x, axis)
    tracemalloc.start()
    function(x, axis)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (results + 0.05) * x.nbytes


def test_many_threads_can_call_at_once(fw):
    arrays = [fw.array(normal(300, 1000, seed=seed)) for seed in range(8)]
    expected = [fw.numpy(nf.log_softmax(x)) for x in arrays] * 5
    with ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(map(fw.numpy, pool.map(nf.log_softmax, arrays * 5))), expected)


@pytest.mark.parametrize("name", ["softplus", "log1mexp", "logaddexp", "angle"])
def test_the_vector_functions_match_numpy_in_float64(name):
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(2, 4000, 2)) * 10 ** rng.uniform(-3, 1.3, (2, 4000, 1))).astype("f4")
    a, b = x.astype(float), y.astype(float)
    got, expected = {
        "softplus": lambda: (nf.softplus(x), np.logaddexp(0, a)),
        "log1mexp": lambda: (nf.log1mexp(-abs(x)), np.log1p(-np.exp(-abs(a)))),
        "logaddexp": lambda: (nf.logaddexp(abs(x), y), np.logaddexp(abs(a), b)),
        "angle": lambda: (nf.angle(x, y), abs(np.angle((a @ [1, 1j]) / (b @ [1, 1j])))),
    }[name]()
    assert_allclose(got, expected, 1e-6, 4e-7 * (name == "angle"))


def test_an_elementwise_result_keeps_its_inputs_order_in_memory():
    x = normal(3, 4, 5).transpose(2, 0, 1)
    assert nf.softplus(x).strides == np.exp(x).strides
