"""An output layer's arrays as this process holds them: whole, or its shards of DTensors."""

from collections.abc import Sequence
from typing import Any

from nanproof._backends.torch.chunks import Sweep
from nanproof._backends.torch.operations import TorchOperations
from nanproof._core.op import Task
from nanproof._core.typing import Tensor
from nanproof._formulas.projection import ROW_FIELDS, SCALAR_FIELDS, Layer, LayerOp

_OPERATIONS = TorchOperations()


class Whole:
    """Plain tensors. `local` has them with one axis of rows."""

    def __init__(self, task: Task, layer: Layer) -> None:
        assert isinstance(task.op, LayerOp)
        self._score, (self.settings,), self._layer = task.op.score, task.options, layer
        self._own = Layer(*(self._part(n, x) for n, x in zip(Layer._fields, layer, strict=True)))
        self.local = self._own.with_rows(lambda x: x.flatten(0, -2))

    def _part(self, name: str, array: Tensor | None) -> Tensor | None:
        return None if array is None else array.detach()

    def _scored(self, products: Tensor, block: Layer) -> Tensor:
        return self._score(_OPERATIONS, products, block, self.settings)

    def sweep(
        self, wanted: Sequence[str] = (), seeds: Tensor = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        classes = len(self._layer.weight)
        return Sweep(self._scored, self.local, self.settings, classes).run(wanted, seeds)

    def seeds(self, incoming: Tensor) -> Tensor:
        """The gradient of the result, as that of the local scores."""
        return self._part("index", incoming).flatten(0, -2)  # type: ignore[union-attr]

    def result(self, scores: Tensor) -> Tensor:
        return scores.reshape(*self._own.hidden.shape[:-1], scores.shape[-1])

    def gradient(self, name: str, local: Tensor) -> Tensor:
        return local.reshape(getattr(self._own, name).shape)


class Shards(Whole):
    """DTensors. Each axis of the mesh splits the classes, or else the rows, or else nothing.

    Products and their gradients are local. Only scoring sees DTensors, and it sends a few numbers
    a row. If one axis splits both the weight and `hidden`, it is `hidden` that is gathered.
    """

    def __init__(self, task: Task, layer: Layer) -> None:
        from torch.distributed import tensor

        self._tensor, self._mesh = tensor, layer.weight.device_mesh
        self._by_class = [p == tensor.Shard(0) for p in layer.weight.placements]
        leading = [tensor.Shard(axis) for axis in range(layer.hidden.ndim - 1)]
        pairs = zip(layer.hidden.placements, self._by_class, strict=True)
        self._rows = [p if p in leading and not taken else tensor.Replicate() for p, taken in pairs]
        super().__init__(task, layer)

    def _classes(self, axis: int | None) -> list[Any]:
        """The placements of an array with its classes on `axis`, or with none."""
        whole = self._tensor.Replicate()
        split = whole if axis is None else self._tensor.Shard(axis)
        return [split if by_class else whole for by_class in self._by_class]

    def _placements(self, name: str) -> list[Any]:
        if name in ROW_FIELDS:
            return self._rows
        return self._classes(None if name in SCALAR_FIELDS else 0)

    def _joined(self, local: Tensor | None, placements: list[Any], shape: Any = None) -> Tensor:
        if local is None:
            return None
        like = local.new_empty(local.shape if shape is None else shape, device="meta")
        layout = {"shape": like.shape, "stride": like.stride()}
        return self._tensor.DTensor.from_local(local.contiguous(), self._mesh, placements, **layout)

    def _part(self, name: str, array: Tensor | None) -> Tensor | None:
        if array is None:
            return None
        return array.detach().redistribute(placements=self._placements(name)).to_local()

    def _scored(self, products: Tensor, block: Layer) -> Tensor:
        if not any(self._by_class):
            return super()._scored(products, block)
        whole, classes = self._classes(None), len(self._layer.weight)
        block = block.with_rows(lambda x: self._joined(x, whole))._replace(
            bias=self._joined(block.bias, self._classes(0), (classes,)),
            **{name: self._joined(getattr(block, name), whole) for name in SCALAR_FIELDS},
        )
        products = self._joined(products, self._classes(1), (len(products), classes))
        return super()._scored(products, block).redistribute(placements=whole).to_local()

    def result(self, scores: Tensor) -> Tensor:
        shape = (*self._layer.hidden.shape[:-1], scores.shape[-1])
        return self._joined(super().result(scores), self._rows, shape)

    def gradient(self, name: str, local: Tensor) -> Tensor:
        """A gradient is a partial sum along the axes that split what its array is shared by."""
        array, tensor = getattr(self._layer, name), self._tensor
        if name in ROW_FIELDS:
            partial = [by_class and name == "hidden" for by_class in self._by_class]
        else:
            partial = [placement.is_shard() for placement in self._rows]
        pairs = zip(self._placements(name), partial, strict=True)
        placements = [tensor.Partial() if is_partial else p for p, is_partial in pairs]
        gradient = self._joined(super().gradient(name, local), placements, array.shape)
        own = [tensor.Replicate() if p.is_partial() else p for p in array.placements]
        return gradient.redistribute(placements=own)
