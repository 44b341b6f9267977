"""`explain` on nanproof's own functions: quiet at their edges, and plain outside their domain."""

import contextlib
import sys
from math import inf, nan

import numpy as np
import pytest

import nanproof as nf
from nanproof._core import routes

ROWS = [[0.0, -inf, 2.0], [-inf, -inf, -inf], [2.0, 2.0, 1.0], [3e38, -3e38, 1.0]]
PROBS = [[0.0, 0.5, 0.5], [0.0, 0.0, 0.0], [1.0, 0.0, 0.0], [0.2, 0.3, 0.5]]
VECTORS = [[0.0, 0.0, 0.0], [1e-30, 1.0, -1e38], [1e30, 1e30, 0.0], [1.0, 1.0, 1.0]]
HIDDEN = [[nan, 1.0, 2.0], [inf, -inf, 0.0], [nan, nan, 1.0], [0.0, 1.0, 2.0]]
KEEP = np.isfinite(HIDDEN)

EDGES = [
    ("replace_nan", [HIDDEN], {}),
    ("nan_to_num", [HIDDEN], {"posinf": 1.0, "neginf": -1.0}),
    ("multiply_no_nan", [[nan, inf, inf], [0.0, 0.0, 2.0]], {}),
    ("divide_no_nan", [[nan, 0.0, inf], [0.0, 0.0, 2.0]], {}),
    ("xlogx", [[0.0, 1.0, inf]], {}),
    ("xlogy", [[0.0, 0.0, 1.0], [0.0, inf, 0.0]], {}),
    ("log1mexp", [[0.0, -inf, -1e-10]], {}),
    ("softplus", [[inf, -inf, 200.0]], {}),
    ("log_sigmoid", [[inf, -inf, -200.0]], {}),
    ("logaddexp", [[inf, -inf, -inf], [inf, -inf, 1.0]], {}),
    ("logsubexp", [[1.0, -inf, inf], [1.0, -inf, 0.0]], {}),
    ("softmax", [ROWS], {}),
    ("softmax", [ROWS], {"temperature": 1e-30}),
    ("softmax", [HIDDEN], {"where": KEEP}),
    ("log_softmax", [ROWS], {}),
    ("log_softmax", [HIDDEN], {"where": KEEP}),
    ("logsumexp", [ROWS], {}),
    ("entropy", [PROBS], {}),
    ("entropy_from_logits", [ROWS], {}),
    ("kl_divergence", [PROBS, PROBS[::-1]], {}),
    ("kl_divergence_from_logits", [ROWS, ROWS[::-1]], {}),
    ("weight_entropy", [VECTORS], {"axis": -1}),
    ("cross_entropy", [ROWS, [1, 0, 0, 0]], {}),
    ("cross_entropy", [HIDDEN, [-100, 0, -100, 0]], {"where": KEEP}),
    ("nll_loss", [[[nan, -inf], [0.0, nan]], [1, 0]], {}),
    ("sigmoid_cross_entropy", [[inf, -inf, inf], [1.0, 0.0, 0.0]], {}),
    ("attention", [PROBS, PROBS, PROBS], {"where": np.tri(4, k=-1, dtype=bool)}),
    ("sqrt", [[0.0, inf, 4.0]], {}),
    ("norm", [VECTORS], {}),
    ("normalize", [VECTORS], {}),
    ("std", [VECTORS], {}),
    ("cosine_similarity", [VECTORS, VECTORS[::-1]], {}),
    ("angle", [VECTORS, VECTORS], {}),
    ("filter_logits", [[*ROWS, [inf, inf, 1.0]]], {"top_k": 1}),
    ("atan2", [[0.0, inf, 1.0], [0.0, inf, -inf]], {}),
    ("mean", [HIDDEN], {"weights": KEEP}),
    ("standardize", [VECTORS], {}),
    ("logsumexp", [ROWS], {"weights": PROBS}),
    ("logcumsumexp", [ROWS], {}),
    ("segment_softmax", [ROWS], {"segment_ids": [1, 0, -1, 1]}),
    ("js_divergence_from_logits", [ROWS, ROWS[::-1]], {}),
    ("kl_estimate", [ROWS, ROWS[::-1]], {}),
    ("power", [[0.0, 0.0, inf], [0.5, 0.0, -1.0]], {}),
    ("log_ndtr", [[inf, -inf, -200.0]], {}),
    ("log_ndtr_interval", [[-inf, 1.0, 40.0], [inf, 1.0, inf]], {}),
    ("log_rising_factorial", [[inf, 1e30], [0.0, 2.0]], {}),
    ("matrix_sqrt", [[np.eye(2), np.ones((2, 2))]], {}),
    ("polar", [np.eye(2)], {}),
    ("rotation_matrix", [[0.0, 0.0, 0.0]], {}),
    ("rotation_vector", [np.eye(3)], {}),
]


@contextlib.contextmanager
def nothing_compiled():
    """Spare the untraced run a compilation for each function. The suite checks their kernels."""
    jax = sys.modules.get("jax")
    with routes.suspended(), jax.disable_jit() if jax else contextlib.nullcontext():
        yield


@pytest.mark.parametrize(("name", "args", "options"), EDGES, ids=[edge[0] for edge in EDGES])
def test_quiet_at_the_edges(any_ops, name, args, options):
    def loss(*arrays):
        values = getattr(nf, name)(*arrays, **options)
        # Infinities of both signs would make the sum NaN, which would be this function's fault.
        return any_ops.sum(any_ops.where(values > 0, values, -values))

    with nothing_compiled():
        report = nf.explain(loss, *map(any_ops.array, args))
    assert report.ok, str(report)


def test_the_untraced_run_takes_the_kernels(any_ops, taken):
    x = any_ops.array([0.0, 1.0])
    assert nf.explain(lambda x: any_ops.sum(nf.xlogx(x)), x).ok
    expected = {"formula"} if any_ops.name == "numpy" else {"formula", "kernel"}
    assert {route.name for route in taken} == expected


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("xlogx", [[1.0, -1.0]]),
        ("sqrt", [[1.0, -1.0]]),
        ("log1mexp", [[-1.0, 1.0]]),
        ("entropy", [[1.5, -0.5]]),
        ("divide_no_nan", [[1.0, inf], [1.0, inf]]),
    ],
)
def test_input_outside_the_domain_blames_the_calling_line(any_ops, blames, name, args):
    def loss(*arrays):
        values = getattr(nf, name)(*arrays)  # fault
        return any_ops.sum(values)

    report = nf.explain(loss, *map(any_ops.array, args))
    blames(report, "forward", f"nanproof.{name}")
    assert "outside its domain" in str(report)


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "entropy_from_logits", "xlogx", "norm"])
def test_a_nan_that_passes_through_is_blamed_on_its_origin(any_ops, blames, name):
    def result(x):
        logs = any_ops.log(x)  # fault
        return [getattr(nf, name)(logs)]

    blames(nf.explain(result, any_ops.array([2.0, -1.0])), "forward", "log")
    assert nf.explain(getattr(nf, name), any_ops.array([2.0, nan])).phase == "input"


LOUD = {
    "softmax": nf.softmax,
    "logcumsumexp": lambda x: -nf.softplus(-nf.logcumsumexp(x)),
    "entropy_from_logits": nf.entropy_from_logits,
    "cross_entropy": lambda x: nf.cross_entropy(x, [1]),
    "kl_divergence_from_logits": lambda x: nf.kl_divergence_from_logits([0.0, 0.0], x),
    "attention": lambda x: nf.attention([[1.0]], [[1.0], [2.0]], [[1.0], [2.0]], bias=x),
    "normalize": nf.normalize,
    "standardize": nf.standardize,
}


@pytest.mark.parametrize("name", LOUD)
def test_an_overflow_is_blamed_on_the_operation_that_made_it(any_ops, blames, name):
    def loss(x):
        logits = any_ops.exp(x)  # fault
        return any_ops.sum(LOUD[name](logits))

    report = nf.explain(loss, any_ops.array([[1.0, 100.0]]))
    blames(report, report.phase, "exp")
    assert "exp overflowed float32" in str(report)
    given = nf.explain(lambda x: any_ops.sum(LOUD[name](x)), any_ops.array([[1.0, inf]]))
    assert given.phase == "input", str(given)


def test_an_overflow_is_blamed_with_no_gradient_but_not_where_it_is_excluded(any_ops, blames):
    def probs(x, keep):
        logits = any_ops.exp(x)  # fault
        return nf.softmax(logits, where=keep)

    x = any_ops.array([1.0, 100.0])
    blames(nf.explain(probs, x, np.array([True, True])), "forward", "exp")
    assert nf.explain(probs, x, np.array([True, False])).ok


def test_a_vector_has_no_use_for_minus_infinity(any_ops):
    report = nf.explain(lambda x: any_ops.sum(nf.normalize(x)), any_ops.array([1.0, -inf]))
    assert report.phase == "input", str(report)


def test_an_infinity_that_was_written_blames_the_loss_that_refuses_it(ops, blames):
    def loss(x):
        forced = ops.where(x > 1, inf, x)
        return nf.cross_entropy(forced, [1])  # fault

    report = nf.explain(loss, ops.array([[0.0, 2.0]]))
    blames(report, "forward", "nanproof.cross_entropy")
    assert "takes it for an overflow" in str(report)


def test_an_exact_infinity_that_the_caller_spoils(any_ops, blames):
    def result(x):
        logs = nf.log_softmax(x)
        return [logs * any_ops.exp(x)]  # fault

    blames(nf.explain(result, any_ops.array([1.0, -inf])), "forward", "mul")


def test_apply_where_guards_one_side_only(ops, blames):
    def root(x):
        return ops.sqrt(x)  # fault

    def loss(x):
        return ops.sum(nf.apply_where(x >= 0, root, x))

    assert nf.explain(loss, ops.array([4.0, -1.0])).ok
    blames(nf.explain(loss, ops.array([0.0, -1.0])), "backward", "sqrt")


def test_a_sampler_that_refuses_a_row(any_ops, blames):
    def draw(x):
        logits = any_ops.log(x)  # fault
        return nf.sample(logits, seed=0)

    with pytest.raises(ValueError, match="NaN") as caught:
        nf.explain(draw, any_ops.array([1.0, -1.0]))
    blames(caught.value.explanation, "forward", "log")
