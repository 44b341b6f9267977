"""The Triton kernels, as far as they can be checked without a GPU."""

import re
import subprocess
from importlib.util import find_spec

import pytest

from nanproof._core.op import Task
from nanproof._functions import information, losses, softmax
from nanproof._kernels.request import contiguous, make_request

pytestmark = pytest.mark.skipif(
    not (find_spec("triton") and find_spec("torch")), reason="needs triton and torch"
)

INTERPRETED = {"TRITON_INTERPRET": "1", "NANPROOF_KERNELS": "triton"}
POINTERS = {
    "float32": "*fp32",
    "float16": "*fp16",
    "bfloat16": "*bf16",
    "bool": "*i1",
    "int64": "*i64",
}


def requests(dtype, shape, axis, options):
    """The forward and the backward request of each function, with or without every option."""
    one_a_row = tuple(1 if i - len(shape) == axis else n for i, n in enumerate(shape))
    logits, labels = contiguous(dtype, shape), contiguous("int64", one_a_row)
    mask, number = (
        (contiguous("bool", shape), contiguous("float32", ())) if options else (None, None)
    )
    for formula, result, arrays in [
        (softmax._softmax, dtype, (logits, mask, number)),
        (softmax._log_softmax, dtype, (logits, mask, number)),
        (softmax._logsumexp, dtype, (logits, mask, None)),
        (information._entropy_from_logits, "float32", (logits, mask, number)),
        (information._kl_divergence_from_logits, "float32", (logits, logits, mask, number)),
        (losses._cross_entropy, "float32", (logits, mask, labels, None, None, number)),
    ]:
        task = Task(formula, result, axis)
        forward = make_request(task, arrays, None)
        wanted = (0, 1) if arrays[1] is logits else (0,)
        yield task.name, forward
        yield f"{task.name} backward", make_request(task, (*arrays, *forward.results), wanted)


def spilled_bytes(request, capability, folder):
    """Compile as a launch would, with its constants and alignments, and ask the assembler."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas

    from nanproof._kernels import cuda

    launch = cuda.prepare(request, elementwise=False)
    names, count = launch.kernel.arg_names, len(request.operands)
    sizes = dict(zip(names[count:], launch.sizes, strict=True))
    signature = {name: POINTERS[o.dtype] for name, o in zip(names, request.operands, strict=False)}
    signature |= {
        n: "constexpr" if s == 1 else "i32" if s < 2**31 else "i64" for n, s in sizes.items()
    }
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, n in enumerate(names) if sizes.get(n, 0) % 16 == 0
    }
    source = triton.compiler.ASTSource(
        launch.kernel, signature, {n: 1 for n, s in sizes.items() if s == 1}, aligned
    )
    ptx = triton.compile(source, GPUTarget("cuda", capability, 32), launch.options).asm["ptx"]
    (folder / "kernel.ptx").write_text(ptx)
    target = re.search(r"\.target (\w+)", ptx)[1]
    command = [get_ptxas(capability).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) bytes spill stores", log)[1])


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "options"),
    [
        ("float32", (65536, 16), -1, True),
        ("float16", (512, 4001), -1, True),
        ("bfloat16", (16384, 262144), -1, False),
        ("bfloat16", (8, 21, 65536), -2, True),
    ],
    ids=str,
)
def test_each_kernel_compiles_with_no_spill(tmp_path, capability, dtype, shape, axis, options):
    spills = {
        name: spilled_bytes(request, capability, tmp_path)
        for name, request in requests(dtype, shape, axis, options)
    }
    assert spills == dict.fromkeys(spills, 0)


def test_rows_longer_than_a_block_match_the_formula_in_float64(python):
    code = """
        import torch, nanproof as nf
        from unittest import mock
        from triton.runtime.interpreter import GridExecutor as Grid
        torch.manual_seed(0)
        x, y = 3 * torch.randn(2, 4, 5001)
        x[1, ::2], x[2], x[3, [7, 5000]] = -torch.inf, -torch.inf, torch.inf
        calls = [nf.softmax, nf.log_softmax, nf.logsumexp, nf.entropy_from_logits]
        calls.append(lambda x: nf.kl_divergence_from_logits(x, y))
        calls.append(lambda x: nf.cross_entropy(x, [5000, 1, -100, 7], reduction="none"))
        def run(call, x):
            value = call(x.requires_grad_())
            weights = torch.arange(value.numel()).reshape(value.shape).cos().to(x.dtype)
            return value.double(), torch.autograd.grad(value, x, weights)[0].double()
        with mock.patch.object(Grid, "__call__", autospec=True, side_effect=Grid.__call__) as spy:
            for call in calls:  # no Triton kernel serves float64
                found, expected = run(call, x.clone()), run(call, x.double())
                torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
        print(spy.call_count)
    """
    assert python(code, **INTERPRETED) == "12"


def test_a_kernel_that_fails_warns_once_and_leaves_the_formula(python):
    code = """
        import warnings, torch, nanproof as nf
        from triton.runtime.interpreter import GridExecutor
        GridExecutor.__call__ = lambda *_, **__: 1 / 0
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(nf.softmax(torch.zeros(2)).tolist(), nf.logsumexp(torch.zeros(1)).tolist())
        print([str(warning.message) for warning in caught if "nanproof" in str(warning.message)])
    """
    results, warned = python(code, **INTERPRETED).splitlines()
    assert results == "[0.5, 0.5] 0.0"
    assert re.fullmatch(r"\['[^']*a Triton kernel failed: division by zero'\]", warned)


def test_without_triton_the_formula_runs(python):
    code = """
        import sys, pytest, torch, nanproof as nf
        sys.modules["triton"] = None
        with pytest.warns(UserWarning, match="triton failed to import"):
            print(nf.softmax(torch.zeros(2)).tolist())
    """
    assert python(code, **INTERPRETED) == "[0.5, 0.5]"


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs tensorflow")
@pytest.mark.parametrize("order", ["triton, tensorflow", "tensorflow, triton"])
def test_triton_and_tensorflow_share_a_process(python, order):
    code = f"""
        import {order}, torch, nanproof as nf
        softmax = tensorflow.function(nf.softmax, jit_compile=True)
        print(softmax(tensorflow.zeros(2)).numpy(), nf.softmax(torch.zeros(2)).numpy())
    """
    assert python(code, **INTERPRETED) == "[0.5 0.5] [0.5 0.5]"
