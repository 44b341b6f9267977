"""`explain` and `check_finite` among the things that a real program holds."""

import types

import numpy as np
import pytest

import nanproof as nf

CANCELLATIONS = {
    "one-pass variance": ([1000, 1000.1], lambda ops, x: ops.mean(x * x) - ops.mean(x) ** 2),
    "a sine from a cosine": ([1, 1e-4], lambda ops, x: 1 - (x / ops.sqrt(ops.sum(x * x)))[0] ** 2),
}


@pytest.mark.parametrize("name", CANCELLATIONS)
def test_a_zero_that_cancellation_made_gets_no_cure(ops, name):
    values, square = CANCELLATIONS[name]
    text = str(nf.explain(lambda x: ops.sqrt(square(ops, x)), ops.array(np.float32(values))))
    assert "by cancellation" in text or "by rounding" in text, text
    assert "true 0" not in text
    assert "Fix:" not in text


@pytest.mark.parametrize("clamped", [False, True])
def test_cancellation_that_ends_below_zero(clamped):
    torch = pytest.importorskip("torch")

    def distance(a, b):
        square = a * a + b * b - 2 * a * b
        return (1 / square.clamp(min=0) if clamped else square.sqrt()).sum()

    a = 1 + torch.rand(200, generator=torch.Generator().manual_seed(0))
    b = a + 1e-5
    negative = a * a + b * b - 2 * a * b < 0
    text = str(nf.explain(distance, a[negative], b[negative]))
    assert ("by cancellation" in text, "Fix:" in text) == (True, False), text


def test_a_sum_whose_terms_cancel(ops):
    text = str(nf.explain(lambda x: 1 / ops.sum(x), ops.array([0.25, 0.5, -0.75])))
    assert ("by cancellation" in text, "Fix:" in text) == (True, False), text


def test_the_difference_of_equal_inputs_is_a_true_zero(ops):
    a, b = ops.array([0.1, 0.7]), ops.array([0.1, 0.7])
    text = str(nf.explain(lambda a, b: ops.sqrt(ops.sum((a - b) ** 2)), a, b))
    assert ("true 0" in text, "nf.norm" in text) == (True, True), text


@pytest.mark.parametrize("power", [0.5, 1 / 2.4, 1.5, -1.0])
@pytest.mark.parametrize(("fill", "words"), [(0.0, "x)"), (0.1, "x, fill=0.1)"), (None, "side)")])
def test_a_where_around_a_power_is_advised_with_its_own_fill(ops, power, fill, words):
    def total(x):
        return ops.sum(ops.where(x > 0, x**power, 12 * x if fill is None else fill))

    text = str(nf.explain(total, ops.array([4.0, 0.0 if power < 0 else -1.0])))
    assert "Fix: nf.apply_where(condition, fn, x" in text, text
    assert f"{words} keeps" in text


def linalg_of(ops):
    module = pytest.importorskip(ops.name)
    return module.numpy.linalg if ops.name == "jax" else module.linalg


def test_cholesky_is_told_of(ops):
    try:
        report = nf.explain(linalg_of(ops).cholesky, ops.array([[1.0, 2.0], [2.0, 1.0]]))
    except RuntimeError as error:
        report = error.explanation
    assert "not positive definite" in str(report)


@pytest.mark.parametrize("ops", ["torch", "jax"], indirect=True)  # TensorFlow's is damped
@pytest.mark.parametrize(("name", "vectors"), [("eigh", 1), ("svd", 0)])
def test_repeated_eigenvalues_are_told_of(ops, name, vectors):
    def corner(x):
        return getattr(linalg_of(ops), name)(x)[vectors][0, 1]

    report = nf.explain(corner, ops.array(np.eye(2)))
    assert (report.phase, "repeated eigenvalues" in str(report)) == ("backward", True), report


def test_a_stale_gradient_is_named():
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(2, 1)
    model.weight.grad = torch.full((1, 2), torch.nan)
    report = nf.explain(lambda x: model(x).sum().backward(), torch.ones(2))
    assert (report.phase, "a stale .grad of" in str(report)) == ("input", True), report
    assert "weight, from before this call" in str(report)


@pytest.mark.parametrize("way", ["called", "passed", "closed over"])
def test_the_gradient_of_a_flax_module_is_taken(way):
    jax, nnx = map(pytest.importorskip, ("jax", "flax.nnx"))

    class Model(nnx.Module):
        def __init__(self):
            self.table = nnx.Param(jax.numpy.zeros((3, 2)))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def __call__(self, ids):
            return jax.numpy.linalg.norm(self.dropout(self.table[ids]))

    model, ids = Model(), jax.numpy.array([0, 1])
    calls = {"called": [model], "passed": [lambda m, x: m(x), model]}
    report = nf.explain(*calls.get(way, [lambda x: model(x)]), ids)
    assert (report.phase, report.op) == ("backward", "norm"), report
    assert [name.rpartition(".")[2] for name in report.parameters] == ["table"]
    assert model.dropout.rngs.count[...] == 0
    assert model(ids) == 0


def test_no_fault_says_which_gradients_went_unchecked(ops):
    weight = ops.array([1.0, 2.0])
    report = nf.explain(lambda ids: ops.sum(weight), ops.array([0]))
    assert (report.ok, "No gradient was taken" in str(report)) == (True, True), report
    if ops.name == "jax":
        report = nf.explain(lambda x: ops.sum(weight * x), ops.array([3.0, 4.0]))
        assert "No gradient was taken for weight that the function closes over" in str(report)


def test_a_sharded_model_is_left_as_it_was(python):
    pytest.importorskip("torch")
    printed = python("""
        import torch, nanproof as nf
        from torch import distributed
        from torch.distributed.fsdp import fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore
        distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        mesh = distributed.init_device_mesh("cpu", (1,))
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        adam, x = torch.optim.Adam(model.parameters()), torch.randn(4, 8)
        def step(scale):
            (scale * model(x)).square().sum().sqrt().backward()
            adam.step()
        def state():
            return [y.to_local().clone() for p in model.parameters() for y in (p, p.grad)]
        step(1)
        before = state()
        for fn in (lambda: model(x).sum(), lambda: model(x), lambda: step(1), lambda: step(0)):
            print(nf.explain(fn).op)
            model.reshard()
            torch.testing.assert_close(state(), before, rtol=0, atol=0)
        step(1)
        nf.check_finite([model, adam])
    """)
    assert printed.split() == ["None", "None", "None", "sqrt"]


@pytest.mark.parametrize(
    ("framework", "removal"),
    [
        ("torch", "del torch._C._current_autograd_node"),
        ("jax", "del jax._src.core.eval_jaxpr"),
    ],
)
def test_a_private_name_that_is_gone_is_named(python, framework, removal):
    pytest.importorskip(framework)
    printed = python(f"""
        import {framework}, nanproof as nf
        {removal}
        try:
            nf.explain(lambda: 0.0)
        except RuntimeError as error:
            print(error)
    """)
    assert f"has no {removal.removeprefix('del ')}, which" in printed


def test_check_finite_looks_deep_into_a_module_but_passes_its_settings():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model.limits, model.batches = types.SimpleNamespace(top=np.inf, owner=model), iter([1.0])
    nf.check_finite(model)
    model[0].cache = types.SimpleNamespace(layers=[{"key": torch.tensor([torch.inf])}])
    with pytest.raises(ValueError, match=r"0.cache.layers\[0\]\['key'\]: 0 NaN, 1 \+inf"):
        nf.check_finite(model)


def test_check_finite_reads_a_device_once():
    torch = pytest.importorskip("torch")
    tensors = [torch.ones(3, dtype=dtype) for dtype in [torch.half, torch.double] * 20]
    with torch.profiler.profile() as profile:
        nf.check_finite(tensors)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert (counts["aten::stack"], "aten::item" in counts) == (1, False)
    with pytest.raises(ValueError, match="1 NaN"):
        nf.check_finite(torch.tensor([torch.nan]).to_mkldnn())
