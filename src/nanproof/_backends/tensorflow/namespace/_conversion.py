"""Turn anything into a tensor, and operands into tensors of one dtype."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from nanproof._backends.tensorflow import internals
from nanproof._backends.tensorflow.namespace._dtypes import (
    DEFAULTS,
    HALVES,
    DType,
    result_type,
    with_scalar,
)
from nanproof._core.typing import ArrayLike, Tensor

Device: TypeAlias = str | None

_DLPACK_CPU = 1
_NARROWER_DEFAULTS = {"f": DEFAULTS[float], "c": DEFAULTS[complex]}  # than NumPy's


def placed(device: Device) -> contextlib.AbstractContextManager[Any]:
    # `tf.device(None)` would leave the caller's own scope. A symbolic tensor's device may be "".
    return tf.device(device) if device else contextlib.nullcontext()


def astype(x: Tensor, dtype: DType, /, *, copy: bool = True, device: Device = None) -> Tensor:
    """Tensors never change, so only a move to `device` copies one that has the dtype already."""
    x = as_tensor(x)
    if device:
        with placed(device):
            return tf.identity(astype(x, dtype))
    if x.dtype.is_complex and dtype == tf.bool:
        return tf.not_equal(x, 0)  # a cast would look at the real part alone
    return tf.cast(x, dtype)


def _from_host(obj: ArrayLike, dtype: DType) -> Tensor:
    leaves = tf.nest.flatten(obj)
    if any(tf.is_tensor(leaf) for leaf in leaves):
        if dtype is None:
            dtype = result_type(*leaves)
        return tf.stack([asarray(entry, dtype=dtype) for entry in obj])
    if dtype is None and all(type(leaf) in DEFAULTS or type(leaf) is range for leaf in leaves):
        read = np.asarray(obj).dtype
        dtype = _NARROWER_DEFAULTS.get(read.kind, read)
    # Through NumPy, since `tf.cast` would round a Python number to float32 first.
    host_dtype = None if dtype is None else tf.as_dtype(dtype).as_numpy_dtype
    with np.errstate(over="ignore"):
        return tf.constant(np.array(obj, host_dtype))


def asarray(
    obj: ArrayLike, /, *, dtype: DType = None, device: Device = None, copy: bool | None = None
) -> Tensor:
    if copy is False and not (isinstance(obj, tf.Tensor) and dtype in (None, obj.dtype)):
        raise ValueError("`copy` is False, but only a tensor of the same dtype needs no copy.")
    if tf.is_tensor(obj):
        tensor = as_tensor(obj)
        return astype(tensor, tensor.dtype if dtype is None else dtype, device=device)
    with placed(device):
        return _from_host(obj, dtype)


def from_dlpack(x: Any, /, *, device: Device = None, copy: bool | None = None) -> Tensor:
    if tf.is_tensor(x):
        return asarray(x, device=device, copy=copy)
    if x.__dlpack_device__()[0] == _DLPACK_CPU:
        if copy is False:
            raise BufferError(
                "`copy` is False, but host memory has to be copied: TensorFlow's kernels need "
                "it aligned and contiguous."
            )
        return asarray(np.from_dlpack(x), device=device)
    shared = tf.experimental.dlpack.from_dlpack(x.__dlpack__())
    return asarray(tf.raw_ops.DeepCopy(x=shared) if copy else shared, device=device)


def as_tensor(x: ArrayLike) -> Tensor:
    if isinstance(x, tf.Tensor):
        return x
    return tf.convert_to_tensor(x) if tf.is_tensor(x) else _from_host(x, None)


def as_inexact(x: ArrayLike) -> Tensor:
    """A float or complex tensor; integers become the default float."""
    x = as_tensor(x)
    dtype = x.dtype
    return x if dtype.is_floating or dtype.is_complex else tf.cast(x, DEFAULTS[float])


def _beside(tensor: Tensor, value: ArrayLike) -> tuple[Tensor, Tensor]:
    """A tensor, and host data in its dtype."""
    dtype = tensor.dtype
    if type(value) not in DEFAULTS:
        return tensor, tf.convert_to_tensor(value, dtype)
    common = with_scalar(dtype, value)
    if type(value) is float and not math.isfinite(value) and internals.has_op_callbacks():
        # A bound or a fill is no fault. `check_numerics` still sees any result that it reaches.
        with internals.without_op_callbacks():
            return _beside(tensor, value)
    # TensorFlow caches Python's scalars by equality, under which -0.0 is 0.0.
    if type(value) is float and dtype.is_floating and (value or math.copysign(1, value) > 0):
        return tensor, tf.convert_to_tensor(value, dtype)
    scalar = tf.constant(np.array(value, common.as_numpy_dtype))
    return (tensor if common is dtype else tf.cast(tensor, common)), scalar


def promote_pair(x1: ArrayLike, x2: ArrayLike) -> tuple[Tensor, Tensor]:
    """Two operands in their common dtype. Host data takes that of the tensor beside it."""
    first, second = isinstance(x1, tf.Tensor), isinstance(x2, tf.Tensor)
    if first and second:
        if x1.dtype is x2.dtype:
            return x1, x2
        dtype = result_type(x1, x2)
        return tf.cast(x1, dtype), tf.cast(x2, dtype)
    if first and not tf.is_tensor(x2):
        return _beside(x1, x2)
    if second and not tf.is_tensor(x1):
        return _beside(x2, x1)[::-1]
    x1, x2 = promote(x1, x2)
    return x1, x2


def promote(*operands: ArrayLike) -> list[Tensor]:
    """Any number of operands in their common dtype."""
    tensors = [x for x in operands if tf.is_tensor(x)]
    arrays = tensors or [asarray(x) for x in operands if type(x) not in DEFAULTS]
    scalars = [x for x in operands if type(x) in DEFAULTS]
    dtype = result_type(*arrays, *scalars) if arrays else asarray(scalars).dtype
    return [asarray(x, dtype=dtype) for x in operands]


def without_halves(operation: Callable[..., Any], *operands: Tensor) -> Any:
    """Run on float32 in place of halves, which lose too much in sums and lack some kernels."""
    dtype = operands[0].dtype
    if dtype.size != 2 or dtype not in HALVES:
        return operation(*operands)
    results = operation(*(tf.cast(x, tf.float32) for x in operands))
    return tf.nest.map_structure(lambda x: tf.cast(x, dtype) if x.dtype.is_floating else x, results)


def without_rare_integers(operation: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Run on int64 in place of the integers that lack kernels; sums and products wrap alike."""
    dtype = operands[0].dtype
    if not dtype.is_integer or dtype in (tf.int32, tf.int64):
        return operation(*operands)
    return tf.cast(operation(*(tf.cast(x, tf.int64) for x in operands)), dtype)
