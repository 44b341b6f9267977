"""Every function takes the route that the docs promise, and says so."""

import inspect
import itertools
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nanproof as nf
from frameworks import FRAMEWORKS, normal
from nanproof._calls.rows import elementwise, over_rows
from nanproof._core.op import op
from nanproof_conformance._records import RECORDS
from sampled import one_in
from suite_calls import run_call, suite_calls

# A selection is left to the framework where that is quicker, and products have their own routes.
ONE_ROUTE = [name for name, r in RECORDS.items() if name != "apply_where" and r.form != "head"]
LOSSES = [
    name
    for name, record in RECORDS.items()
    if "reduction" in inspect.signature(getattr(nf, name)).parameters
]


def assert_kernels(framework, mode, call):
    if framework == "numpy":
        call = replace(call, quantities=("value",))
    with nf.record_routes() as routes:
        run_call(framework, mode, call)
    directions = {"forward", "backward"} if "reverse" in call.quantities else {"forward"}
    assert {(r.direction, r.name) for r in routes} == {(d, "kernel") for d in directions}, routes
    return routes


@pytest.mark.parametrize("framework", ["numpy", "torch", "tensorflow"])
@pytest.mark.parametrize("name", ONE_ROUTE)
def test_eager_calls_run_kernels_with_every_option(name, framework):
    pytest.importorskip(framework)
    for call in suite_calls(name).values():
        routes = assert_kernels(framework, "eager", call)
        if name in LOSSES:
            assert {route.operation for route in routes} == {name}
            assert max(route.launches for route in routes) <= 2


@pytest.mark.parametrize(
    ("name", "dtype"), one_in(4, itertools.product(ONE_ROUTE, ["float16", "bfloat16", "float64"]))
)
def test_every_dtype_has_kernels(name, dtype):
    pytest.importorskip("torch")
    assert_kernels("torch", "eager", *suite_calls(name, ["rows"], dtype).values())


@pytest.mark.parametrize("name", one_in(3, ONE_ROUTE))
def test_jax_jit_runs_kernels_on_large_arrays(name):
    pytest.importorskip("jax")
    assert_kernels("jax", "jit", next(iter(suite_calls(name, ["large"]).values())))


@pytest.mark.parametrize("name", one_in(3, ONE_ROUTE[::-1]))
def test_torch_compile_runs_kernels(name, monkeypatch):
    torch = pytest.importorskip("torch")
    compile_with = torch.compile  # Inductor would only call the same operators, more slowly
    monkeypatch.setattr(torch, "compile", lambda f, **o: compile_with(f, backend="aot_eager", **o))
    assert_kernels("torch", "compile", *suite_calls(name, ["rows"]).values())


@pytest.mark.parametrize(
    "name",
    [
        "softmax",
        "log_softmax",
        "logsumexp",
        "entropy_from_logits",
        "cross_entropy",
        "xlogx",
        "entropy",
        "weight_entropy",
    ],
)
def test_tensorflow_graphs_take_plain_steps_first(name, taken):
    pytest.importorskip("tensorflow")
    for call in suite_calls(name).values():
        if "weights" not in call.arrays:
            run_call("tensorflow", "function", replace(call, quantities=("value",)))
    assert {route.name for route in taken} == {"graph"}


def test_apply_where_selects_by_the_quicker_route(fw, taken):
    for rows, on_torch in [(2, "native"), (200, "kernel")]:
        taken.clear()
        x = fw.array(normal(rows, 100))
        nf.apply_where(x > 0, lambda inside: inside, x)
        select = {"torch": on_torch, "jax": "native"}.get(fw.name, "kernel")
        assert [route.name for route in taken] == ["kernel", select, select]


def test_attention_is_torchs_own_only_where_that_is_right(taken):
    fw = FRAMEWORKS["torch"]()
    x = fw.array(normal(2, 4, 3))
    fw.gradients(lambda x: nf.attention(x, x, x, causal=True), x)
    assert [(r.direction, r.name) for r in taken] == [("forward", "native"), ("backward", "native")]
    taken.clear()
    nf.attention(x * 1e30, x * 1e30, x)
    assert [(r.operation, r.name) for r in taken] == [
        ("attention", "formula"),
        ("strict_softmax", "kernel"),
    ]
    assert "overflow" in taken[0].reason


def test_the_formula_gives_its_reason(taken):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    torch.vmap(nf.softmax)(torch.zeros(2, 3))
    jax.jit(lambda x: nf.softmax(x))(np.zeros((2, 3), "f4"))
    nf.softmax(np.zeros((0, 3)))
    assert {route.name for route in taken} == {"formula"}
    for route, cause in zip(taken, ["transform", "small", "empty"], strict=True):
        assert cause in route.reason


def test_records_nest_and_end_with_their_block():
    with nf.record_routes() as outer:
        with nf.record_routes() as inner:
            nf.sqrt(np.ones(2))
        nf.xlogx(np.ones(2))
    nf.softplus(np.ones(2))
    assert inner == [nf.Route("sqrt", "forward", "kernel", "", 1)]
    assert [route.operation for route in outer] == ["sqrt", "xlogx"]


@op("elementwise")
def _damped(backend, x, rate):
    return x * backend.xp.exp(rate * x) + backend.xp.expm1(-x)


@op("row")
def _centred(backend, x):
    return x - backend.sum(x) / backend.sum(backend.xp.ones_like(x))


def test_a_declaration_is_all_that_a_new_function_needs(ad, taken):
    x, rate = normal(128, 128), np.float32(0.3)
    slopes = ad.gradients(
        lambda x, rate: over_rows(_centred, {"x": elementwise(_damped, x=x, rate=rate)}, 0) * x,
        ad.array(x),
        ad.array(rate),
    )
    assert [route.name for route in taken] == ["kernel"] * 4
    x = x.astype(float)
    damped, centred = x * np.exp(rate * x) + np.expm1(-x), x - x.mean(0)
    by_x = damped - damped.mean(0) + centred * ((1 + rate * x) * np.exp(rate * x) - np.exp(-x))
    assert_allclose(ad.numpy(slopes[0]), by_x, 1e-4, 1e-5)
    assert_allclose(ad.numpy(slopes[1]), (centred * x * x * np.exp(rate * x)).sum(), 1e-5)
