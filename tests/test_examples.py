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
