import os
import textwrap
from dataclasses import dataclass

import pytest

from nanproof.__main__ import main
from nanproof_conformance._report import Report


@dataclass
class Run:
    status: int
    output: str
    report: Report

    def messages(self):
        return "\n".join(note.message for result in self.report.failures for note in result.notes)


@pytest.fixture
def conformance(tmp_path, capsys):
    """Run the command on one device, with the options written as they would be typed."""

    def run(options, device="cpu"):
        saved = tmp_path / "report.json"
        status = main(["conformance", "--device", device, "--json", str(saved), *options.split()])
        return Run(status, capsys.readouterr().out, Report.from_json(saved.read_text()))

    return run


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Have every worker start with `nanproof.<name>` replaced by the function `faulty`.

    Its source can use `nf`, `np`, `os` and `real`, the function that it replaces.
    """

    def replace(name, source):
        (tmp_path / "sitecustomize.py").write_text(
            f"import os\nimport numpy as np\nimport nanproof as nf\nreal = nf.{name}\n"
            f"{textwrap.dedent(source)}\nnf.{name} = faulty\n"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return replace
