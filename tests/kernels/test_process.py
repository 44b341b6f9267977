"""What holds for a whole process: imports, switches, thread limits, fork and the cache."""

import os
import shutil
from pathlib import Path

import pytest

import nanproof

CALL = "nf.softmax(np.zeros((512, 1024), 'f4'))[0, 0] * 1024"


def test_importing_loads_no_framework_and_not_numba(python):
    heavy = "{'numba', 'llvmlite', 'torch', 'jax', 'tensorflow', 'keras', 'mpmath', 'triton'}"
    assert python(f"import sys, nanproof; print({heavy} & set(sys.modules))") == "set()"


def test_kernels_can_be_turned_off(python):
    code = f"import sys, numpy as np, nanproof as nf; print({CALL}, 'llvmlite' in sys.modules)"
    assert python(code, NANPROOF_KERNELS="off") == "1.0 False"
    assert python(code) == "1.0 True"
    assert python(code, NUMBA_DISABLE_JIT="1") == "1.0 False"
    with pytest.raises(AssertionError, match="NANPROOF_KERNELS is 'maybe'"):
        python(code, NANPROOF_KERNELS="maybe")


def test_a_broken_numba_warns_once(python, tmp_path):
    (tmp_path / "numba.py").write_text("raise OSError('no libLLVM')")
    printed = python(f"""
        import os, sys, warnings, numpy as np, nanproof as nf
        os.environ["NUMBA_CACHE_DIR"] = {str(tmp_path)!r}
        sys.path.insert(0, {str(tmp_path)!r})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print({CALL}, nf.logsumexp([0.0]), nf.sample([0.0], seed=0))
        print(len(caught), "no libLLVM" in str(caught[0].message))
    """)
    assert printed.splitlines() == ["1.0 0.0 0", "1 True"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX threads")
@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
def test_a_thread_limit_is_honoured(python, variable):
    """The driver is given a `pthread_create` that counts, and fails, which it has to survive."""
    code = f"""
        import ctypes, numpy as np, nanproof as nf
        from nanproof._kernels.cpu import executable
        started = []
        start = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: started.append(1) or 1)
        executable._thread_functions = lambda: (ctypes.cast(start, ctypes.c_void_p).value, 0)
        print({CALL}, 1 + len(started))
    """
    assert python(code, **{variable: "1"}) == "1.0 1"
    assert python(code, **{variable: "2"}) == f"1.0 {min(2, os.cpu_count())}"


@pytest.mark.skipif(os.name != "posix", reason="needs interval timers")
def test_an_interrupt_frees_no_memory_under_a_thread(python):
    code = """
        import contextlib, random, signal, numpy as np, nanproof as nf
        x = np.ones((1024, 8192), np.float32)
        calls = [lambda: nf.log_softmax(x), lambda: nf.sample(x, seed=0)]
        [call() for call in calls]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for call in calls * 100:
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 5e-3))
                while True:
                    call()
        print(nf.softmax(x)[0, 0] * 8192)
    """
    assert python(code) == "1.0"


@pytest.mark.parametrize(
    ("framework", "removal", "zeros"),
    [
        ("torch", "del torch._C._is_torch_function_mode_enabled", "torch.zeros(2)"),
        (
            "tensorflow",
            "from tensorflow.python.eager import forwardprop_util as u; del u.pack_tangents",
            "tensorflow.zeros(2)",
        ),
    ],
    ids=["torch", "tensorflow"],
)
def test_a_private_name_that_is_gone_warns_once(python, framework, removal, zeros):
    pytest.importorskip(framework)
    printed = python(f"""
        import warnings, {framework}, numpy as np, nanproof as nf
        {removal}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(float(nf.softmax({zeros})[0]), float(nf.xlogx({zeros})[0]))
        print(sum("nanproof" in str(warning.message) for warning in caught))
    """)
    assert printed.splitlines() == ["0.5 0.0", "1"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_data_loader_workers_can_call_after_their_parent_has(python):
    pytest.importorskip("torch")
    printed = python(f"""
        import numpy as np, torch, nanproof as nf
        def load(_):
            return float({CALL}) + float(nf.softmax(torch.zeros(512, 1024))[0, 0] * 1024)
        load(None)
        options = dict(num_workers=2, multiprocessing_context="fork", timeout=120)
        print(list(torch.utils.data.DataLoader(range(4), collate_fn=load, **options)))
    """)
    assert printed == "[2.0, 2.0, 2.0, 2.0]"


def test_an_install_that_cannot_be_written_to(python, tmp_path):
    """Files stand where the cache folders would, since permissions do not stop root."""
    copy, home = tmp_path / "nanproof", tmp_path / "home"
    shutil.copytree(Path(nanproof.__file__).parent, copy, ignore=lambda *_: ["__pycache__"])
    for blocker in (copy / "_kernels" / "cpu" / "__pycache__", home):
        blocker.touch()
    code = f"import numpy as np, nanproof as nf; print({CALL}, nf.__file__)"
    places = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "NUMBA_CACHE_DIR": ""}
    assert python(code, PYTHONPATH=str(tmp_path), **places) == f"1.0 {copy / '__init__.py'}"
    assert not list(tmp_path.rglob("*.code"))


COMPILES = f"import sys, numpy as np, nanproof as nf; print({CALL}, 'numba' in sys.modules)"


def test_a_second_process_loads_the_kernel_without_numba(python, tmp_path):
    printed = [python(COMPILES, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert printed == ["1.0 True", "1.0 False"]


def test_cached_kernels_of_python_code_run_without_starting_numba(python):
    code = """
        import sys, numpy as np, nanproof as nf
        x = np.log([1.0, 3.0])
        with nf.record_routes() as routes:
            print(nf.sample(x, seed=0, top_k=1), np.exp(nf.logcumsumexp(x)))
            print(nf.segment_softmax(x, [0, 0]), {route.name for route in routes})
        print("numba.np.arraymath" in sys.modules)
    """
    python(code)
    assert python(code).splitlines() == ["1 [1. 4.]", "[0.25 0.75] {'kernel'}", "False"]


@pytest.mark.parametrize("damage", ["emptied", "a flipped bit", "swapped"])
def test_a_damaged_cache_is_compiled_again(python, tmp_path, damage):
    python(COMPILES, NUMBA_CACHE_DIR=str(tmp_path))
    files = list(tmp_path.rglob("*.code"))
    for file, other in zip(files, [file.read_bytes() for file in reversed(files)], strict=True):
        content = bytearray(file.read_bytes())
        content[len(content) // 4] ^= 1
        file.write_bytes({"emptied": b"", "a flipped bit": content, "swapped": other}[damage])
    printed = [python(COMPILES, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert printed == ["1.0 True", "1.0 False"]


def test_a_cpu_without_vector_extensions(python):
    code = f"""
        import numpy as np, nanproof as nf
        print({CALL}, nf.softmax(np.zeros(2, "f2")), nf.sample([0.0, -np.inf], seed=0))
    """
    assert python(code, NUMBA_CPU_NAME="generic") == "1.0 [0.5 0.5] 0"
