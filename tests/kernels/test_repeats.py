"""A torch call like an earlier one skips its checks, and nothing else may differ."""

import contextlib
import inspect
import math

import pytest

import nanproof as nf
from frameworks import normal

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from nanproof._backends.torch import kernels, repeats  # noqa: E402


def leaf(seed=0, shape=(4, 6)):
    return torch.from_numpy(normal(*shape, seed=seed)).requires_grad_()


@pytest.fixture(autouse=True)
def long_ways(monkeypatch):
    """The launches that were not repeats."""
    seen, launch = [], kernels.launch
    monkeypatch.setattr(kernels, "launch", lambda *given: seen.append(given) or launch(*given))
    repeats.known.clear()
    return seen


CALLS = {
    "a number": (lambda x, y: nf.softmax(x, temperature=0.5), lambda x, y: (2 * x).softmax(-1)),
    "one moves": (lambda x, y: nf.logaddexp(x.detach(), y), lambda x, y: x.detach().logaddexp(y)),
    "broadcast": (lambda x, y: nf.logaddexp(x, y[0]), lambda x, y: x.logaddexp(y[0])),
    "a mask": (lambda x, y: nf.sum(x, where=y > 0), lambda x, y: (x * (y > 0)).sum(-1)),
    "labels": (
        lambda x, y: nf.cross_entropy(x, y.argmax(-1)),
        lambda x, y: functional.cross_entropy(x, y.argmax(-1)),
    ),
}


@pytest.mark.parametrize("shape", [(4, 6), (4, 256)])
@pytest.mark.parametrize("name", CALLS)
def test_a_repeat_takes_the_new_values_and_runs_no_check(name, shape, long_ways):
    def results(call, seed):
        x, y = leaf(seed, shape), leaf(seed + 9, shape)
        value = call(x, y)
        return value, torch.autograd.grad(value.sin().sum(), (x, y), materialize_grads=True)

    ours, theirs = CALLS[name]
    for seed in range(3):
        long_ways.clear()
        with nf.record_routes() as routes:
            assert_close(results(ours, seed), results(theirs, seed))
        assert [route.name for route in routes] == ["kernel"] * 2
    assert not long_ways


def test_a_tensor_that_was_first_passed_twice():
    x, y = leaf(0), leaf(1)
    for a, b in [(x, x), (x, y), (y, x), (y, y)]:
        assert_close(nf.logaddexp(a, b), a.logaddexp(b))


def test_arguments_that_are_equal_but_not_the_same():
    x = torch.full((1, 2), math.nan)
    signs = [nf.replace_nan(x, zero).signbit().all() for zero in (0.0, 0.0, -0.0, -0.0, 0.0)]
    assert signs == [False, False, True, True, False]
    nf.softmax(x, 1), nf.softmax(x, 1)
    for axis in (True, 1.0):
        with pytest.raises(TypeError, match="`axis`"):
            nf.softmax(x, axis)


def test_a_repeated_loss_still_raises_for_a_bad_value():
    x, good, bad = leaf(), torch.tensor([0, 1, 2, 3]), torch.tensor([0, 1, 2, 6])
    with nf.checks("off"):
        assert all(nf.cross_entropy(x, bad).isnan() for _ in range(2))
    with pytest.raises(ValueError, match="value 6 at index 3"):
        nf.cross_entropy(x, bad)
    weights = torch.ones(6)
    nf.cross_entropy(x, good, class_weight=weights), nf.cross_entropy(x, good, class_weight=weights)
    weights[5] = -1
    with pytest.raises(ValueError, match="`class_weight`"):
        nf.cross_entropy(x, good, class_weight=weights)


def test_a_repeat_has_second_derivatives_and_survives_hooks_and_inference_tensors():
    x, mask = leaf(), leaf(1) > -1

    def penalty(softmax, context):
        with context:
            value = softmax(x).square().sum()
        (slope,) = torch.autograd.grad(value, x, create_graph=True, retain_graph=True)
        return torch.autograd.grad(value, x, retain_graph=True), torch.autograd.grad(
            slope.norm(), x
        )

    transposing = torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.detach().t().contiguous(), lambda t: t.t()
    )
    usual = contextlib.nullcontext()
    expected = penalty(lambda x: x.masked_fill(~mask, -math.inf).softmax(-1), usual)
    for context in (usual, usual, usual, transposing):
        assert_close(penalty(lambda x: nf.softmax(x, where=mask), context), expected)
    with torch.inference_mode():
        frozen = mask.clone()
    assert_close(penalty(lambda x: nf.softmax(x, where=frozen), usual), expected)


def test_no_graph_is_built_without_grad_mode():
    x = leaf()
    assert all(nf.softplus(x).requires_grad for _ in range(2))
    with torch.no_grad():
        assert not any(nf.softplus(x).requires_grad for _ in range(2))


def test_functions_keep_their_signatures_and_do_not_share_a_limit_on_compiling():
    assert list(inspect.signature(nf.softmax).parameters)[:2] == ["x", "axis"]
    names = "softmax log_softmax logsumexp softplus log_sigmoid log_cosh norm normalize sum mean"
    x = leaf()
    for function in [getattr(nf, name) for name in names.split()]:
        assert_close(torch.compile(function, backend="eager", fullgraph=True)(x), function(x))


def test_a_checkpoint_gets_the_same_tensors_from_a_repeat_whose_loss_is_nan():
    x, y, labels = leaf(), leaf(1), torch.tensor([0, 1, 2, 3])

    def losses(x, y):
        return nf.cross_entropy(x * math.nan, labels), y.sin()

    _, sines = checkpoint(losses, x, y, use_reentrant=False)
    assert_close(torch.autograd.grad(sines.sum(), y)[0], y.cos())
