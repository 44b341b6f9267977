"""Patch one module and its submodules, and nothing else.

Each gets a `forward` of its own. A pair of hooks would leave the mode on after Ctrl-C, and
`torch.compile` would not notice that they had been added or removed. That `forward` is a bound
method, since for any other callable the compiler starts afresh at each layer. Saved models refer
to the names in this file.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from nanproof._backends.torch import internals
from nanproof.torch._mode import call_patched


@dataclasses.dataclass
class _Record:
    """What a patched module holds, as `_nanproof_patch`."""

    other: Callable[..., Any] | None  # the `forward` to call, unless it is the class's method
    shadows: bool  # whether the instance had a `forward` of its own
    holders: int = 0  # the patches that have not been removed


@functools.cache
def _function_like(original: Callable[..., Any]) -> Callable[..., Any]:
    """It keeps the signature, by which transformers chooses a model's inputs."""

    @functools.wraps(original, updated=())
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        record, first = self._nanproof_patch, args[0] if args else None
        function = record.other
        if function is None:
            function, args = type(self).forward, (self, *args)
        if not record.holders:
            return function(*args, **kwargs)
        if isinstance(first, torch.Tensor) and first.is_nested and first.layout is torch.strided:
            # It holds no padding, and torch's attention layers refuse it under any mode.
            with internals.without_modes():
                return function(*args, **kwargs)
        return call_patched(function, *args, **kwargs)

    return forward


def _forward_of(module: nn.Module) -> MethodType:
    return MethodType(_function_like(type(module).forward), module)


class _SavedForward:
    """Pickle would save the method as its name, and so load the class's own."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __reduce__(self) -> tuple[object, ...]:
        return _forward_of, (self._module,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:  # in a shallow copy
        return _forward_of(self._module)(*args, **kwargs)


def _is_outermost(module: nn.Module) -> bool:
    """False if another library has wrapped `forward` since."""
    return bool(module.forward == _forward_of(module))


def _state(module: nn.Module) -> Any:
    kind: Any = type(module)
    state = kind.__getstate__(module)
    if isinstance(state, dict) and "forward" in state and _is_outermost(module):
        return {**state, "forward": _SavedForward(module)}
    return state


def _replica(module: nn.Module) -> nn.Module:
    """`DataParallel`'s copy of a module, which has to run on its own parameters."""
    replica = getattr(type(module), internals.REPLICATE)(module)
    if _is_outermost(module):
        vars(replica).update(_attributes(replica, dataclasses.replace(module._nanproof_patch)))
    return replica


def _attributes(module: nn.Module, record: _Record) -> dict[str, object]:
    return {
        "_nanproof_patch": record,
        "forward": _forward_of(module),
        "__getstate__": functools.partial(_state, module),
        internals.REPLICATE: functools.partial(_replica, module),
    }


def _hold(module: nn.Module) -> None:
    own = vars(module)
    if "_nanproof_patch" not in own:
        shadows = "forward" in own
        is_method = not shadows and getattr(module.forward, "__self__", None) is module
        own.update(_attributes(module, _Record(None if is_method else module.forward, shadows)))
    module._nanproof_patch.holders += 1


def _release(module: nn.Module) -> None:
    """Under a later wrapper our `forward` has to stay, and does nothing."""
    own, record = vars(module), module._nanproof_patch
    record.holders -= 1
    if not record.holders and _is_outermost(module):
        for name in _attributes(module, record):
            del own[name]
        if record.shadows:
            own["forward"] = record.other


class Handle:
    """What `patch` returns."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules

    def remove(self) -> None:
        """Undo this patch, and leave any other. A second call does nothing."""
        while self._modules:
            _release(self._modules.pop())


def patch(module: nn.Module) -> Handle:
    """Run `module` and each of its submodules as if in `with patched():`, whoever calls them.

    The parameters, the state dict and the class are unchanged. A copy of the module is patched too.

    Returns
    -------
    handle
        Its ``remove()`` restores the module.

    Examples
    --------
    >>> layer = torch.nn.Softmax(dim=0)
    >>> handle = patch(layer)
    >>> layer(torch.full((2,), -torch.inf))
    tensor([0., 0.])
    >>> handle.remove()
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"`module` must be a torch.nn.Module, got {type(module).__name__}. For a function, "
            "use `with nanproof.torch.patched():`."
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("`module` is TorchScript, which no patch reaches. Pass the Python module.")
    parts = [
        part
        for part in module.modules()
        if not (isinstance(part, torch.jit.ScriptModule) or internals.wraps_for_compile(part))
    ]
    for part in parts:
        _hold(part)
    return Handle(parts)
