"""Find the kernels for torch tensors, and run them outside autograd."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nanproof._backends.torch import cpu, triton
from nanproof._backends.torch.tensors import PLAIN_TYPES
from nanproof._core.dtypes import ITEM_SIZES
from nanproof._core.op import Task
from nanproof._core.routes import Refusal, setting
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._kernels.plan import PLANS_KEPT, Plan, backward_plan, forward_plan
from nanproof._kernels.request import ALIGNMENT, NUMBERS, Layout, dense
from nanproof._kernels.schedule import StretchRule

Key = tuple[Any, ...]


class Work(NamedTuple):
    """What a kernel computes: a task's value, or the gradients of its `wanted` arrays."""

    task: Task
    key: Key  # for gradients, it ends with the incoming one's
    keep: bool = False  # prepare for a backward pass
    wanted: tuple[int, ...] = ()
    kept_by: "Kernel | None" = None  # the forward kernel, whose workspace is the last input


class Kernel:
    """A plan, ready to run on one device."""

    def __init__(self, work: Work, plan: Plan, name: str, launcher: Any) -> None:
        self.work, self.plan, self.name, self.launcher = work, plan, name, launcher
        self.launches, self.trusted = len(plan.requests), name == cpu.ROUTE
        self._allocators = [_allocator(layout, plan.inputs[0]) for layout in plan.outputs]

    def __call__(self, arrays: Sequence[ArrayLike]) -> list[Tensor] | Refusal:
        """The results, then the workspace if there is one; or why the launch failed."""
        buffers = [array for array in arrays if array is not None]
        count = len(buffers)
        for allocate in self._allocators:
            buffers.append(allocate(arrays[0]))
        return self.launcher(buffers) or buffers[count:]


def describe(arrays: Sequence[ArrayLike]) -> Key | None:
    """What kernels depend on; None for subclasses, lazily negated views and wrappers."""
    key: list[Any] = []
    for array in arrays:
        if array is None:
            key.append(None)
        elif type(array) in PLAIN_TYPES:
            try:
                address = array.data_ptr()
            except RuntimeError:  # a wrapper
                return None
            if array.is_neg() or not (address or array.is_meta or array.numel() == 0):
                return None
            place = array.is_cpu or array.device
            key.append((array.dtype, array.shape, array.stride(), not address % ALIGNMENT, place))
        elif type(array) in NUMBERS:
            key.append(NUMBERS[type(array)])
        else:
            return None
    return tuple(key)


def kernels_of(device: Any) -> Any:
    """The module that runs kernels on a device, or None."""
    if triton.serves(device):
        return triton
    return cpu if device.type == "cpu" and setting() != "portable" else None


def build(
    work: Work, stretch_rule: StretchRule | None = None, like: Kernel | None = None
) -> Kernel | Refusal:
    """The kernel for some work, or why there is none. It shares the code of `like`."""
    place, *others = {part[-1] for part in work.key if type(part) is tuple}
    if others:
        return Refusal("the tensors are on different devices")
    device = torch.device("cpu") if place is True else place
    kernels = kernels_of(device)
    if kernels is None:
        return Refusal(f"no kernels run on {device.type} here")
    layouts = [_layout(*part[:-1]) if type(part) is tuple else part for part in work.key]
    rule = stretch_rule or kernels.stretch_rule(device)
    if work.wanted:
        *layouts, incoming = layouts
        forward = None if work.kept_by is None else work.kept_by.plan
        plan = backward_plan(
            work.task, layouts, rule, incoming=incoming, wanted=work.wanted, forward=forward
        )
    else:
        plan = forward_plan(work.task, layouts, rule, keep=work.keep)
    if kernels is triton and not isinstance(plan, Refusal):
        plan = triton.adapt(plan, rule)
    if isinstance(plan, Refusal):
        return plan
    launcher = kernels.prepare(plan, device, like and like.launcher)
    return (
        launcher if isinstance(launcher, Refusal) else Kernel(work, plan, kernels.ROUTE, launcher)
    )


@functools.lru_cache(maxsize=PLANS_KEPT)
def find_kernel(*work: Any) -> Kernel | Refusal:
    return build(Work(*work))


def _layout(dtype: Any, shape: Sequence[int], strides: Sequence[int], is_aligned: bool) -> Layout:
    name = str(dtype).rpartition(".")[2]
    return Layout(name, tuple(shape), tuple(s * dtype.itemsize for s in strides), False, is_aligned)


def _allocator(layout: Layout, first: Layout) -> Callable[[Tensor], Tensor]:
    """From the first array to a new tensor, by the cheapest call that gives this layout."""
    dtype, shape = getattr(torch, layout.dtype), layout.shape
    if layout == first:
        return torch.empty_like  # type: ignore[no-any-return]
    if layout == dense(first.dtype, shape):
        return operator.methodcaller("new_empty", shape)
    if layout == dense(layout.dtype, shape):
        return operator.methodcaller("new_empty", shape, dtype=dtype)
    strides = [stride // ITEM_SIZES[layout.dtype] for stride in layout.strides]
    return operator.methodcaller("new_empty_strided", shape, strides, dtype=dtype)
