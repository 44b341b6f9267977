"""Patch one module and its submodules, and nothing else.

Each gets a `forward` of its own. A pair of hooks would leave the mode on after Ctrl-C, and
`torch.compile` would not notice that they had been added or removed.
"""

import copy
from types import MethodType
from typing import Any

import torch
from torch import nn

from nanproof._backends.torch import internals
from nanproof.torch._mode import call_patched


class _PatchedForward:
    """A module's `forward`, under the mode. Saved models name this class."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.holders = 0  # the patches that have not been removed
        self.shadows = "forward" in vars(module)
        # A method is kept unbound, since pickle would look a bound one up by its function's name.
        is_method = getattr(module.forward, "__self__", None) is module
        self.other = None if is_method and not self.shadows else module.forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, first = self.other, args[0] if args else None
        if function is None:
            function, args = type(self.module).forward, (self.module, *args)
        if not self.holders:
            return function(*args, **kwargs)
        if isinstance(first, torch.Tensor) and first.is_nested and first.layout is torch.strided:
            # It holds no padding, and torch's attention layers refuse it under any mode.
            with internals.without_modes():
                return function(*args, **kwargs)
        return call_patched(function, *args, **kwargs)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`, by which transformers chooses a model's inputs."""
        if self.other is None:
            return MethodType(type(self.module).forward, self.module)
        return self.other

    @property
    def __code__(self) -> Any:
        """For `torch.export`."""
        return self.__wrapped__.__code__

    def install(self) -> None:
        vars(self.module).update({"forward": self, internals.REPLICATE: self.replicate})

    def release(self) -> None:
        """If another library has wrapped this since, it stays in place, and does nothing."""
        self.holders -= 1
        if self.holders:
            return
        own = vars(self.module)
        if own.get(internals.REPLICATE) == self.replicate:
            del own[internals.REPLICATE]
        if own.get("forward") is self:
            if self.shadows:
                own["forward"] = self.other
            else:
                del own["forward"]

    def replicate(self) -> nn.Module:
        """`DataParallel`'s copy of the module, which has to run on its own parameters."""
        replica = getattr(type(self.module), internals.REPLICATE)(self.module)
        if replica.forward is self:
            forward = copy.copy(self)
            forward.module = replica
            forward.install()
        return replica


class Handle:
    """What `patch` returns."""

    def __init__(self, forwards: list[_PatchedForward]) -> None:
        self._forwards = forwards

    def remove(self) -> None:
        """Undo this patch, and leave any other. A second call does nothing."""
        while self._forwards:
            self._forwards.pop().release()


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
    forwards = []
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule):
            continue
        forward = vars(part).get("forward")
        if not isinstance(forward, _PatchedForward):
            forward = _PatchedForward(part)
        forward.holders += 1
        forward.install()
        forwards.append(forward)
    return Handle(forwards)
