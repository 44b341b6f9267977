"""Every function of TensorFlow's namespace against array-api-strict, on seeded random calls."""

import inspect
import operator
import warnings
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from array_api_calls import CALLS, Draw

tf = pytest.importorskip("tensorflow")
strict = pytest.importorskip("array_api_strict")
xp = pytest.importorskip("nanproof.tensorflow.array_api")

# These return no array, or one of unspecified contents; test_tensorflow_namespace.py has them.
OTHERS = """__array_namespace_info__ broadcast_shapes can_cast empty empty_like finfo iinfo isdtype
result_type"""


def eig(namespace, x):
    values, vectors = namespace.linalg.eig(x)
    rebuilt = namespace.matmul(vectors * values[..., None, :], namespace.linalg.inv(vectors))
    return rebuilt, eigvals(namespace, x)


def eigvals(namespace, x):
    """The sums of the first powers pin the eigenvalues down, in whatever order they come."""
    values = namespace.linalg.eigvals(x)
    return [namespace.sum(v, axis=-1) for v in (values, values * values, values * values * values)]


def eigh(namespace, x):
    values, vectors = namespace.linalg.eigh(x)
    return values, namespace.abs(vectors)


def qr(namespace, x, **options):
    q, r = namespace.linalg.qr(x, **options)
    return namespace.matmul(q, r), namespace.abs(r), namespace.linalg.vector_norm(q, axis=-2)


def svd(namespace, x, **options):
    u, s, vh = namespace.linalg.svd(x, **options)
    k = s.shape[-1] or tf.shape(s)[-1]
    rebuilt = namespace.matmul(namespace.multiply(u[..., :k], s[..., None, :]), vh[..., :k, :])
    return s, rebuilt, namespace.zeros_like(u), namespace.zeros_like(vh)


def unique_values(namespace, x):
    """array-api-strict shuffles these, but not those that come with their counts."""
    return xp.unique_values(x) if namespace is xp else strict.unique_counts(x).values


# What the standard fixes, of results that it leaves a choice of sign or order in.
INVARIANTS = {f"linalg.{f.__name__}": f for f in (eig, eigvals, eigh, qr, svd)}
INVARIANTS["unique_values"] = unique_values


class Call:
    """One drawn call, as a function of its arrays."""

    def __init__(self, name, dtype, seed=0, **options):
        self.name = name
        self.sizes_known = name == "unstack"  # they set the number of its results
        self.drawn = CALLS[name][1](
            Draw([zlib.crc32(f"{name}{dtype}".encode()), seed], dtype, **options)
        )
        self.arrays = [leaf for leaf in tf.nest.flatten(self.drawn) if self.is_array(leaf)]

    @staticmethod
    def is_array(leaf):
        return isinstance(leaf, np.ndarray | np.generic)

    def apply(self, namespace, arrays):
        arrays = iter(arrays)

        def convert(leaf):
            if isinstance(leaf, np.dtype):
                return getattr(namespace, leaf.name)
            return next(arrays) if self.is_array(leaf) else leaf

        args, kwargs = tf.nest.map_structure(convert, self.drawn)
        if self.name in INVARIANTS:
            return tf.nest.flatten(INVARIANTS[self.name](namespace, *args, **kwargs))
        return tf.nest.flatten(operator.attrgetter(self.name)(namespace)(*args, **kwargs))

    def __call__(self, *tensors):
        return self.apply(xp, tensors)

    def expected(self, arrays=None):
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = self.apply(strict, map(strict.asarray, arrays or self.arrays))
        return [np.from_dlpack(result) for result in results]

    def specs(self):
        known = self.sizes_known
        return [tf.TensorSpec(a.shape if known else [None] * a.ndim, a.dtype) for a in self.arrays]


def eagerly(function, call):
    return function(*map(tf.constant, call.arrays))


def in_a_function(function, call, **options):
    traced = tf.function(lambda *tensors: function(*tensors), call.specs(), **options)
    return eagerly(traced, call)


def under_xla(function, call):
    return in_a_function(function, call, jit_compile=True, autograph=False)


def in_a_session(function, call):
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in call.specs()]
        results = function(*inputs)
        assert not [op for op in graph.get_operations() if "PyFunc" in op.type]
        return session.run(results, dict(zip(inputs, call.arrays, strict=True)))


def assert_agrees(run, call):
    message = f"{call.name}{call.drawn}"
    for actual, expected in zip(run(call, call), call.expected(), strict=True):
        actual = np.asarray(actual)
        if expected.dtype.kind in "biu" or call.name == "nextafter":
            assert_array_equal(actual, expected, message, strict=True)
            continue
        tolerance = 32 * np.finfo(expected.dtype).eps
        if run is under_xla and call.name == "linalg.svd":
            tolerance = max(tolerance, 1e-6)  # where XLA stops iterating, in any dtype
        # An error in linear algebra is relative to the whole matrix.
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1) if "." in call.name else 1
        assert_allclose(actual, expected, tolerance, tolerance * scale, True, message, strict=True)


def test_every_function_has_calls():
    names = [name for name in xp.__all__ if inspect.isfunction(getattr(xp, name))]
    names += [f"linalg.{name}" for name in xp.linalg.__all__]
    assert set(names) == {*CALLS, *OTHERS.split()}


@pytest.mark.parametrize("name", CALLS)
def test_eagerly(name):
    dtypes = CALLS[name][0]
    for dtype in dtypes:
        for seed in range(24 // len(dtypes)):
            assert_agrees(eagerly, Call(name, dtype, seed))


@pytest.mark.parametrize("name", CALLS)
def test_in_graphs_with_unknown_sizes(name):
    dtypes = CALLS[name][0]
    assert_agrees(in_a_function, Call(name, dtypes[0]))
    assert_agrees(in_a_session, Call(name, dtypes[-1], seed=1))


# XLA has no kernel for the eigenvalues of a general matrix.
@pytest.mark.parametrize(
    "name", [name for name in CALLS if name not in ("linalg.eig", "linalg.eigvals")]
)
def test_under_xla(name):
    assert_agrees(under_xla, Call(name, CALLS[name][0][0], seed=2))


def has_slopes(name):
    """Whether floats go in and come out, with a derivative that differences can find."""
    if "float64" not in CALLS[name][0] or name == "nextafter":
        return False
    call = Call(name, "float64", smooth=True)
    return any(a.dtype == "float64" for a in call.arrays) and call.expected()[0].dtype.kind in "fc"


@pytest.mark.parametrize("name", [name for name in CALLS if has_slopes(name)])
def test_gradients_match_central_differences(name):
    call, rng, step = Call(name, "float64", smooth=True), np.random.default_rng(0), 1e-6
    call.sizes_known |= name == "linalg.svd"  # as TensorFlow's gradient of its vectors needs
    moves = [rng.normal(size=a.shape) if a.dtype.kind == "f" else None for a in call.arrays]
    if name.startswith(("linalg.eigh", "linalg.eigvalsh", "linalg.cholesky")):
        moves = [move + move.mT for move in moves]
    weights = [rng.normal(size=r.shape) for r in call.expected()]

    def total(distance):
        pairs = zip(call.arrays, moves, strict=True)
        results = call.expected([a if move is None else a + distance * move for a, move in pairs])
        return sum(np.sum(w * r.real) for w, r in zip(weights, results, strict=True))

    def slope(*tensors):
        distance = tf.constant(0, tf.float64)
        with tf.GradientTape() as tape:
            tape.watch(distance)
            pairs = zip(tensors, moves, strict=True)
            results = call(*(x if move is None else x + distance * move for x, move in pairs))
            pairs = zip(weights, results, strict=True)
            value = sum(tf.reduce_sum(w * tf.cast(xp.real(r), tf.float64)) for w, r in pairs)
        return tape.gradient(value, distance, unconnected_gradients="zero")

    expected = (total(step) - total(-step)) / (2 * step)
    assert_allclose(in_a_function(slope, call), expected, 1e-6, 1e-7, equal_nan=False)
