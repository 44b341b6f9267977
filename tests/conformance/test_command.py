"""The command's options and reports."""

import inspect
import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

import nanproof
from nanproof.__main__ import main
from nanproof_conformance import _cli, _matrix, _modes
from nanproof_conformance._records import RECORDS, TOOLS
from nanproof_conformance._report import Report
from nanproof_conformance._reports import html
from nanproof_conformance._selection import CHOICES, Selection

FIXTURE = Path(__file__).with_name("report_format_1.json")
SMALL = "--backend numpy --mode kernels-off --function sqrt"


def test_every_public_function_has_a_record():
    public = {name for name in nanproof.__all__ if not inspect.isclass(getattr(nanproof, name))}
    assert public - TOOLS - {"__version__"} == set(RECORDS)


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_a_record_tells_the_truth_about_keepdims(record):
    parameters = inspect.signature(getattr(nanproof, record.name)).parameters
    assert record.keepdims == ("keepdims" in parameters)


def test_the_module_runs_from_any_folder(tmp_path):
    command = [sys.executable, "-m", "nanproof", "conformance", *SMALL.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "| sqrt     | ok    | not run" in done.stdout
    assert "1/1" in done.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--backend pytorch", "choose from numpy, torch"),
        ("--function softmax,sofmax", "unknown name 'sofmax'"),
        ("--device npu", "choose from cpu, cuda"),
        ("--backend numpy --device gpu --function sqrt", "devices not found: cuda, mps"),
        ("--seed -1", "whole number"),
        ("--json missing/report.json", "cannot write"),
        ("--load missing.json", "cannot load"),
        ("--frobnicate", "unrecognized"),
        ("--backend numpy --mode jit --function sqrt", "numpy/kernels-off/cpu"),
        ("--backend numpy --device tpu --function sqrt", "devices not found: tpu"),
        ("--backend numpy --inputs cases --dtype float64", "no inputs of this kind"),
    ],
)
def test_bad_usage_exits_2_and_says_what_would_work(capsys, options, words):
    with pytest.raises(SystemExit) as stop:
        main(["conformance", *options.split()])
    assert stop.value.code == 2
    assert words in capsys.readouterr().err


def test_tf_and_gpu_stand_for_their_longer_names():
    options = _cli._parser().parse_args(["--backend", "tf,jax", "--device", "cpu,gpu:1"])
    assert (options.backend, options.device) == (["tensorflow", "jax"], ["cpu", "cuda:1", "mps:1"])


def test_the_default_run_compiles():
    def modes(backend):
        return {mode.name for mode in Selection().modes(_matrix.FRAMEWORKS[backend])}

    assert "jit" in modes("jax")
    assert "function" in modes("tensorflow")


def test_a_run_ends_with_a_summary_and_a_command_that_works(conformance):
    verdict, checked, advice = conformance(f"{SMALL} --inputs rows").output.splitlines()[-3:]
    assert verdict.startswith("PASSED: 1 passed")
    assert checked == "Checked 1 function in float32 on numpy (cpu)."
    longer = conformance(advice.partition("nanproof conformance")[2])
    assert len(longer.report.results) > 1


def test_a_missing_framework_is_named_and_never_passed(conformance, monkeypatch):
    monkeypatch.setattr(_modes, "find_spec", lambda name: name == "numpy" or None)
    run = conformance("--function sqrt")
    assert run.status == 0
    assert "frameworks not found: torch, jax, tensorflow" in run.output
    assert run.report.targets["torch/eager/cpu"] == "not installed"
    assert {result.backend for result in run.report.results} == {"numpy", "agreement"}


def test_a_device_brings_its_own_environment(conformance, plant, monkeypatch):
    emulator = _modes.Device("emulator", {"EMULATED": "1"}, emulated_by="numpy")
    monkeypatch.setitem(_matrix.DEVICES, "emulator", emulator)
    monkeypatch.setitem(CHOICES, "device", [*CHOICES["device"], "emulator"])
    plant("sqrt", "faulty = lambda x: x if 'EMULATED' in os.environ else real(x)")
    run = conformance("--backend numpy --function sqrt --device emulator")
    assert {result.target for result in run.report.failures} == {
        "numpy/eager/emulator",
        "agreement",
    }


def test_a_seed_decides_the_inputs_whatever_else_is_selected():
    def inputs(**choices):
        problems = Selection(inputs=("rows",), **choices).problems()
        return next(p.samples.arrays["x"].tobytes() for p in problems if p.record.name == "norm")

    assert inputs(function=("norm",)) == inputs(function=("sqrt", "norm"))
    assert inputs(function=("norm",)) != inputs(function=("norm",), seed=1)


def test_a_named_dtype_and_inputs_run_in_a_mode_that_would_skip_them():
    (compiled,) = (mode for mode in _matrix.FRAMEWORKS["torch"].modes if mode.name == "compile")
    selection = Selection(function=("norm",), dtype=("float64",), inputs=("axes", "split"))
    assert {p.family for p in selection.share_of(compiled, selection.problems())} == {"axes"}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_reports_carry_a_failure_with_its_text_escaped(conformance, plant, tmp_path):
    plant("xlogx", "def faulty(x):\n    raise ValueError('<script>\"&\\x1b')")
    page, xml = tmp_path / "report.html", tmp_path / "report.xml"
    run = conformance(f"{SMALL},xlogx --inputs rows --html {page} --junit {xml}")

    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved["format"] == 1
    assert saved["versions"]["nanproof"] == nanproof.__version__
    assert {"numpy", "mpmath", "python"} <= set(saved["versions"])

    suite = ElementTree.parse(xml).find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["2", "1", "0"]
    assert all("errors" in each.attrib for each in ElementTree.parse(xml).iter("testsuite"))
    assert run.output.endswith(f"{run.report.failures[0].repeat}\n")
    assert '<script>"&' in suite.find(".//failure").get("message")

    parsed = Page(page.read_text(encoding="utf-8"))
    assert '<script>"&' in parsed.text
    assert run.report.failures[0].repeat in parsed.text
    assert not parsed.tags & {"script", "link", "img"}


def test_a_report_of_the_first_format_still_opens(capsys):
    assert main(["conformance", "--load", str(FIXTURE)]) == 0
    assert "| log_softmax" in capsys.readouterr().out
    page = Page(html.render(Report.from_json(FIXTURE.read_text())))
    links = {value[1:] for name, value in page.attributes if name == "href"} - {"closed"}
    assert links == {value for name, value in page.attributes if name == "id"}
    assert "log_softmax/torch/native/cpu" in links
    assert "circle" in page.tags


@pytest.mark.parametrize("text", ['{"format": 99}', "[]", "{", '{"format": 1}'])
def test_any_other_file_is_refused(text):
    with pytest.raises(ValueError, match=r"format 99|not a conformance report"):
        Report.from_json(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_opens_in_another_encoding_and_with_added_keys(tmp_path, encoding):
    data = json.loads(FIXTURE.read_text())
    notes = [note for result in data["results"] for note in result["notes"]]
    for record in (data, data["results"][0], notes[0]):
        record["added"] = [1]
    (path := tmp_path / "report.json").write_text(json.dumps(data), encoding)
    assert main(["conformance", "--load", str(path)]) == 0
    assert Report.from_json(path.read_bytes()) == Report.from_json(FIXTURE.read_bytes())


@pytest.mark.parametrize(
    ("of_report", "of_result", "cause"),
    [
        ({"results": []}, {}, "no results"),
        ({}, {"status": "not run"}, "no results"),
        ({}, {"status": "FAILED"}, "results[0] has the unknown status 'FAILED'"),
        ({}, {"status": "wrong"}, "unknown status 'wrong'"),
        ({"format": "1"}, {}, "format is '1', not a whole number"),
        ({"seconds": None}, {}, "seconds is None, not a number"),
        ({}, {"errors": {"value": float("inf")}}, "is inf, which JSON cannot hold"),
        ({"versions": []}, {}, "versions is [], not an object"),
        ({}, {"errors": {"value": "0"}}, "results[0].errors['value'] is '0', not a number"),
        ({}, {"notes": [{"quantity": "value"}]}, "results[0].notes[0] has no 'message'"),
    ],
)
def test_an_unusable_report_exits_2_with_the_cause(tmp_path, capsys, of_report, of_result, cause):
    data = json.loads(FIXTURE.read_text())
    data |= {"results": [data["results"][0] | of_result]} | of_report
    (path := tmp_path / "report.json").write_text(json.dumps(data))
    with pytest.raises(SystemExit) as stop:
        main(["conformance", "--load", str(path)])
    assert stop.value.code == 2
    assert cause in capsys.readouterr().err


def test_native_tells_a_wrong_result_from_a_convention(conformance):
    pytest.importorskip("torch")
    options = "--backend torch --mode kernels-off --function log_softmax,norm --inputs cases"
    run = conformance(f"--native {options}")
    grades = {(result.function, result.problem): result.status for result in run.report.natives}
    assert grades["log_softmax", "ordinary"] == "same"
    assert grades["log_softmax", "empty row"] == "differs"
    assert grades["log_softmax", "confident top class"] == "inexact"
    assert grades["log_softmax", "NaN under the mask"] == "not run"
    assert grades["norm", "squares would underflow"] == "wrong"
    assert run.status == 0


@pytest.mark.parametrize("odd", ["caf\udce9", "a\uffff"])
def test_odd_text_in_a_report_is_written_well_formed(tmp_path, odd):
    data = json.loads(FIXTURE.read_text())
    data["results"][0]["problem"] = data["versions"][odd] = odd
    (path := tmp_path / "report.json").write_text(json.dumps(data))
    written = [f"--{form}={tmp_path / form}" for form in ("junit", "json", "html")]
    assert main(["conformance", "--load", str(path), *written]) == 0
    assert ElementTree.parse(tmp_path / "junit").find("testsuite") is not None
    assert Report.from_json((tmp_path / "json").read_bytes()).results[0].problem[0] == odd[0]


# An array library of the test's own: array-api-strict's arrays, less the functions that are named.
LIBRARY = """
import sys
import array_api_strict as strict
globals().update({{name: getattr(strict, name) for name in strict.__all__ if name not in {lacks}}})
type(strict.asarray(0)).__array_namespace__ = lambda *_, **__: sys.modules[__name__]
"""


@pytest.mark.parametrize("lacks", [(), ("log1p",)])
def test_any_array_library_can_be_named(conformance, tmp_path, monkeypatch, lacks):
    pytest.importorskip("array_api_strict")
    (tmp_path / "own_arrays.py").write_text(LIBRARY.format(lacks=lacks))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    run = conformance("--backend own_arrays --function softplus,sqrt --inputs rows")
    statuses = {(r.target, r.function): r.status for r in run.report.results}
    assert statuses["own_arrays/eager/cpu", "sqrt"] == "passed"
    assert statuses["own_arrays/eager/cpu", "softplus"] == ("failed" if lacks else "passed")
    assert bool(re.search("TypeError.*own_arrays has no `log1p`", run.messages())) == bool(lacks)


def test_a_module_that_is_no_array_library_is_named(conformance):
    run = conformance("--backend json --function sqrt --inputs rows")
    assert re.search("TypeError.*json has no `asarray`", run.messages())
