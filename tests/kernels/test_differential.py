"""Every route against the formula, on random shapes, strides, axes, masks and mixes of dtypes."""

import inspect
import itertools
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf
from frameworks import FRAMEWORKS
from nanproof._core import routes
from nanproof_conformance._records import RECORDS
from sampled import exhaustive, one_in

SEEDS = range(2)
# About a vector, a block of plain sums, the rows whose sums are kept, and a tile.
LENGTHS = [1, 2, 7, 16, 33, 130, 300, 4100]
NAMES = [name for name, record in RECORDS.items() if record.form not in ("draw", "head")]
WITH_VARIANTS = {
    "filter_logits",
    "weight_entropy",
    "entropy",
    "kl_divergence",
    "var",
    "std",
    "standardize",
    "rms_normalize",
    "js_divergence_from_logits",
    "logcumsumexp",
}
DERIVED = [name for name in NAMES if RECORDS[name].has_triton_kernels]
POSITIVE = {"probs", "p", "q", "target"}


class Case:
    """A random call: float arrays to differentiate by, other arrays, and options."""

    def __init__(self, name, seed):
        self.rng = rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
        self.name, record, self.options = name, RECORDS[name], {}
        takes = inspect.signature(getattr(nf, name)).parameters
        shape = [int(n) for n in rng.choice([1, 2, 3, 19], rng.integers(0, 3))]
        self.axis = int(rng.integers(len(shape) + 1))
        shape.insert(self.axis, int(rng.choice(LENGTHS)))
        self.shape, rows = shape, [*shape[: self.axis], *shape[self.axis + 1 :]]
        self.floats, self.others = {}, {}
        for operand in record.operands:
            self.floats[operand] = self._operand(
                operand, self._part(shape) if self.floats else shape
            )
        if "axis" in takes:
            self.options["axis"] = self.axis
        if "where" in takes and rng.random() < 0.5:
            self.others["where"] = rng.random(self._part(shape)) < 0.8
        if "temperature" in takes and rng.random() < 0.6:
            own = self._part([*rows[: self.axis], 1, *rows[self.axis :]])
            group = self.others if name == "filter_logits" else self.floats  # there it only ranks
            group["temperature"] = rng.choice([0.0, 0.5, 1.5, 3.0], own)
        if record.form == "loss" and "target" in takes:
            self._class_targets(rows, "label_smoothing" in takes)
        if "reduction" in takes:
            self.options["reduction"] = str(rng.choice(["mean", "sum", "none"]))
            if rng.random() < 0.6:
                own = self._part(rows if record.form == "loss" else shape)
                self.floats["sample_weight"] = rng.choice([0.0, 0.5, 2.0], own)
        if name == "apply_where":
            self.others["condition"] = rng.random(self._part(shape)) < 0.5
        if name in WITH_VARIANTS:
            self.options |= record.variants[rng.integers(len(record.variants))].options
        for option in ("weights", "pos_weight"):
            if option in takes and rng.random() < 0.5:
                self.floats[option] = rng.choice([0.0, 0.5, 2.0], self._part(shape))
        if "focal_gamma" in takes and rng.random() < 0.3:
            self.options["focal_gamma"] = 1.5
        if "segment_ids" in takes:
            self.options["num_segments"] = count = int(rng.choice([1, 3, 40]))
            self.others["segment_ids"] = rng.integers(-1, count, shape[self.axis])
        if "index" in takes:
            self.others["index"] = rng.integers(shape[self.axis], size=rows)
        self.dtypes = {
            key: str(rng.choice(["float32"] * 3 + ["float16", "float64"])) for key in self.floats
        }
        self.orders = {
            key: rng.permutation(x.ndim) for key, x in (self.floats | self.others).items()
        }

    def _part(self, shape):
        """A shape that broadcasts to `shape`."""
        kind = self.rng.random()
        return (
            shape if kind < 0.5 else [] if kind < 0.65 else [self.rng.choice([1, n]) for n in shape]
        )

    def _operand(self, operand, shape):
        rng, x = self.rng, 2 * self.rng.standard_normal(shape)
        if (
            operand in POSITIVE
            or self.name in ("xlogx", "sqrt", "inverse_softplus", "log_rising_factorial")
            or (self.name, operand) == ("power", "x")
            or (self.name, operand) == ("xlogy", "y")
        ):
            x = rng.uniform(0.01, 0.9, shape)
        elif self.name == "log1mexp" or (self.name, operand) == ("logsubexp", "y"):
            x = -abs(x) - 9 * (operand == "y")
        edges = [0.0] if operand == "target" else [0.0, -np.inf, np.inf, np.nan]
        rare = rng.random(shape) < rng.choice([0, 0.2, 0.5]) / self.shape[self.axis]
        return np.where(rare, rng.choice(edges, shape), x)

    def _class_targets(self, rows, smooths):
        rng, classes = self.rng, self.shape[self.axis]
        if rng.random() < 0.5 or classes == 1:
            self.floats["target"] = self._operand("target", self.shape)
        else:
            labels = rng.integers(classes, size=rows)
            self.others["target"] = np.where(rng.random(rows) < 0.2, -100, labels)
        if rng.random() < 0.5:
            self.floats["class_weight"] = rng.choice([0.0, 0.5, 2.0], classes)
        if smooths and rng.random() < 0.4:
            self.options["label_smoothing"] = 0.125

    def arrays(self, fw, named):
        arrays = []
        for key, values in named.items():
            array = fw.array(values, self.dtypes.get(key) if named is self.floats else None)
            order = [int(axis) for axis in self.orders[key]]
            if fw.name in ("numpy", "torch") and order:  # the others have no strides
                xp = nf.array_namespace(array)
                moved = xp.permute_dims(array, order)
                spaced = (
                    xp.stack([moved, moved], axis=-1)[..., 0]
                    if order[0] == 1
                    else xp.stack([moved])[0]
                )
                array = xp.permute_dims(spaced, [order.index(axis) for axis in range(len(order))])
            arrays.append(array)
        return arrays

    def results(self, fw, wrap=lambda step: step):
        others = dict(zip(self.others, self.arrays(fw, self.others), strict=True))

        def function(*floats):
            named = dict(zip(self.floats, floats, strict=True)) | others | self.options
            if self.name == "apply_where":
                return nf.apply_where(named["condition"], lambda x: 2 * x, named["x"], fill=-1.0)
            return getattr(nf, self.name)(**named)

        def step(*floats):
            value = function(*floats)
            if fw.name == "numpy":
                return [value]
            weights = np.cos(np.arange(np.prod(value.shape, dtype=int))).reshape(value.shape)
            weights = fw.array(weights, fw.dtype(value))
            return [value, *fw.gradients(lambda *xs: function(*xs) * weights, *floats)]

        with fw.wide_floats():
            return [fw.numpy(x) for x in wrap(step)(*self.arrays(fw, self.floats))]


def assert_alike(case, found, expected):
    halves = "float16" in case.dtypes.values()
    # The gradient of a NaN row is unspecified, and so is every sum that it joins.
    pairs = list(zip(found, expected, strict=True))[: 1 if np.isnan(expected[0]).any() else None]
    for got, wanted in pairs:
        tolerance = 4e-3 if halves and wanted.dtype == np.float16 else 1e-4
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0).astype(float) + 0.1
        assert_allclose(got, wanted, tolerance, tolerance * scale, strict=True)
        assert_array_equal(np.isfinite(got), np.isfinite(wanted))


@pytest.mark.parametrize(
    ("name", "seed", "fw"), one_in(3, itertools.product(NAMES, SEEDS, FRAMEWORKS)), indirect=["fw"]
)
def test_kernels_give_what_the_formula_does(fw, name, seed, monkeypatch):
    if fw.name == "jax":
        monkeypatch.setattr("nanproof._backends.jax.kernels._FEWEST_ENTRIES", 0)
    case, wrap = Case(name, seed), fw.compile if fw.name == "jax" else lambda step: step
    with nf.record_routes() as taken:
        found = case.results(fw, wrap)
    assert "kernel" in {route.name for route in taken}
    assert "formula" not in {route.name for route in taken}
    with routes.suspended():
        assert_alike(case, found, case.results(fw, wrap))


@pytest.mark.parametrize("seed", one_in(2, range(8)))
@pytest.mark.parametrize("name", [name for name in DERIVED if RECORDS[name].form != "entry"])
def test_the_portable_route_gives_what_the_formula_does(name, seed, monkeypatch):
    fw, case = FRAMEWORKS["torch"](), Case(name, seed)
    from nanproof._backends.torch import backend, portable

    for block in ("_LEAN_BLOCK", "_FORMULA_BLOCK"):
        monkeypatch.setattr(portable, block, (1 / 3, 1, 2**20))
    with (
        mock.patch.object(routes, "setting", return_value="portable"),
        mock.patch.object(backend.TORCH, "routes", (portable.run,)),
        nf.record_routes() as taken,
    ):
        found = case.results(fw)
    assert "portable" in {route.name for route in taken}
    with routes.suspended():
        assert_alike(case, found, case.results(fw))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "name",
    [
        "softmax",
        "log_softmax",
        "logsumexp",
        "entropy_from_logits",
        "cross_entropy",
        "entropy",
        "weight_entropy",
    ],
)
def test_plain_steps_in_graphs_give_what_the_formula_does(name, seed, taken):
    fw, case = FRAMEWORKS["tensorflow"](), Case(name, seed)
    case.floats.pop("weights", None)
    found = case.results(fw, lambda step: fw.module.function(step, autograph=False))
    assert {route.name for route in taken} == {"graph"}
    with routes.suspended():
        assert_alike(case, found, case.results(fw))


def compare_in_the_interpreter(names, seeds):
    """Run by the test below. A false alarm of the self-check would show as the portable route."""
    from nanproof._backends.torch import backend
    from nanproof_conformance._backends.torch.audits import guarded_buffers

    backend._LARGEST_SELECTION = -1  # that shortcut is the CPU's alone
    fw, compared = FRAMEWORKS["torch"](), 0
    for case in (Case(name, seed) for name in names for seed in seeds):
        case.dtypes = {key: dtype.replace("64", "32") for key, dtype in case.dtypes.items()}
        with nf.record_routes() as taken, guarded_buffers():
            found = case.results(fw)
        assert "triton" in {route.name for route in taken}, (case.name, taken)
        assert "portable" not in {route.name for route in taken}, (case.name, taken)
        with routes.suspended():
            assert_alike(case, found, case.results(fw))
        compared += 1
    return compared


@pytest.mark.parametrize("third", [0, exhaustive(1), exhaustive(2)])
def test_the_triton_kernels_give_what_the_formula_does(python, third):
    names = DERIVED[third::3]
    pytest.importorskip("triton")
    code = f"""
        import runpy, sys
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        print(runpy.run_path({__file__!r})["compare_in_the_interpreter"]({names}, [0]))
    """
    assert python(code, TRITON_INTERPRET="1", NANPROOF_KERNELS="triton") == str(len(names))
