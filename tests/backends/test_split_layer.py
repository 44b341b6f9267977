"""With the weight split by class, the output layer matches one device and gathers nothing large."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("split_layer.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def run_together(*commands):
    options = {"env": os.environ | LOOPBACK, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, SCRIPT, *c], **options) for c in commands]
    try:
        for process in processes:
            errors = process.communicate(timeout=300)[1]
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


def test_dtensor(tmp_path):
    pytest.importorskip("torch")
    run_together(*[("on_torch", rank, "2", tmp_path / "store") for rank in "01"])


def test_a_jax_mesh():
    pytest.importorskip("jax")
    run_together(["on_jax"])
