"""Runs the Keras suites in one subprocess for each backend, since a process can have only one."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def saved_files(tmp_path_factory):
    return tmp_path_factory.mktemp("keras_files")


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras_suite(backend, saved_files):
    for package in ("keras", "scipy", backend):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    suites = [HERE / f"keras_{part}suite.py" for part in ("", "losses_", "variables_", "watch_")]
    suites += HERE.glob(f"keras_{backend}_suite.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", *suites],
        env={**os.environ, "KERAS_BACKEND": backend, "NANPROOF_KERAS_FILES": str(saved_files)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert (saved_files / f"{backend}.keras").exists()
