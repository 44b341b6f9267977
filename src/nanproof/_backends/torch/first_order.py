"""The functions of matrices in eager torch, without the terms that only a second derivative needs.

Those are half of their work after the decomposition. A gradient that is to be differentiated again
takes the whole formula.
"""

from collections.abc import Sequence

import torch

from nanproof._backends.torch import internals, tensors
from nanproof._backends.torch.operations import TorchOperations
from nanproof._backends.torch.routed import Pull, Routed, attach
from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran
from nanproof._core.typing import ArrayLike, Tensor


class _FirstOrderOperations(TorchOperations):
    has_second_derivatives = False

    def is_known_false(self, flags: Tensor) -> bool:
        return bool(flags.is_cpu) and self.truth(flags.any()) is False


_OPERATIONS = _FirstOrderOperations()


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if not tensors.needs_backward(arrays):
        return None
    if internals.is_traced():
        return tensors.TRACED
    if type(arrays[0]) not in tensors.PLAIN_TYPES:
        return tensors.NOT_PLAIN
    return Ran(attach(_FirstOrder(task, backend.evaluate), *arrays), "formula")


class _FirstOrder(Routed):
    def value(self, arrays: Sequence[ArrayLike], needs_gradients: tuple[bool, ...]) -> Tensor:
        self._leaf = arrays[0].detach().requires_grad_()
        with torch.enable_grad(), tensors.without_the_callers_hooks():
            self._result = _OPERATIONS.evaluate(self.task, [self._leaf])
        return self._result.detach().clone()

    def gradients(self, pull: Pull) -> Outcome:
        if self._result is None or not tensors.is_whole(pull.incoming):
            return None
        result, self._result = self._result, None  # another backward pass starts afresh
        return Ran(torch.autograd.grad(result, self._leaf, pull.incoming), "formula")
