"""The function mode that sends torch's own calls to this layer."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nanproof._backends.torch import internals
from nanproof._core.op import Op
from nanproof._functions.softmax import _strict_log_softmax, _strict_softmax
from nanproof.torch import _attention, _inference, _losses, _softmax
from nanproof.torch._coverage import instead_of, is_ordinary


def _built_in(original: Callable[..., Tensor], op: Op) -> Any:
    """`torch.softmax` and its like, whose arguments are not those of `F.softmax`."""

    @instead_of(original)
    def replacement(*args: Any, **kwargs: Any) -> Tensor:
        return _softmax.along(op, *args, **kwargs)

    return replacement


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.softmax: _softmax.softmax,
    F.log_softmax: _softmax.log_softmax,
    F.gumbel_softmax: _softmax.gumbel_softmax,
    F.cross_entropy: _losses.cross_entropy,
    F.nll_loss: _losses.nll_loss,
    F.binary_cross_entropy_with_logits: _losses.binary_cross_entropy_with_logits,
    F.kl_div: _losses.kl_div,
    F.scaled_dot_product_attention: _attention.scaled_dot_product_attention,
}
for _owner in (torch, torch.special, Tensor):
    _REPLACEMENTS[_owner.softmax] = _built_in(_owner.softmax, _strict_softmax)
    _REPLACEMENTS[_owner.log_softmax] = _built_in(_owner.log_softmax, _strict_log_softmax)
    _REPLACEMENTS[_owner.logsumexp] = _softmax.logsumexp

# Torch takes a mode off while it serves a call, so the calls inside these would go unseen.
_COMPOSITES = {
    getattr(F, name): internals.without_dispatch(getattr(F, name))
    for name in ("softmin", "multi_head_attention_forward", "linear_cross_entropy")
    if hasattr(F, name)
}
_FUSED: dict[object, Callable[..., Any]] = {
    internals.FUSED_ATTENTION: _inference.multi_head_attention,
    internals.FUSED_ENCODER_LAYER: _inference.encoder_layer,
}


class _Patched(internals.ModeOfOurOwn):
    """It keeps the inherited `__enter__` and `__exit__`, which `torch.compile` insists on."""

    def __init__(self) -> None:
        # A checkpoint that is already open enters this block again when it recomputes.
        self._outer_checkpoints = len(internals.open_checkpoints())

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _REPLACEMENTS:
            self._follow_into_checkpoints()
            return _REPLACEMENTS[func](*args, **kwargs)
        if func in _COMPOSITES and all(is_ordinary(value) for value in args):
            if func is F.multi_head_attention_forward:
                args = _attention.without_padding(*args, **kwargs)
            with self:
                return _COMPOSITES[func](*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return self._traced(func, args, kwargs)
        return func(*args, **kwargs)

    def _traced(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Any other call, as `torch.compile` needs it."""
        internals.show_fused_calls_to_modes()
        if func in _FUSED:
            with self:
                return _FUSED[func](*args, **kwargs)
        if func is Tensor.unflatten and type(args[0]) in (Tensor, torch.nn.Parameter):
            # The compiler knows this method by name, but cannot trace its body.
            return args[0].unflatten(*args[1:], **kwargs)
        if internals.is_compiled_checkpoint(func):
            with self:  # the compiler lets a checkpoint enter a mode only if its caller has
                args = functools.partial(call_patched, args[0]), *args[1:]
        return func(*args, **kwargs)

    def _follow_into_checkpoints(self) -> None:
        """A checkpoint runs its function again in the backward pass, when this block is over."""
        for owner, name in internals.open_checkpoints()[self._outer_checkpoints :]:
            recompute = getattr(owner, name)
            if getattr(recompute, "func", None) is not call_patched:
                setattr(owner, name, functools.partial(call_patched, recompute))


def patched() -> AbstractContextManager[object]:
    """Make torch's own softmax family, losses and attention follow the rules, in a `with` block.

    It acts on this thread alone, and changes nothing in torch's modules. The backward pass may
    run inside the block or after it.

    Examples
    --------
    >>> with patched():
    ...     torch.full((2,), -torch.inf).softmax(0)
    tensor([0., 0.])
    """
    return _Patched()


def call_patched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` under the mode. Every operation pays for each mode, so one is enough."""
    if internals.is_in_our_mode():
        return function(*args, **kwargs)
    with _Patched():
        return function(*args, **kwargs)
