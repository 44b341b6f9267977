"""What is particular to MLX. The suite holds its values and gradients to the oracle."""

import numpy as np
import pytest

import nanproof as nf

mx = pytest.importorskip("mlx.core")
nn = pytest.importorskip("mlx.nn")
optimizers = pytest.importorskip("mlx.optimizers")


def test_a_masked_row_has_no_nan_under_grad_vmap_and_compile():
    x = mx.array([[0.0, 0.0], [-mx.inf, -mx.inf]])
    gradient = mx.grad(lambda x: nf.softmax(x)[..., 0].sum())
    for transformed in (gradient, mx.vmap(gradient), mx.compile(gradient)):
        assert transformed(x).tolist() == [[0.25, -0.25], [0, 0]]


def test_a_model_trains_through_padding_that_holds_nan():
    rng = np.random.default_rng(0)
    x, labels = mx.array(rng.normal(size=(16, 4))), mx.array(rng.integers(0, 2, 16))
    model, optimizer = nn.Linear(4, 3), optimizers.SGD(0.5)

    def loss(model):
        padded = model(x) + mx.array([0, 0, mx.nan])
        return nf.cross_entropy(padded, labels, where=[True, True, False])

    losses = []
    for _ in range(10):
        value, gradients = nn.value_and_grad(model, loss)(model)
        optimizer.update(model, gradients)
        losses.append(value.item())
    assert losses == sorted(losses, reverse=True)
    nf.check_finite(model.parameters())


def test_a_bad_label_raises_in_eager_code_and_is_nan_under_vmap():
    logits, labels = mx.zeros((2, 1, 3)), mx.array([[0], [7]])
    with pytest.raises(ValueError, match="value 7"):
        nf.cross_entropy(logits, labels)
    assert mx.isnan(mx.vmap(nf.cross_entropy)(logits, labels)).tolist() == [False, True]


def test_draws_follow_the_stream_and_mlxs_own_generator():
    logits = np.random.default_rng(0).normal(size=(50, 9)).astype("float32")
    assert nf.sample(mx.array(logits), seed=3).tolist() == nf.sample(logits, seed=3).tolist()

    def drawn(seed):
        mx.random.seed(seed)
        return nf.sample(mx.array(logits)).tolist()

    assert drawn(0) == drawn(0) != drawn(1)
    by_key = [nf.sample(mx.array(logits), seed=mx.random.key(n)).tolist() for n in (0, 0, 1)]
    assert by_key[0] == by_key[1] != by_key[2]


def test_the_watcher_refuses_what_it_cannot_read():
    with pytest.raises(TypeError, match=r"mlx\.core"):
        nf.watch(lambda x: mx.sqrt(x).sum())(mx.array([-1.0]))
