"""Every private name of torch's that the routes and `nanproof.torch` rely on.

If a release drops one that the routes need, `MISSING` says which, and only the formulas run.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import checkpoint

from nanproof._core.private_names import PrivateNames

_private = PrivateNames()

_transforms_are_active = _private("torch:_C._are_functorch_transforms_active")
_dispatch_modes = _private("torch:_C._len_torch_dispatch_stack")
_has_function_modes = _private("torch:_C._is_torch_function_mode_enabled")
_function_modes = _private("torch:overrides._get_current_function_mode_stack")
_is_jit_tracing = _private("torch:_C._is_tracing")
_assert_async = _private("torch:_assert_async")
efficient_attention = _private("torch:ops.aten._scaled_dot_product_efficient_attention")
cpu_attention = _private("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu")
_FunctionBase = _private("torch:_C._FunctionBase")
_private("torch.autograd.forward_ad:_current_level")
# The shared library that links torch's OpenMP runtime.
LIBRARY = _private("torch:_C.__file__")

MISSING = _private.missing()


class ModeOfOurOwn(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A mode that only hands calls to nanproof, and so is no reason to avoid a kernel."""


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
    return not all(
        type(mode) is default_device or isinstance(mode, ModeOfOurOwn) for mode in _function_modes()
    )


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


# The rest serves `nanproof.torch`.

# The method by which `DataParallel` copies a module.
REPLICATE = "_replicate_for_data_parallel"
# The inference calls of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.
FUSED_ATTENTION = getattr(torch, "_native_multi_head_attention", None)
FUSED_ENCODER_LAYER = getattr(torch, "_transformer_encoder_layer_fwd", None)

_REENTRANT = checkpoint.CheckpointFunction.forward.__code__


def is_in_our_mode() -> bool:
    modes = _function_modes() if _function_modes else ()
    return any(isinstance(mode, ModeOfOurOwn) for mode in modes)


def overrides_functions(subclass: Any) -> bool:
    """Whether a subclass of `Tensor` gives torch's functions meanings of its own."""
    handler = subclass.__torch_function__
    if handler is torch._C._disabled_torch_function_impl:
        return False
    return getattr(handler, "__func__", None) is not torch.Tensor.__torch_function__.__func__


def without_dispatch(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body even under a mode.

    `torch.overrides.redispatch_function` does the like, but only in torch 2.13 and later.
    """
    names = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = {**function.__globals__, **dict.fromkeys(names, _never)}
    scope["_check_key_padding_mask"] = _check_key_padding_mask
    copy = FunctionType(function.__code__, scope, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _never(*_: object) -> bool:
    return False


def _check_key_padding_mask(mask: Any, keys: int, batch: int) -> None:
    """In place of torch's check, which the compiler cannot trace."""
    if mask.shape != (batch, keys):
        raise AssertionError(
            f"`key_padding_mask` has shape {tuple(mask.shape)}; it must be {(batch, keys)}."
        )


def without_modes() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunction()  # type: ignore[no-any-return]


def show_fused_calls_to_modes() -> None:
    """Have `torch.compile` offer the fused inference calls to modes, as eager torch does."""
    tracer = sys.modules["torch._dynamo.variables.torch"]
    tracer.get_overridable_functions().update((FUSED_ATTENTION, FUSED_ENCODER_LAYER))


# To be run, not traced. `torch.compiler.assume_constant_result` would import the compiler.
show_fused_calls_to_modes._dynamo_marked_constant = True  # type: ignore[attr-defined]


def wraps_for_compile(module: Any) -> bool:
    """Whether a module is the shell that `torch.compile` puts around another."""
    return "_orig_mod" in module._modules


def is_compiled_checkpoint(function: object) -> bool:
    """Whether this is the operator that `torch.compile` makes of a checkpoint."""
    return function is torch.ops.higher_order.tag_activation_checkpoint


def open_checkpoints() -> list[tuple[object, str]]:
    """Where each checkpoint around this call keeps the function to run again, outermost first.

    Torch offers no hook for this, so they are read from the call stack. A compiled checkpoint runs
    its graph again, and is left out.
    """
    found: list[tuple[object, str]] = []
    if torch.compiler.is_dynamo_compiling():
        return found
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _REENTRANT:
            found.append((frame.f_locals.get("ctx"), "run_function"))
        elif frame.f_globals is vars(checkpoint):  # the function that has `gen` differs by release
            steps = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            found.append((steps and steps.f_locals.get("new_frame"), "recompute_fn"))
        frame = frame.f_back
    return [(owner, name) for owner, name in reversed(found) if hasattr(owner, name)]


def implicit_softmax_dim(name: str, rank: int, stacklevel: int) -> int:
    """The dimension that `F.softmax` takes if given none, with its warning."""
    dim: int = torch.nn.functional._get_softmax_dim(name, rank, stacklevel + 1)
    return dim


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """The reduction that a loss's deprecated arguments stand for, with their warning."""
    reduction: str = torch.nn._reduction.legacy_get_string(size_average, reduce)
    return reduction
