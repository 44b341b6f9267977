"""Find the kernels for torch tensors, and run them outside autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nanproof._backends.torch import cpu, triton
from nanproof._backends.torch.tensors import PLAIN_TYPES
from nanproof._core.dtypes import ITEM_SIZES
from nanproof._core.op import Task
from nanproof._core.routes import setting
from nanproof._core.typing import Array, ArrayLike
from nanproof._kernels.plan import PLANS_KEPT, Plan, backward_plan, forward_plan
from nanproof._kernels.request import NUMBERS, Layout, dense

Key = tuple[Any, ...]


class Kernel:
    """A plan, ready to run on one device."""

    def __init__(self, plan: Plan, name: str, launch: Callable[[list[ArrayLike]], str]) -> None:
        self.plan, self.name, self.launches, self._launch = plan, name, len(plan.requests), launch
        self._allocators = [_allocator(layout, plan.inputs[0]) for layout in plan.outputs]

    def __call__(self, arrays: Sequence[ArrayLike]) -> list[Array] | str:
        """The results, then the workspace if there is one; or why the launch failed."""
        outputs = [allocate(arrays[0]) for allocate in self._allocators]
        return self._launch([a for a in arrays if a is not None] + outputs) or outputs


def describe(arrays: Sequence[ArrayLike]) -> Key | None:
    """What kernels depend on; None for subclasses, lazily negated views and tensors without memory."""
    key: list[Any] = []
    for array in arrays:
        if type(array) in PLAIN_TYPES:
            try:
                if array.is_neg() or not (array.data_ptr() or array.numel() == 0):
                    return None
            except RuntimeError:  # a wrapper
                return None
            key.append((array.dtype, array.shape, array.stride(), array.is_cpu or array.device))
        elif array is None or type(array) in NUMBERS:
            key.append(NUMBERS.get(type(array)))
        else:
            return None
    return tuple(key)


def devices_kernels(device: Any) -> Any:
    """The module that runs kernels on a device, or None."""
    if triton.serves(device):
        return triton
    return cpu if device.type == "cpu" and setting() != "portable" else None


class _Target(NamedTuple):
    kernels: Any
    device: Any
    layouts: list[Layout | None]


def _target(key: Key) -> _Target | str:
    place, *others = {part[3] for part in key if type(part) is tuple}
    device = torch.device("cpu") if place is True else place
    kernels = devices_kernels(device)
    if others or kernels is None:
        return (
            "the tensors are on different devices" if others else f"no kernels run on {device.type}"
        )
    return _Target(kernels, device, [_layout(*p[:3]) if type(p) is tuple else p for p in key])


@functools.lru_cache(maxsize=PLANS_KEPT)
def forward_kernel(task: Task, key: Key, keep: bool) -> Kernel | str:
    target = _target(key)
    if isinstance(target, str):
        return target
    stretch = target.kernels.stretch_rule(target.device)
    return _prepare(target, task, forward_plan(task, target.layouts, stretch, keep=keep), None)


@functools.lru_cache(maxsize=PLANS_KEPT)
def backward_kernel(
    task: Task, key: Key, wanted: tuple[int, ...], kept_by: Kernel | None
) -> Kernel | str:
    """The key ends with the incoming gradient's."""
    target = _target(key)
    if isinstance(target, str):
        return target
    *layouts, incoming = target.layouts
    assert incoming is not None
    forward = None if kept_by is None else kept_by.plan
    stretch = target.kernels.stretch_rule(target.device)
    plan = backward_plan(task, layouts, stretch, incoming=incoming, wanted=wanted, forward=forward)
    return _prepare(target, task, plan, wanted)


def _prepare(
    target: _Target, task: Task, plan: Plan | str, wanted: tuple[int, ...] | None
) -> Kernel | str:
    if isinstance(plan, str):
        return plan
    launch = target.kernels.launcher(plan, target.device)
    return launch if isinstance(launch, str) else Kernel(plan, target.kernels.ROUTE, launch)


def _layout(dtype: Any, shape: Sequence[int], strides: Sequence[int]) -> Layout:
    name = str(dtype).rpartition(".")[2]
    return Layout(name, tuple(shape), tuple(s * dtype.itemsize for s in strides))


def _allocator(layout: Layout, first: Layout) -> Callable[[Array], Array]:
    """From the first array to a new tensor, by the cheapest call that gives this layout."""
    dtype, shape = getattr(torch, layout.dtype), layout.shape
    if layout == first:
        return torch.empty_like  # type: ignore[no-any-return]
    if layout == dense(layout.dtype, shape):
        return lambda like: like.new_empty(shape, dtype=dtype)
    strides = [stride // ITEM_SIZES[layout.dtype] for stride in layout.strides]
    return lambda like: like.new_empty_strided(shape, strides, dtype=dtype)
