"""Strided, read-only, 0-d, empty and very long input."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import normal

pytestmark = pytest.mark.usefixtures("route")


def unaligned(x):
    memory = np.empty(x.nbytes + 1, np.uint8)
    result = np.ndarray(x.shape, x.dtype, memory, 1)
    result[...] = x
    return result


VIEWS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, ::3, 1:],
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    "unaligned": unaligned,
    "big-endian": lambda x: x.astype(">f4"),
}


def textbook_log_softmax(x, axis):
    x = np.asarray(x, np.float64)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("view", VIEWS)
def test_read_only_numpy_views(view, axis):
    x = VIEWS[view](normal(18, 7, 35))
    x.flags.writeable = False
    assert_allclose(nf.log_softmax(x, axis), textbook_log_softmax(x, axis), 2e-6)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_torch_views_and_their_gradients(axis):
    torch = pytest.importorskip("torch")
    base = torch.tensor(normal(18, 7, 35), requires_grad=True)
    for view in (base.permute(2, 0, 1), base[::2, :, 1::3], base[:1].expand(3, -1, -1)):
        ours, theirs = nf.log_softmax(view, axis), torch.log_softmax(view.double(), axis).float()
        weights = torch.tensor(normal(*view.shape[::-1], seed=1)).permute(2, 1, 0)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, base, weights, retain_graph=True) for y in (ours, theirs))
        )


def test_a_0d_array_is_a_row_of_one(fw):
    x = fw.array(3.0)
    results = [f(x) for f in (nf.softmax, nf.log_softmax, nf.logsumexp, nf.entropy_from_logits)]
    assert [fw.numpy(result).tolist() for result in results] == [1, 0, 3, 0]


@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 3)])
def test_empty_arrays(fw, shape):
    x = fw.array(np.zeros(shape))
    assert tuple(nf.softmax(x).shape) == tuple(nf.xlogx(x).shape) == shape
    assert_array_equal(fw.numpy(nf.logsumexp(x)), np.full(shape[:-1], -np.inf, "f4"), strict=True)
    assert_array_equal(fw.numpy(nf.entropy_from_logits(x)), np.zeros(shape[:-1], "f4"), strict=True)


def test_a_million_entries_along_the_first_axis(fw):
    x = normal(1_000_000, 2)
    logs = textbook_log_softmax(x, 0)
    assert_allclose(fw.numpy(nf.softmax(fw.array(x), 0)), np.exp(logs), 1e-5)
    entropy = -(np.exp(logs) * logs).sum(0)
    assert_allclose(fw.numpy(nf.entropy_from_logits(fw.array(x), 0)), entropy, 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_numpy_neither_warns_nor_raises_at_the_edges(dtype):
    edges = np.array([-np.inf, -6e4, -1, 0, 1e-7, 1, 6e4, np.inf, np.nan], dtype)
    x, y = np.meshgrid(edges, edges)
    unary = "xlogx log1mexp softplus softmax log_softmax logsumexp entropy norm std weight_entropy"
    binary = "xlogy logaddexp logsubexp divide_no_nan kl_divergence angle kl_divergence_from_logits"
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        results = [getattr(nf, name)(x) for name in unary.split()]
        results += [getattr(nf, name)(x, y) for name in binary.split()]
        results.append(nf.cross_entropy(x, np.arange(9), reduction="none"))
        draws = nf.sample(y, seed=0, top_p=0.5, on_invalid=-1)
    assert all(np.isnan(result).any() for result in results)
    assert draws[0] == draws[-1] == -1
