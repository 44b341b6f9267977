"""The library passes the suite. `--full` takes too long for here, so these are slices of it."""

import pytest

from nanproof_conformance import _cases
from nanproof_conformance._matrix import FRAMEWORKS
from nanproof_conformance._records import RECORDS
from sampled import exhaustive, one_in


def passes(conformance, backend, mode, options):
    if not FRAMEWORKS[backend].is_installed:
        pytest.skip(f"{backend} is not installed")
    run = conformance(f"--backend {backend} --mode {mode} {options}")
    assert run.status == 0, run.output
    return run.report


@pytest.mark.parametrize(
    ("backend", "mode"),
    [
        ("numpy", "eager"),
        ("numpy", "kernels-off"),
        ("torch", "eager"),
        ("torch", "kernels-off"),
        exhaustive("jax", "eager"),
        ("jax", "jit"),
        ("tensorflow", "eager"),
        exhaustive("tensorflow", "kernels-off"),
        ("tensorflow", "function"),
        ("tensorflow", "xla"),
        ("mlx", "eager"),
        ("array-api-strict", "eager"),
    ],
)
def test_every_worked_case_holds(conformance, backend, mode):
    report = passes(conformance, backend, mode, "--inputs cases")
    checked = {"value"} if backend in ("numpy", "array-api-strict") else {"value", "reverse"}
    held = [(r.function, r.problem) for r in report.results if set(r.errors) == checked]
    assert sorted(held) == sorted((case["call"], case["name"]) for case in _cases.load())


@pytest.mark.parametrize(
    ("backend", "mode", "functions"),
    [
        ("torch", "compile", "multiply_no_nan,log1mexp,logsumexp,nll_loss,attention,angle"),
        ("jax", "kernels-off", "log_softmax,entropy_from_logits"),
    ],
)
def test_worked_cases_hold_where_each_is_slow_to_compile(conformance, backend, mode, functions):
    report = passes(conformance, backend, mode, f"--inputs cases --function {functions}")
    assert {result.status for result in report.results} == {"passed"}


def test_every_function_holds_on_special_and_random_rows(conformance):
    report = passes(
        conformance, "torch", "eager,kernels-off,portable,no-data", "--inputs rows,options"
    )
    assert {result.status for result in report.results} == {"passed"}


def test_mlx_holds_on_special_random_and_long_rows(conformance):
    passes(conformance, "mlx", "eager", "--inputs rows")
    passes(conformance, "mlx", "eager", "--inputs long --function normalize")
    passes(conformance, "mlx", "compile", "--inputs rows --function xlogx")


def test_a_graph_optimiser_hides_no_nan_weight(conformance):
    report = passes(
        conformance, "tensorflow", "function", "--inputs options --function mean,logsumexp"
    )
    assert {result.status for result in report.results} == {"passed"}


def test_subnormal_and_equal_inputs_hold_under_xla(conformance):
    options = "--full --dtype float32 --inputs rows --function divide_no_nan,xlogx,sqrt,angle"
    report = passes(conformance, "jax", "jit", options)
    assert all(len(result.errors) == 4 for result in report.results)


@pytest.mark.parametrize(
    ("backend", "mode"),
    [("torch", "export,vmap"), ("jax", "vmap"), ("tensorflow", "session")],
)
def test_the_other_modes_run(conformance, backend, mode):
    report = passes(conformance, backend, mode, "--inputs rows --function log1mexp,cross_entropy")
    assert {result.status for result in report.results} == {"passed"}


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_mixed_dtypes_hold(conformance, backend):
    options = "--inputs mixed --dtype float16,float64 --function kl_divergence,log_softmax"
    report = passes(conformance, backend, "eager", options)
    assert [result.status for result in report.results] == ["passed"] * 5


@pytest.mark.parametrize("mode", ["constants", "closure"])
def test_a_constant_that_is_watched_gets_its_gradient(conformance, mode):
    options = "--inputs options --function log_softmax,cross_entropy"
    report = passes(conformance, "tensorflow", mode, options)
    assert {"temperature by row", "probabilities"} <= {r.problem for r in report.results}


@pytest.mark.parametrize(
    ("backend", "mode", "derivatives"),
    [
        ("torch", "reloaded", {"reverse"}),
        ("jax", "reloaded", {"reverse"}),
        ("tensorflow", "reloaded", {"reverse", "second"}),
        ("tensorflow", "reloaded-plain", {"reverse"}),
    ],
)
def test_a_saved_function_holds_in_another_process(conformance, backend, mode, derivatives):
    report = passes(conformance, backend, mode, "--full --function logsumexp")
    assert {frozenset(r.errors) for r in report.results} == {frozenset({"value", *derivatives})}


@pytest.mark.parametrize(
    ("backend", "mode"),
    [
        ("torch", "dtensor"),
        ("jax", "sharded"),
        ("jax", "explicit-mesh"),
        ("tensorflow", "distribute"),
        ("dask", "lazy"),
    ],
)
def test_split_arrays_match_and_are_never_gathered(conformance, backend, mode):
    report = passes(conformance, backend, mode, "--inputs split --function softmax,cross_entropy")
    held = {r.problem.rpartition(": ")[2] for r in report.results if r.status == "passed"}
    assert held == ({"by batch"} if mode == "distribute" else {"by batch", "by class"})


WITH_TRITON_KERNELS = [name for name, record in RECORDS.items() if record.has_triton_kernels]


@pytest.mark.parametrize("inputs", ["rows", exhaustive("options")])
def test_the_triton_kernels_hold_in_the_interpreter(conformance, inputs):
    pytest.importorskip("triton")
    options = f"--function {','.join(WITH_TRITON_KERNELS)} --inputs {inputs}"
    run = conformance(f"--backend torch {options}", device="triton-interpreter")
    assert run.status == 0, run.output
    assert {result.target for result in run.report.results} == {"torch/eager/triton-interpreter"}
    assert {result.status for result in run.report.results} == {"passed"}


@pytest.mark.parametrize("name", one_in(8, [*WITH_TRITON_KERNELS, "sample", "sample_probs"]))
def test_the_compiled_kernels_hold_on_the_emulated_card(conformance, name):
    pytest.importorskip("triton")
    run = conformance(f"--backend torch --function {name} --inputs rows", device="emulated-card")
    assert run.status == 0, run.output
    assert {(r.target, r.status) for r in run.report.results} == {
        ("torch/eager/emulated-card", "passed")
    }


def test_the_interpreter_run_fails_if_no_kernel_is_reached(conformance, plant):
    pytest.importorskip("triton")
    plant("softmax", "faulty = lambda x, **options: x.softmax(-1)")
    run = conformance("--backend torch --function softmax --inputs rows", "triton-interpreter")
    assert run.status == 1
    assert "the triton route was not taken" in run.messages()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("real(x.double(), **options).to(x.dtype)", "makes float64"),
        ("real(x + torch.zeros(()).to(x.device), **options)", "a constant is uploaded"),
        ("real(x + (x > 0).long() * 0, **options)", "an int64 for each entry"),
        ("real(x, **options) if x.isnan().any() | True else None", "meta"),
    ],
    ids=["float64", "upload", "int64", "wait"],
)
def test_the_device_with_no_data_finds_a_planted_fault(conformance, plant, body, message):
    pytest.importorskip("torch")
    plant("softmax", f"import torch\nfaulty = lambda x, **options: {body}")
    run = conformance("--backend torch --mode no-data --function softmax --inputs rows")
    assert run.status == 1
    assert message in run.messages()


def test_a_write_outside_a_buffer_is_found(python):
    pytest.importorskip("triton")
    code = """
        import warnings, torch, nanproof as nf
        from nanproof._kernels.cuda import launch
        from nanproof_conformance._backends.torch.audits import guarded_buffers
        write = launch.write_source
        launch.write_source = lambda *given: write(*given).replace("< line_rows", "<= line_rows")
        with guarded_buffers(), warnings.catch_warnings(record=True) as caught:
            nf.softmax(torch.zeros(3, 5))
        print(caught[-1].message)
    """
    assert "wrote outside its buffer" in python(
        code, TRITON_INTERPRET="1", NANPROOF_KERNELS="triton"
    )
