"""Guard a torch step, and stop it between its backward pass and its update."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nanproof._diagnosis.reading.arrays import is_inexact, is_shard, stored_values
from nanproof._diagnosis.reading.readings import are_finite, sizes_of, torch_size
from nanproof._diagnosis.reading.trees import leaves
from nanproof._diagnosis.reporting.report import Explanation
from nanproof._diagnosis.running.call import Call
from nanproof._diagnosis.running.python_state import subclasses
from nanproof._diagnosis.torch.state import graph_behind, is_plain, live_objects, weights_of
from nanproof._diagnosis.watching.guard import Guard, Judge, Reading

# Running statistics are small. A larger buffer is a table or a frozen weight, and is not copied.
_LARGEST_BUFFER = 2**18


class TorchGuard(Guard):
    def __init__(self, call: Call, judge: Judge) -> None:
        self._judge = judge
        modules = live_objects(torch.nn.Module)
        self._owners = weakref.WeakSet(x for x in modules if _has_state(x))
        self._generators = [x for _, x in call.objects if isinstance(x, torch.Generator)]
        self.release()

    def release(self) -> None:
        self._random: list[tuple[Any, Any]] = []
        self._buffers: list[tuple[Any, str, Any, Any]] = []
        self._weights: dict[int, Any] = {}  # whose gradients have been read
        self._scale: Any = None
        self._passes = 0
        self.has_updated = self.has_judged = self.is_in_lockstep = False

    def save(self, call: Call) -> None:
        self.release()
        passed = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, torch.Generator)]
        cards = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        generators = (torch.default_generator, *cards, *self._generators, *passed)
        self._random = [(generator, generator.get_state()) for generator in generators]
        self._buffers = [
            (module, name, x, x.detach().clone())
            for module in self._owners
            for name, x in _state_of(module)
        ]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_watched_by(self))
            # Torch has no hook that is given the loss, or that tells of a loss scaler.
            stack.enter_context(_replaced(torch.autograd, "backward", TorchGuard._backward))
            for scaler in subclasses(torch.amp.GradScaler):
                if "scale" in vars(scaler):
                    stack.enter_context(_replaced(scaler, "scale", TorchGuard._scaled))
            stack.enter_context(register_optimizer_step_pre_hook(_optimizer_hook()))
            yield

    def _scaled(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self.use_scaler(scaler, scale, next(x for _, x in leaves(outputs) if torch.is_tensor(x)))
        return scale(scaler, outputs)

    def use_scaler(self, scaler: Any, scale: Callable[..., Any], loss: Any) -> None:
        """Note its factor, which `get_scale` would wait for."""
        if scaler.is_enabled():
            self._scale = scale(scaler, torch.ones((), device=loss.device))

    def _backward(self, backward: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        with _watched_by(None):  # reentrant checkpointing makes passes of its own
            result = backward(roots, *args, **kwargs)
        self._judge(self.read_pass(roots))
        return result

    def read_pass(self, roots: Any, share: float = 1) -> Reading:
        """Read the gradients after a backward pass, and the loss, of which it had that share."""
        tensors = [x for _, x in leaves(roots) if torch.is_tensor(x)]
        nodes = (node for root in tensors for node in graph_behind(root))
        weights = {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}
        loss = tensors[0] if len(tensors) == 1 and tensors[0].numel() == 1 else None
        self._passes += 1
        reading = self._read(loss, list(weights.values()), together=_has_other_ranks())
        reading = replace(reading, loss=reading.loss and reading.loss / share)
        return replace(reading, part=f"backward pass {self._passes}" * (self._passes > 1))

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        """Sharding and reentrant checkpointing leave gradients that the graph does not lead to."""
        unread = [x for x in weights_of(optimizer) if x.grad is not None]
        if unread := [x for x in unread if id(x) not in self._weights]:
            # Under DDP the ranks have the same gradients, but may have used different weights.
            is_split = any(map(is_shard, unread)) and _has_other_ranks()
            reading = self._read(None, unread, together=is_split)
            self._judge(reading if self._passes == 0 else replace(reading, gradient_norm=None))
        self.has_updated = self.has_updated or bool(self._weights)

    def _read(self, loss: Any, weights: list[Any], *, together: bool) -> Reading:
        self._weights |= {id(x): x for x in weights}
        self.has_judged = self.has_judged or loss is not None
        gradients = [stored_values(x.grad) for x in weights if x.grad is not None]
        figures = [None if loss is None else stored_values(loss), self._scale]
        arrays = [torch_size(x) for x in (*gradients, *figures) if x is not None]
        if together:
            self.is_in_lockstep = True
            arrays.append(_count_of_doubtful_ranks(arrays))
        sizes = sizes_of(arrays)
        others, sizes = iter(sizes[len(gradients) :]), sizes[: len(gradients)]
        scaled_loss, scale = (None if x is None else next(others) for x in figures)
        is_finite, unit = all(are_finite(gradients, sizes)), scale or 1
        reading = Reading(
            None if scaled_loss is None else scaled_loss / unit,
            math.hypot(*sizes) / unit if gradients else None,
            "" if is_finite else "a gradient",
            scale,
            is_scaled_gradient=scale is not None and not is_finite,
        )
        return _with_other_ranks(reading) if next(others, 0) else reading

    def restore(self) -> str:
        for generator, state in self._random:
            generator.set_state(state)
        for module, name, x, value in self._buffers:
            if x.shape == value.shape and not torch.equal(x, value):
                x.data.copy_(value)
            if getattr(module, name, x) is not x:
                setattr(module, name, x)
        for x in self._weights.values():
            x.grad = None
        if self.has_updated:
            return "An optimizer had already stepped, so the state before this step is gone."
        return ""

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """With no exchange of gradients, only the guilty rank finds a fault."""
        with ExitStack() as stack:
            for model in live_objects(DistributedDataParallel) if self.is_in_lockstep else ():
                stack.enter_context(model.no_sync())
            yield

    def agree(self, reading: Reading, report: Explanation) -> tuple[Reading, Explanation, str]:
        if not self.is_in_lockstep:
            return reading, report, ""
        found = _from_every_rank((reading, report))

        def innocence(rank: int) -> tuple[bool, ...]:
            """To an innocent rank that FSDP sends a bad gradient, that is an input."""
            reading, report = found[rank]
            return math.isfinite(reading.loss or 0), report.op is None, report.phase == "input"

        rank = min(range(len(found)), key=innocence)
        reading, report = found[rank]
        return reading, report, f", on rank {rank}"


def _state_of(module: Any) -> list[tuple[str, Any]]:
    """Return the buffers that a forward pass may spoil, and the counts that go with them."""
    return [
        (name, x)
        for name, x in module.named_buffers(recurse=False)
        if not is_lazy(x) and is_plain(x) and x.numel() <= (_LARGEST_BUFFER if is_inexact(x) else 1)
    ]


def _has_state(module: Any) -> bool:
    try:
        return any(True for _ in module.buffers(recurse=False))
    except AttributeError:  # it was never initialised
        return False


def _has_other_ranks() -> bool:
    is_on = distributed.is_available() and distributed.is_initialized()
    return bool(is_on and distributed.get_world_size() > 1)


def _count_of_doubtful_ranks(sizes: list[Any]) -> Any:
    device = sizes[0].device if sizes else None
    on_device = [x.to(device) for x in sizes] or [torch.zeros(())]
    count = torch.stack(on_device).isfinite().all().logical_not().float()
    distributed.all_reduce(count)
    return count


def _with_other_ranks(own: Reading) -> Reading:
    """Every rank has to come to the same verdict."""
    readings = _from_every_rank(own)
    is_spoiled = any(reading.spoiled for reading in readings)
    return replace(
        own,
        spoiled="a gradient" * is_spoiled,
        is_scaled_gradient=is_spoiled and own.scale is not None,
        is_bad_elsewhere=not all(math.isfinite(reading.loss or 0) for reading in readings),
    )


def _from_every_rank(own: Any) -> list[Any]:
    found = [None] * distributed.get_world_size()
    distributed.all_gather_object(found, own)
    return found


class _Local(threading.local):
    guard: TorchGuard | None = None


_local = _Local()


@contextmanager
def _watched_by(guard: TorchGuard | None) -> Iterator[None]:
    outer, _local.guard = _local.guard, guard
    try:
        yield
    finally:
        _local.guard = outer


# The two below are made once, or `torch.compile` would start again at each step.


@functools.cache
def _optimizer_hook() -> Any:
    def before_update(optimizer: Any, *_: Any) -> None:
        if _local.guard is not None:
            _local.guard._before_update(optimizer)

    return torch.compiler.disable(before_update)


@functools.cache
def _replacement(original: Callable[..., Any], around: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if _local.guard is None:
            return original(*args, **kwargs)
        return around(_local.guard, original, *args, **kwargs)

    return torch.compiler.disable(replacement)


@contextmanager
def _replaced(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Within the block, a watched thread's calls of a function go to its guard's `around`."""
    original = vars(owner)[name]
    setattr(owner, name, _replacement(original, around))
    try:
        yield
    finally:
        setattr(owner, name, original)


GUARD = TorchGuard
