"""`Categorical` against torch's own, on the classes that are live."""

import functools
import math

import pytest

import nanproof as nf

torch = pytest.importorskip("torch")

from torch import distributions  # noqa: E402
from torch.distributions import kl_divergence  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from nanproof.torch import Categorical  # noqa: E402

pytestmark = pytest.mark.usefixtures("formulas")

INF, NAN = math.inf, math.nan


def figures(p, q, value):
    return p.log_prob(value), p.entropy(), kl_divergence(p, q)


def with_gradients(results, x):
    total = sum((result * (i + 1)).sum() for i, result in enumerate(results))
    return results, torch.autograd.grad(total, x)


@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (0,)])
def test_it_agrees_with_torch(kind, batch):
    x = torch.rand(2, *batch, 4, dtype=torch.float64, requires_grad=True)
    value, found = torch.randint(4, (5, *batch)), []
    for family in (Categorical, functools.partial(distributions.Categorical, validate_args=False)):
        p, q = family(**{kind: x[0]}), family(**{kind: x[1]})
        wide = p.expand((5, *batch))
        results = *figures(p, q, value), *figures(wide, q, value), p.probs, wide.logits
        found.append((with_gradients(results, x), p.mode, p.enumerate_support(), p.param_shape))
    assert_close(*found)
    assert Categorical(x[0]).expand((5, *batch)).sample((2, 1)).shape == (2, 1, 5, *batch)


@pytest.mark.parametrize(
    ("kind", "filler", "masked"),
    [("logits", -INF, False), ("logits", NAN, True), ("probs", NAN, True), ("probs", -INF, True)],
)
def test_an_excluded_class_does_not_exist(kind, filler, masked):
    x = torch.rand(2, 3, 4, dtype=torch.float64, requires_grad=True)
    value = torch.tensor([0, 3, 1])
    expected = figures(*(distributions.Categorical(**{kind: part}) for part in x), value)
    padded = torch.cat([x, torch.full((2, 3, 1), filler)], -1)
    mask = torch.arange(5) < 4 if masked else None
    p, q = (Categorical(**{kind: part}, mask=mask) for part in padded)
    assert_close(with_gradients(figures(p, q, value), x), with_gradients(expected, x))
    assert p.log_prob(torch.tensor(4)).tolist() == [-INF] * 3
    assert p.sample((200,)).max() == 3


def test_a_probability_of_zero_is_not_clipped():
    probs = torch.tensor([0.0, 1.0, 3.0], requires_grad=True)
    p = Categorical(probs)
    assert_close(p.log_prob(torch.arange(3)), torch.tensor([0, 0.25, 0.75]).log())
    (gradient,) = torch.autograd.grad(p.log_prob(torch.tensor(1)), probs, retain_graph=True)
    assert_close(gradient, torch.tensor([-0.25, 0.75, -0.25]))
    assert torch.autograd.grad(p.entropy(), probs)[0].isfinite().all()


@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_infinite_classes_share_the_draws_and_make_the_rest_nan(kind):
    x = torch.tensor([[1.0, INF, 5.0, INF], [1.0, 1.0, 1.0, 1.0]], requires_grad=True)
    p = Categorical(**{kind: x})
    results, (gradient,) = with_gradients(
        figures(p, Categorical(torch.ones(4)), torch.tensor(1)), x
    )
    for result in (*results, p.probs.sum(1), p.logits.sum(1), gradient.sum(1)):
        assert result.isnan().tolist() == [True, False]
    assert set(p.sample((50,))[:, 0].tolist()) == {1, 3}
    assert p.mode.tolist() == [1, 0]


def test_the_third_argument_is_torchs():
    logits, value = torch.tensor([1.0, 2.0, 3.0]), torch.tensor(0)
    ours, theirs = (kind(None, logits, False) for kind in (Categorical, distributions.Categorical))
    assert_close(ours.log_prob(value), theirs.log_prob(value))


@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_a_row_with_every_class_masked_is_padding(kind):
    x = torch.full((1, 2), NAN, requires_grad=True)
    p = Categorical(**{kind: x}, mask=torch.tensor([[False]]))
    with pytest.raises(ValueError, match="no class left"):
        p.sample()
    with nf.checks("off"):
        draw = p.sample()
    assert draw.tolist() == [-1]
    zeros = (torch.zeros(1),) * 3, (torch.zeros(1, 2),)
    assert_close(with_gradients(figures(p, p, draw), x), zeros)


def test_the_divergence_is_registered_beside_torchs_class():
    logits = torch.tensor([0.0, 0.0, -INF], requires_grad=True)
    ours, theirs = Categorical(logits=logits), distributions.Categorical(torch.tensor([1.0, 0, 0]))
    assert kl_divergence(ours, theirs) == INF
    divergence = kl_divergence(theirs, ours)
    assert_close(divergence, torch.tensor(math.log(2)))
    assert_close(torch.autograd.grad(divergence, logits)[0], torch.tensor([-0.5, 0.5, 0]))


def test_draws_follow_the_probabilities_and_torchs_seed():
    p = Categorical(torch.tensor([[1.0, 3.0], [9.0, 1.0]]))
    draws = p.sample((4000,))
    assert_close(draws.float().mean(0), torch.tensor([0.75, 0.1]), atol=0.03, rtol=0)
    assert not torch.equal(p.sample((4000,)), draws)
    torch.manual_seed(0)
    assert torch.equal(p.sample((4000,)), draws)


def test_halves_keep_their_dtype():
    p = Categorical(logits=torch.randn(3).bfloat16())
    assert {x.dtype for x in (*figures(p, p, p.sample()), p.probs, p.logits)} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: Categorical(), ValueError, "either `probs` or `logits`"),
        (lambda x: Categorical(x, x), ValueError, "not both"),
        (lambda x: Categorical(x[0]), ValueError, "needs an axis of classes"),
        (lambda x: Categorical(x, None, x > 0), TypeError, "Pass a mask by its name"),
        (lambda x: Categorical(x - torch.arange(3), None, True), ValueError, "parameter probs"),
        (lambda x: Categorical(x, mask=x), TypeError, "may be additive"),
        (lambda x: Categorical(x, mask=[True] * 2), ValueError, r"`mask` has shape \(2,\)"),
        (
            lambda x: Categorical(x * torch.tensor([1, 1, -1]), validate_args=True),
            ValueError,
            "parameter probs",
        ),
        (lambda x: Categorical(logits=x * NAN, validate_args=True), ValueError, "parameter logits"),
        (lambda x: Categorical(x).log_prob(torch.tensor(3)), ValueError, r"in \[0, 3\)"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3))
