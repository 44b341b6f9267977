"""Dtypes, mixed operands, and the errors, which are the same on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import FRAMEWORKS, normal

ROWS = [[1.0, 2.0, 3.0], [0.0, 0.0, 1.0]]

BAD_CALLS = [
    (lambda x: nf.softmax(x, 2), ValueError, r"`axis` is 2.*\(2, 3\).*\[-2, 1\]"),
    (lambda x: nf.softmax(x, (1, -1)), ValueError, "`axis`.*repeats"),
    (lambda x: nf.softmax(x, 1.0), TypeError, "`axis` must be an integer"),
    (lambda x: nf.softmax(x, True), TypeError, "`axis` must be an integer"),
    (lambda x: nf.softmax(x, where=x), TypeError, "`where`.*additive"),
    (lambda x: nf.softmax(x, where=[1.0, 0.0, 1.0]), TypeError, "`where`.*additive"),
    (lambda x: nf.softmax(x, where=[True, False]), ValueError, r"`where` has shape \(2,\)"),
    (lambda x: nf.softmax(x, where=np.ones((4, 2, 3), bool)), ValueError, "`where` has shape"),
    (lambda x: nf.softmax(x, temperature=-1), ValueError, "`temperature`.*-1"),
    (lambda x: nf.softmax(x, temperature=np.inf), ValueError, "`temperature`.*inf"),
    (lambda x: nf.softmax(x, temperature=np.nan), ValueError, "`temperature`.*nan"),
    (lambda x: nf.softmax(x, temperature=[1.0, 2.0]), ValueError, r"`temperature`.*\(2, 1\)"),
    (lambda x: nf.softmax(x, temperature=x), ValueError, "`temperature` has shape"),
    (lambda x: nf.logsumexp(x, keepdims="yes"), TypeError, "`keepdims`"),
    (lambda x: nf.logaddexp(x, [1.0, 2.0]), ValueError, r"`x` \(2, 3\) and `y` \(2,\)"),
    (lambda x: nf.xlogy(x, 1j), TypeError, "`y`.*complex"),
    (lambda x: nf.xlogy(x, None), TypeError, "`y` is None"),
    (lambda x: nf.xlogy(x, "1"), TypeError, "`y` is a str"),
    (lambda x: nf.xlogy(x, [[1.0], [1.0, 2.0]]), TypeError, "`y`.*ragged"),
    (lambda x: nf.xlogy(x, np.ma.masked_array([1.0])), TypeError, "`y`.*numpy.ma"),
    (lambda x: nf.apply_where(x > 0, 3, x), TypeError, "`fn` must be callable"),
    (lambda x: nf.weight_entropy(x, mode="l1"), ValueError, "`mode`.*normalized_abs.*'l1'"),
    (lambda x: nf.std(x, correction=-1), ValueError, "`correction`"),
    (lambda x: nf.cross_entropy(x, [0, 1], reduction="avg"), ValueError, "`reduction`.*'avg'"),
    (lambda x: nf.cross_entropy(x, [0, 1], label_smoothing=2), ValueError, "`label_smoothing`"),
    (lambda x: nf.cross_entropy(x, [0, 1, 0]), ValueError, "`target`.*pass axis=0"),
    (lambda x: nf.cross_entropy(x, [0, 1], class_weight=[1, 2]), ValueError, "`class_weight`"),
    (lambda x: nf.nll_loss(x, [0, 1], sample_weight=[[1], [2]]), ValueError, "`sample_weight`"),
    (lambda x: nf.sigmoid_cross_entropy(x, [0, 1, 0]), ValueError, "`target`.*rank"),
    (lambda x: nf.attention(x, x[:, :2], x), ValueError, "`query`.*`key`.*features"),
    (lambda x: nf.attention(x[:1], x, x, causal=True), ValueError, "lower_right"),
    (lambda x: nf.attention(x, x, x, bias=[True, False]), TypeError, "`bias`.*`where`"),
    (lambda x: nf.filter_logits(x, top_k=-1), ValueError, "`top_k` must be at least 0"),
    (lambda x: nf.filter_logits(x, top_p=1.5), ValueError, "`top_p`"),
    (lambda x: nf.sample(x, seed=-1), ValueError, "`seed`"),
    (lambda x: nf.sample(x, seed=2**31), ValueError, "`seed`"),
    (lambda x: nf.sample(x, seed=0.5), TypeError, "`seed`"),
    (lambda x: nf.sample(x, seed=0, on_invalid="skip"), ValueError, "`on_invalid`"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_an_error_names_the_argument(fw, call, error, message):
    with pytest.raises(error, match=message):
        call(fw.array(ROWS))


def test_complex_input_is_refused(fw):
    with pytest.raises(TypeError, match=r"`x`.*complex64"):
        nf.softmax(fw.array([1j], "complex64"))


def test_two_frameworks_are_refused():
    x, y = (FRAMEWORKS[name]().array([1.0]) for name in ("torch", "jax"))
    with pytest.raises(TypeError, match="`x` is a torch array and `y` is a jax array"):
        nf.logaddexp(x, y)


def test_a_list_of_tensors_is_refused(ad):
    with pytest.raises(TypeError, match="list of tensors"):
        nf.softmax([ad.array(1.0), ad.array(2.0)])


def test_sparse_input_is_refused(fw):
    dense = fw.array(ROWS)
    sparse = {
        "numpy": lambda: pytest.importorskip("scipy.sparse").csr_array(dense),
        "torch": lambda: dense.to_sparse(),
        "jax": lambda: pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(dense),
        "tensorflow": lambda: fw.module.sparse.from_dense(dense),
    }[fw.name]()
    with pytest.raises(TypeError, match="`x` is a sparse"):
        nf.softmax(sparse)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_halves_keep_their_dtype_except_in_losses_and_entropies(fw, half):
    x = fw.array(ROWS, half)
    assert {fw.dtype(f(x)) for f in (nf.softmax, nf.logsumexp, nf.softplus, nf.norm)} == {half}
    widened = nf.entropy(x), nf.kl_divergence_from_logits(x, x), nf.cross_entropy(x, [0, 1])
    assert {fw.dtype(result) for result in widened} == {"float32"}


def test_promotion(fw):
    half, brain, single = (fw.array(ROWS, dtype) for dtype in ("float16", "bfloat16", "float32"))
    assert fw.dtype(nf.logaddexp(half, brain)) == "float32"
    assert fw.dtype(nf.logaddexp(half, single)) == "float32"
    assert fw.dtype(nf.logaddexp(half, 0.1)) == "float16"
    assert fw.dtype(nf.logaddexp([0.1], half)) == "float16"
    assert fw.dtype(nf.softmax(half, temperature=single[:1, :1])) == "float16"
    assert fw.dtype(nf.softmax(fw.array([1, 2]))) == fw.default_float


def test_a_numpy_operand_takes_the_frameworks_dtype(ad):
    result = nf.logaddexp(np.zeros(3), ad.array(ROWS))
    assert type(result) is type(ad.array(ROWS))
    assert ad.dtype(result) == "float32"


def test_numbers_and_lists_alone_give_numpy():
    assert_array_equal(nf.softmax([0, 0]), np.array([0.5, 0.5]), strict=True)
    assert type(nf.xlogx(0)) is np.float64


def test_an_integer_mask_keeps_its_nonzero_entries(fw):
    result = nf.softmax(fw.array([0.0, 0.0, 0.0]), where=fw.array([-1, 0, 256]))
    assert_array_equal(fw.numpy(result), [0.5, 0, 0.5])


def test_variables_and_parameters_are_accepted(ad):
    wrap = {
        "torch": lambda x: ad.module.nn.Parameter(x),
        "tensorflow": lambda x: ad.module.Variable(x),
    }.get(ad.name, lambda x: x)
    assert_array_equal(ad.numpy(nf.softmax(wrap(ad.array([3.0, 3.0])))), [0.5, 0.5])


@pytest.mark.parametrize("axis", [0, 1, -1, (0, 2), (2, 1), None])
@pytest.mark.parametrize("keepdims", [False, True])
def test_axes_agree_with_scipy(fw, axis, keepdims):
    special, x = pytest.importorskip("scipy.special"), normal(2, 3, 4)
    result = nf.logsumexp(fw.array(x), axis, keepdims=keepdims)
    assert_allclose(
        fw.numpy(result), special.logsumexp(x, axis, keepdims=keepdims), 1e-6, 1e-7, strict=True
    )
    assert_allclose(fw.numpy(nf.softmax(fw.array(x), axis)), special.softmax(x, axis), 2e-6)


def test_array_namespace(fw):
    x = fw.array(ROWS)
    assert_array_equal(fw.numpy(nf.array_namespace(x, 1.0, None).sum(x, axis=1)), [6, 1])
