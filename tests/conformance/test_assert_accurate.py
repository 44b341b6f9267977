"""It fails the textbook's formulas, and raises no false alarm for sound ones."""

import ast
import re
from functools import partial

import numpy as np
import pytest

import nanproof as nf
from nanproof.testing import assert_accurate
from nanproof_conformance._records import RECORDS
from sampled import exhaustive, one_in

torch = pytest.importorskip("torch")

ROW, OTHER = np.array([0.5, 0.2, 0.3]), np.array([0.25, 0.125, 0.625])
ROWS = np.array([[0.5, 1.5, -1.0], [2.0, 0.25, 1.0]])
LABELS, MASK = np.array([2, 0]), np.array([[True, False, True], [True, True, True]])
TORCH = {"backends": ["torch"], "modes": ["eager"]}
xp = nf.array_namespace


def softplus(x):
    return xp(x).log(1 + xp(x).exp(x))


def one_pass_variance(x):
    return xp(x).mean(x * x) - xp(x).mean(x) ** 2


def length(x):
    return xp(x).sqrt(xp(x).sum(x * x))


def cleaned_afterwards(w):
    return nf.replace_nan(w * xp(w).log(w))


def slightly_steep(x):
    return x.sin().detach() + 1.001 * (x.sin() - x.sin().detach())


def failure(fn, *examples, **options):
    with pytest.raises(AssertionError) as caught:
        assert_accurate(fn, *examples, **options)
    return str(caught.value)


@pytest.mark.parametrize("backend", ["torch", "jax", exhaustive("tensorflow"), "mlx"])
@pytest.mark.parametrize("fn", [softplus, one_pass_variance, length, cleaned_afterwards])
def test_a_textbook_formula_fails_from_a_harmless_example(fn, backend):
    pytest.importorskip(backend)
    assert " units, " in failure(fn, ROW, backends=[backend], modes=["eager"])


@pytest.mark.parametrize("example", [0.5, ROW, ROWS, np.linspace(-2, 3, 600).reshape(20, 30)])
def test_a_gradient_that_is_a_thousandth_off_fails(example):
    assert "gradient by examples[0]" in failure(slightly_steep, example, **TORCH)
    assert_accurate(slightly_steep, example, gradients=False, domain=(-9, 9), **TORCH)


def test_a_failure_shows_a_plain_input_and_both_results():
    text = failure(softplus, 0.5, backends=["numpy"], domain=(-30, 0))
    got, want, units = map(float, re.search(r"got (\S+), not (\S+) \((\S+) units", text).groups())
    x = ast.literal_eval(text.rpartition("=")[2])
    assert x == round(x)
    assert got == softplus(np.float32(x))
    assert want == pytest.approx(np.log1p(np.exp(x)), rel=1e-6)
    assert units > 8


def test_a_nan_at_zero_fails_if_there_is_a_limit():
    assert "got nan, not a number" in failure(lambda w: w * w.log(), ROW, **TORCH)
    assert_accurate(torch.log, ROW, **TORCH)


def test_a_nan_gradient_beside_a_mask_fails():
    def entropy(logits):
        logs = logits.log_softmax(-1)
        return (logs.exp() * logs).where(logs > -np.inf, 0).sum()

    text = failure(entropy, ROW, atol=1e-3, domain=(-np.inf, 1), **TORCH)
    assert re.search(r"gradient .* got nan.*\n.*-inf", text)


SOUND = {
    "scaled": lambda x: 3 * nf.softplus(2 * x),
    "mean of a loss": lambda x: nf.mean(nf.log_cosh(x), None),
    "norm of softmax": lambda x: nf.norm(nf.softmax(x)),
    "sum of squares": lambda x: nf.logsumexp(2 * nf.log_sigmoid(x)),
    "polynomial": lambda x: x * x * x + 2 * x,
    "bell": lambda x: xp(x).exp(-x * x),
    "tanh": lambda x: xp(x).tanh(x),
    "kinks": lambda x: xp(x).abs(x) + xp(x).max(x),
    "several": lambda x: {"p": nf.softmax(x), "both": (nf.std(x), x > 0)},
}


@pytest.mark.parametrize(
    "example", [ROWS, np.linspace(-2, 3, 60).reshape(2, 30)], ids=["small", "wide"]
)
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_composition_passes(name, example):
    assert_accurate(SOUND[name], example, backends=["numpy", "torch"], modes=["eager"])


def test_a_function_of_whole_matrices_is_held_to_a_bound_in_norms():
    def root(a):
        values, vectors = torch.linalg.eigh(a @ a.mT)
        return vectors * values.clamp_min(0).sqrt() @ vectors.mT

    example = np.eye(3) + np.outer(ROW, OTHER) / 4
    assert "gradient by examples[0]" in failure(root, example, domain=(-9, 9), **TORCH)

    def one_pass(x):
        return (x - x.mean()) / ((x * x).mean() - x.mean() ** 2 + 1e-5) ** 0.5

    assert "value at" in failure(one_pass, example, **TORCH)
    assert_accurate(partial(nf.standardize, axis=(0, 1)), example, **TORCH)


BY_NORMS = [name for name, record in RECORDS.items() if record.result]


def call_of(name):
    """Return a function of nanproof with its options, and harmless examples."""
    fn, operands = getattr(nf, name), RECORDS[name].operands
    if name == "apply_where":
        return lambda x: fn((x > 0) & (x < np.inf), xp(x).log, x), [ROW]
    if name.startswith("segment"):
        return partial(fn, num_segments=3, axis=-1), [ROWS, np.array([2, 0, 2])]
    if name.startswith("linear"):
        return fn, [ROWS, np.stack([ROW, OTHER, -ROW]), LABELS]
    if RECORDS[name].form == "loss":
        return fn, [-abs(ROWS), LABELS]
    options = {"sample": {"seed": 1}, "sample_probs": {"seed": 1}, "filter_logits": {"top_k": 2}}
    examples = {"attention": [ROWS, ROWS[::-1] / 2, -ROWS], "log1mexp": [-ROW]}
    examples |= dict.fromkeys(BY_NORMS, (np.eye(3) + np.outer(ROW, OTHER) / 4,))
    examples |= {"rotation_matrix": [ROW], "log_ndtr_interval": [ROW, ROW + OTHER]}
    return partial(fn, **options.get(name, {})), examples.get(name, [ROW, OTHER][: len(operands)])


@pytest.mark.parametrize("name", one_in(3, RECORDS))
def test_each_function_of_nanproof_passes_as_its_own_truth(name):
    fn, examples = call_of(name)
    assert_accurate(fn, *examples, **TORCH)


@pytest.mark.parametrize(
    "name", one_in(3, [n for n, r in RECORDS.items() if r.form != "draw" and n != "apply_where"])
)
def test_each_function_of_nanproof_is_like_itself(name):
    fn, examples = call_of(name)
    with nf.checks("off"):
        assert_accurate(fn, *examples, like=fn, **TORCH)


@pytest.mark.parametrize(
    ("like", "examples"),
    [
        (partial(nf.softmax, axis=0, temperature=2.0), [ROWS]),
        (partial(nf.log_softmax, where=MASK, temperature=np.array([[0.5], [2]])), [ROWS]),
        (partial(nf.logsumexp, axis=(0, 2), keepdims=True), [np.ones((2, 50, 3))]),
        (partial(nf.logsumexp, weights=[1.0, -2.0, 0.0], return_sign=True), [ROWS]),
        (nf.softmax, [np.ones((40, 1000))]),
        (partial(nf.cross_entropy, axis=1, reduction="none"), [ROWS.reshape(1, 3, 2), [[1, -100]]]),
        (partial(nf.cross_entropy, class_weight=[1.0, 0.5, 2.0]), [ROWS, np.stack([ROW, OTHER])]),
        (partial(nf.attention, where=MASK[:, :2], causal=True), [np.ones((3, 2, 2, 4))] * 3),
        (nf.xlogy, [ROWS, ROW]),
    ],
)
def test_like_follows_its_options_and_the_examples_shapes(like, examples):
    assert_accurate(like, *examples, like=like, **TORCH)
    assert " units, " in failure(lambda *x: scaled(like(*x)), *examples, like=like, **TORCH)


def scaled(result):
    return tuple(map(scaled, result)) if isinstance(result, tuple) else result * 1.01


def test_a_frameworks_own_function_is_held_to_the_definition():
    text = failure(
        torch.softmax, torch.ones(2, 3), like=nf.softmax, kwargs={"dim": -1}, modes=["eager"]
    )
    assert "torch/eager: differs at" in text
    assert "numpy" not in text
    special = pytest.importorskip("scipy.special")
    assert_accurate(special.log_expit, ROW, like=nf.log_sigmoid, backends=["numpy"])


@pytest.mark.parametrize("like", [None, nf.softplus])
def test_the_domain_and_the_tolerance_can_be_narrowed(like):
    seen = []

    def watched(x):
        seen.append(x.astype(np.float32))
        return softplus(x)

    assert_accurate(watched, ROW, like=like, backends=["numpy"], domain=(0.1, 50))
    assert np.min(seen) == pytest.approx(0.1, rel=0.5)
    assert_accurate(softplus, ROW, like=like, backends=["numpy"], domain=[(-np.inf, 50)], atol=1e-6)
    failure(softplus, ROW, like=like, backends=["numpy"], domain=[(-np.inf, 50)])


def test_keywords_are_passed_and_each_result_is_named():
    def several(x, *, where, axis):
        return {"good": nf.softmax(x, axis, where=where), "bad": softplus(x)}

    text = failure(several, ROWS, kwargs={"where": MASK, "axis": 0}, **TORCH)
    assert "result['bad']" in text
    assert "result['good']" not in text


@pytest.mark.parametrize(
    ("backend", "mode", "dtype"),
    [
        ("jax", "jit", "float32"),
        ("tensorflow", "function", "float32"),
        ("mlx", "eager", "float32"),
        ("torch", "eager", "float16"),
        ("torch", "eager", "bfloat16"),
        ("torch", "eager", "float64"),
    ],
)
def test_other_modes_and_dtypes(backend, mode, dtype):
    pytest.importorskip(backend)
    options = {"backends": ["numpy", backend], "modes": ["eager", mode], "dtype": dtype}
    assert_accurate(nf.log_softmax, ROW, **options)
    assert f"{backend}/{mode}" in failure(cleaned_afterwards, ROW, **options)


def test_a_backend_that_refuses_the_example_is_named():
    text = failure(torch.tanh, ROW, backends=["numpy", "torch"], modes=["eager"])
    assert re.search(r"numpy: TypeError.*name its own in `backends`", text, re.DOTALL)


@pytest.mark.parametrize(
    ("fn", "options", "error", "words"),
    [
        (softplus, {"like": np.exp}, TypeError, "a function of nanproof"),
        (softplus, {"like": nf.sample}, ValueError, "no exact value"),
        (softplus, {"like": partial(nf.softmax, axis=3)}, ValueError, "`axis` is 3"),
        (softplus, {"domain": (1, 0)}, ValueError, "`domain`"),
        (softplus, {"domain": [(0, 1), (0, 1)]}, ValueError, "`domain`"),
        (softplus, {"atol": -1}, ValueError, "`atol`"),
        (lambda x: x.float().exp().to(x.dtype), {}, ValueError, "narrower dtype"),
        (0.5, {}, TypeError, "callable"),
    ],
)
def test_bad_options_are_refused(fn, options, error, words):
    with pytest.raises(error, match=words):
        assert_accurate(fn, ROW, **options, **TORCH)


def test_a_domain_in_which_nothing_can_be_judged_fails():
    assert "no input in the domain" in failure(softplus, 0.5, domain=(1000, 1e6), **TORCH)
    assert_accurate(nf.softplus, 0.5, domain=(1000, 1e6), **TORCH)


def test_a_wrong_gradient_is_said_to_be_weighted():
    assert "random weights" in failure(slightly_steep, 0.5, **TORCH)
