"""The oracle agrees with the worked cases and with numerical differentiation."""

import ast
from dataclasses import replace
from pathlib import Path

import mpmath
import numpy as np
import pytest

import nanproof
import nanproof_conformance
from nanproof_conformance._calls import QUANTITIES
from nanproof_conformance._dtypes import FLOAT32, FLOAT_TYPES
from nanproof_conformance._judge import errors_in_units
from nanproof_conformance._oracle.evaluate import Exact, Question, answer
from nanproof_conformance._records import RECORDS
from nanproof_conformance._selection import Selection

CASES = Selection(inputs=("cases",)).problems()
PACKAGE = Path(nanproof_conformance.__file__).parent


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.record.name}: {case.name}")
def test_it_gives_the_worked_cases(case):
    wanted = frozenset(case.given)
    for quantity, parts in case.given.items():
        for number in range(len(parts)):
            (written,) = case.expected(quantity, number, wanted)
            (computed,) = replace(case, given=None).expected(quantity, number, wanted)
            assert errors_in_units(FLOAT32.round(computed.value), written, FLOAT32).max() <= 1


def ask(name, arrays, cotangent, tangents):
    question = Question(arrays, {}, np.array(cotangent), tangents, FLOAT32, FLOAT32)
    return answer(RECORDS[name].definition, question, QUANTITIES).quantities


def textbook_kl(a, b):
    p, q = ([mpmath.exp(x) / sum(map(mpmath.exp, row)) for x in row] for row in (a, b))
    return sum(u * mpmath.log(u / v) for u, v in zip(p, q, strict=True))


def textbook_angle(a, b):
    return mpmath.acos(mpmath.fdot(a, b) / mpmath.norm(a) / mpmath.norm(b))


@pytest.mark.parametrize(
    ("name", "textbook"), [("kl_divergence_from_logits", textbook_kl), ("angle", textbook_angle)]
)
def test_its_derivatives_are_those_of_the_textbook_formula(name, textbook):
    point, direction = np.random.default_rng(0).standard_normal((2, 6))
    names = list(RECORDS[name].operands)
    arrays, tangents = (dict(zip(names, x.reshape(2, 3), strict=True)) for x in (point, direction))
    found = {
        quantity: np.concatenate([part.value.ravel() for part in parts])
        for quantity, parts in ask(name, arrays, 1.0, tangents).items()
    }

    def derivative(*by):
        orders = [by.count(index) for index in range(6)]
        return float(mpmath.diff(lambda *x: textbook(x[:3], x[3:]), point.tolist(), orders))

    gradient = np.array([derivative(i) for i in range(6)])
    hessian = np.array([[derivative(i, j) for j in range(6)] for i in range(6)])
    np.testing.assert_allclose(found["reverse"], gradient, rtol=1e-12)
    np.testing.assert_allclose(found["forward"], gradient @ direction, rtol=1e-12)
    np.testing.assert_allclose(found["second"], hessian @ direction, rtol=1e-12)


def test_the_unit_of_a_value_is_the_one_in_the_rules():
    x = np.array([1000.0, 980.0])
    (exact,) = ask("log_softmax", {"x": x}, [1.0, 1.0], {"x": np.ones(2)})["value"]
    small = np.exp(-20)
    # |f| + |u df/dx|, where u is [0, -20].
    np.testing.assert_allclose(exact.unit / FLOAT32.eps, [21 * small, 40], rtol=1e-8)


@pytest.mark.parametrize(
    ("got", "want", "unit", "error"),
    [
        (1.5, 1.0, 0.25, 2),
        (1e-30, 0.0, 0.0, np.inf),
        (0.0, 1e-40, 1e-47, 0),
        (0.0, np.nan, 0.0, np.inf),
        (np.nan, 1.0, 1.0, np.inf),
        (np.inf, 1e39, 1e32, 0),
        (FLOAT32.max, np.inf, 0.0, np.inf),
        (FLOAT32.max, 2 * FLOAT32.max, FLOAT32.max / 100, 100),
        (np.nan, 0.0, np.inf, np.inf),
        (np.nan, 0.0, np.nan, 0),
    ],
)
def test_errors_are_measured_by_the_rules(got, want, unit, error):
    assert errors_in_units(np.array(got), Exact.of(want, unit), FLOAT32) == pytest.approx(error)


@pytest.mark.parametrize("name", FLOAT_TYPES)
def test_rounding_is_numpys(name):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else name
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, dtype=np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        given, expected = bits.astype(np.float64), bits.astype(dtype).astype(np.float64)
    np.testing.assert_array_equal(FLOAT_TYPES[name].round(given), expected)


def test_the_suite_uses_public_names_alone_and_the_oracle_none():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == 0:
                assert node.module.partition(".")[0] != "nanproof", path
            if isinstance(node, ast.Import):
                for name in (alias.name for alias in node.names if "nanproof" in alias.name):
                    assert name == "nanproof", path
                    assert "_oracle" not in path.parts
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "nanproof":
                assert node.attr in (*nanproof.__all__, "__version__", "__file__"), path
