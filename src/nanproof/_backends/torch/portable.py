"""The route for devices with no kernels: plain torch operations, on a block of rows at a time.

Only the inputs are saved, and the backward pass computes each block again. So the temporary memory
is a block's, where the formula's would be dozens of times the input's.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nanproof._backends.torch import internals, kernels, tensors
from nanproof._backends.torch.operations import TorchOperations
from nanproof._backends.torch.routed import Pull, Routed, attach
from nanproof._core import routes
from nanproof._core.backend import Backend
from nanproof._core.dtypes import working
from nanproof._core.op import Op, Task
from nanproof._core.routes import Outcome, Ran
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._formulas.lean_forms import Totals

# A block is this share of the input, but within these numbers of entries: small enough to bound
# the memory, and large enough to keep a device busy. A lean form has few temporaries.
_FORMULA_BLOCK = 1 / 64, 2**18, 2**22
_LEAN_BLOCK = 1 / 32, 2**19, 2**25

_OPERATIONS = TorchOperations()


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if task.axis is None or not task.op.has_kernel or task.op.planner is not None:
        return None
    given = tensors.tensors_in(arrays)
    if internals.is_traced() or kernels.steps_aside_for_a_mode(task, arrays):
        return tensors.TRACED
    if any(type(tensor) not in tensors.PLAIN_TYPES for tensor in given):
        return tensors.NOT_PLAIN
    if given[0].numel() == 0 or (given[0].is_cpu and routes.setting() == "on"):
        return None
    return Ran(evaluate(task, arrays), "portable")


def evaluate(task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
    if task.op.composite:
        return _InSteps(working(task.dtype)).evaluate(task, arrays)
    return attach(_InBlocks(task, _OPERATIONS.evaluate), *arrays)


class _InSteps(TorchOperations):
    """Runs a composite formula as it is, and each op in that in blocks."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def widen(self, array: Tensor, dtype: str, first: Tensor) -> Tensor:
        """Arrays of the full size reach only the inner ops, which widen a block at a time."""
        is_full = array.ndim > 1 and array.shape == first.shape and min(array.shape) > 1
        return array if is_full else self.cast(array, dtype)

    def pick(self, array: Tensor, index: Tensor) -> Tensor:
        return self.cast(super().pick(array, index), self._dtype)

    def apply(self, op: Op, *arguments: Any) -> Tensor:
        if op.composite:
            return super().apply(op, *arguments)
        return evaluate(Task(op, self._dtype, -1), arguments)


def _blocks(shape: Sequence[int], axis: int, lean: bool) -> Iterator[tuple[slice, ...]]:
    """Indices of blocks of whole rows that cover an array."""
    share, fewest, most = _LEAN_BLOCK if lean else _FORMULA_BLOCK
    room = min(max(int(share * math.prod(shape)), fewest), most) // shape[axis]
    cuts: list[list[slice]] = []
    for i in reversed(range(-len(shape), 0)):
        step = shape[i] if i == axis else max(1, min(shape[i], room))
        room = room if i == axis else room // shape[i]
        cuts.insert(0, [slice(start, start + step) for start in range(0, shape[i], step)])
    return itertools.product(*cuts)


def _part(array: ArrayLike, block: tuple[slice, ...], axis: int) -> ArrayLike:
    """A view of a block of an array that broadcasts to the rows, with `axis` last."""
    if not isinstance(array, torch.Tensor) or array.ndim == 0:
        return array
    own = zip(block[-array.ndim :], array.shape, strict=True)
    return _OPERATIONS.to_last(array[tuple(cut if n > 1 else slice(None) for cut, n in own)], axis)


class _InBlocks(Routed):
    def value(self, arrays: Sequence[ArrayLike], needs_gradients: tuple[bool, ...]) -> Tensor:
        task = self.task
        assert task.axis is not None
        first, axis, form = arrays[0], task.axis, task.op.lean_form
        self._totals: list[Tensor | None] = []
        result = first.new_empty(task.result_shape(first.shape), dtype=getattr(torch, task.dtype))
        rows = result.unsqueeze(axis) if task.squeeze else result
        for block in _blocks(first.shape, axis, form is not None):
            parts, out = [_part(array, block, axis) for array in arrays], _part(rows, block, axis)
            if form is None:
                out.copy_(_OPERATIONS.evaluate(task._replace(axis=-1, squeeze=False), parts))
            else:
                totals = form(_lean_operands(task, parts), task.dtype).value(out)
                # Small tensors that outlived their block would split the memory that it frees.
                self._totals = self._totals or [_for_every_row(first, axis, t) for t in totals]
                for kept, own in zip(self._totals, totals, strict=True):
                    if own is not None:
                        _part(kept, block, axis).copy_(own)
        return result

    def gradients(self, pull: Pull) -> Outcome:
        if not tensors.is_whole(pull.incoming):
            return tensors.TRACED
        return Ran(_gradients(self.task, pull, self._totals), "portable")


def _for_every_row(first: Tensor, axis: int, like: Tensor | None) -> Tensor | None:
    return None if like is None else like.new_empty(first.narrow(axis, 0, 1).shape)


def _lean_operands(task: Task, parts: Sequence[ArrayLike]) -> list[ArrayLike]:
    """The logits as they are, and the rest as the formula would get them."""
    return [
        parts[0],
        *(_OPERATIONS.operand(task._replace(axis=-1), a, parts[0]) for a in parts[1:]),
    ]


def _gradients(task: Task, pull: Pull, kept_totals: Sequence[Tensor | None]) -> list[Tensor]:
    assert task.axis is not None
    arrays, wanted, incoming = pull
    shape, axis, form = arrays[0].shape, task.axis, task.op.lean_form if wanted == (0,) else None
    incoming = incoming.unsqueeze(axis) if task.squeeze else incoming
    # An operand that is broadcast adds up the gradients of several blocks.
    wide, sums = getattr(torch, working(task.dtype)), [arrays[i].shape != shape for i in wanted]
    found = [
        arrays[i].new_zeros(arrays[i].shape, dtype=wide) if summed else arrays[i].new_empty(shape)
        for i, summed in zip(wanted, sums, strict=True)
    ]
    for block in _blocks(shape, axis, form is not None):
        parts, outs = ([_part(a, block, axis) for a in group] for group in (arrays, found))
        seed = _part(incoming, block, axis)
        if form is not None:
            totals = Totals(*(_part(kept, block, axis) for kept in kept_totals))
            form(_lean_operands(task, parts), task.dtype, totals).gradient(seed, outs[0])
            continue
        for i in wanted:
            parts[i] = parts[i].detach().to(wide).requires_grad_()
        own = task._replace(axis=-1, squeeze=False)
        slopes = tensors.formula_gradients(_OPERATIONS.evaluate, own, parts, wanted, seed)
        for out, part, summed in zip(outs, slopes, sums, strict=True):
            part = out.new_zeros(()) if part is None else part
            out.add_(part) if summed else out.copy_(part)
    return found
