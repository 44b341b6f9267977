"""Every private name of torch's that the routes rely on, looked up once.

If a release drops one, `MISSING` says which, and only the formulas run.
"""

import functools
import sys
from typing import Any

import torch
from torch.autograd import forward_ad

_missing: list[str] = []


def _private(owner: Any, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        _missing.append(f"{owner.__name__}.{path}")
        return None


_transforms_are_active = _private(torch, "_C._are_functorch_transforms_active")
_dispatch_modes = _private(torch, "_C._len_torch_dispatch_stack")
_has_function_modes = _private(torch, "_C._is_torch_function_mode_enabled")
_function_modes = _private(torch, "overrides._get_current_function_mode_stack")
_is_jit_tracing = _private(torch, "_C._is_tracing")
_assert_async = _private(torch, "_assert_async")
_FunctionBase = _private(torch, "_C._FunctionBase")
_private(forward_ad, "_current_level")
# The shared library that links torch's OpenMP runtime.
LIBRARY = _private(torch, "_C.__file__")

MISSING = ", ".join(_missing)


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work. Both ignore a custom backward in silence."""
    return bool(_transforms_are_active() or forward_ad._current_level >= 0)


def is_unobserved() -> bool:
    """Whether nothing at all sees this thread's operations: the usual case, and quick to tell."""
    return not (
        _transforms_are_active()
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _has_function_modes()
        or _is_jit_tracing()
    )


def is_watched() -> bool:
    """Whether a mode sees this thread's operations, and might change their arithmetic."""
    if _dispatch_modes():
        return True
    if not _has_function_modes():
        return False
    default_device = getattr(sys.modules.get("torch.utils._device"), "DeviceContext", None)
    return any(type(mode) is not default_device for mode in _function_modes())


def is_traced() -> bool:
    """Whether this thread's operations are being recorded, or transformed, to run later."""
    if is_transformed() or _is_jit_tracing():
        return True
    if not (_dispatch_modes() or _has_function_modes()):
        return False
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def assert_async(flag: Any, message: str) -> None:
    if not MISSING and (torch.compiler.is_compiling() or not _transforms_are_active()):
        _assert_async(flag, message)


def bare_apply(function: Any) -> Any:
    """A Function's `apply` without the Python wrapper, which only serves `torch.func`."""
    return function.apply if MISSING else vars(_FunctionBase)["apply"].__get__(None, function)
