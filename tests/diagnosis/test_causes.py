"""A report names the cause: the dtype that overflowed, and the rounding that made a 0."""

import re
from math import inf

import numpy as np
import pytest

from nanproof import explain


def half(ops, values):
    return ops.cast(ops.array(values), ops.float16)


def test_an_overflow_names_the_dtype_and_its_limit(any_ops):
    single, small = any_ops.array([1.0, 100.0]), half(any_ops, [1.0, 20.0])
    assert "float32, whose largest value is 3.4028e+38" in str(explain(any_ops.exp, single))
    assert "float16, whose largest value is 65504" in str(explain(any_ops.exp, small))


def test_an_underflow_is_told_from_a_true_zero(any_ops):
    def logs(x, gate):
        weights = any_ops.exp(x)
        return any_ops.log(any_ops.transpose(weights * gate)[0])

    x, ones = any_ops.array([[1.0, 1.0], [-200.0, 1.0]]), np.ones((2, 2))
    text = str(explain(logs, x, any_ops.array(ones)))
    assert "exp(-200.0) = 0.0, an underflow in float32" in text
    assert "true 0" not in text
    # The underflow in the other column, or under a closed gate, is not the reason.
    for gate in ([[0.0, 1.0], [1.0, 1.0]], [[1.0, 1.0], [0.0, 1.0]]):
        x = any_ops.transpose(x)
        text = str(explain(logs, x, any_ops.array(gate)))
        assert "true 0" in text
        assert "underflow" not in text


def test_an_underflow_that_spoils_only_the_gradient(ops):
    report = explain(lambda x: ops.sqrt(ops.sum(x * x)), ops.array([1e-30, 0.0]))
    assert report.phase == "backward"
    assert "mul(1e-30, 1e-30) = 0.0, an underflow in float32" in str(report)
    assert "nf.sqrt" not in str(report)


def test_an_epsilon_that_is_zero_in_float16(any_ops):
    text = str(explain(lambda x: 1 / (x + 1e-8), half(any_ops, [0.0, 1.0])))
    assert "in float16, whose smallest normal value is 6.1e-05" in text
    assert "true 0" not in text
    assert "Fix" not in text


def test_a_zero_and_a_one_are_told_apart(ops):
    x = ops.array([200.0, 1.0])
    assert "= 0.0, an underflow" in str(explain(lambda x: ops.log(ops.softmax(x)), x))
    text = str(explain(lambda x: 1 / ops.log(1 + x), ops.array([1e-9, 1.0])))
    assert "= 1.0, after rounding to float32" in text
    assert "Fix" not in text


def test_no_zero_of_an_unknown_operation_is_called_true():
    torch = pytest.importorskip("torch")
    report = explain(lambda x: 1 / torch.nn.functional.silu(x), torch.tensor([-200.0]))
    assert (report.ok, "true 0" in str(report), "Fix" in str(report)) == (False, False, False)


def test_no_zero_is_called_true_once_its_origin_is_out_of_sight():
    def logs(x):
        tiny = np.exp(x)
        for _ in range(100):
            x = x + 1
        return np.log(tiny)

    assert "true 0" not in str(explain(logs, np.array([-1000.0])))


@pytest.mark.parametrize("sign", [1, -1])
def test_an_overflow_that_ends_finite_is_mentioned(any_ops, sign):
    report = explain(lambda x: x / (x * (sign * x)), half(any_ops, [300.0, 1.0]))
    assert report.ok
    assert "mul overflowed float16, whose largest value is 65504" in str(report)
    assert "No fault" not in str(report)


@pytest.mark.parametrize("style", ["lowest", "product", "infinite"])
def test_quiet_on_a_half_precision_mask_that_overflows(ops, style):
    def loss(x, hidden):
        if style == "infinite":
            scores = ops.where(hidden > 0, ops.cast(ops.array(-inf), ops.float16), x)
        else:
            scores = x + hidden * -65504 if style == "lowest" else x - hidden * 1e3 * 1e3
        return ops.softmax(scores)[0]

    report = explain(loss, half(ops, [1.0, -99.0]), half(ops, [0.0, 1.0]))
    assert re.fullmatch(r"No fault reached the result or a gradient \(. checked\)\.", str(report))
