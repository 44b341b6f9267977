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
    code = f"import sys, numpy as np, nanproof as nf; print({CALL}, 'numba' in sys.modules)"
    assert python(code, NANPROOF_KERNELS="off") == "1.0 False"
    assert python(code) == "1.0 True"
    assert python(code, NUMBA_DISABLE_JIT="1") == "1.0 True"
    with pytest.raises(AssertionError, match="NANPROOF_KERNELS is 'maybe'"):
        python(code, NANPROOF_KERNELS="maybe")


def test_a_broken_numba_warns_once(python, tmp_path):
    (tmp_path / "numba.py").write_text("raise OSError('no libLLVM')")
    printed = python(f"""
        import sys, warnings, numpy as np, nanproof as nf
        sys.path.insert(0, {str(tmp_path)!r})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print({CALL}, nf.logsumexp([0.0]), nf.sample([0.0], seed=0))
        print(len(caught), "no libLLVM" in str(caught[0].message))
    """)
    assert printed.splitlines() == ["1.0 0.0 0", "1 True"]


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
def test_a_thread_limit_is_honoured(python, variable):
    code = f"import threading, numpy as np, nanproof as nf; {CALL}; print(threading.active_count())"
    assert python(code, **{variable: "1"}) == "1"
    assert python(code, **{variable: "2"}) == str(min(2, os.cpu_count()))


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
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_second_process_loads_the_kernel_from_the_cache(python, tmp_path):
    code = f"import numpy as np, nanproof as nf; print({CALL})"
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    first, second = python(code, **settings), python(code, **settings)
    assert "data saved" in first
    assert "data loaded" in second
    assert "data saved" not in second
    assert second.endswith("1.0")


def test_a_cpu_without_vector_extensions(python):
    code = f"""
        import numpy as np, nanproof as nf
        print({CALL}, nf.softmax(np.zeros(2, "f2")), nf.sample([0.0, -np.inf], seed=0))
    """
    assert python(code, NUMBA_CPU_NAME="generic") == "1.0 [0.5 0.5] 0"
