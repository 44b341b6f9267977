"""array-api-extra, a library written on the standard, gives on TensorFlow what it does on NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

tf = pytest.importorskip("tensorflow")
xpx = pytest.importorskip("array_api_extra")
array_api = pytest.importorskip("nanproof.tensorflow.array_api")

FLOATS = np.array([3.0, 1, 5, 0, 1])
WITH_NAN = np.array([3.0, 1, np.nan, -2, 1])
MATRIX = np.array([[1.0, 2, 4], [3, 5, 9]])
INTEGERS = np.array([2, 0, 1, 2])

ARGUMENTS = {
    "angle": [np.array([1j, -1])],
    "apply_where": [FLOATS > 1, FLOATS, lambda x: x * 2, lambda x: -x],
    "atleast_nd": [FLOATS],
    "cov": [MATRIX],
    "deg2rad": [FLOATS],
    "diag_indices": [3],
    "isclose": [WITH_NAN, FLOATS],
    "isin": [INTEGERS, INTEGERS[:2]],
    "kron": [MATRIX, FLOATS],
    "lazy_apply": [lambda x: x * 2, FLOATS],
    "nan_to_num": [WITH_NAN],
    "nanmax": [WITH_NAN],
    "nanmean": [WITH_NAN],
    "nanmin": [WITH_NAN],
    "nansum": [WITH_NAN],
    "nunique": [FLOATS],
    "one_hot": [INTEGERS, 3],
    "rad2deg": [FLOATS],
    "searchsorted": [MATRIX, MATRIX + 1],
    "setdiff1d": [INTEGERS, INTEGERS[:1]],
    "sinc": [FLOATS / 7],
    "tril_indices": [3],
    "triu_indices": [3],
    "union1d": [INTEGERS, INTEGERS + 1],
    "unravel_index": [INTEGERS, (2, 2)],
}
OPTIONS = {"atleast_nd": {"ndim": 3}, "diag_indices": {"ndim": 2}}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_function_agrees_with_numpy(name):
    def call(xp):
        arguments = [xp.asarray(a) if isinstance(a, np.ndarray) else a for a in ARGUMENTS[name]]
        return getattr(xpx, name)(*arguments, **OPTIONS.get(name, {}), xp=xp)

    assert all(isinstance(result, tf.Tensor) for result in tf.nest.flatten(call(array_api)))
    assert_allclose(np.float64(call(array_api)), np.float64(call(np)), 1e-12)


def test_partitions():
    x = array_api.asarray(FLOATS)
    assert xpx.partition(x, 3, xp=array_api)[3] == np.partition(FLOATS, 3)[3]
    assert xpx.argpartition(x, 3, xp=array_api)[3] == np.argpartition(FLOATS, 3)[3]


def test_the_default_dtype():
    assert xpx.default_dtype(array_api) == tf.float32
