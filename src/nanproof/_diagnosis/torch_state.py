"""Undo what a function does to the tensors and generators of torch."""

import weakref
from typing import Any

import torch
from torch.nn.parameter import is_lazy


class Journal:
    """Remembers the first state of everything that was there before the run and gets changed."""

    def __init__(self) -> None:
        self._fresh: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._storages: dict[int, tuple[Any, Any]] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, Any]] = {}
        self._generators: dict[int, tuple[Any, Any]] = {}
        self._tables: dict[int, tuple[Any, Any]] = {}
        self.leaves: dict[int, Any] = {}
        self.will_draw(torch.default_generator)
        if torch.cuda.is_initialized():
            for generator in torch.cuda.default_generators:
                self.will_draw(generator)

    def allocated(self, tensor: Any) -> None:
        storage = tensor.untyped_storage()
        self._fresh[id(storage)] = storage

    def will_write(self, tensor: Any) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._fresh and id(storage) not in self._storages:
            self._storages[id(storage)] = storage, storage.clone()

    def will_set(self, tensor: Any, attribute: str) -> None:
        if (id(tensor), attribute) not in self._attributes and not is_lazy(tensor):
            self._attributes[id(tensor), attribute] = tensor, getattr(tensor, attribute)

    def will_draw(self, generator: Any) -> None:
        self._generators.setdefault(generator._cdata, (generator, generator.get_state()))

    def will_run(self, model: Any) -> None:
        for module in model.modules():  # for `self.buffer = ...`, which writes to no tensor
            self._will_rebind(module._buffers, module._parameters)

    def will_step(self, optimizer: Any, *_: Any) -> None:
        self._will_rebind(optimizer.state, *optimizer.state.values())

    def _will_rebind(self, *tables: Any) -> None:
        for table in tables:
            if isinstance(table, dict):  # a script module has something else
                self._tables.setdefault(id(table), (table, dict(table)))

    def uses_leaf(self, tensor: Any) -> None:
        self.leaves[id(tensor)] = tensor
        self.will_set(tensor, "grad")

    def undo(self) -> None:
        for storage, saved in self._storages.values():
            if storage.nbytes() != saved.nbytes():
                storage.resize_(saved.nbytes())
            storage.copy_(saved)
        # "data" sorts first, and must: a gradient has to match the data's shape and dtype.
        for (_, attribute), (tensor, value) in sorted(self._attributes.items(), key=lambda p: p[0]):
            setattr(tensor, attribute, value)
        for table, entries in self._tables.values():
            table.clear()
            table.update(entries)
        for generator, state in self._generators.values():
            generator.set_state(state)
