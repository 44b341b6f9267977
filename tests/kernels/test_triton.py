"""The Triton kernels, as far as they can be checked without a GPU."""

import functools
import re
import subprocess
from dataclasses import replace
from importlib.util import find_spec

import pytest

import nanproof as nf
from nanproof._kernels.cuda import tiling
from nanproof._kernels.request import Request
from nanproof_conformance._records import RECORDS
from sampled import one_in
from suite_calls import run_call, suite_calls

pytestmark = pytest.mark.skipif(
    not (find_spec("triton") and find_spec("torch")), reason="triton or torch is not installed"
)

INTERPRETED = {"TRITON_INTERPRET": "1", "NANPROOF_KERNELS": "triton"}
TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp32", "bool": "i1"}
TYPES |= {"int64": "i64", "uint8": "u8"}
WITH_KERNELS = [name for name, record in RECORDS.items() if record.has_triton_kernels]


@pytest.fixture
def plans(monkeypatch):
    """The plans that torch calls would have on a large card. No kernel runs."""
    import torch

    from nanproof._backends.torch import backend, cpu, launch

    found = []

    def prepare(plan, *_):
        found.append(plan)
        return lambda buffers: ""

    monkeypatch.setattr(cpu, "stretch_rule", lambda _: functools.partial(tiling.stretch, 132))
    monkeypatch.setattr(cpu, "prepare", prepare)
    monkeypatch.setattr(backend, "_LARGEST_SELECTION", -1)  # that shortcut is the CPU's alone
    launch.find_kernel.cache_clear()
    with nf.checks("off"), torch.random.fork_rng():
        yield found
    launch.find_kernel.cache_clear()


def compiled(plans, capability):
    """Compile each launch as Triton would, with its constants and alignments."""
    import triton
    from triton.backends.compiler import GPUTarget

    from nanproof._kernels.cuda.launch import Launch

    for plan in plans:
        layouts = (*plan.inputs, *plan.outputs)
        for request in (r for r in plan.requests if isinstance(r, Request)):
            launch, count = Launch(request, plan), len(request.operands)
            names, given = launch.kernel.arg_names, [layouts[o.buffer] for o in request.operands]
            fixed = [p.name for p in launch.kernel.params if not p.do_not_specialize]
            sizes = dict(zip(names[count:], launch.sizes, strict=True))
            ones = {name: 1 for name in fixed if sizes.get(name) == 1}
            signature = {
                n: "*" * (not a.by_value) + TYPES[a.dtype]
                for n, a in zip(names, given, strict=False)
            }
            signature |= {
                n: "constexpr" if n in ones else f"i{32 << (s >= 2**31)}" for n, s in sizes.items()
            }
            aligned = {
                (names.index(n),): [["tt.divisibility", 16]]
                for n in fixed
                if signature[n] != "fp32" and sizes.get(n, 0) % 16 == 0
            }
            source = triton.compiler.ASTSource(launch.kernel, signature, ones, aligned)
            yield triton.compile(source, GPUTarget("cuda", capability, 32), launch.options)


@pytest.mark.parametrize("name", one_in(5, WITH_KERNELS))
def test_every_kernel_compiles_for_ampere_and_hopper(plans, name):
    for call in list(suite_calls(name).values())[:4]:
        run_call("torch", "eager", replace(call, checks="off"))
    assert len(plans) >= 3
    for capability in (80, 90):
        assert all(kernel.asm["cubin"] for kernel in compiled(plans[1:], capability))


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [
        ("float16", (512, 4001), -1),
        ("bfloat16", (256, 262144), -1),
        ("float32", (2, 2**21), -1),
        ("bfloat16", (8, 21, 65536), -2),
    ],
    ids=str,
)
def test_the_common_kernels_keep_to_their_registers(plans, tmp_path, dtype, shape, axis):
    import torch
    from triton.backends.nvidia.compiler import get_ptxas

    x = torch.empty(shape, dtype=getattr(torch, dtype), requires_grad=True)
    labels = torch.zeros_like(x.select(axis, 0), dtype=torch.int64)
    for result in (nf.log_softmax(x, axis), nf.cross_entropy(x, labels, axis)):
        torch.autograd.grad(result, x, torch.empty_like(result))
    assert len(plans) == 4
    for kernel in compiled(plans, 90):
        (tmp_path / "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert " 0 bytes spill stores" in log.stderr


def test_long_cut_and_interleaved_rows_match_the_formula_in_float64(python):
    code = """
        import torch, nanproof as nf
        from nanproof_conformance._backends.torch.audits import guarded_buffers
        torch.manual_seed(0)
        def run(call, x):
            value = call(x.requires_grad_())
            weights = torch.arange(value.numel()).reshape(value.shape).cos().to(x.dtype)
            return value.double(), torch.autograd.grad(value, x, weights)[0].double()
        for shape, axis in [((4, 20001), 1), ((4, 40003), 1), ((70, 37), 0)]:
            x = 3 * torch.randn(shape).movedim(axis, 1)
            x[1, ::2], x[2], x[3, [7, -1]] = -torch.inf, -torch.inf, torch.inf
            labels = torch.tensor([x.shape[1] - 1, 1, -100, 7] * len(x))[: len(x)]
            calls = [nf.log_softmax, lambda x: nf.cross_entropy(x, labels), nf.softplus]
            calls.append(lambda x: nf.weight_entropy(x.nan_to_num(0, 0, 0), -1))
            calls.append(lambda x: nf.cross_entropy(x[:3], labels[:3]))  # with no overflow
            for call in calls:
                with nf.record_routes() as routes, guarded_buffers():
                    found = run(call, x.clone())
                exact = run(call, x.double())
                torch.testing.assert_close(found, exact, rtol=1e-5, atol=1e-5, equal_nan=True)
                print(*[route.name for route in routes], routes[0].launches)
    """
    printed = [line.rsplit(" ", 1) for line in python(code, **INTERPRETED).splitlines()]
    assert {names for names, _ in printed} == {"triton triton"}
    # A few very long rows are cut, and so take a launch for each round and one to combine it.
    assert [launches for _, launches in printed[::5]] == ["1", "5", "1"]


PLANTED = """
    import warnings, torch, nanproof as nf
    from nanproof._kernels.cuda import launch
    {plant}
    x = torch.randn(40, 7, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught, nf.record_routes() as routes:
        warnings.simplefilter("always")
        for _ in range(2):
            ours, theirs = nf.log_softmax(x), x.log_softmax(-1)
            torch.testing.assert_close(ours, theirs)
            torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in (ours, theirs)))
    print([route.name for route in routes if route.direction == "forward"][-1])
    print(*[warning.message for warning in caught if "nanproof" in str(warning.message)], sep="\\n")
"""


def rewritten(old, new, condition="True"):
    return (
        "write = launch.write_source; launch.write_source = lambda program, variant: "
        f"write(program, variant).replace({old!r}, {new!r} if {condition} else {old!r})"
    )


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (rewritten("tl.exp(v", "1.01 * tl.exp(v"), "`log_softmax` did not pass its check"),
        (rewritten("entry < count", "entry < count - 1"), "did not pass its check"),
        # Right on ordinary rows, and wrong at an edge.
        (rewritten('tl.full((1, 1), float("-inf")', 'tl.full((1, 1), float("-9")'), "did not pass"),
        (rewritten("tl.exp(v", "1.1 * tl.exp(v", "len(program.inputs) > 1"), "did not pass"),
        (rewritten("tl.exp(", "tl.no_such_function("), "no_such_function"),
        ("launch.Launch = None", "not callable"),
    ],
    ids=["value", "mask", "edge", "gradient", "compiler", "import"],
)
def test_a_planted_fault_warns_once_and_leaves_the_portable_route(python, plant, message):
    route, warning = python(PLANTED.format(plant=plant), **INTERPRETED).split("\n", 1)
    assert route == "portable"
    assert warning.count("nanproof takes a slower route") == 1
    assert message in warning


def test_the_check_runs_once_and_leaves_no_trace(python):
    code = """
        import torch, nanproof as nf
        from unittest import mock
        from triton.runtime.interpreter import GridExecutor as Grid
        from torch.utils.checkpoint import checkpoint
        x, state = torch.ones(3, 5, requires_grad=True), torch.get_rng_state()
        with mock.patch.object(Grid, "__call__", autospec=True, side_effect=Grid.__call__) as spy:
            for rows in (3, 3, 2):
                spy.reset_mock()
                checkpoint(nf.softmax, x[:rows], use_reentrant=False).backward(x[:rows])
                print(spy.call_count)
        print(torch.equal(state, torch.get_rng_state()))
    """
    assert python(code, **INTERPRETED).split() == ["7", "3", "3", "True"]


def test_no_check_runs_during_graph_capture(python):
    code = """
        import torch, nanproof as nf
        from nanproof._backends.torch import self_check
        for capturing in (True, False, True):
            self_check.is_capturing = lambda tensor: capturing
            with nf.record_routes() as routes:
                nf.softmax(torch.zeros(2, 3))
            print(routes[0].name, routes[0].reason)
    """
    printed = [line.strip() for line in python(code, **INTERPRETED).splitlines()]
    assert re.fullmatch("portable .*graph capture", printed[0])
    assert printed[1:] == ["triton", "triton"]


@pytest.mark.skipif(not find_spec("tensorflow"), reason="tensorflow is not installed")
@pytest.mark.parametrize("order", ["triton, tensorflow", "tensorflow, triton"])
def test_triton_and_tensorflow_share_a_process(python, order):
    code = f"""
        import {order}, torch, nanproof as nf
        softmax = tensorflow.function(nf.softmax, jit_compile=True)
        print(softmax(tensorflow.zeros(2)).numpy(), nf.softmax(torch.zeros(2)).numpy())
    """
    assert python(code, **INTERPRETED) == "[0.5 0.5] [0.5 0.5]"
