"""Look at any framework's array, without importing a framework."""

import cmath
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanproof._core.dtypes import INTEGERS

Index = tuple[int, ...]


def framework_of(x: object) -> str | None:
    """Return the name of the module that `x` is an array of, if it is one."""
    if isinstance(x, np.ndarray | np.generic):
        return "numpy"
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return "torch"
    if (jax := sys.modules.get("jax")) and isinstance(x, jax.Array):
        return "jax"
    if (tf := sys.modules.get("tensorflow")) and isinstance(x, tf.Tensor | tf.Variable):
        return "tensorflow"
    return None


def unwrap(x: Any) -> Any:
    """Return the backend's array inside a Keras variable, and anything else as it is."""
    keras = sys.modules.get("keras")
    return x.value if keras and isinstance(x, keras.Variable) else x


def is_shard(x: Any) -> bool:
    """Tell whether `x` is a DTensor, or its type. This process holds one shard of it."""
    return hasattr(x, "to_local")


def stored_values(x: Any) -> Any:
    """Return, as a dense array, what a sparse, ragged, masked or sharded array stores."""
    if isinstance(x, np.ma.MaskedArray):
        return x.filled(0)
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        if is_shard(x):
            return x.to_local()
        if x.is_mkldnn:
            return x.to_dense()
        if x.is_sparse:
            return x.coalesce().values()
        return x.values() if x.is_nested or x.layout != torch.strided else x
    if tf := sys.modules.get("tensorflow"):
        if isinstance(x, tf.IndexedSlices | tf.SparseTensor):
            return x.values
        if isinstance(x, tf.RaggedTensor):
            return x.flat_values
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(x):
        return x.tocoo().data
    return x


def is_inexact(x: Any) -> bool:
    """Tell whether `x` is a number or an array that can hold a NaN."""
    if isinstance(x, float | complex):
        return True
    match framework_of(x):
        case None:
            return False
        case "torch":
            return bool(x.is_floating_point() or x.is_complex()) and not x.is_meta
        case "tensorflow":
            return bool(x.dtype.is_floating or x.dtype.is_complex)
        case "jax" if is_donated(x):
            return False
        case _:
            # The name catches bfloat16 and float8, which NumPy does not count as floats.
            return str(x.dtype.name).startswith(("float", "bfloat", "complex"))


def is_whole_number(x: Any) -> bool:
    """Tell whether `x` is an int, or an integer array with no axes that can be read."""
    if framework_of(x) is None:
        return isinstance(x, int)
    name = getattr(x.dtype, "name", str(x.dtype)).removeprefix("torch.")
    is_readable = not (getattr(x, "is_meta", False) or is_donated(x))
    return name in INTEGERS and is_readable and len(x.shape) == 0


def has_memory(x: Any) -> bool:
    """Tell whether a dense torch tensor has its entries. FSDP frees them between uses."""
    return bool(x.untyped_storage().nbytes() or not x.numel())


def is_donated(x: Any) -> bool:
    return framework_of(x) == "jax" and not is_traced(x) and bool(x.is_deleted())


def is_traced(x: Any) -> bool:
    framework = framework_of(x)
    if framework == "jax":
        return isinstance(x, sys.modules["jax"].core.Tracer)
    return framework == "tensorflow" and not sys.modules["tensorflow"].executing_eagerly()


def is_scalar(x: Any) -> bool:
    """Tell whether `x` is a real float array with one entry."""
    return (
        framework_of(x) is not None
        and is_inexact(x)
        and "complex" not in str(x.dtype)
        and all(size == 1 for size in x.shape)
    )


def to_numpy(x: Any) -> NDArray[Any]:
    """Return the values of `x` on the host, in single precision or wider. It may share memory."""
    if framework_of(x) == "torch":
        x = x.detach().cpu()
        if x.is_floating_point() and x.element_size() < 4:
            x = x.float()
        x = x.numpy(force=True)
    elif framework_of(x) == "tensorflow" and x.dtype.size < 4:
        x = x.numpy()  # np.asarray fails on a bfloat16 scalar
    values = np.asarray(x)
    return values.astype(np.float32) if values.itemsize < 4 and is_inexact(values) else values


def all_finite(x: Any) -> bool:
    """Tell whether an inexact array is finite throughout, without moving it off its device."""
    framework = framework_of(x)
    if framework is None:
        return cmath.isfinite(x)
    if framework == "torch":
        return _torch_all_finite(x.detach())
    if framework == "jax" and any(device.platform != "cpu" for device in x.devices()):
        return bool(sys.modules["jax"].numpy.isfinite(x).all())
    if framework == "tensorflow" and "CPU" not in x.device and x.dtype.is_floating:
        tf = sys.modules["tensorflow"]
        return bool(tf.reduce_all(tf.math.is_finite(x)))
    return bool(np.isfinite(to_numpy(x)).all())


def _torch_all_finite(x: Any) -> bool:
    if x.element_size() == 1:
        x = x.float()
    # One pass and no temporary. Only a sum that is not finite can be a false alarm.
    if cmath.isfinite(x.sum().item()):
        return True
    if x.is_complex():
        return bool(x.isfinite().all())
    return all(cmath.isfinite(extreme.item()) for extreme in x.aminmax())


def gained_faults(before: Any, after: Any) -> bool:
    """Tell whether an array has a NaN or an infinity where it had something else."""
    if all_finite(after):
        return False
    old, new = to_numpy(before), to_numpy(after)
    is_new = (np.isnan(new) & ~np.isnan(old)) | (np.isinf(new) & (new != old))
    return bool(is_new.any())


def limits(x: Any) -> tuple[str, Any, float, float]:
    """Return an inexact array's dtype, its largest and smallest normal numbers, and its eps."""
    if framework_of(x) == "torch":
        name, info = str(x.dtype).removeprefix("torch."), sys.modules["torch"].finfo(x.dtype)
    else:
        name = getattr(x, "dtype", np.dtype(float)).name
        # ml_dtypes knows bfloat16 and float8 too, and is loaded wherever they occur.
        info = sys.modules.get("ml_dtypes", np).finfo(np.dtype(name))
    return name, np.longdouble(info.max), float(info.smallest_normal), float(info.eps)


def first_index(flags: NDArray[np.bool_]) -> Index:
    """Return the index of the first true entry."""
    return unravel(int(flags.argmax()), flags.shape)


def bad_rows(values: NDArray[Any]) -> dict[str, Any]:
    """Return the `length` of the first axis, and the `rows` along it that are not finite."""
    if not values.ndim:
        return {}
    is_bad = ~np.isfinite(values).reshape(len(values), -1).all(1)
    return {"length": len(values), "rows": tuple(np.flatnonzero(is_bad).tolist())}


def unravel(position: int, shape: Index) -> Index:
    return tuple(int(i) for i in np.unravel_index(position, shape))


def census(values: NDArray[Any]) -> str:
    """Count the NaNs and infinities of an array that has some, and say where the first is."""
    if values.ndim == 0:
        values = values.reshape(1)
        place = ""
    else:
        place = f" in shape {values.shape}, first at index {first_index(~np.isfinite(values))}"
    nans = np.isnan(values)
    infinite = values[np.isinf(values) & ~nans]
    negative = np.count_nonzero(infinite.real == -np.inf)
    return f"{np.count_nonzero(nans)} NaN, {infinite.size - negative} +inf, {negative} -inf{place}"
