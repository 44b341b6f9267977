"""The docs' examples run, their links lead somewhere, and the reference is whole."""

import doctest
import inspect
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import nanproof as nf
from nanproof_conformance._records import RECORDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FUNCTIONS = [name for name in nf.__all__ if name.islower()]


def text(page):
    return page.read_text(encoding="utf-8")


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text(page), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if code(page)], ids=lambda p: p.name)
def test_the_examples_run(python, page):
    for package in re.findall(r"^(?:import|from) (\w+)", code(page), re.MULTILINE):
        if find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    printed = python(code(page)).splitlines()
    for shown in re.findall(r"^print\(.*\)  # (.*)$", code(page), re.MULTILINE):
        assert shown in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_reference_gives_the_signature(name):
    signature = inspect.signature(getattr(nf, name))
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    shown = str(inspect.Signature(bare)).replace("'", '"')
    assert f"`{name}{shown}`" in text(ROOT / "docs" / "api.md")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_docstring_has_an_example_that_holds(name):
    text = inspect.getdoc(getattr(nf, name))
    example = doctest.DocTestParser().get_doctest(text, {"nf": nf, "np": np}, name, None, None)
    results = doctest.DocTestRunner().run(example)
    assert (results.failed, results.attempted > 0) == (0, True)
    assert name not in RECORDS or "Returns\n-------" in text
