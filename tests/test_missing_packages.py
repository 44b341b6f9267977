"""`make test` must not pass by skipping what is not installed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("start", ["", "def test_it(): "], ids=["module", "test"])
@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--require-all"], 1)])
def test_a_missing_package_fails_only_if_all_are_required(tmp_path, start, flags, status):
    for name in ("conftest.py", "frameworks.py"):
        shutil.copy(HERE / name, tmp_path)
    (tmp_path / "test_a.py").write_text(f"import pytest\n{start}pytest.importorskip('absent')\n")
    (tmp_path / "test_b.py").write_text("def test_it(): pass\n")
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, "1 passed" in done.stdout) == (status, True), done.stdout
