"""Find the backend that an array belongs to.

Only frameworks that are already imported are considered. Nothing here is cached: a mutable cache
makes `torch.compile` recompile.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from nanproof._backends.numpy.backend import NUMPY
from nanproof._core.backend import Backend
from nanproof._core.host import host_array
from nanproof._core.typing import ArrayLike, Namespace

_Function = TypeVar("_Function", bound=Callable[..., object])
_HOST_TYPES = (np.ndarray, float, int, list, tuple, np.generic)


def public(function: _Function) -> _Function:
    """Mark an entry point, so that TensorFlow's AutoGraph calls it without rewriting it."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def backend_of(value: object) -> Backend | None:
    """The backend of a framework's array; None for host data, which mixes with any."""
    if isinstance(value, _HOST_TYPES):
        return None
    if _is_torch_tensor(value):
        from nanproof._backends.torch.backend import TORCH

        return TORCH
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.Array):
        from nanproof._backends.jax.backend import JAX

        return JAX
    tf = sys.modules.get("tensorflow")
    if tf is not None and tf.is_tensor(value):
        from nanproof._backends.tensorflow.backend import TENSORFLOW

        return TENSORFLOW
    if _is_flax_variable(value):  # it answers for its array, but not to every question
        return None
    from nanproof._backends.array_api import array_api_backend

    return array_api_backend(value)


def _is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _is_flax_variable(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Variable)


def unwrapped(name: str, value: ArrayLike) -> ArrayLike:
    """The array inside a variable of Keras or Flax, or inside an array of xarray."""
    # torch.compile cannot trace the hook by which a class such as Flax's answers `isinstance`.
    if _is_torch_tensor(value):
        return value
    if _is_flax_variable(value):
        return value[...]
    xarray = sys.modules.get("xarray")
    if xarray is not None and isinstance(value, xarray.DataArray | xarray.Variable):
        return value.data
    legacy = sys.modules.get("tf_keras")
    if (
        legacy is not None
        and type(value).__name__.endswith("KerasTensor")
        and type(value).__module__.startswith("tf_keras")
    ):
        raise TypeError(
            f"`{name}` is a symbolic tensor of tf_keras (Keras 2), which holds no values. Put "
            "tf_keras.layers.Lambda around this call."
        )
    keras = sys.modules.get("keras")
    if keras is None or not hasattr(keras, "KerasTensor"):
        return value
    if isinstance(value, keras.KerasTensor):
        raise TypeError(
            f"`{name}` is a symbolic KerasTensor, which holds no values. Use a layer: "
            "nanproof.keras.Softmax, nanproof.keras.LogSoftmax, or keras.layers.Lambda "
            "around this call."
        )
    return value.value if isinstance(value, keras.Variable) else value


def common_backend(named: Mapping[str, ArrayLike]) -> tuple[Backend, dict[str, ArrayLike]]:
    """The one backend of a call's arguments, and those of them that are its own arrays."""
    backend, owner = None, ""
    native = {}
    for name, given in named.items():
        if given is None or isinstance(given, _HOST_TYPES):
            continue
        value = unwrapped(name, given)
        found = backend_of(value)
        if found is None:
            continue
        if backend is not None and found.name != backend.name:
            raise TypeError(
                f"`{owner}` is a {backend.name} array and `{name}` is a {found.name} array. "
                "Use one framework in a call; numbers, lists and NumPy arrays mix with any."
            )
        backend, owner = found, name
        native[name] = value
    return (NUMPY if backend is None else backend), native


@public
def array_namespace(*arrays: ArrayLike) -> Namespace:
    """Return the array API namespace of `arrays`, for TensorFlow too.

    Parameters
    ----------
    *arrays : array_like
        Arrays of one framework. Numbers, lists, NumPy arrays and None mix with any, and alone
        give NumPy.

    Returns
    -------
    module
        What `array_api_compat.array_namespace` returns, or for TensorFlow and MLX nanproof's own.

    Examples
    --------
    >>> x = np.array([1.0, 4.0])
    >>> nf.array_namespace(x).sqrt(x)
    array([1., 2.])
    """
    if not arrays:
        raise TypeError("array_namespace got no argument; pass at least one array.")
    backend, _ = common_backend({f"arrays[{i}]": array for i, array in enumerate(arrays)})
    return backend.namespace()


@public
def shape(x: ArrayLike) -> tuple[Any, ...]:
    """Return the sizes of `x`, in a form that `reshape` and the like take on every framework.

    Returns
    -------
    tuple
        An int for each axis, or a scalar tensor for a size that a TensorFlow graph does not know
        yet.

    Raises
    ------
    ValueError
        If a TensorFlow graph does not know even the rank.

    Examples
    --------
    >>> nf.shape([[1, 2, 3]])
    (1, 3)
    """
    backend, native = common_backend({"x": x})
    return tuple(backend.sizes(backend.dense("x", native["x"]) if native else host_array("x", x)))
