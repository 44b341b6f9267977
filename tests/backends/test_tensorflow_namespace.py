"""TensorFlow's array API namespace: its names, dtypes, edges and errors."""

import importlib
import inspect
import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nanproof as nf

tf = pytest.importorskip("tensorflow")
strict = pytest.importorskip("array_api_strict")
xp = pytest.importorskip("nanproof.tensorflow.array_api")

nan, inf = math.nan, math.inf
DTYPES = list(strict.__array_namespace_info__().dtypes())


@pytest.fixture(params=["eager", "function", "xla"])
def run(request):
    """Call a function on tensors of the given values, in each mode."""

    def call(function, *values):
        if request.param != "eager":
            function = tf.function(function, jit_compile=request.param == "xla", autograph=False)
        return tf.nest.map_structure(np.asarray, function(*map(xp.asarray, values)))

    return call


def gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = function(x)
    return tf.convert_to_tensor(tape.gradient(value, x))


def test_the_public_module_is_the_namespace_of_a_tensor():
    assert nf.array_namespace(tf.constant(0.0)) is nf.array_namespace(tf.Variable(0.0)) is xp
    assert importlib.import_module("nanproof.tensorflow").array_api is xp
    assert importlib.import_module("nanproof.tensorflow.array_api.linalg") is xp.linalg


@pytest.mark.parametrize(("ours", "theirs"), [(xp, strict), (xp.linalg, strict.linalg)])
def test_every_name_and_argument_of_the_standard(ours, theirs):
    own = {"Device", "ArrayAPIStrictFlags", "fft", "__version__"}
    names = {name for name in theirs.__all__ if "array_api_strict" not in name} - own
    assert names <= set(ours.__all__)
    for name in names:
        if inspect.isfunction(getattr(theirs, name)):
            wanted, given = (inspect.signature(getattr(m, name)).parameters for m in (theirs, ours))
            named = {key for key, p in wanted.items() if p.kind == p.KEYWORD_ONLY}
            assert named <= set(given), name


@pytest.mark.parametrize(("a", "b"), list(itertools.combinations_with_replacement(DTYPES, 2)))
def test_promotion(a, b):
    ours, theirs = ([getattr(module, name) for name in (a, b)] for module in (xp, strict))
    assert xp.can_cast(*ours) == strict.can_cast(*theirs)
    assert xp.can_cast(*ours[::-1]) == strict.can_cast(*theirs[::-1])
    try:
        expected = strict.result_type(*theirs)
    except TypeError:
        with pytest.raises(TypeError, match=f"no common dtype for {a} and {b}"):
            xp.result_type(*ours)
    else:
        joined = xp.concat([xp.ones(1, dtype=dtype) for dtype in ours])
        assert getattr(strict, joined.dtype.name) == expected


@pytest.mark.parametrize("name", DTYPES)
def test_kinds_and_limits(name):
    ours, theirs = getattr(xp, name), getattr(strict, name)
    for kind in ["bool", "integral", "unsigned integer", "numeric", ("real floating", "bool")]:
        assert xp.isdtype(ours, kind) == strict.isdtype(theirs, kind)
    if name != "bool":
        info = "iinfo" if ours.is_integer else "finfo"
        found, expected = getattr(xp, info)(ours), getattr(strict, info)(theirs)
        for field, value in vars(expected).items():
            if field != "dtype":
                assert (getattr(found, field), type(getattr(found, field))) == (value, type(value))
        assert found.dtype == ours.real_dtype


def test_python_numbers_take_the_defaults_or_the_dtype_beside_them():
    defaults = xp.__array_namespace_info__().default_dtypes()
    for kind, value in {"integral": 1, "real floating": 0.1, "complex floating": 1j}.items():
        assert xp.asarray([value]).dtype == xp.full(2, value).dtype == defaults[kind]
    assert xp.arange(2).dtype == xp.argmax(xp.empty(2)).dtype == defaults["indexing"]
    assert xp.empty_like(xp.empty((2, 3), dtype=xp.int8)).numpy().nbytes == 6
    assert xp.multiply(xp.asarray(1, dtype=xp.float64), 0.1).numpy() == 0.1
    assert xp.add(1j, xp.ones((), dtype=xp.float64)).dtype == xp.complex128
    assert xp.result_type(xp.float16, xp.bfloat16, 1.0) == xp.float32
    assert xp.asarray([tf.constant(1.0, tf.float64), 0.1]).numpy().tolist() == [1, 0.1]


def test_inspection_and_devices():
    info = xp.__array_namespace_info__()
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    assert set(info.dtypes()) == set(DTYPES)
    for device in info.devices():
        assert xp.zeros(1, device=device).device == xp.asarray(1, device=device).device == device
    assert xp.broadcast_shapes((3, 1), (2, 1, 4), ()) == (2, 3, 4)


def test_halves_and_narrow_integers_are_totalled_in_a_wider_dtype(run):
    assert run(xp.mean, np.ones(100_000, "float16")) == 1
    ones = np.ones((4096, 2), "float16")
    assert_array_equal(run(lambda x: xp.sum(x, axis=0), ones), np.float16([4096] * 2), strict=True)
    assert run(xp.cumulative_sum, ones[:, 0])[-1] == 4096
    assert run(xp.sum, np.ones(300, "uint8")) == 300


def test_negative_indices(run):
    assert run(xp.take, [1, 2, 3], [-1, 0]).tolist() == [3, 1]
    assert run(xp.take_along_axis, [[1, 2], [3, 4]], [[-1]]).tolist() == [[2], [4]]


def test_sorting_is_stable_with_nan_last(run):
    x = [3, -nan, 1, 0.0, nan, -0.0, -inf, 2, inf]
    assert_array_equal(run(xp.sort, x), np.sort(x))
    assert_array_equal(run(xp.argsort, x), np.argsort(x, stable=True))
    assert run(lambda x: xp.argsort(x, descending=True), x).tolist() == [1, 4, 8, 0, 7, 2, 3, 5, 6]


def test_squeezing_no_axis_keeps_them_all():
    assert xp.squeeze(tf.ones((1, 2)), axis=()).shape == (1, 2)


def test_extremes_keep_nan(run):
    x, y = [1, nan, 2], [nan, 1, 3]
    assert np.isnan([run(xp.max, x), run(xp.min, x)]).all()
    assert_array_equal(run(xp.maximum, x, y), [nan, nan, 3])
    assert_array_equal(run(xp.minimum, x, y), [nan, nan, 2])
    assert_array_equal(run(xp.clip, x, y), [nan, nan, 3])


def test_zeros_keep_their_sign(run):
    assert run(lambda x: xp.copysign(x, 0.0) - xp.copysign(x, -0.0), 1.0) == 2
    assert np.signbit(run(xp.remainder, [-6.0, 6.0], [3.0, -3.0])).tolist() == [False, True]


def test_logarithms_of_powers_of_the_base_are_whole(run):
    assert_array_equal(run(xp.log2, 2.0 ** np.arange(-99, 99, dtype="float32")), range(-99, 99))
    assert_array_equal(run(xp.log10, 10.0 ** np.arange(23)), range(23))


def test_large_and_small_entries_do_not_overflow(run):
    assert_allclose(run(xp.hypot, [3e30, 3e-30], [4e30, 4e-30]), [5e30, 5e-30], 1e-6)
    assert_allclose(abs(run(xp.linalg.qr, [[3e30], [4e30]]).R), [[5e30]], 1e-6)
    z = np.complex64([4e19 - 1e17j, 3e38 + 3e38j, -1, complex(inf, 1)] * 4)
    with np.errstate(divide="ignore"):
        assert_allclose(run(xp.log1p, z), np.log1p(z.astype("complex128")), 1e-6)
    assert run(xp.expm1, complex(inf, 0)) == inf


def test_unsigned_integers(run):
    x = np.uint64([0, 3, 2**64 - 1])
    assert_array_equal(run(xp.negative, x), -x)
    assert_array_equal(xp.pow(xp.asarray(x[1]), xp.asarray(x)), x[1] ** x)


def test_isin_of_floats_and_its_inverse(run):
    x, listed = [[nan, -0.0], [1.5, 2]], [2, nan, 0.0]
    assert_array_equal(run(xp.isin, x, listed), np.isin(x, listed))
    assert_array_equal(run(lambda x: xp.isin(x, 2.0, invert=True), x), np.not_equal(x, 2))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (xp.cumulative_prod, [2.0, 0, 3, 0], [1, 8, 0, 0]),
        (xp.std, [1.0, 1], [0, 0]),
        (xp.linalg.vector_norm, [0.0, 0], [0, 0]),
        (lambda x: xp.hypot(x[0], x[1]), [0.0, 0], [0, 0]),
        (lambda x: xp.logaddexp(x[0], x[1]), [1.0, 1], [0.5, 0.5]),
        (lambda x: xp.logaddexp(x[0], x[1]), [-inf, 1], [0, 1]),
        (lambda x: xp.remainder(x, 3), [-6.0], [1]),
        (xp.log2, [8.0], [1 / (8 * math.log(2))]),
        (xp.linalg.pinv, [[1.0, 0], [0, 1]], [[-1, -1], [-1, -1]]),
    ],
)
def test_gradients_at_the_edges(run, function, x, expected):
    assert_allclose(run(lambda x: gradient(function, x), x), expected, 1e-6)


def test_pinv_has_the_second_derivatives_of_inv():
    x = tf.constant([[2.0, 1], [0, 3]], tf.float64)
    found = [
        gradient(lambda x, f=f: gradient(f, x) ** 2, x) for f in (xp.linalg.pinv, tf.linalg.inv)
    ]
    assert_allclose(*found, 1e-12)


def test_sizes_may_be_tensors():
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def build(x):
        n = tf.shape(x)[0]
        return xp.arange(1, n), xp.arange(0.5, n), xp.eye(n, 2), xp.ones((n, 1)), xp.zeros(n)

    expected = [[1, 2], [0.5, 1.5, 2.5], np.eye(3, 2), np.ones((3, 1)), np.zeros(3)]
    for found, wanted in zip(build(tf.ones(3)), expected, strict=True):
        assert_array_equal(found, wanted)


@pytest.mark.parametrize("name", ["sort", "argsort", "argmax", "sum", "std", "diff", "flip"])
def test_the_last_axis_of_an_unknown_rank(name):
    traced = tf.function(lambda x: getattr(xp, name)(x, axis=-1), [tf.TensorSpec(None)])
    x = np.float32([[3, 1, 2], [0, 5, 4]])
    assert_allclose(traced(x), getattr(np, name)(x, axis=-1), 1e-6)


@pytest.mark.parametrize(
    ("ours", "own"),
    [
        (lambda x: xp.where(xp.isnan(x), 0.0, x), lambda x: tf.where(tf.math.is_nan(x), 0.0, x)),
        (lambda x: xp.equal(xp.abs(x), xp.exp(x)), lambda x: tf.equal(tf.abs(x), tf.exp(x))),
        (
            lambda x: xp.sum(xp.reshape(x, (-1,)), axis=0),
            lambda x: tf.reduce_sum(tf.reshape(x, (-1,)), 0),
        ),
    ],
)
def test_operands_of_one_dtype_add_no_nodes(ours, own):
    graphs = [tf.function(f).get_concrete_function(tf.TensorSpec(None)).graph for f in (ours, own)]
    found, expected = ([op.type for op in graph.get_operations()] for graph in graphs)
    assert sorted(found) == sorted(expected)


def test_arguments_beyond_the_standard():
    x = tf.Variable([[1.0, 2.0]])
    assert xp.mean(x, axis=[0, 1], dtype=xp.float64).numpy() == np.float64(1.5)
    assert xp.add(x, [1, 2]).numpy().tolist() == xp.add(np.array([1, 2]), x).numpy().tolist()
    assert xp.where(x > 1, 1, 0.5).numpy().tolist() == [[0.5, 1]]
    assert xp.take(x, [0]).shape == xp.cumulative_sum(x).shape == (1, 2)
    assert xp.finfo(xp.bfloat16).tiny == 2.0**-126


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: xp.add(xp.arange(2), 0.5), TypeError, "does not fit a tensor of dtype int64"),
        (lambda x: xp.add(xp.arange(2), x), TypeError, "convert one operand with `astype`"),
        (lambda x: xp.asarray([1], copy=False), ValueError, "`copy` is False"),
        (lambda x: xp.from_dlpack(np.ones(2), copy=False), BufferError, "`copy` is False"),
        (lambda x: xp.isdtype(x.dtype, "float"), ValueError, "`kind` must be"),
        (lambda x: xp.arange(0, 1, 0), ValueError, "`step` must not be 0"),
        (lambda x: xp.expand_dims(x, 3), IndexError, "out of range"),
        (lambda x: xp.moveaxis(x, (0, 0), (0, 1)), ValueError, "repeats an axis"),
        (lambda x: xp.squeeze(x, 0), ValueError, "cannot be squeezed"),
        (lambda x: xp.repeat(x, -1), ValueError, "`repeats` must be at least 0"),
        (lambda x: xp.repeat(x, xp.asarray([-1])), tf.errors.InvalidArgumentError, "`repeats`"),
        (lambda x: xp.take(x, x[0]), TypeError, "`indices` must be integers"),
        (lambda x: xp.take(x, [-3]), tf.errors.InvalidArgumentError, "is not in"),
        (lambda x: xp.sort(xp.multiply(x, 1j)), TypeError, "no order"),
        (lambda x: xp.nonzero(x[0, 0]), ValueError, "at least one axis"),
        (lambda x: xp.vecdot(x, x[:, :1]), ValueError, "lengths 2 and 1"),
        (lambda x: xp.linalg.cross(x, x), ValueError, "length 3"),
        (lambda x: xp.linalg.det(x[0]), ValueError, "at least two axes"),
        (lambda x: xp.linalg.matrix_norm(x, ord=3), ValueError, "`ord` must be one of"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(tf.ones((2, 2)))
