"""Calls of every function with each of its options, made from the conformance suite's records."""

from nanproof_conformance import _backends
from nanproof_conformance._attempt import attempt
from nanproof_conformance._catalogue import problems
from nanproof_conformance._dtypes import FLOAT_TYPES
from nanproof_conformance._records import RECORDS


def suite_calls(name, families=("rows", "options"), dtype="float32"):
    """One call for each variant of a function, with its gradient if it has one."""
    found = {}
    for problem in problems(RECORDS[name], FLOAT_TYPES[dtype], families, 0, 16):
        found.setdefault(problem.name.partition(":")[0], problem.call(problem.quantities[:2]))
    return found


def run_call(framework, mode, call):
    outcome = attempt(_backends.load(framework)(mode, "cpu"), call)
    assert not outcome.fault, outcome.fault
    return outcome
