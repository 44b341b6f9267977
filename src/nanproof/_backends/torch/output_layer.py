"""The output layer's route from eager torch, and its place in autograd."""

from collections.abc import Sequence

import torch

from nanproof._backends.torch import chunks, internals, tensors
from nanproof._backends.torch.operations import TorchOperations, is_distributed
from nanproof._backends.torch.routed import Pull, Routed, attach
from nanproof._backends.torch.shards import Shards, Whole
from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran, Refusal
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._formulas.projection import EMPTY, Layer, guessed_seeds

_NEARLY_ONE = 1 - 2.0**-16


def run(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
    if internals.is_traced():
        return tensors.TRACED
    arrays = apart_from_shares(arrays)
    given = tensors.tensors_in(arrays)
    if not (all(map(tensors.is_whole, given)) or all(map(is_distributed, given))):
        return tensors.NOT_PLAIN
    if not (arrays[0].numel() and arrays[1].numel()):
        return Refusal(EMPTY)
    if tensors.needs_backward(arrays):
        return Ran(attach(_InChunks(task, backend.evaluate), *arrays), "chunked")
    return Ran(forward(task, arrays, ())[0], "chunked")


def apart_from_shares(arrays: Sequence[ArrayLike]) -> Layer:
    """The arrays, with no gradient wanted for the shares, which only guide a guess."""
    layer = Layer(*arrays)
    return layer if layer.shares is None else layer._replace(shares=layer.shares.detach())


def _held(task: Task, arrays: Sequence[ArrayLike]) -> Whole:
    return (Shards if is_distributed(arrays[0]) else Whole)(task, Layer(*arrays))


def works_ahead(layer: Layer) -> bool:
    """Whether the forward pass makes the gradients, which saves making the products again.

    Not in float16, where they would underflow without the loss scaler's factor.
    """
    return layer.shares is not None and chunks.slope_dtype(layer.weight) != torch.float16


def forward(task: Task, arrays: Sequence[ArrayLike], wanted: Sequence[int]) -> list[Tensor]:
    """The result. If it works ahead, then the seeds that it took, and the `wanted` gradients."""
    held = _held(task, arrays)
    if not (wanted and works_ahead(held.local)):
        return [held.result(held.sweep()[0])]
    shares = held.local.shares
    seeds: Tensor = guessed_seeds(TorchOperations(), shares) if len(shares) else shares.clone()
    scores, found = held.sweep([Layer._fields[i] for i in wanted], seeds)
    return [held.result(scores), seeds.masked_fill_(scores.isinf(), 0), *found.values()]


def backward(
    task: Task,
    arrays: Sequence[ArrayLike],
    wanted: Sequence[int],
    incoming: Tensor,
    ahead: Sequence[Tensor],
) -> list[Tensor]:
    """The `wanted` gradients. What `forward` made `ahead`, if anything, is used up."""
    held, names = _held(task, arrays), [Layer._fields[i] for i in wanted]
    seeds = held.seeds(incoming)
    factor = _factor(held, seeds, *ahead) if ahead else None
    if factor is None:
        found = list(held.sweep(names, seeds)[1].values())
    else:
        found = [gradient.mul_(factor) for gradient in ahead[1:]]
        if names[0] == "hidden":  # the factor may have overflowed
            found[0].masked_fill_(~held.local.counts, 0)
    return [held.gradient(name, gradient) for name, gradient in zip(names, found, strict=True)]


def _factor(held: Whole, seeds: Tensor, guessed: Tensor, *gradients: Tensor) -> Tensor | None:
    """What turns the `guessed` seeds' `gradients` into the true ones; None if nothing does."""
    if not len(seeds):
        return seeds.new_zeros(())
    place = guessed.argmax(0, keepdim=True)
    largest = guessed.gather(0, place).squeeze()
    factor = (seeds.gather(0, place).squeeze() / largest).masked_fill_(largest == 0, 0)
    if type(held) is not Whole or not chunks.may_read(seeds, held.settings):
        return factor  # ranks have to agree, so they go on
    # A row whose weighted loss overflows passes nothing back.
    if ((seeds == 0) & (guessed > 0)).any():
        return None
    # A loss that was scaled down may have a finite gradient where the guess has none.
    is_smaller = factor.abs() < _NEARLY_ONE
    return None if is_smaller and not all(map(chunks.is_finite, gradients)) else factor


class _InChunks(Routed):
    def value(self, arrays: Sequence[ArrayLike], needs_gradients: tuple[bool, ...]) -> Tensor:
        result, *self._ahead = forward(self.task, arrays, tensors.wanted_in(needs_gradients))
        return result

    def gradients(self, pull: Pull) -> Outcome:
        if not (tensors.is_whole(pull.incoming) or is_distributed(pull.incoming)):
            return tensors.NOT_PLAIN
        ahead, self._ahead = self._ahead, []  # a second backward pass makes the products again
        return Ran(backward(self.task, *pull, ahead), "chunked")
