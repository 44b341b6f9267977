"""Matrices and rotations, beside SciPy and at larger sizes than the oracle takes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import normal

linalg = pytest.importorskip("scipy.linalg")
Rotation = pytest.importorskip("scipy.spatial.transform").Rotation

FACTORS = normal(3, 12, 30, dtype="float64")
COVARIANCES = FACTORS @ FACTORS.mT / 30
SPECTRAL = {
    nf.matrix_sqrt: linalg.sqrtm,
    nf.matrix_rsqrt: lambda a: np.linalg.inv(linalg.sqrtm(a)),
    nf.matrix_log: linalg.logm,
}


@pytest.mark.parametrize("function", SPECTRAL)
def test_a_function_of_a_covariance_agrees_with_scipy(fw, function):
    with fw.wide_floats():
        found = fw.numpy(function(fw.array(COVARIANCES, "float64")))
    assert_allclose(found, list(map(SPECTRAL[function], COVARIANCES)), atol=1e-12)
    assert_array_equal(found, found.mT)


@pytest.mark.parametrize("shape", [(2, 7, 7), (2, 9, 4), (2, 4, 9), (2, 5, 1)])
def test_polar_agrees_with_scipy(fw, shape):
    a = normal(*shape)
    assert_allclose(fw.numpy(nf.polar(fw.array(a))), [linalg.polar(x)[0] for x in a], atol=2e-5)


def test_the_nearest_rotation_and_its_vector_agree_with_scipy():
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(2, 20, 3))
    aligned = Rotation.align_vectors(target * [1, 1, -1], source)[0]
    assert_allclose(nf.polar((target * [1, 1, -1]).T @ source, proper=True), aligned.as_matrix())
    vectors = Rotation.random(200, rng).as_rotvec()
    matrices = Rotation.from_rotvec(vectors).as_matrix()
    assert_allclose(nf.rotation_matrix(vectors), matrices, atol=1e-15)
    drifted = matrices + 0.05 * rng.normal(size=matrices.shape)
    assert_allclose(
        nf.rotation_vector(drifted), Rotation.from_matrix(drifted).as_rotvec(), atol=1e-12
    )


@pytest.mark.parametrize("angle", [0, 1e-30, 1e-8, 1e-3, 0.4, 1, np.pi - 1e-2, np.pi - 1e-5])
def test_a_rotation_vector_comes_back(fw, angle):
    v = (angle * nf.normalize(normal(50, 3))).astype("float32")
    back = fw.numpy(nf.rotation_vector(nf.rotation_matrix(fw.array(v))))
    assert_allclose(back, v, rtol=0, atol=8 * np.finfo("float32").eps * angle)


@pytest.mark.parametrize("function", [*SPECTRAL, nf.polar])
@pytest.mark.parametrize("gap", [0, 1e-12, 1e-6, 1e-3])
def test_both_derivatives_hold_where_eigenvalues_meet(function, gap):
    torch = pytest.importorskip("torch")
    turn = np.linalg.qr(normal(4, 4, dtype="float64"))[0]
    a = torch.tensor(turn * [2, 2 + gap, 2 - gap, 0.5] @ turn.T, requires_grad=True)
    assert torch.autograd.gradcheck(function, a, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, a, check_fwd_over_rev=True, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("function", [*SPECTRAL, nf.polar, nf.rotation_vector])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_matrix_is_loud_and_spoils_no_other(ad, function, bad):
    good = np.eye(3) + 0.1
    batch = ad.array([good, np.where(np.eye(3, k=1), bad, good)])
    value, (gradient,) = ad.numpy(function(batch)), ad.gradients(function, batch)
    assert_allclose(value[0], function(good), atol=1e-6)
    assert np.isnan(value[1]).all()
    assert np.isfinite(ad.numpy(gradient)).all(axis=(1, 2)).tolist() == [True, False]


def test_what_is_outside_the_domain_gives_nan():
    for function in SPECTRAL:
        assert np.isnan(function(np.diag([1.0, -1e-3]))).all()
    assert np.isnan(nf.rotation_vector([np.diag([1.0, 1, -1]), np.zeros((3, 3))])).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_covariance_of_too_few_samples_has_a_root(ad, dtype):
    few = normal(16, 3)
    a = ad.array(few @ few.T, dtype)
    root, (gradient,) = ad.numpy(nf.matrix_sqrt(a)), ad.gradients(nf.matrix_sqrt, a)
    assert_allclose(root @ root, few @ few.T, atol=64 * np.finfo(dtype).eps)
    assert np.isfinite(ad.numpy(gradient)).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda: nf.matrix_sqrt(np.ones((2, 3))),
            r"`a` has shape \(2, 3\); it must be \(..., n, n\)",
        ),
        (lambda: nf.polar(np.ones(3)), r"must be \(..., m, n\)"),
        (lambda: nf.polar(np.ones((3, 2)), proper=True), r"must be \(..., n, n\)"),
        (lambda: nf.rotation_matrix(np.ones((3, 4))), r"must be \(..., 3\)"),
        (lambda: nf.rotation_vector(np.ones((4, 4))), r"must be \(..., 3, 3\)"),
    ],
)
def test_a_bad_shape_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize("name", ["matrix_sqrt", "matrix_rsqrt", "matrix_log"])
def test_a_torch_gradient_leaves_out_the_second_order_and_can_be_taken_again(name):
    torch = pytest.importorskip("torch")
    from torch.utils.checkpoint import checkpoint
    from torch.utils.flop_counter import FlopCounterMode

    function = getattr(nf, name)
    a = torch.tensor([[2.0, 0.5], [0.5, 1.0]], dtype=torch.float64, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        total = function(a).sum()
        (first,) = torch.autograd.grad(total, a, retain_graph=True)
    assert counter.get_total_flops() == 8 * 2 * 2**3  # four products each way
    torch.testing.assert_close(torch.autograd.grad(total, a)[0], first)
    again = checkpoint(function, a, use_reentrant=False).sum()
    torch.testing.assert_close(torch.autograd.grad(again, a)[0], first)
    assert torch.autograd.gradcheck(function, a)
