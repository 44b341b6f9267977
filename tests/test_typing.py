"""What a user's type checker sees."""

import inspect
import re
from pathlib import Path

import pytest

import nanproof as nf
from nanproof_conformance._records import RECORDS

HEADER = """\
from typing import Any, assert_type
import numpy as np
from numpy.typing import NDArray
import nanproof as nf
class Tensor:
    shape: tuple[int, ...]
x: Tensor
host: NDArray[np.float32]
assert_type(nf.softmax(host), NDArray[np.float32])
assert_type(nf.softmax([1.0, 2.0]), NDArray[Any])
assert_type(nf.xlogy(2.0, x), Tensor)
assert_type(nf.kl_divergence(host, x), Tensor)
assert_type(nf.apply_where(x, abs, x), Tensor)
assert_type(nf.logsumexp(x, return_sign=True), tuple[Tensor, Tensor])
assert_type(nf.attention(x, x, x, return_weights=True), tuple[Tensor, Tensor])
"""


def test_a_result_has_the_type_of_its_input(tmp_path):
    api, lines = pytest.importorskip("mypy.api"), HEADER.splitlines()
    for name in RECORDS.keys() - {"apply_where"}:
        parameters = inspect.signature(getattr(nf, name)).parameters.values()
        arguments = ", ".join("x" for p in parameters if p.default is p.empty)
        lines.append(f"assert_type(nf.{name}({arguments}), Tensor)")
    lines.append("nf.softmax(x).shpae")
    (tmp_path / "user.py").write_text("\n".join(lines))
    config = Path(__file__).parents[1] / "pyproject.toml"
    options = [
        "--config-file",
        str(config),
        "--follow-imports",
        "silent",
        "--cache-dir",
        str(tmp_path),
    ]
    errors = re.findall(r":(\d+): error: (.*)", api.run([*options, str(tmp_path / "user.py")])[0])
    assert [(int(line), "shpae" in message) for line, message in errors] == [(len(lines), True)], (
        errors
    )
