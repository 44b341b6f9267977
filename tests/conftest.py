import gc
import os
import subprocess
import sys
import textwrap

import pytest

import nanproof as nf
from frameworks import FRAMEWORKS
from nanproof._core import routes

# The frameworks make millions of objects, and collecting at the usual rate is much of the run.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--require-all", action="store_true", help="fail where a package is missing")


def _failed_if_missing(report, config):
    reason = str(report.longrepr) if report.skipped else ""
    is_missing = "could not import" in reason or "is not installed" in reason
    has_no_build = "triton" in reason and sys.platform != "linux"
    if is_missing and not has_no_build and config.getoption("require_all"):
        report.outcome, report.longrepr = "failed", reason
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_missing((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_missing((yield), collector.config)


@pytest.fixture(params=FRAMEWORKS)
def fw(request):
    """Each framework."""
    return FRAMEWORKS[request.param]()


@pytest.fixture(params=["torch", "jax", "tensorflow"])
def ad(request):
    """Each framework that differentiates and compiles."""
    return FRAMEWORKS[request.param]()


@pytest.fixture(params=["kernel", "formula"])
def route(request):
    """Run the test with the kernels, and without."""
    if request.param == "kernel":
        yield
        return
    with routes.suspended():
        yield


@pytest.fixture
def taken():
    """The routes that have been taken so far."""
    with nf.record_routes() as record:
        yield record


@pytest.fixture
def python():
    """Run code in a new process, with extra environment variables, and return what it printed."""

    def run(code, **environment):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(code)],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run
