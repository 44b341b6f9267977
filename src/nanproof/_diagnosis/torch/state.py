"""Undo what a function does to torch's tensors, generators, optimizers and schedulers."""

import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from nanproof._diagnosis.reading.arrays import (
    gained_faults,
    has_memory,
    is_inexact,
    is_shard,
    stored_values,
)
from nanproof._diagnosis.running.python_state import subclasses
from nanproof._diagnosis.torch import internals


def is_plain(x: Any) -> bool:
    """Tell whether `x` is a tensor with ordinary memory."""
    return (
        isinstance(x, torch.Tensor)
        and x.layout == torch.strided
        and not (x.is_nested or x.is_meta or internals.is_zero_tensor(x))
        and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and has_memory(x)
    )


def is_sharded(module: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def state_of(optimizer: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield each tensor of an optimizer's state, after its parameter and its key."""
    for weight, state in optimizer.state.items():
        if isinstance(weight, torch.Tensor) and isinstance(state, dict):
            held = ((key, stored_values(x)) for key, x in state.items())
            yield from ((weight, key, x) for key, x in held if is_plain(x))


def weights_of(optimizer: Any) -> list[Any]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def live_objects(*bases: type) -> list[Any]:
    wanted = set(subclasses(*bases))
    return [x for x in gc.get_objects() if type(x) in wanted]


def graph_behind(result: Any) -> set[Any]:
    """Return the autograd nodes behind a tensor."""
    nodes, pending = set(), [result.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [child for child, _ in node.next_functions]
    return nodes


class Journal:
    """Remembers the first state of everything that was there before the run and gets changed."""

    def __init__(self) -> None:
        self._fresh: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._storages: dict[int, tuple[Any, Any]] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, Any]] = {}
        self._generators: dict[int, tuple[Any, Any]] = {}
        self._tables: dict[int, tuple[Any, Any]] = {}
        self._written: dict[tuple[Any, ...], Any] = {}  # by the part of a storage that each covers
        self._optimizers: list[Any] = []
        self.stepped: dict[int, Any] = {}
        self.leaves: dict[int, Any] = {}
        self.will_draw(torch.default_generator)
        if torch.cuda.is_initialized():
            for generator in torch.cuda.default_generators:
                self.will_draw(generator)

    def allocated(self, tensor: Any) -> None:
        storage = tensor.untyped_storage()
        self._fresh[id(storage)] = storage

    def will_write(self, tensor: Any) -> Any:
        """Return the values that `tensor` has now, in memory of their own."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._fresh:
            self._written.setdefault((id(storage), tensor.storage_offset(), tensor.shape), tensor)
            if id(storage) not in self._storages:
                self._save(storage)
                return self._first_value(id(storage), tensor)
        return tensor.clone()

    def _save(self, storage: Any) -> None:
        if id(storage) not in self._storages:
            self._storages[id(storage)] = storage, storage.clone()

    def will_set(self, tensor: Any, attribute: str) -> None:
        if (id(tensor), attribute) not in self._attributes and not is_lazy(tensor):
            self._attributes[id(tensor), attribute] = tensor, getattr(tensor, attribute)

    def will_draw(self, generator: Any) -> None:
        self._generators.setdefault(
            internals.identity_of(generator), (generator, generator.get_state())
        )

    def will_run(self, model: Any) -> None:
        if any(map(is_sharded, model.modules())):  # FSDP swaps the parameters in and out
            for x in filter(is_shard, model.parameters()):
                self.uses_leaf(x)
            return
        for module in model.modules():  # `self.buffer = ...` writes to no tensor
            self._will_rebind(*internals.tables_of(module))

    def will_train(self, in_reach: list[Any]) -> None:
        """Remember learning rates, and what schedulers and loss scalers have counted."""
        # A scheduler of the user's own is known by the optimizer that it holds.
        owners = [
            x
            for x in in_reach
            if any(issubclass(type(y), Optimizer) for y in getattr(x, "__dict__", {}).values())
        ]
        # No mode sees their Python state change.
        trainers = Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler
        for x in [*live_objects(*trainers), *owners]:
            self._will_rebind(vars(x), *vars(x).get("param_groups", ()))
            if isinstance(x, Optimizer) and "param_groups" in vars(x):
                self._optimizers.append(x)
            elif isinstance(x, torch.amp.GradScaler):
                self._will_rebind(*internals.tables_of(x))

    def will_step(self, optimizer: Any) -> None:
        self.stepped[id(optimizer)] = optimizer
        self._will_rebind(*optimizer.param_groups, optimizer.state, *optimizer.state.values())

    def will_run_unwatched(self, in_reach: list[Any], *, is_training: bool) -> None:
        """Remember what another run may change though the first did not.

        A step that accumulates gradients updates the weights only now and then.
        """
        tensors = [x for x in in_reach if is_plain(x) and not is_lazy(x) and not x.requires_grad]
        if is_training:
            for optimizer in self._optimizers:
                if any(id(x) in self.leaves for x in weights_of(optimizer)):
                    self.will_step(optimizer)
                    tensors += [x for *_, x in state_of(optimizer)]
            tensors += [x for leaf in self.leaves.values() for x in (leaf, leaf.grad)]
        for x in filter(is_plain, map(stored_values, tensors)):
            self._save(x.untyped_storage())

    def updated(self) -> list[Any]:
        """Return the parameters that were changed, and the other tensors that were spoiled."""
        weights = {id(x.untyped_storage()): x for x in self.leaves.values() if is_plain(x)}
        found = [x for optimizer in self.stepped.values() for x in weights_of(optimizer)]
        found += [x for (_, name), (x, _) in self._attributes.items() if name == "data"]
        state = [x for optimizer in self.stepped.values() for *_, x in state_of(optimizer)]
        known = set(map(id, found + state))
        for (key, *_), x in self._written.items():
            if not has_memory(x):
                continue
            if key in weights:
                found += [] if id(weights[key]) in known else [weights[key]]
            elif (
                id(x) not in known and is_inexact(x) and gained_faults(self._first_value(key, x), x)
            ):
                found.append(x)
        return found

    def _first_value(self, key: int, x: Any) -> Any:
        storage, saved = self._storages[key]
        if storage is not x.untyped_storage() or storage.nbytes() != saved.nbytes():
            return torch.zeros_like(x)
        return x.new_empty(0).set_(saved, x.storage_offset(), x.shape, x.stride())

    def _will_rebind(self, *tables: Any) -> None:
        for table in tables:
            if isinstance(table, dict):  # a script module has something else
                self._tables.setdefault(id(table), (table, dict(table)))

    def uses_leaf(self, tensor: Any) -> None:
        self.leaves[id(tensor)] = tensor
        self.will_set(tensor, "grad")

    def undo(self) -> None:
        for storage, saved in self._storages.values():
            if saved.nbytes() and not storage.nbytes():  # FSDP has freed it
                continue
            if storage.nbytes() != saved.nbytes():
                storage.resize_(saved.nbytes())
            storage.copy_(saved)
        # "data" sorts first, and must: a gradient has to match the data's shape and dtype.
        for (_, attribute), (tensor, value) in sorted(self._attributes.items(), key=lambda p: p[0]):
            setattr(tensor, attribute, value)
        for table, entries in self._tables.values():
            if table.keys() != entries.keys() or any(table[k] is not x for k, x in entries.items()):
                table.clear()
                table.update(entries)
        for generator, state in self._generators.values():
            generator.set_state(state)
