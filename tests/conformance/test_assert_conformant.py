import numpy as np
import pytest

import nanproof as nf
from nanproof.testing import assert_conformant

LOGITS = [[0.0, 1.0, -np.inf], [2.0, -1.0, 0.5]]
TORCH = {"backends": ["numpy", "torch"], "modes": ["eager"]}


def test_a_sound_function_passes_on_each_installed_backend():
    seen = set()

    def masked_entropy(logits, allowed):
        seen.add(nf.array_namespace(logits).__name__)
        return nf.entropy_from_logits(logits, where=allowed)

    assert_conformant(
        masked_entropy, LOGITS, [True, False, True], modes=["eager", "jit", "function"]
    )
    for framework in ("numpy", "torch", "jax", "tensorflow"):
        pytest.importorskip(framework)
    assert len(seen) == 4


def test_a_nan_gradient_is_placed():
    pytest.importorskip("torch")

    def leaky(p):
        xp = nf.array_namespace(p)
        return xp.where(p > 0, p * xp.log(p), xp.zeros_like(p))

    with pytest.raises(AssertionError, match=r"torch/eager: .* inputs\[0\] is NaN at \[1\]"):
        assert_conformant(leaky, [0.5, 0.0], **TORCH)
    assert_conformant(leaky, [0.5, 0.0], gradients=False, **TORCH)


def test_gradients_that_differ_between_frameworks_are_reported():
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    with pytest.raises(AssertionError, match=r"jax/eager: the gradient .* differs at \[0\]"):
        assert_conformant(abs, [0.0, 1.0], backends=["torch", "jax"], modes=["eager"])


def test_the_tolerance_can_be_set():
    pytest.importorskip("torch")

    def drifting(x):
        return x * (1.0 if isinstance(x, np.ndarray) else 1.0001)

    with pytest.raises(AssertionError, match=r"the value differs: 1.0001, but 1.0 on numpy/eager"):
        assert_conformant(drifting, 1.0, **TORCH)
    assert_conformant(drifting, 1.0, rtol=1e-3, **TORCH)


def test_an_exception_names_its_backend():
    pytest.importorskip("torch")
    with pytest.raises(AssertionError, match="torch/eager: AttributeError"):
        assert_conformant(lambda x: x.astype("float32"), LOGITS, **TORCH)


def test_a_nan_has_to_be_allowed():
    with pytest.raises(AssertionError, match="the value is NaN"):
        assert_conformant(nf.xlogx, [-1.0], backends=["numpy"])
    assert_conformant(nf.xlogx, [-1.0], backends=["numpy"], allow_nan=True)


def test_a_result_that_is_no_array_is_named():
    with pytest.raises(AssertionError, match="the value is a str"):
        assert_conformant(lambda x: {"x": "none"}, LOGITS, backends=["numpy"])


def test_a_large_entry_hides_no_other():
    pytest.importorskip("torch")

    def masked(x):
        return nf.array_namespace(x).where(x > 0, x * (1 if isinstance(x, np.ndarray) else 2), -1e9)

    with pytest.raises(AssertionError, match=r"differs at \[0\] and 1 more: 2.0, but 1.0"):
        assert_conformant(masked, [1.0, 2.0, -1.0], gradients=False, **TORCH)


def test_an_entry_that_cancels_may_differ_by_its_terms_rounding():
    pytest.importorskip("torch")
    rows = np.random.default_rng(0).normal(1000, 1, (8, 300))
    assert_conformant(lambda x: x - nf.array_namespace(x).mean(x), rows, **TORCH)


@pytest.mark.parametrize("narrows", [False, True])
def test_a_gradient_is_held_to_the_slope_of_the_values(narrows):
    pytest.importorskip("torch")

    def half_the_slope(x):
        return x.float() * x.detach().float() if narrows else x * x.detach()

    alone = {"backends": ["torch"], "modes": ["eager"]}
    with pytest.raises(AssertionError, match="the values have the slope"):
        assert_conformant(half_the_slope, [1.0, 2.0], **alone)
    assert_conformant(half_the_slope, [1.0, 2.0], numerical_gradients=False, **alone)


def test_keywords_are_passed_and_a_dict_is_taken_apart():
    pytest.importorskip("torch")

    def named(x, *, shift, axis):
        return {"p": nf.softmax(x, axis), "root": nf.array_namespace(x).sqrt(shift)}

    assert_conformant(named, LOGITS, kwargs={"shift": np.ones(2), "axis": 1}, **TORCH)
    with pytest.raises(
        AssertionError, match=r"result\['root'\]: the gradient by shift is infinite"
    ):
        assert_conformant(named, LOGITS, kwargs={"shift": np.zeros(2), "axis": 1}, **TORCH)


def test_each_of_several_results_is_checked():
    pytest.importorskip("torch")

    def several(x):
        return nf.softmax(x), x > 0, nf.array_namespace(x).sqrt(x)

    assert_conformant(several, [1.0, 2.0], backends=["numpy", "torch"], modes=["eager", "vmap"])
    with pytest.raises(AssertionError) as failure:
        assert_conformant(several, [1.0, -2.0], **TORCH)
    assert "torch/eager, result[2]: the value is NaN at [1]" in str(failure.value)
    assert "result[0]" not in str(failure.value)


def test_the_number_of_results_has_to_agree():
    pytest.importorskip("torch")
    with pytest.raises(AssertionError, match=r"torch/eager.*gave 2 results, but 1 before"):
        assert_conformant(lambda x: x if isinstance(x, np.ndarray) else (x, x), LOGITS, **TORCH)


def test_an_infinite_gradient_has_to_be_allowed():
    pytest.importorskip("torch")

    def root(x):
        return nf.array_namespace(x).sqrt(x)

    with pytest.raises(AssertionError, match=r"gradient by inputs\[0\] is infinite at \[1\]"):
        assert_conformant(root, [1.0, 0.0], **TORCH)
    assert_conformant(root, [1.0, 0.0], allow_infinite_gradients=True, **TORCH)


def test_unknown_sizes_are_blamed_only_where_they_are_the_cause():
    pytest.importorskip("tensorflow")
    traced = {"backends": ["tf"], "modes": ["function"]}

    def by_length(x):
        return nf.softmax(x) / x.shape[-1]

    with pytest.raises(AssertionError, match=r"unknown sizes.*static_shapes=True"):
        assert_conformant(by_length, LOGITS, **traced)
    assert_conformant(by_length, LOGITS, static_shapes=True, **traced)
    with pytest.raises(AssertionError, match="is NaN") as failure:
        assert_conformant(nf.xlogx, [-1.0], **traced)
    assert "unknown sizes" not in str(failure.value)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"backends": ["pytorch"]}, ValueError, "choose from"),
        ({"backends": "torch"}, TypeError, "sequence of names"),
        ({"modes": ["dtensor"]}, ValueError, "choose from"),
        ({"dtype": "int8"}, ValueError, "choose from"),
        ({"backends": ["numpy"], "modes": ["jit"]}, ValueError, "no installed backend"),
    ],
)
def test_bad_options_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        assert_conformant(nf.softmax, LOGITS, **options)
