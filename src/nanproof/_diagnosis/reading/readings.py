"""Sum up many arrays with one wait for each device."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nanproof._diagnosis.reading.arrays import all_finite, framework_of, to_numpy


def sizes_of(arrays: Sequence[Any]) -> list[float]:
    """Return the value of each real array with one entry, and the Euclidean length of the others.

    A size is not finite if an entry is not, or if it overflows.
    """
    groups: dict[tuple[str, object], list[int]] = defaultdict(list)
    for position, x in enumerate(arrays):
        groups[_place_of(x)].append(position)
    sizes = [0.0] * len(arrays)
    for (framework, _), positions in groups.items():
        found = _READERS[framework]([arrays[position] for position in positions])
        for position, size in zip(positions, found, strict=True):
            sizes[position] = float(size)
    return sizes


def are_finite(arrays: Sequence[Any], sizes: Sequence[float]) -> list[bool]:
    """Tell from their `sizes` which arrays are finite. Only one that may not be is read again."""
    return [math.isfinite(size) or all_finite(x) for x, size in zip(arrays, sizes, strict=True)]


def _place_of(x: Any) -> tuple[str, object]:
    framework = framework_of(x)
    if framework == "torch":
        return framework, x.device
    if framework == "tensorflow" and "CPU" not in x.device and x.dtype.is_floating:
        return framework, x.device
    if framework == "jax" and any(device.platform != "cpu" for device in x.devices()):
        return framework, None
    return "host", None


def _on_host(arrays: list[Any]) -> list[float]:
    def size(values: Any) -> float:
        if values.size == 1 and values.dtype.kind == "f":
            return float(values.item())
        return float(np.linalg.norm(values))

    with np.errstate(all="ignore"):
        return [size(to_numpy(x)) for x in arrays]


def torch_size(x: Any) -> Any:
    torch, x = sys.modules["torch"], x.detach()
    if x.element_size() == 1:
        x = x.float()
    dtype = torch.promote_types(x.dtype, torch.float32)
    if x.numel() == 1 and not x.is_complex():
        return x.reshape(()).to(dtype)
    return torch.linalg.vector_norm(x, dtype=dtype)


def _in_torch(arrays: list[Any]) -> list[float]:
    return list(sys.modules["torch"].stack([torch_size(x) for x in arrays]).tolist())


def tensorflow_size(x: Any) -> Any:
    tf = sys.modules["tensorflow"]
    x = tf.cast(x, tf.float32) if x.dtype.size < 4 else x
    size = tf.reshape(x, ()) if x.shape.num_elements() == 1 else tf.sqrt(2 * tf.nn.l2_loss(x))
    return tf.cast(size, tf.float64)


def _in_tensorflow(arrays: list[Any]) -> list[float]:
    return list(sys.modules["tensorflow"].stack([tensorflow_size(x) for x in arrays]).numpy())


def _in_jax(arrays: list[Any]) -> list[float]:
    jax = sys.modules["jax"]

    def size(x: Any) -> Any:
        x = x.astype("float32") if x.dtype.itemsize < 4 else x
        return x.reshape(()) if x.size == 1 and x.dtype.kind == "f" else jax.numpy.linalg.norm(x)

    with jax.debug_nans(False), jax.debug_infs(False):
        return list(jax.device_get([size(x) for x in arrays]))


_READERS: dict[str, Callable[[list[Any]], list[float]]] = {
    "host": _on_host,
    "jax": _in_jax,
    "tensorflow": _in_tensorflow,
    "torch": _in_torch,
}
