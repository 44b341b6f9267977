"""Random valid calls of every array API function that returns arrays.

`CALLS` maps a function's name to its dtypes and to a maker, which takes a `Draw` and returns the
arguments. Arrays among them are NumPy's, for each test to convert.
"""

import numpy as np

SIGNED = ["int32", "int8", "int16", "int64"]
INTEGERS = [*SIGNED, "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float64", "float32"]
COMPLEX = ["complex128", "complex64"]
INEXACT, REAL = FLOATS + COMPLEX, FLOATS + INTEGERS
NUMERIC = REAL + COMPLEX
ANY = [*NUMERIC, "bool"]
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, np.inf, -np.inf, np.nan]


class Draw:
    """Random arguments of one dtype. `smooth` ones have no edges, ties or empty axes."""

    def __init__(self, seed, dtype, *, smooth=False):
        self.rng, self.dtype, self.smooth = np.random.default_rng(seed), np.dtype(dtype), smooth

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def flag(self):
        return self.pick(False, True)

    def full(self):
        """Whether to ask for square factors, whose extra columns have no derivative."""
        return self.flag() and not self.smooth

    def shape(self, rank=None, least=0):
        rank = self.pick(0, 1, 2, 2, 3) if rank is None else rank
        sizes = [size for size in (0, 1, 2, 2, 3, 3, 4) if size >= max(least, self.smooth)]
        return tuple(self.pick(*sizes) for _ in range(rank))

    def array(self, shape=None, *, edges=EDGES, dtype=None):
        shape, dtype = self.shape() if shape is None else shape, np.dtype(dtype or self.dtype)
        if dtype.kind in "biu":
            values = self.rng.integers(-4 * (dtype.kind == "i"), 2 if dtype == "?" else 5, shape)
            return np.asarray(values, dtype)
        values = self.rng.normal(size=shape)
        if self.smooth and edges:  # inside the domain of nearly every function
            values = self.rng.uniform(0.1, 0.9, shape)
        if dtype.kind == "c":
            values = values + 1j * self.rng.normal(size=shape)
        elif edges and not self.smooth:
            values = np.where(self.rng.random(shape) < 0.3, self.rng.choice(edges, shape), values)
        return np.asarray(values, dtype)

    def finite(self, shape=None):
        return self.array(shape, edges=EDGES[:6])

    def operands(self):
        """Two that broadcast; the second may be a Python number, or have a narrower dtype."""
        shape = self.shape()
        other = tuple(self.pick(size, 1) for size in shape[self.pick(0, 1) :])
        narrow = {"float64": "float32", "complex128": "float32", "int32": "uint8"}
        x, y = self.array(shape), self.array(other)
        if not self.smooth:
            y = self.pick(
                y, self.array(()).item(), self.array(other, dtype=narrow.get(x.dtype.name))
            )
        return x, y

    def axis(self, rank):
        return int(self.rng.integers(-rank, rank))

    def axes(self, rank):
        some = self.rng.permutation(rank)[: self.rng.integers(rank + 1)]
        return tuple(int(axis) - self.pick(0, rank) for axis in some)

    def matrices(self, rows=None, columns=None):
        rows = rows or self.pick(1, 2, 3)
        return self.array((*self.shape(self.pick(0, 1)), rows, columns or rows), edges=None)

    def positive_definite(self, size=None):
        x = self.matrices(size)
        return x @ x.mT.conj() + np.eye(x.shape[-1], dtype=x.dtype)

    def invertible(self, size=None):
        x = self.matrices(size)
        return x + 5 * np.eye(x.shape[-1], dtype=x.dtype)

    def oblong(self):
        return self.matrices(self.pick(1, 2, 4), 3)


def call(*args, **kwargs):
    return args, kwargs


def unary(d):
    return call(d.array())


def binary(d):
    return call(*d.operands()[:: d.pick(1, -1)])


def with_positive_second(d):
    """Integers cannot be divided by 0, or raised to a negative power."""
    x, y = d.operands()
    return call(x, y if d.dtype.kind in "fc" else d.pick(3, np.asarray(abs(y) + 1, d.dtype)))


def shift(d):
    width = 8 * d.dtype.itemsize
    return call(d.array((4,)), d.pick(3, width, np.array([0, 1, width - 1, width + 1], d.dtype)))


def reduction(d, least=0, **options):
    x = d.array(d.shape(least=least))
    return call(x, axis=d.pick(None, d.axes(x.ndim)), keepdims=d.flag(), **options)


def along(d, least=0, edges=EDGES, **options):
    x = d.array(d.shape(d.pick(1, 2, 3), least), edges=edges)
    return call(x, axis=d.axis(x.ndim), **options)


def search(d):
    args, options = along(d, 1, EDGES[:-1], keepdims=d.flag())
    return args, {**options, "axis": d.pick(None, options["axis"])}


def take(d):
    (x,), options = along(d, 1)
    size = x.shape[options["axis"]]
    return call(x, d.rng.integers(-size, size, d.shape(1)), **options)


def take_along_axis(d):
    (x,), options = along(d, 1)
    shape, size = [d.pick(size, 1) for size in x.shape], x.shape[options["axis"]]
    shape[options["axis"]] = d.pick(1, 5)
    return call(x, d.rng.integers(-size, size, shape), **options)


def repeat(d):
    (x,), options = along(d)
    counts = d.pick(0, 2, np.array([2]), d.rng.integers(0, 3, x.shape[options["axis"]]))
    return d.pick(call(x, counts, **options), call(x, 3))


def join(d, axis):
    shape = d.shape(2)
    return call([d.array(shape), d.array(shape)], axis=axis)


def searchsorted(d):
    x, side = d.array((d.pick(0, 1, 7),)), d.pick("left", "right")
    sorted_call = call(np.sort(x), d.array(), side=side)
    return d.pick(sorted_call, call(x, d.array(), side=side, sorter=np.argsort(x)))


def matmul(d):
    shapes = d.pick((3,), (2, 3), (2, 1, 2, 3)), d.pick((3,), (3, 4), (3, 3, 1))
    return call(*map(d.finite, shapes))


def tensordot(d):
    axes = d.pick(0, 2, ((-1, 0), (1, 2)))
    return call(d.finite((2, 3, 4)), d.finite((3, 4, 2)), axes=axes)


def vectors(d):
    return call(d.finite((2, 3, 1)), d.finite((3, 4)), axis=-2)


def of_rank_two(d):
    return d.array((2, 4, 2), edges=None) @ d.array((2, 3), edges=None)


def with_dtype(d, *args, **options):
    return call(*args, dtype=d.dtype, **options)


_ELEMENTARY = "acos asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10 sin sinh"
_NORMS = (1, -1, 2, -2, np.inf, -np.inf)
_TABLE = {
    f"{_ELEMENTARY} sqrt tan tanh reciprocal": (INEXACT, unary),
    "abs negative positive sign square round conj real isnan isinf isfinite": (NUMERIC, unary),
    "acosh": (INEXACT, lambda d: call(d.array() + 1)),
    "ceil floor trunc": (REAL, unary),
    "imag": (COMPLEX, unary),
    "signbit": (FLOATS, unary),
    "logical_not": (["bool"], unary),
    "bitwise_invert": ([*INTEGERS, "bool"], unary),
    "add subtract multiply": (NUMERIC, binary),
    "divide": (FLOATS, binary),
    "equal not_equal": (ANY, binary),
    "isin": (INTEGERS, lambda d: call(d.array(), d.array())),
    "less less_equal greater greater_equal maximum minimum": (REAL, binary),
    "atan2 copysign hypot logaddexp nextafter": (FLOATS, binary),
    "logical_and logical_or logical_xor": (["bool"], binary),
    "bitwise_and bitwise_or bitwise_xor": ([*INTEGERS, "bool"], binary),
    "bitwise_left_shift bitwise_right_shift": (INTEGERS, shift),
    "pow remainder": (REAL, with_positive_second),
    # The standard lets NumPy differ from it at infinities.
    "floor_divide": (REAL, lambda d: call(d.finite((2, 3)), np.abs(d.finite((3,))) + 1)),
    "clip": (
        REAL,
        lambda d: call(d.array((2, 3)), d.pick(None, 1), d.pick(2, abs(d.array((3,))) + 1)),
    ),
    "where": (ANY, lambda d: call(d.array((), dtype=bool), *d.operands())),
    "sum prod": (NUMERIC, reduction),
    "mean": (INEXACT, reduction),
    "var std": (
        FLOATS,
        lambda d: call(d.array((3, 4)), axis=d.axes(2) or None, correction=d.pick(0, 1.5)),
    ),
    "max min": (REAL, lambda d: reduction(d, least=1)),
    "any all count_nonzero": (ANY, reduction),
    "cumulative_sum cumulative_prod": (NUMERIC, lambda d: along(d, include_initial=d.flag())),
    "diff": (
        NUMERIC,
        lambda d: call(
            d.array((3, 3)), axis=d.axis(2), n=d.pick(1, 2, 5), append=d.pick(None, d.array((3, 3)))
        ),
    ),
    "argmax argmin": (REAL, search),
    "sort argsort": (REAL, lambda d: along(d, descending=d.flag())),
    "searchsorted": (REAL, searchsorted),
    "nonzero": (ANY, lambda d: call(d.array(d.shape(d.pick(1, 2, 3))))),
    "unique_all unique_counts unique_inverse unique_values": (ANY, unary),
    "take": (ANY, take),
    "take_along_axis": (ANY, take_along_axis),
    "broadcast_arrays": (ANY, lambda d: call(d.array((3, 1)), d.array(d.shape(1)), d.array(()))),
    "broadcast_to": (ANY, lambda d: call(d.array((3, 1)), (2, 3, d.pick(0, 1, 4)))),
    "concat": (ANY, lambda d: join(d, d.pick(None, 0, -1))),
    "stack": (ANY, lambda d: join(d, d.axis(3))),
    "unstack": (ANY, along),
    "expand_dims": (ANY, lambda d: call(d.array(d.shape(2)), d.pick(0, -1, (3, 0), (-1, 1)))),
    "squeeze": (ANY, lambda d: call(d.array((1, 2, 1)), d.pick(0, -1, (), (0, 2)))),
    "flip": (ANY, lambda d: call(d.array(d.shape(2)), axis=d.pick(None, -1, d.axes(2)))),
    "moveaxis": (ANY, lambda d: call(d.array(d.shape(3)), *d.pick((0, -1), ((0, 1), (-1, 0))))),
    "permute_dims": (ANY, lambda d: call(d.array(d.shape(3)), d.pick((2, 0, 1), (0, -1, 1)))),
    "repeat": (ANY, repeat),
    "reshape": (ANY, lambda d: call(d.array((2, 3)), d.pick((-1,), (3, 1, -1)))),
    "roll": (
        ANY,
        lambda d: call(d.array(d.shape(2)), d.pick(-5, 1), axis=d.pick(None, -1, (0, 1))),
    ),
    "tile": (ANY, lambda d: call(d.array(), d.shape())),
    "asarray from_dlpack zeros_like ones_like": (ANY, unary),
    "astype": (ANY, lambda d: call(d.finite(), np.dtype(d.pick("complex128", d.dtype)))),
    "full_like": (ANY, lambda d: call(d.array(), d.array(()).item())),
    "full": (ANY, lambda d: with_dtype(d, d.shape(), d.array(()).item())),
    "zeros ones": (ANY, lambda d: with_dtype(d, d.pick(3, d.shape()))),
    "arange": (REAL, lambda d: with_dtype(d, *d.pick((5,), (9, 2), (9, 2, -3), (1, 8, 3)))),
    "linspace": (INEXACT, lambda d: with_dtype(d, -1, 0.3, d.pick(0, 1, 5), endpoint=d.flag())),
    "eye": (
        ANY,
        lambda d: with_dtype(d, *d.shape(d.pick(1, 2)), k=d.pick(d.axis(4), d.axis(4), 2**70)),
    ),
    "tril triu": (ANY, lambda d: call(d.array(d.shape(d.pick(2, 3))), k=d.axis(5))),
    "meshgrid": (
        NUMERIC,
        lambda d: call(
            *(d.array((n,)) for n in d.shape(d.pick(1, 2, 3))), indexing=d.pick("xy", "ij")
        ),
    ),
    "matmul linalg.matmul": (NUMERIC, matmul),
    "matrix_transpose linalg.matrix_transpose": (ANY, lambda d: call(d.oblong())),
    "tensordot linalg.tensordot": (NUMERIC, tensordot),
    "vecdot linalg.vecdot linalg.cross": (NUMERIC, vectors),
    "linalg.outer": (NUMERIC, lambda d: call(d.finite(d.shape(1)), d.finite(d.shape(1)))),
    "linalg.diagonal linalg.trace": (NUMERIC, lambda d: call(d.oblong(), offset=d.axis(5))),
    "linalg.cholesky": (INEXACT, lambda d: call(d.positive_definite(), upper=d.flag())),
    "linalg.eigh linalg.eigvalsh": (INEXACT, lambda d: call(d.positive_definite())),
    "linalg.det linalg.slogdet linalg.inv linalg.eig linalg.eigvals": (
        INEXACT,
        lambda d: call(d.invertible()),
    ),
    "linalg.matrix_power": (INEXACT, lambda d: call(d.invertible(), d.pick(-2, 0, 1, 5, 6))),
    "linalg.solve": (
        INEXACT,
        lambda d: call(d.invertible(3), d.finite(d.pick((3,), (2, 1, 3, 2)))),
    ),
    "linalg.qr": (INEXACT, lambda d: call(d.oblong(), mode="complete" if d.full() else "reduced")),
    "linalg.svd": (INEXACT, lambda d: call(d.oblong(), full_matrices=d.full())),
    "linalg.svdvals": (INEXACT, lambda d: call(d.oblong())),
    "linalg.pinv": (
        INEXACT,
        lambda d: call(d.oblong(), rtol=None if d.smooth else d.pick(None, 0.5)),
    ),
    "linalg.matrix_rank": (INEXACT, lambda d: call(of_rank_two(d), rtol=d.pick(1e-4, 0.5))),
    "linalg.matrix_norm": (
        INEXACT,
        lambda d: call(d.oblong(), ord=d.pick("fro", "nuc", *_NORMS), keepdims=d.flag()),
    ),
    "linalg.vector_norm": (
        INEXACT,
        lambda d: reduction(d, least=1, ord=d.pick(0, 2, 2.5, *_NORMS)),
    ),
}
CALLS = {name: entry for names, entry in _TABLE.items() for name in names.split()}
