import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")


def test_every_rank_stops_at_the_same_step_and_the_guilty_one_explains(tmp_path):
    command = [sys.executable, Path(__file__).with_name("ranks.py")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, rank, tmp_path / "store"], **options) for rank in "01"]
    expected = [
        "Step 3, on rank 1: the loss is nan. sqrt forward",
        "Step 3, on rank 1: a gradient is not finite. sqrt backward",
    ]
    for rank in ranks:
        assert rank.communicate(timeout=300)[0].splitlines() == expected * 2
        assert rank.returncode == 0
