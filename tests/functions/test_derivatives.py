"""The frameworks' own checkers and transforms, on every differentiable function."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nanproof as nf
from frameworks import FRAMEWORKS, normal
from nanproof_conformance._records import RECORDS

MASK = np.array([[True, False, True, True], [True, True, True, False]])
LABELS = np.array([2, 1])

# Each takes two arrays of shape (2, 4), with entries in (0, 1).
CALLS = {
    "replace_nan": nf.replace_nan,
    "nan_to_num": lambda x, y: nf.nan_to_num(x * y),
    "apply_where": lambda x, y: nf.apply_where(MASK, lambda a, b: a / b, x, y),
    "multiply_no_nan": nf.multiply_no_nan,
    "divide_no_nan": nf.divide_no_nan,
    "xlogx": lambda x, y: nf.xlogx(x),
    "xlogy": nf.xlogy,
    "log1mexp": lambda x, y: nf.log1mexp(-3 * x),
    "softplus": lambda x, y: nf.softplus(x - y),
    "log_sigmoid": lambda x, y: nf.log_sigmoid(x - y),
    "logaddexp": nf.logaddexp,
    "logsubexp": lambda x, y: nf.logsubexp(x + 1, y),
    "softmax": lambda x, y: nf.softmax(x, where=MASK, temperature=y[:, :1]),
    "log_softmax": lambda x, y: nf.log_softmax(x, 0),
    "logsumexp": lambda x, y: nf.logsumexp(x, where=MASK),
    "entropy": lambda x, y: nf.entropy(x, where=MASK),
    "entropy_from_logits": lambda x, y: nf.entropy_from_logits(x, temperature=0.5),
    "kl_divergence": nf.kl_divergence,
    "kl_divergence_from_logits": lambda x, y: nf.kl_divergence_from_logits(x, y, where=MASK),
    "weight_entropy": lambda x, y: nf.weight_entropy(x - y),
    "cross_entropy": lambda x, y: nf.cross_entropy(x, LABELS, where=MASK, label_smoothing=0.1),
    "cross_entropy of probabilities": lambda x, y: nf.cross_entropy(x, y, reduction="sum"),
    "nll_loss": lambda x, y: nf.nll_loss(x, LABELS, sample_weight=y[:, 0], reduction="none"),
    "sigmoid_cross_entropy": nf.sigmoid_cross_entropy,
    "attention": lambda x, y: nf.attention(x, y, x + y, causal=True),
    "sqrt": lambda x, y: nf.sqrt(x),
    "norm": lambda x, y: nf.norm(x),
    "normalize": lambda x, y: nf.normalize(x),
    "std": lambda x, y: nf.std(x, correction=1),
    "cosine_similarity": nf.cosine_similarity,
    "angle": nf.angle,
    "mean": lambda x, y: nf.mean(x, where=MASK, weights=y),
    "standardize": lambda x, y: nf.standardize(x, eps=y[0, 0]),
    "logcumsumexp": lambda x, y: nf.logcumsumexp(x, reverse=True),
    "segment_logsumexp": lambda x, y: nf.segment_logsumexp(x, [1, 0, -1, 1], 2, axis=1),
    "power": nf.power,
    "log_ndtr": lambda x, y: nf.log_ndtr(9 * (x - y)),
    "log_ndtr_interval": lambda x, y: nf.log_ndtr_interval(9 * x - 5, 9 * x - 5 + y * y),
    "log_rising_factorial": nf.log_rising_factorial,
    "weighted var": lambda x, y: nf.var(x, weights=y, correction=0.5),
    "weighted std": lambda x, y: nf.std(x[0], where=MASK, weights=y),
    "matrix_sqrt": lambda x, y: nf.matrix_sqrt(x @ x.T + y @ y.T),
    "matrix_rsqrt": lambda x, y: nf.matrix_rsqrt((x - y) @ (x - y).T),
    "matrix_log": lambda x, y: nf.matrix_log((x - y) @ (x - y).T),
    "polar": lambda x, y: nf.polar(x - y),
    "rotation_matrix": lambda x, y: nf.rotation_matrix(x[:, :3] - y[:, 1:] * y[:, :1]),
    "rotation_vector": lambda x, y: nf.rotation_vector(nf.rotation_matrix(x[:, :3]) + y[0, 1:] / 9),
}

ORDINARY = CALLS | {
    **{n: lambda x, y, n=n: getattr(nf, n)(x) for n in ("log_softplus", "log_cosh", "sum", "var")},
    **{n: getattr(nf, n) for n in ("atan2", "kl_estimate", "js_divergence_from_logits")},
    "inverse_softplus": lambda x, y: nf.inverse_softplus(x),
    "rms_normalize": lambda x, y: nf.rms_normalize(x),
    "segment_softmax": lambda x, y: nf.segment_softmax(x, [1, 0, -1, 1], 3, axis=1),
    "segment_log_softmax": lambda x, y: nf.segment_log_softmax(x, [1, 0, 0, 1], 3, axis=1),
    "log_prob": lambda x, y: nf.log_prob(x, LABELS),
    "linear_cross_entropy": lambda x, y: nf.linear_cross_entropy(x, y, [0, 1], softcap=3.0),
    "linear_log_prob": lambda x, y: nf.linear_log_prob(x, y, [0, 1], return_entropy=True)[1],
    "filter_logits": lambda x, y: nf.softmax(nf.filter_logits(x, top_k=2, top_p=0.9)),
    "sample": lambda x, y: nf.sample(x, seed=0, top_k=3, return_log_probs=True)[1],
    "sample_probs": lambda x, y: x[:, 0] * nf.sample_probs(y, seed=0),
    "entropy of counts": lambda x, y: nf.entropy(x, normalize=True),
    "weighted logsumexp": lambda x, y: nf.logsumexp(x, weights=y),
    "focal": lambda x, y: nf.cross_entropy(x, LABELS, focal_gamma=2.0, class_weight=y[0]),
    "binary focal": lambda x, y: nf.sigmoid_cross_entropy(x, y, focal_gamma=2.0, pos_weight=2.0),
    "dropout": lambda x, y: nf.attention(x, y, y, dropout=0.5, seed=0),
}

LOGITS = [[-np.inf] * 3, [0, -np.inf, 1], [3e38, -3e38, 0], [0, 0, 0]]
# In a row, `+inf` is an overflow, whose gradient is NaN.
ENTRIES = [*LOGITS, [np.inf, np.inf, 0]]
ZEROS = [[0.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
EDGES = {
    **dict.fromkeys(["softmax", "log_softmax", "logsumexp", "entropy_from_logits"], (LOGITS,)),
    **dict.fromkeys(["softplus", "log_sigmoid", "filter_logits"], (ENTRIES,)),
    **dict.fromkeys(["logaddexp", "atan2"], (ENTRIES, ENTRIES)),
    **dict.fromkeys(["xlogx", "entropy", "weight_entropy", "sqrt"], (ZEROS,)),
    **dict.fromkeys(["norm", "normalize", "std"], (ZEROS,)),
    **dict.fromkeys(["xlogy", "divide_no_nan", "kl_divergence", "logsubexp"], (ZEROS, ZEROS)),
    **dict.fromkeys(["cosine_similarity", "angle"], (ZEROS, ZEROS)),
    **dict.fromkeys(["log_softplus", "log_cosh"], (ENTRIES,)),
    **dict.fromkeys(["js_divergence_from_logits", "kl_divergence_from_logits"], (LOGITS, LOGITS)),
    "logcumsumexp": (LOGITS,),
    **dict.fromkeys(["inverse_softplus", "var", "standardize", "rms_normalize"], (ZEROS,)),
    "kl_estimate": ([-np.inf, -np.inf, -200], [-np.inf, 0, 0]),
    "log1mexp": ([0, -np.inf],),
    "power": ([0.0, 0.0, -2.0], [0.5, 0.0, 3.0]),
    "log_ndtr": (ENTRIES,),
    "log_ndtr_interval": ([-np.inf, 1.0, 40.0], [np.inf, 1.0, np.inf]),
    "log_rising_factorial": ([1e-30, 1e30], [0.0, 2.0]),
    **dict.fromkeys(
        ["matrix_sqrt", "matrix_rsqrt", "matrix_log", "polar"], ([np.eye(2), np.ones((2, 2))],)
    ),
    "rotation_matrix": (ZEROS,),
    "rotation_vector": ([np.eye(3), np.diag([1, -1, -1])],),
    "multiply_no_nan": ([np.inf, 1], [0.0, 0.0]),
    "cross_entropy": (LOGITS, [[1.0, 0.0, 0.0]] * 4),
    "sigmoid_cross_entropy": (ENTRIES, [[1.0, 0.0, 0.5]] * 5),
}


def operands(*batch):
    return [0.2 + 0.6 * np.random.default_rng(seed).random((*batch, 2, 4)) for seed in (0, 1)]


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("name", CALLS)
def test_gradcheck(name):
    torch = pytest.importorskip("torch")
    inputs = [torch.tensor(x, requires_grad=True) for x in operands()]
    assert torch.autograd.gradcheck(
        CALLS[name], inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(
        CALLS[name], inputs, check_fwd_over_rev=True, fast_mode=True
    )


@pytest.mark.parametrize("function", [nf.softmax, nf.log_softmax, nf.entropy_from_logits])
def test_gradcheck_at_ties(function):
    torch = pytest.importorskip("torch")
    x = torch.tensor([[1.0, 1.0, 0.0], [2.0, 2.0, 2.0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("ad", ["torch", "jax"], indirect=True)
def test_vmap_gives_what_a_numpy_loop_does(ad, name):
    x, y = operands(3)
    mapped = ad.module.vmap(CALLS[name])(ad.array(x), ad.array(y))
    assert_allclose(ad.numpy(mapped), list(map(CALLS[name], x, y)), 1e-5, 1e-7)


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("name", EDGES)
@pytest.mark.parametrize("ad", ["torch", "jax"], indirect=True)
def test_the_nan_detectors_stay_quiet_on_valid_input(ad, name):
    function, arrays = getattr(nf, name), [ad.array(x, "float32") for x in EDGES[name]]
    # The sum of both infinities would be the test's own NaN.
    total = {"torch": function, "jax": lambda *xs: abs(function(*xs))}[ad.name]
    with ad.module.autograd.detect_anomaly() if ad.name == "torch" else ad.module.debug_nans(True):
        results = [function(*arrays), *ad.gradients(total, *arrays)]
    assert not any(np.isnan(ad.numpy(result)).any() for result in results)


def test_the_ordinary_calls_cover_every_function():
    assert set(RECORDS) <= set(ORDINARY)


@pytest.mark.parametrize("name", ORDINARY)
def test_checkify_stays_quiet_on_ordinary_input(name):
    jax, checkify = map(pytest.importorskip, ("jax", "jax.experimental.checkify"))
    step = jax.value_and_grad(lambda arrays: (ORDINARY[name](*arrays) ** 2).sum())
    checked = jax.jit(checkify.checkify(step, errors=checkify.float_checks))
    assert checked([x.astype("float32") for x in operands()])[0].get() is None


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("name", ORDINARY)
def test_anomaly_detection_stays_quiet_on_ordinary_input(name):
    fw = FRAMEWORKS["torch"]()
    x, y = map(fw.array, operands())
    with fw.module.autograd.detect_anomaly():
        (gradient,) = fw.gradients(lambda x: ORDINARY[name](x, y) ** 2, x)
    assert gradient.isfinite().all()


def test_apply_where_guards_the_parameters_of_its_function(ad):
    xp = nf.array_namespace(ad.array(0.0))

    def guarded(x, scale):
        return nf.apply_where(x > 0, lambda inside: scale * xp.log(inside), x)

    by_x, by_scale = ad.gradients(guarded, ad.array([0.0, -1.0, np.nan, 2.0]), ad.array(3.0))
    assert_allclose(ad.numpy(by_x), [0, 0, 0, 1.5])
    assert_allclose(ad.numpy(by_scale), np.log(2), 1e-6)


@pytest.mark.parametrize("name", CALLS)
def test_torch_traces_a_call_and_its_backward_as_one_graph(name):
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    torch.manual_seed(0)
    arrays, found = [torch.rand(2, 4, requires_grad=True) for _ in range(2)], []
    for function in (CALLS[name], torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")):
        value = function(*arrays)
        found.append(
            [value, torch.autograd.grad(value.sin().sum(), arrays, materialize_grads=True)]
        )
    torch.testing.assert_close(*found)


def test_a_tensor_passed_twice_is_counted_once_for_each_use(ad):
    x = np.abs(normal(2, 4))
    (gradient,) = ad.gradients(lambda x: nf.kl_divergence(x, x), ad.array(x))
    assert_allclose(ad.numpy(gradient), 0, atol=1e-6)


def test_a_tiny_angle_keeps_parts_that_differ_by_a_subnormal_number(fw):
    a, b = np.float32([[1e36, 3, 1], [1e36, 2, 1.005]])
    expected = np.hypot(*(a - b)[1:].astype(float)) / a[0]
    assert_allclose(fw.numpy(nf.angle(fw.array(a), fw.array(b))), expected, 2e-6)


@pytest.mark.parametrize("ad", ["jax", "tensorflow"], indirect=True)  # they flush such numbers
def test_temperature_0_tells_apart_logits_that_differ_by_a_subnormal_number(ad):
    x = ad.array([2.5e-38, 3e-38])
    for function in (nf.softmax, ad.compile(nf.softmax)):
        assert ad.numpy(function(x, temperature=0.0)).tolist() == [0, 1]


@pytest.mark.usefixtures("route")
def test_log1mexp_keeps_its_sign_where_it_underflows(fw):
    values = fw.numpy(nf.log1mexp(fw.array([-np.inf, -1000.0])))
    assert values.tolist() == [0, 0]
    assert np.signbit(values).all()


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_the_gradient_of_a_half_beside_a_double(ad, half):
    with ad.wide_floats():
        p, q = ad.array([[0.25, 0.75]] * 2**13, half), ad.array([[0.5, 0.5]] * 2**13, "float64")
        (gradient,) = ad.gradients(lambda p: nf.kl_divergence(p, q), p)
    assert ad.dtype(gradient) == half
    assert_allclose(ad.numpy(gradient)[0], np.log([0.5, 1.5]) + 1, 2**-8)
