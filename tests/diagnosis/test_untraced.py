"""`ok` is false if the plain call gives a NaN, wherever that lies and whatever tracing changes."""

import collections
import types
from math import nan

import numpy as np
import pytest

from nanproof import explain


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "frozen"])
def test_the_inference_fast_path_of_torch(blames, mode):
    torch = pytest.importorskip("torch")
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    x, padding = torch.randn(2, 2, 4), torch.tensor([[False, True], [True, True]])

    def encode(x, padding):
        return layer(x, src_key_padding_mask=padding).sum()  # fault

    layer.requires_grad_(mode != "frozen")
    with getattr(torch, mode, torch.enable_grad)():
        assert encode(x, padding).isnan()
        report = explain(encode, x, padding)
        assert explain(encode, x[:1], padding[:1]).ok
    blames(report, "forward", "transformer_encoder_layer_fwd")
    assert "nanproof.torch.patch" in str(report)


def assert_unlocated(report, phase):
    found = report.ok, report.phase, report.op, report.filename, report.lineno
    assert found == (False, phase, None, None, None), str(report)
    assert "cannot name the line" in str(report)


def compiled(name, fn):
    """Return `fn(x, is_compiled)` as a compiled function of `x`."""
    module = pytest.importorskip(name)
    if name == "torch":
        return module.compile(lambda x: fn(x, module.compiler.is_compiling()), backend="eager")
    if name == "jax":
        return module.jit(lambda x: fn(x, not module.config.jax_disable_jit))
    return module.function(lambda x: fn(x, not module.executing_eagerly()), autograph=False)


@pytest.mark.parametrize(("shift", "phase"), [(2.0, "forward"), (1.0, "backward")])
def test_a_fault_that_only_compiled_code_has(ops, shift, phase):
    loss = compiled(ops.name, lambda x, is_compiled: ops.sum(ops.sqrt(x - shift * is_compiled)))
    report = explain(loss, ops.array([1.0, 4.0]))
    assert_unlocated(report, phase)
    assert phase == "forward" or report.parameters == ("x",)


def test_the_untraced_run_donates_no_argument_of_jax():
    jax = pytest.importorskip("jax")
    step = jax.jit(lambda w: w * 2, donate_argnums=0)
    given, captured = jax.numpy.ones(3), jax.numpy.ones(3)
    step(jax.numpy.ones(3))
    assert explain(step, given).ok
    assert explain(lambda: step(captured)).ok
    assert (given.is_deleted(), captured.is_deleted()) == (False, False)


def test_a_function_that_cannot_run_twice_says_so(ops):
    batches = iter([ops.array([1.0])])
    report = explain(lambda: ops.exp(next(batches)))
    assert report.ok
    assert "An untraced run could not be checked: StopIteration" in str(report)
    report = explain(lambda batches: np.mean([ops.exp(x) for x in batches]), iter([ops.array(1.0)]))
    assert report.ok
    assert "since batches is an iterator" in str(report)


Pair = collections.namedtuple("Pair", "other loss")


class Output:
    def __init__(self, loss):
        self.loss = loss


@pytest.mark.parametrize(
    "pack",
    [
        lambda loss, x: (loss, {"first": x[0]}),
        lambda loss, x: [loss, x[0]],
        lambda loss, x: (x, loss),
        lambda loss, x: Pair(x[0], loss),
        lambda loss, x: {"first": x[0], "loss": loss},
        lambda loss, x: Output(loss),
    ],
)
def test_the_loss_beside_metrics_is_differentiated(ops, blames, pack):
    def step(x):
        return pack(ops.sum(ops.sqrt(x)), x)  # fault

    blames(explain(step, ops.array([0.0, 1.0])), "backward", "sqrt")


@pytest.mark.parametrize("hold", [Output, lambda x: collections.deque([x])])
def test_a_nan_in_any_object_of_the_result(any_ops, blames, hold):
    def result(batch):
        return hold(any_ops.log(batch.x))  # fault

    blames(explain(result, types.SimpleNamespace(x=any_ops.array([-1.0, 1.0]))), "forward", "log")


def test_a_result_that_cannot_be_read_is_pointed_out():
    assert "Not checked: result has type generator" in str(explain(lambda: (x for x in [nan])))


@pytest.mark.parametrize("library", ["pandas", "xarray"])
def test_labelled_arguments(blames, library):
    module = pytest.importorskip(library)
    make = module.Series if library == "pandas" else module.DataArray

    def logs(data):
        data -= 1.5
        return np.log(data)  # fault

    data = make([1.0, 2.0])
    blames(explain(logs, data), "forward", "log")
    assert data.to_numpy().tolist() == [1, 2]
    assert explain(logs, data + 1).ok
    assert "data holds 1 NaN" in str(explain(logs, make([nan, 2.0])))
    # Both silence NumPy's warning in their operators.
    assert_unlocated(explain(lambda data: data / data, make([0.0, 1.0])), "forward")


def test_a_table_of_mixed_columns():
    table = pytest.importorskip("pandas").DataFrame({"name": ["a", None], "x": [0.0, 1.0]})
    assert explain(lambda table: table.assign(y=table.x * 2), table).ok
    report = explain(lambda table: table.assign(y=table.x / table.x), table)
    assert_unlocated(report, "forward")
