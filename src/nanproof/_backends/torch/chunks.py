"""One sweep of an output layer over plain tensors, outside autograd: its scores and gradients.

A chunk's products are made in one buffer, and their gradient is written over them. Scoring takes
whichever route the device has, on blocks of the chunk, so that its own arrays stay small.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from nanproof._backends.torch import tensors
from nanproof._backends.torch.operations import TorchOperations, is_capturing
from nanproof._core.typing import Tensor
from nanproof._formulas.projection import (
    ROW_FIELDS,
    SCALAR_FIELDS,
    Layer,
    Settings,
    counted_hidden,
    live_weight,
)

# A CPU's block stays in its cache. Other devices need large ones to keep busy.
_CPU_BLOCK_ENTRIES, _BLOCKS_IN_A_CHUNK = 2**20, 4
# Halves are converted for a slice of the classes at a time, and a CPU keeps a slice in its cache.
_CLASS_SLICES = 16
# A CPU multiplies faster if every row starts on a cache line.
_ALIGNED_ENTRIES = 16

_OPERATIONS = TorchOperations()


def may_read(tensor: Tensor, settings: Settings) -> bool:
    """Whether to look at a tensor's values, which on most devices means waiting for them."""
    return bool(
        tensor.is_cpu or (settings.may_wait and not tensor.is_meta and not is_capturing(tensor))
    )


def slope_dtype(weight: Tensor) -> torch.dtype:
    """That of the products which make the gradients. A CPU is no faster in float16."""
    return torch.float32 if weight.is_cpu and weight.dtype == torch.float16 else weight.dtype


class Sweep:
    """`layer` has one axis of rows. It may hold a part of the `classes`, which `score` knows of."""

    def __init__(
        self,
        score: Callable[[Tensor, Layer], Tensor],
        layer: Layer,
        settings: Settings,
        classes: int,
    ) -> None:
        weight = layer.weight
        self._wide = wide = torch.promote_types(weight.dtype, torch.float32)
        options = {name: getattr(layer, name) for name in ("bias", "temperature", *SCALAR_FIELDS)}
        layer = layer._replace(**{k: x.to(wide) for k, x in options.items() if x is not None})
        self._score, self._layer, self._settings = score, layer, settings
        self._size = settings.rows_in_a_chunk(classes, weight.shape[1])
        self._block = -(-self._size // _BLOCKS_IN_A_CHUNK)
        if weight.is_cpu:
            self._block = max(_CPU_BLOCK_ENTRIES // classes, 1)
        self._slices = _slices(len(weight), max(-(-len(weight) // _CLASS_SLICES), 1024))

    def run(
        self, wanted: Sequence[str] = (), seeds: Tensor = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The scores, and the `wanted` gradients of `sum(seeds * scores)`. None are halves."""
        layer, weight, wide = self._layer, self._layer.weight, self._wide
        reads, kept = (
            may_read(weight, self._settings),
            torch.arange(len(layer.hidden), device=weight.device),
        )
        if reads:
            kept, layer = layer.counts.nonzero()[:, 0], layer._replace(counts=None)
        scores = weight.new_zeros((len(layer.hidden), self._settings.width), dtype=wide)
        found = {name: weight.new_zeros(getattr(layer, name).shape, dtype=wide) for name in wanted}
        width = len(weight) + (-len(weight) % _ALIGNED_ENTRIES if weight.is_cpu else 0)
        room = weight.new_empty((min(self._size, len(kept)), width), dtype=wide)[:, : len(weight)]
        if "hidden" in wanted and layer.bias is not None and not (reads and is_finite(weight)):
            weight = live_weight(_OPERATIONS, layer)
        with _apart_from_the_caller(weight.device.type):
            for rows in kept.split(self._size) if len(kept) else ():
                chunk, products = layer.at(rows), room[: len(rows)]
                self._multiply(chunk.hidden, products)
                for block in _slices(len(rows), self._block):
                    part = products[block], chunk.at(block), rows[block]
                    scores[rows[block]] = self._scored(*part, seeds, found)
                self._pull_back(products, counted_hidden(_OPERATIONS, chunk), weight, rows, found)
        return scores, found

    def _multiply(self, hidden: Tensor, out: Tensor) -> None:
        weight = self._layer.weight
        if weight.dtype == out.dtype:
            torch.mm(hidden, weight.T, out=out)
        elif _sums_halves_in_float32(weight):
            torch.mm(hidden, weight.T, out_dtype=out.dtype, out=out)
        else:  # a product of halves would round its sums to halves
            hidden = hidden.to(out.dtype)
            for classes in self._slices:
                out[:, classes] = hidden @ weight[classes].to(out.dtype).T

    def _scored(
        self, products: Tensor, block: Layer, rows: Tensor, seeds: Tensor, found: dict[str, Tensor]
    ) -> Tensor:
        """A block's scores. Its products become their gradient, and the others go to `found`."""
        if not found:
            return self._score(products, block)
        names = [name for name in found if name not in ("hidden", "weight")]
        with torch.inference_mode(False):  # which also turns autograd on inside an operator
            leaves = [
                x.detach().requires_grad_() for x in (products, *(getattr(block, n) for n in names))
            ]
            scores = self._score(
                leaves[0], block._replace(**dict(zip(names, leaves[1:], strict=True)))
            )
            slopes, *others = torch.autograd.grad(
                scores, leaves, seeds[rows], materialize_grads=True
            )
        products.copy_(slopes)
        for name, gradient in zip(names, others, strict=True):
            if name in ROW_FIELDS:
                found[name][rows] = gradient
            else:
                found[name] += gradient
        return scores.detach()

    def _pull_back(
        self, slopes: Tensor, hidden: Tensor, weight: Tensor, rows: Tensor, found: dict[str, Tensor]
    ) -> None:
        if "hidden" not in found and "weight" not in found:
            return
        dtype = slope_dtype(weight)
        hidden, of_hidden = hidden.to(dtype), slopes.new_zeros(hidden.shape)
        at_once = weight.dtype == slopes.dtype and not weight.is_cpu
        for classes in [slice(None)] if at_once else self._slices:
            part = slopes[:, classes].to(dtype)
            if "hidden" in found:
                _add_product(of_hidden, part, weight[classes].to(dtype))
            if "weight" in found:
                _add_product(found["weight"][classes], part.T, hidden)
        if "hidden" in found:
            found["hidden"][rows] = of_hidden


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def is_finite(tensor: Tensor) -> bool:
    """With no array of the tensor's size."""
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _sums_halves_in_float32(tensor: Tensor) -> bool:
    """Whether its device has a product of halves whose result is float32."""
    return bool(tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) >= (8, 0))


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif _sums_halves_in_float32(a):
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.add_(a @ b)


@contextlib.contextmanager
def _apart_from_the_caller(device: str) -> Iterator[None]:
    """Autocast has had its say, and checkpointing must not take a block's graph for the model's."""
    with contextlib.ExitStack() as stack:
        if torch.amp.is_autocast_available(device):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(tensors.without_the_callers_hooks())
        yield
