"""What is particular to NumPy: the traced subclass, and code that sheds it."""

import sys
from math import inf

import numpy as np
import pytest

from nanproof import explain


def test_an_all_masked_row(blames):
    def softmax(x, keep):
        x = np.where(keep, x, -inf)
        shifted = x - x.max(-1, keepdims=True)  # fault
        return np.exp(shifted) / np.exp(shifted).sum(-1, keepdims=True)

    x = np.ones((2, 2))
    assert explain(softmax, x, np.eye(2, dtype=bool)).ok
    blames(explain(softmax, x, np.array([[True], [False]])), "forward", "sub")


def test_writes_and_views(blames):
    def result(x):
        table = np.zeros_like(x)
        table[0] = np.log(x[0])
        table[1] = x[1]
        np.sqrt(table.T[:, 1], out=table.T[:, 1])  # fault
        table[0] = 0
        x *= 2
        return table[::-1].copy().reshape(-1)[[0, 3]]

    x = -np.array([[1.0, 2.0], [3.0, 4.0]])
    report = explain(result, x)
    blames(report, "forward", "sqrt")
    assert "sqrt(-3.0)" in str(report)
    assert x.tolist() == [[-1, -2], [-3, -4]]


def test_functions_and_methods(blames):
    def result(x):
        spread = x.std(0)
        scaled = (x - x.mean(0)) / spread  # fault
        return np.einsum("ij,kj->ik", np.clip(scaled, -3, 3), np.stack([spread, spread]))

    report = explain(result, np.array([[1.0, 2.0], [1.0, 3.0]]))
    blames(report, "forward", "div")
    assert "nf.divide_no_nan" in str(report)


def test_untraced_arrays_are_explained_by_their_warnings(blames):
    def result(values):
        weights = np.exp(np.asarray(values))  # fault
        return weights / weights.sum()

    report = explain(result, [1.0, 1000.0])
    blames(report, "forward", "exp")
    assert "likeliest" in str(report)


def test_a_nan_input_that_sheds_the_subclass():
    report = explain(lambda x: np.asarray(x).sum(), np.array([np.nan, 1.0]))
    assert report.phase == "input"
    assert "x holds 1 NaN" in str(report)


def test_an_untraced_nan_that_is_discarded_is_no_fault():
    assert explain(lambda x: np.nan_to_num(np.log(np.asarray(x))), np.array([-1.0])).ok


def test_scipy_functions(blames):
    special = pytest.importorskip("scipy.special")

    def result(x):
        return special.logit(x) * 2  # fault

    blames(explain(result, np.array([0.5, 2.0])), "forward", "logit")


def test_settings_and_the_generator_are_left_alone():
    state = np.random.get_state()  # noqa: NPY002
    with np.errstate(all="raise"):
        report = explain(lambda x: np.log(x - np.random.rand()), np.zeros(1))  # noqa: NPY002
        assert set(np.geterr().values()) == {"raise"}
    assert report.op == "log"
    assert (np.geterrcall(), sys.getprofile()) == (None, None)
    np.testing.assert_equal(np.random.get_state(), state)  # noqa: NPY002
