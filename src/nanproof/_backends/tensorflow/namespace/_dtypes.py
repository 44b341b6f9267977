"""Kinds of dtype, their limits, and the standard's promotion."""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import tensorflow as tf

DType: TypeAlias = Any
Kind: TypeAlias = Any

SIGNED = (tf.int8, tf.int16, tf.int32, tf.int64)
UNSIGNED = (tf.uint8, tf.uint16, tf.uint32, tf.uint64)
HALVES = (tf.float16, tf.bfloat16)
FLOATS = (*HALVES, tf.float32, tf.float64)
COMPLEX = (tf.complex64, tf.complex128)
KINDS = {
    "bool": (tf.bool,),
    "signed integer": SIGNED,
    "unsigned integer": UNSIGNED,
    "integral": SIGNED + UNSIGNED,
    "real floating": FLOATS,
    "complex floating": COMPLEX,
    "numeric": SIGNED + UNSIGNED + FLOATS + COMPLEX,
}
SIGNED_OF_SIZE = {dtype.size: dtype for dtype in SIGNED}

INDEX = tf.int64
# The default integer is the index dtype, unlike `tf.constant`'s: a tensor's operators do not
# promote, and portable code writes `xp.arange(n) == xp.argmax(x)`.
DEFAULTS = {bool: tf.bool, int: INDEX, float: tf.float32, complex: tf.complex64}


def _dtype_of(value: Any) -> DType:
    return tf.as_dtype(value if isinstance(value, type) else getattr(value, "dtype", value))


class _Limits:
    """NumPy's record of a dtype's limits, with Python's numbers and TensorFlow's dtype."""

    def __init__(self, dtype: DType, limits: Any) -> None:
        self.dtype = dtype
        self._limits = limits

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._limits, name)
        return value.item() if isinstance(value, np.generic) else value

    def __repr__(self) -> str:
        return repr(self._limits)


def finfo(type: Any, /) -> Any:
    dtype = _dtype_of(type).real_dtype
    return _Limits(dtype, ml_dtypes.finfo(dtype.as_numpy_dtype))


def iinfo(type: Any, /) -> Any:
    dtype = _dtype_of(type)
    return _Limits(dtype, np.iinfo(dtype.as_numpy_dtype))


def isdtype(dtype: DType, kind: Kind) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return bool(dtype == kind)
    if kind not in KINDS:
        raise ValueError(f"`kind` must be a dtype or one of {tuple(KINDS)}, got {kind!r}.")
    return dtype in KINDS[kind]


def _promoted(a: DType, b: DType) -> DType | None:
    """The narrowest dtype that holds both; None where the standard defines none."""
    if a == b:
        return a
    if a.is_integer and b.is_integer:
        if a.is_unsigned == b.is_unsigned:
            return a if a.size > b.size else b
        unsigned, signed = (a, b) if a.is_unsigned else (b, a)
        return SIGNED_OF_SIZE.get(max(2 * unsigned.size, signed.size))
    if a in FLOATS + COMPLEX and b in FLOATS + COMPLEX:
        double = tf.float64 in (a.real_dtype, b.real_dtype)
        if a.is_complex or b.is_complex:
            return tf.complex128 if double else tf.complex64
        return tf.float64 if double else tf.float32
    return None


def _with_dtype(a: DType, b: DType) -> DType:
    dtype = _promoted(a, b)
    if dtype is None:
        raise TypeError(
            f"The array API has no common dtype for {a.name} and {b.name}; convert one operand "
            "with `astype`."
        )
    return dtype


def with_scalar(dtype: DType, scalar: complex) -> DType:
    """The dtype of an operation on a tensor and a Python number."""
    if dtype.is_floating:
        return _with_dtype(dtype, tf.complex64) if isinstance(scalar, complex) else dtype
    if dtype.is_complex or isinstance(scalar, int if dtype.is_integer else bool):
        return dtype
    raise TypeError(
        f"The number {scalar!r} does not fit a tensor of dtype {dtype.name}; convert the tensor "
        "with `astype`."
    )


def result_type(*arrays_and_dtypes: Any) -> DType:
    dtypes = [_dtype_of(given) for given in arrays_and_dtypes if type(given) not in DEFAULTS]
    if not dtypes:
        raise ValueError("`result_type` needs at least one tensor or dtype.")
    scalars = [given for given in arrays_and_dtypes if type(given) in DEFAULTS]
    return functools.reduce(with_scalar, scalars, functools.reduce(_with_dtype, dtypes))


def can_cast(from_: Any, to: DType, /) -> bool:
    dtype = _promoted(_dtype_of(from_), _dtype_of(to))
    return dtype is not None and bool(dtype == to)
