"""The examples that need no integration; `integrations/` runs the others."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

EXAMPLES = Path(__file__).parents[1] / "examples"


def load(name, framework):
    pytest.importorskip(framework)
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_segmentation(capsys):
    losses, unlabelled = load("segmentation", "torch")["main"]()
    assert losses[-1] < losses[0] / 3
    assert unlabelled == 0
    assert "pass axis=1" in capsys.readouterr().out


def test_the_decoder_trains():
    losses = load("attention_decoder", "torch")["main"]()
    assert np.isfinite(losses).all()
    assert np.mean(losses[-10:]) < losses[0] / 5


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_masked_policy(framework):
    example, special = load("masked_policy", framework), pytest.importorskip("scipy.special")
    value, gradient = 0.0, np.zeros((3, 3))
    for row, legal in enumerate(example["LEGAL"][:2]):
        p = special.softmax(example["LOGITS"][row, legal].astype(float))
        entropy = special.entr(p).sum()
        value += (special.rel_entr(1 / len(p), p).sum() - 0.01 * entropy) / 3
        gradient[row, legal] = (p - 1 / len(p) + 0.01 * p * (np.log(p) + entropy)) / 3
    found = example[f"on_{framework}"]()
    assert_allclose(found[0], value, 1e-5)
    assert_allclose(found[1], gradient, 1e-5)


def test_grpo_gives_the_loss_of_the_completions_without_their_padding():
    example, special = load("grpo_loss", "torch"), pytest.importorskip("scipy.special")
    logits, *others = example["batch"]()
    loss = example["grpo_loss"](logits, *others)
    loss.backward()
    tokens, old, reference, rewards = (tensor.numpy() for tensor in others)
    advantages = [(rewards[0] - rewards[0].mean()) / rewards[0].std(), np.zeros(4)]
    losses = np.zeros(rewards.shape)
    for at in np.ndindex(rewards.shape):
        real, advantage = tokens[at] >= 0, advantages[at[0]][at[1]]
        rows = special.log_softmax(logits[at].detach().double().numpy()[real] / 0.7, -1)
        log_probs = rows[np.arange(real.sum()), tokens[at][real]]
        ratio, d = np.exp(log_probs - old[at][real]), reference[at][real] - log_probs
        gain = np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
        losses[at] = (0.04 * (np.expm1(d) - d) - gain).sum() / max(real.sum(), 1)
    assert_allclose(loss.item(), losses.mean(), 1e-5)
    assert logits.grad.isfinite().all()
    assert logits.grad.any(-1).tolist() == (tokens >= 0).tolist()


def test_graph_attention_leaves_an_isolated_node_at_zero():
    features, updated, gradients = load("graph_attention", "jax")["main"]()
    assert_allclose(updated[np.array([1, 3, 4])], [features[0], features[4], np.zeros(4)], 1e-6)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


def test_the_squashed_gaussian_has_the_exact_density():
    log_density, (by_mean, by_scale) = load("squashed_gaussian", "torch")["main"]()
    unsquashed, log_scale = np.array([0.8, 40.5, 0.0]), np.array([0, 0, -120])
    gaussian = -0.125 - np.log(2 * np.pi) / 2 - log_scale
    assert_allclose(log_density, gaussian + 2 * np.log(np.cosh(unsquashed)), 1e-6)
    assert_allclose(by_mean[:, 0], 2 * np.tanh(unsquashed), 1e-6)
    assert by_scale[2] == -1


def test_regression_learns_from_the_targets_that_exist():
    example = load("missing_targets", "tensorflow")
    assert_allclose(example["main"](), example["TRUE_WEIGHTS"] * [1, 1, 0], atol=0.01)


def test_whitening_has_the_slope_of_its_values():
    example, linalg = load("whitening", "torch"), pytest.importorskip("scipy.linalg")
    white, gradient = example["main"]()
    assert_allclose(white.T @ white / 6, np.eye(3), atol=1e-6)

    def corner(x):
        centred = x - x.mean(0)
        return (centred @ np.linalg.inv(linalg.sqrtm(centred.T @ centred / 6)))[0, 1]

    x, steps = np.vstack([np.diag([2, 2, 1]), -np.diag([2, 2, 1])]), 1e-6 * np.eye(18)
    slopes = [corner(x + h.reshape(6, 3)) - corner(x - h.reshape(6, 3)) for h in steps]
    assert_allclose(gradient.ravel(), np.divide(slopes, 2e-6), atol=1e-6)


def test_a_cube_is_aligned_with_finite_slopes():
    example = load("point_sets", "jax")
    turn, slopes = example["main"]()
    assert_allclose(turn, example["TURN"], atol=1e-6)
    assert_allclose(slopes.sum(1), 0, atol=1e-6)  # a shift turns nothing
    assert np.abs(slopes).max() > 0.05


def test_a_pose_is_found_from_no_rotation():
    example = load("pose", "torch")
    assert_allclose(example["main"](), [example["TURN"], example["SHIFT"]], atol=1e-4)


def test_a_truncated_normal_far_in_its_tail():
    example, stats = load("truncated_normal", "tensorflow"), pytest.importorskip("scipy.stats")
    (densities, slope), exact = example["main"](), stats.truncnorm(40, 41)
    assert_allclose(densities, exact.logpdf(example["SEEN"]), atol=3e-4)
    assert_allclose(slope, np.sum(example["SEEN"] - exact.mean()), atol=1e-4)


def test_a_negative_binomial_reaches_its_poisson_limit():
    example, stats = load("negative_binomial", "torch"), pytest.importorskip("scipy.stats")
    ours, theirs = example["main"]()
    poisson = stats.poisson.logpmf(example["COUNTS"], example["MEAN"])
    assert_allclose(ours, poisson, atol=1e-4)
    assert np.abs(theirs.numpy() - poisson).max() > 1
