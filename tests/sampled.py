"""Where every function has to be compiled anew for a test, a run takes a sample of them."""

import pytest


def exhaustive(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def one_in(count, cases):
    """Every `count`-th of the cases, with the others marked. A case is a value or a tuple."""
    cases = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [(exhaustive if i % count else pytest.param)(*case) for i, case in enumerate(cases)]
