"""Let a call on torch tensors skip its checks, if one just like it has passed them."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from nanproof._calls.checks import may_wait
from nanproof._calls.dispatch import public

_Function = TypeVar("_Function", bound=Callable[..., Any])


@functools.cache
def _of_torch() -> Any:
    from nanproof._backends.torch import repeats

    return repeats


def repeatable(function: _Function, *, is_loss: bool = False) -> _Function:
    """As `public`, for a function whose steps never depend on the values in its arrays."""

    def call(*args: Any, **options: Any) -> Any:
        torch = sys.modules.get("torch")
        is_torchs = torch and args and isinstance(args[0], torch.Tensor)
        if not (torch and is_torchs) or torch.compiler.is_compiling():
            return function(*args, **options)
        if is_loss and options.get("class_weight") is not None:  # a bad one may leave no NaN
            return function(*args, **options)
        repeats, arguments = _of_torch(), (*args, *options.values())
        key = repeats.signature((function, *options), arguments)
        repeat = repeats.known.get(key, False)
        if repeat is False and key is not None:
            return repeats.learn(key, arguments, lambda: function(*args, **options))
        result = repeat.run(arguments) if repeat else None
        if result is None:
            return function(*args, **options)
        if is_loss and may_wait() and repeat.backend.has_nan(result):
            with torch.no_grad():  # a checkpoint counts the tensors that are saved
                function(*args, **options)  # which raises, if a bad value is the cause
        return result

    # torch.compile keeps, and limits, its compilations by code object.
    call.__code__ = call.__code__.replace()
    return public(cast("_Function", functools.wraps(public(function))(call)))


def repeatable_loss(function: _Function) -> _Function:
    """For a function that reads values only to raise for a bad one, which shows as a NaN."""
    return repeatable(function, is_loss=True)
