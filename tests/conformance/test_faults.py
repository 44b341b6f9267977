"""The suite fails when the library is wrong."""

import os

import pytest

NUMPY = "--backend numpy --mode kernels-off"

# The function, the fault, the options that run it, and words of the expected complaint.
FAULTS = {
    "a value off by 1e-4": (
        "softmax",
        "faulty = lambda *a, **k: real(*a, **k) * np.float32(1 + 1e-4)",
        f"{NUMPY} --inputs rows",
        "8 allowed",
    ),
    "a NaN gradient": (
        "xlogx",
        "faulty = lambda x: (x * x.log()).where(x != 0, 0.0)",
        "--backend torch --mode kernels-off",
        "gradient by x: got nan, not 0.0",
    ),
    "an epsilon": (
        "entropy",
        "faulty = lambda p, **k: real(np.where(p == 0, np.float32(1e-30), p), **k)",
        NUMPY,
        "not 0.0",
    ),
    "a float16 sum": (
        "softmax",
        """
        def faulty(x, axis=-1, **options):
            p = real(x, axis, **options)
            with np.errstate(all="ignore"):
                total = np.cumsum(p, axis, dtype=np.float16).max(axis, keepdims=True)
                return np.where(total > 0, p / total, p)
        """,
        f"{NUMPY} --dtype float16 --inputs long",
        "8 allowed",
    ),
    "a hidden NaN": (
        "logsumexp",
        "faulty = lambda x, **k: real(np.where(np.isnan(x), -np.inf, x), **k)",
        f"{NUMPY} --inputs rows",
        "not nan",
    ),
    "a wrong dtype": (
        "sqrt",
        "faulty = lambda x: real(x.astype('float64'))",
        NUMPY,
        "is float64, not float32",
    ),
    "a wrong shape": ("norm", "faulty = lambda x, **k: real(x, keepdims=True)", NUMPY, "has shape"),
    "a changed input": (
        "replace_nan",
        """
        def faulty(x, value):
            x[...] = real(x, value)
            return x
        """,
        NUMPY,
        "changed its argument `x`",
    ),
    "a warning": ("sqrt", "faulty = lambda x: np.sqrt(x)", NUMPY, "RuntimeWarning"),
    "a dead class drawn": (
        "sample_probs",
        "faulty = lambda p, **k: real(np.where(p == 0, np.float32(1e-3), p), **k)",
        NUMPY,
        "a dead class is drawn",
    ),
    "other draws in one mode": (
        "sample",
        """
        def faulty(x, seed, **options):
            return real(x, seed=seed + (os.environ["NANPROOF_KERNELS"] == "off"), **options)
        """,
        "--backend numpy",
        "draws differ between numpy/eager/cpu and numpy/kernels-off/cpu",
    ),
    "gathered shards": (
        "logsumexp",
        """
        def faulty(x, **options):
            import jax
            return real(jax.sharding.reshard(x, jax.P()), **options)
        """,
        "--backend jax --mode explicit-mesh",
        "gathered 4096 entries",
    ),
    "a wide operand narrowed": (
        "xlogy",
        "faulty = lambda x, y: real(x, y.astype(x.dtype)).astype(np.result_type(x, y))",
        f"{NUMPY} --dtype float64 --inputs mixed",
        "8 allowed",
    ),
    "nanproof needed to load a function": (
        "sqrt",
        """
        import jax
        faulty, jax.export.deserialize = real, lambda _: __import__("nanproof")
        """,
        "--backend jax --mode reloaded --inputs rows",
        "import of nanproof halted",
    ),
    "a Dask array computed early": (
        "logsumexp",
        "faulty = lambda x, **k: real(x.persist(), **k)",
        "--backend dask --inputs split",
        "computed a Dask array",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(conformance, plant, fault):
    function, source, options, complaint = FAULTS[fault]
    pytest.importorskip(options.split()[1])
    plant(function, source)
    run = conformance(f"--function {function} {options}")
    assert run.status == 1
    assert complaint in run.messages()
    assert "FAILED" in run.output


def test_a_wrong_second_derivative_is_caught(conformance, plant):
    pytest.importorskip("torch")
    plant(
        "softplus",
        """
        def faulty(x):
            step = (x - x.detach()).where(x.isfinite(), 0.0)
            return real(x) + 1e-3 * step * step
        """,
    )
    run = conformance("--full --backend torch --mode eager --dtype float32 --function softplus")
    assert {note.quantity for result in run.report.failures for note in result.notes} == {"second"}


def test_a_failure_prints_its_input_and_a_command_that_repeats_it(conformance, plant):
    plant("softplus", "faulty = lambda x: real(x) * np.float32(1.001)")
    first = conformance(f"{NUMPY} --function softplus,sqrt --inputs rows --seed 5")
    (failure,) = first.report.failures
    assert "softplus(x=" in first.output
    assert f"repeat: {failure.repeat}" in first.output
    again = conformance(failure.repeat.removeprefix("nanproof conformance"))
    assert again.report.results == [failure]


def test_a_crash_is_reported_and_the_rest_go_on(conformance, plant):
    plant("xlogy", "faulty = lambda x, y: os._exit(9)")
    run = conformance(f"{NUMPY} --function xlogx,xlogy,sqrt --inputs rows")
    assert run.status == 1
    assert [result.status for result in run.report.results] == ["passed", "failed", "passed"]
    assert "died with status 9" in run.messages()


def test_a_framework_that_cannot_be_imported_fails_alone(conformance, tmp_path, monkeypatch):
    pytest.importorskip("array_api_strict")
    (tmp_path / "array_api_strict.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    run = conformance("--backend numpy,array-api-strict --function sqrt")
    assert {result.backend for result in run.report.failures} == {"array-api-strict"}
    assert "a broken install" in run.messages()
