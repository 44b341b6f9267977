import gc
import linecache

import pytest


@pytest.fixture(autouse=True)
def _small_heap():
    """Hide older objects from the searches for modules and variables, which walk the heap."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def stopped_at():
    """Assert that an error has this step, and blames a line that ends with "# fault"."""

    def check(error, step, phase, op):
        report = error.explanation
        assert (error.step, report.ok, report.phase, report.op) == (step, False, phase, op), error
        assert linecache.getline(report.filename, report.lineno).endswith("# fault\n"), error

    return check
