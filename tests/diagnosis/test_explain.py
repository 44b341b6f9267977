"""The same faults, with the same verdicts, on every framework."""

import collections
import dataclasses
import subprocess
import sys
from math import inf, nan

import numpy as np
import pytest

from nanproof import explain


def test_log_of_a_negative(any_ops, blames):
    def loss(x):
        shifted = x - 2
        logs = any_ops.log(shifted)  # fault
        return any_ops.sum(logs * 3)

    report = explain(loss, any_ops.array([3.0, 4.0, 0.5, 1.0]))
    blames(report, "forward", "log")
    assert "log(-1.5) = nan at index (2,)" in str(report)


def test_zero_times_log_of_zero(any_ops, blames):
    def entropy(p):
        logs = any_ops.log(p)  # fault
        terms = p * logs
        return -any_ops.sum(terms)

    report = explain(entropy, any_ops.array([0.5, 0.0, 0.5]))
    blames(report, "forward", "log")
    text = str(report)
    assert text.index("log(0.0) = -inf") < text.index("mul(0.0, -inf) = nan")
    assert "nf.xlogx" in text


def test_sqrt_at_zero_fails_in_backward_only(ops, blames):
    def length(x, y):
        squares = ops.sum(x * x)
        root = ops.sqrt(squares)  # fault
        return root + ops.sum(ops.sqrt(y))

    report = explain(length, ops.array([0.0, 0.0]), ops.array([1.0, 4.0]))
    blames(report, "backward", "sqrt")
    assert report.parameters == ("x",)
    assert "nf.sqrt" in str(report)
    assert "apply_where" not in str(report)


def test_an_infinite_gradient_is_a_fault(ops, blames):
    def loss(x):
        roots = ops.sqrt(x)  # fault
        return ops.sum(roots)

    blames(explain(loss, ops.array([1.0, 0.0])), "backward", "sqrt")


def test_overflow_that_a_division_turns_into_nan(any_ops, blames):
    def loss(x):
        weights = any_ops.exp(x)  # fault
        total = any_ops.sum(weights)
        return any_ops.sum(weights / total)

    report = explain(loss, any_ops.array([1.0, 100.0]))
    blames(report, "forward", "exp")
    assert "exp(100.0) = inf" in str(report)
    assert "div(inf, inf) = nan" in str(report)
    assert "nf.softmax" in str(report)


def test_overflow_that_a_softmax_turns_into_nan(ops, blames):
    def loss(x, mask):
        scale = ops.exp(x)  # fault
        scores = ops.where(mask, scale * 2, -inf)
        return ops.sum(ops.softmax(scores) * x)

    x, mask = ops.array([[1.0, 2.0, 3.0], [1.0, 100.0, 3.0]]), ops.array([False, True, True])
    blames(explain(loss, x, mask), "forward", "exp")


@pytest.mark.parametrize(("op", "x"), [("sqrt", -1.0), ("log", 0.0), ("exp", 100.0)])
def test_the_unselected_side_of_a_where(ops, blames, op, x):
    def loss(x):
        risky = getattr(ops, op)(x)  # fault
        chosen = ops.where((x > 0) & (x < 50), risky, 0.0)
        return ops.sum(chosen)

    report = explain(loss, ops.array([4.0, x]))
    if (ops.name, op) == ("tensorflow", "sqrt"):  # its kernel passes a gradient of 0 on as 0
        assert report.ok
        return
    blames(report, "backward", op)
    assert "nf.apply_where" in str(report)


@pytest.mark.parametrize("is_additive", [False, True])
def test_an_all_masked_softmax_row(ops, blames, is_additive):
    def loss(x, keep, bias):
        scores = x + bias if is_additive else ops.where(keep, x, -inf)
        weights = ops.softmax(scores)  # fault
        return ops.sum(weights * x)

    keep = np.array([[True, False], [False, False]])
    x, bias = ops.array([[1.0, 2.0], [3.0, 4.0]]), ops.array(np.where(keep, 0, -inf))
    report = explain(loss, x, ops.array(keep), bias)
    blames(report, "forward", "softmax")
    assert "a mask" in str(report)
    assert "nf.softmax" in str(report)


@pytest.mark.parametrize("bad", [nan, inf])
def test_a_bad_input(any_ops, blames, bad):
    def loss(scale, *, batch):
        doubled = scale * 2
        scaled = batch["features"][1] * doubled  # fault
        return any_ops.sum(scaled)

    batch = {"features": [None, any_ops.array([1.0, bad])], "name": "first"}
    report = explain(loss, any_ops.array([1.0, 2.0]), batch=batch)
    blames(report, "input", "mul")
    assert "batch['features'][1] holds" in str(report)
    assert "first at index (1,)" in str(report)


def test_a_nan_in_a_numpy_batch(ops, blames):
    def loss(weights, batch):
        products = weights * (weights.new_tensor(batch) if ops.name == "torch" else batch)  # fault
        return ops.sum(products)

    report = explain(loss, ops.array([1.0, 2.0]), np.array([1.0, nan], np.float32))
    blames(report, "input")
    assert "batch holds 1 NaN" in str(report)


def test_a_nan_in_a_captured_array(any_ops, blames):
    table = any_ops.array([nan, 1.0])

    def loss():
        scaled = table * 2  # fault
        return any_ops.sum(scaled)

    report = explain(loss)
    if any_ops.name == "numpy":  # only arguments are traced, and this makes no warning
        assert not report.ok
    else:
        blames(report, "input")
        assert "table holds 1 NaN" in str(report)


@pytest.mark.parametrize("style", ["where", "additive", "log"])
def test_quiet_on_a_healthy_masked_softmax(ops, style):
    keep = np.array([[True, False, True], [False, False, True]])
    bias, ones = ops.array(np.where(keep, 0, -inf)), ops.array(keep * 1.0)

    def loss(x):
        if style == "where":
            scores = ops.where(ops.array(keep), x, -inf)
        else:
            scores = x + (bias if style == "additive" else ops.log(ones))
        return ops.sum(ops.softmax(scores) * x)

    report = explain(loss, ops.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]))
    assert report.ok, str(report)
    assert (report.phase, report.op, report.filename, report.lineno) == (None,) * 4
    assert "1 checked" in str(report)


def test_a_mask_may_reach_the_result(ops):
    def log_probs(x, keep):
        return ops.log_softmax(ops.where(keep, x, -inf))

    report = explain(log_probs, ops.array([1.0, 2.0]), ops.array([True, False]))
    assert report.ok, str(report)
    assert "deliberate" in str(report)


def test_an_overflow_beside_a_mask_is_still_found(any_ops, blames):
    def scores(x, keep):
        large = any_ops.exp(x)  # fault
        return {"scores": [any_ops.where(keep, -large, -inf)]}

    report = explain(scores, any_ops.array([1.0, 100.0]), any_ops.array([False, True]))
    blames(report, "forward", "exp")


def test_a_mask_that_reaches_a_gradient_is_a_fault(ops, blames):
    bias = ops.array([0.0, -inf])

    def loss(x, temperature):
        scores = (x + bias) * temperature  # fault
        return ops.sum(ops.softmax(scores) * x)

    report = explain(loss, ops.array([1.0, 2.0]), ops.array(2.0))
    blames(report, "backward", "mul")
    assert report.parameters == ("temperature",)


def test_an_earlier_nan_that_is_discarded_is_not_blamed(any_ops, blames):
    def result(x):
        harmless = any_ops.where(x > 0, any_ops.log(x), 0.0)
        ratio = harmless / (x - 1)  # fault
        return ratio * 2

    blames(explain(result, any_ops.array([-1.0, 1.0, 2.0])), "forward", "div")


def test_the_operands_are_those_of_an_entry_that_counts(any_ops):
    report = explain(lambda x: any_ops.log(x)[1:], any_ops.array([-3.0, 1.0, -5.0]))
    assert "log(-5.0) = nan at index (2,)" in str(report)


def test_the_same_operation_on_two_lines(ops, blames):
    def loss(x):
        unused = ops.sqrt(x)
        used = ops.sqrt(x)  # fault
        unused = ops.sqrt(x)  # noqa: F841
        return ops.sum(used)

    blames(explain(loss, ops.array([0.0, 1.0])), "backward")


@pytest.mark.parametrize("size", [3, 80])
def test_entries_are_followed_through_moves_and_products(any_ops, size):
    """Two lines spoil a random row each. The one whose row is returned is to blame."""
    rng = np.random.default_rng(size)

    def pipeline(a, b, weights, row):
        first = any_ops.log(a)
        second = any_ops.sqrt(b)
        joined = any_ops.transpose(any_ops.concat([first, second], 0))
        mixed = any_ops.transpose(any_ops.matmul(weights, joined))
        return any_ops.max(mixed * 2, 1)[row] + any_ops.sum(mixed, 1)[row : row + 1]

    for _ in range(2):
        a, b, weights = rng.uniform(1, 2, (3, size, size))
        i, j, column = (int(n) for n in rng.integers(size, size=3))
        a[i, column] = b[j, column] = -1
        arrays = [any_ops.array(x) for x in (a, b, weights)]
        for row, op in [(i, "log"), (size + j, "sqrt"), ((i + 1) % size, None)]:
            report = explain(lambda *args: [pipeline(*args)], *arrays, row)
            assert report.op == op, str(report)


@pytest.mark.parametrize(("dtype", "large"), [("float16", 20.0), ("bfloat16", 100.0)])
def test_half_precision(ops, blames, dtype, large):
    def loss(x):
        weights = ops.exp(x)  # fault
        return ops.sum(weights / ops.sum(weights))

    blames(explain(loss, ops.cast(ops.array([1.0, large]), getattr(ops, dtype))), "forward", "exp")


def test_a_cast_that_overflows(any_ops, blames):
    def result(x):
        half = any_ops.cast(x, any_ops.float16)  # fault
        return half - half

    report = explain(result, any_ops.array([1.0, 1e5]))
    blames(report, "forward")
    assert "overflowed" in str(report)


def test_a_nan_constant(any_ops, blames):
    def result(x):
        marked = any_ops.where(x > 0, x, nan)  # fault
        return marked + 1

    blames(explain(result, any_ops.array([1.0, -1.0])), "forward")


def test_records_and_named_tuples_as_arguments(ops):
    Pair = collections.namedtuple("Pair", "left right")

    def loss(pair, power):
        return ops.sum(ops.sqrt(pair.right) + pair.left) * float(power)

    report = explain(loss, Pair(ops.array([0.0]), ops.array([0.0])), power=2.0)
    assert report.parameters == ("pair.right",)


def test_a_dataclass_argument(any_ops):
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: object

    report = explain(lambda batch: batch.x * 2, Batch(any_ops.array([nan])))
    assert report.phase == "input"
    assert "batch.x" in str(report)


def test_a_result_that_became_a_python_number(any_ops, blames):
    def loss(x):
        logs = any_ops.log(x)  # fault
        return np.asarray(any_ops.sum(logs)).item()

    blames(explain(loss, any_ops.array([-1.0, 1.0])), "forward", "log")


def test_an_exception_is_passed_on_with_the_findings(any_ops, blames):
    error = KeyError("no such token")

    def step(x):
        weights = any_ops.exp(x)  # fault
        weights / any_ops.sum(weights)
        raise error

    with pytest.raises(KeyError) as caught:
        explain(step, any_ops.array([1.0, 100.0]))
    assert caught.value is error
    blames(error.explanation, "forward", "exp")
    assert "exp(100.0) = inf" in error.__notes__[-1]


def test_an_exception_with_nothing_found(any_ops):
    with pytest.raises(ZeroDivisionError) as caught:
        explain(lambda x: (x * 2, 1 / 0), any_ops.array([1.0]))
    assert caught.value.explanation.ok


def test_the_function_runs_once(any_ops):
    calls = []
    explain(lambda x: calls.append(1) or any_ops.sum(any_ops.sqrt(x)), any_ops.array([0.0]))
    assert calls == [1]


def test_a_framework_function_is_blamed_on_the_call_of_explain(any_ops, blames):
    report = explain(any_ops.log, any_ops.array([-1.0]))  # fault
    blames(report, "forward", "log")


def test_fn_must_be_callable():
    with pytest.raises(TypeError, match=r"explain\(f, x\)"):
        explain(np.ones(2))


def test_numpy_alone_imports_no_framework():
    code = (
        "import sys, numpy as np; from nanproof import explain, check_finite;"
        "assert explain(np.log, np.array([-1.0])).op == 'log'; check_finite([np.ones(2)]);"
        "assert not {'torch', 'jax', 'tensorflow', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
