"""Patch one module and its submodules, and nothing else.

Each gets a `forward` of its own. A pair of hooks would leave the mode on after Ctrl-C, and
`torch.compile` would not notice that they had been added or removed. That `forward` is a bound
method: for any other callable the compiler starts afresh at each layer. Saved models refer to the
names in this file.
"""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import nn

from nanproof._backends.torch import internals
from nanproof.torch._mode import call_patched

_RECORD = "_nanproof_patch"
# What would give a shallow copy the original's `forward`.
_COPIERS = ("__reduce_ex__", "__getstate__", internals.REPLICATE)


@dataclasses.dataclass
class _Record:
    """What a patched module holds."""

    holders: int = 0  # the patches that have not been removed
    other: Callable[..., Any] | None = None  # in files of 0.1.0: a `forward` of the instance's


_REMOVED = _Record()


class _Owner:
    """Stands for a module in its own attributes, where a reference would keep it from being freed.

    A `forward` that outlives the module still has its attributes, and works.
    """

    def __init__(self, module: nn.Module) -> None:
        self._kind, self._state = type(module), (state := vars(module))
        self._module = weakref.ref(module, lambda _: _drop(state, "forward", *_COPIERS))

    def __call__(self) -> nn.Module:
        module = self._module()
        if module is None:
            module = object.__new__(self._kind)
            module.__dict__ = self._state
        return module

    def __reduce__(self) -> tuple[object, ...]:
        return _Owner, (self(),)

    @property
    def forward(self) -> MethodType:
        """Pickle loads a method as the attribute of its name."""
        return MethodType(_patched_method(self._kind.forward, is_of_class=True), self)


def _module(owner: nn.Module | _Owner) -> nn.Module:
    return owner() if isinstance(owner, _Owner) else owner


def _class_of(module: nn.Module) -> Any:
    """Where the methods are that the module's own attributes hide."""
    return type(module)


def _drop(state: dict[str, Any], *names: str) -> None:
    for name in names:
        state.pop(name, None)


def _call(record: _Record, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not record.holders:
        return function(*args, **kwargs)
    if any(isinstance(x, torch.Tensor) and x.is_nested and x.layout is torch.strided for x in args):
        # It holds no padding, and torch's attention layers refuse it under any mode.
        with internals.without_modes():
            return function(*args, **kwargs)
    return call_patched(function, *args, **kwargs)


def _under_patch(function: Any, is_of_class: bool) -> Any:
    def forward(self: nn.Module | _Owner, /, *args: Any, **kwargs: Any) -> Any:
        module = _module(self)
        record = getattr(module, _RECORD, _REMOVED)
        if is_of_class and record.other is not None:
            return _call(record, record.other, *args, **kwargs)
        own = type(module).forward if is_of_class else function
        return _call(record, own, module, *args, **kwargs)

    vars(forward)["unpatched"] = function
    forward.__doc__, forward.__annotations__ = function.__doc__, inspect.get_annotations(function)
    return forward


def _patched_method(function: Any, is_of_class: bool = False) -> Any:
    """accelerate takes its wrappers off by following `__wrapped__`, so every link is patched."""
    forward = _under_patch(function, is_of_class)
    if hasattr(function, "__wrapped__"):
        forward.__wrapped__ = _patched_method(function.__wrapped__)
    else:
        # transformers chooses inputs by the signature. On `forward`, a wrapper would copy it.
        forward.__wrapped__ = _under_patch(function, is_of_class)
        forward.__wrapped__.__signature__ = inspect.signature(function)
    return forward


_FORWARD_CODE = _patched_method(nn.Module.forward).__code__


def _is_ours(forward: Any) -> bool:
    return (
        getattr(forward, "__code__", None) is _FORWARD_CODE
        or getattr(forward, "func", None) is _call
    )


def _unpatched(module: nn.Module) -> Callable[..., Any]:
    """What our `forward` stands in front of."""
    forward = module.forward
    if not isinstance(forward, MethodType):
        return forward.args[1]  # type: ignore[no-any-return]
    function = vars(forward.__func__)["unpatched"]
    return getattr(module, _RECORD, _REMOVED).other or MethodType(function, module)


def _wrap(module: nn.Module, forward: Any) -> None:
    owner, own = _Owner(module), vars(module)
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        wrapper = functools.partial(_call, own[_RECORD], forward)
        own["forward"] = functools.update_wrapper(wrapper, forward, updated=())
    else:
        is_of_class = forward.__func__ is _class_of(module).forward
        own["forward"] = MethodType(_patched_method(forward.__func__, is_of_class), owner)
    own["__reduce_ex__"] = functools.partial(_reduced, owner)
    own[internals.REPLICATE] = functools.partial(_replica, owner)


def _rebind(copy: nn.Module, record: _Record) -> nn.Module:
    vars(copy)[_RECORD] = dataclasses.replace(record)
    _wrap(copy, MethodType(type(copy).forward, copy))
    return copy


def _is_plain(module: nn.Module) -> bool:
    """Whether `forward` is the class's, with nothing around it but the patch."""
    forward = module.forward
    return _is_ours(forward) and getattr(forward, "unpatched", None) is type(module).forward


def _remade(make: Callable[..., nn.Module], arguments: Iterable[Any], record: _Record) -> nn.Module:
    return _rebind(make(*arguments), record)


def _reduced(owner: _Owner, protocol: int) -> Any:
    """How `copy` and `pickle` are to make the module again, with a `forward` of the new one's."""
    module = owner()
    make, arguments, *rest = _class_of(module).__reduce_ex__(module, protocol)
    if rest and isinstance(rest[0], dict):
        rest[0] = state = dict(rest[0])
        _drop(state, *_COPIERS)
        if _is_plain(module):
            _drop(state, "forward", _RECORD)
            make, arguments = _remade, (make, arguments, module._nanproof_patch)
    return make, arguments, *rest


def _replica(owner: nn.Module | _Owner) -> nn.Module:
    """`DataParallel`'s copy of a module, which has to run on its own parameters."""
    module = _module(owner)
    replica = getattr(type(module), internals.REPLICATE)(module)
    _drop(vars(replica), *_COPIERS)
    return _rebind(replica, module._nanproof_patch) if _is_plain(module) else replica


def _forward_of(module: nn.Module) -> Callable[..., Any]:
    """Files of 0.1.0 call this for a module's `forward`, and `_state` to save it again."""
    _wrap(module, MethodType(type(module).forward, module))
    return module.forward  # type: ignore[no-any-return]


def _state(module: nn.Module) -> Any:
    return _class_of(module).__getstate__(module)


def _hold(module: nn.Module) -> None:
    vars(module).setdefault(_RECORD, _Record()).holders += 1
    if not _is_ours(module.forward):
        _wrap(module, module.forward)


def _release(module: nn.Module) -> None:
    """Under a later wrapper our `forward` has to stay, and does nothing."""
    own, record = vars(module), module._nanproof_patch
    record.holders -= 1
    if not record.holders and _is_ours(module.forward):
        forward = _unpatched(module)
        _drop(own, "forward", _RECORD, *_COPIERS)
        if forward != module.forward:
            own["forward"] = forward


class Handle:
    """What `patch` returns. It keeps no module alive."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = weakref.WeakSet(modules)

    def __reduce__(self) -> tuple[object, ...]:
        return Handle, (list(self._modules),)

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
