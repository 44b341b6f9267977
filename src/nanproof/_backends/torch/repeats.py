"""Repeat a call like one that a single kernel has served, without checking its arguments again.

On small arrays the steps of Python are the whole cost. So the first call is observed, and the next
goes straight to its kernel. Whatever is new or unusual, in either direction, goes the long way.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from nanproof._backends.torch import internals, kernels, routed, tensors
from nanproof._backends.torch.internals import is_unobserved
from nanproof._backends.torch.launch import Kernel, describe, find_kernel
from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.routes import is_recording, note, switched_off
from nanproof._core.typing import ArrayLike, Tensor
from nanproof._kernels.plan import PLANS_KEPT
from nanproof._kernels.request import ALIGNMENT

_Tensor, _Parameter = tensors.PLAIN_TYPES
_CONSTANTS = frozenset({float, int, bool, str})


class Step(NamedTuple):
    backend: Backend
    task: Task
    arrays: Sequence[ArrayLike]
    result: Tensor


class _Observed(threading.local):
    steps: list[Step] | None = None  # what a first call has run so far


observed = _Observed()
#: By signature. None marks a call that cannot be repeated.
known: dict[Hashable, "Repeat | None"] = {}


def signature(subject: Hashable, arguments: Sequence[ArrayLike]) -> Hashable:
    """All that decides how a call is checked and run; None if something else has a say."""
    if is_compiling() or internals.MISSING or not is_unobserved() or switched_off():
        return None
    found: tuple[Any, ...] = subject, torch.is_grad_enabled()
    try:
        for x in arguments:
            kind = type(x)
            if kind is _Tensor or kind is _Parameter:
                address = x.data_ptr()
                place = address and (x.is_cpu or x.device, not address % ALIGNMENT)
                found += x.dtype, x.shape, x.stride(), place, x.requires_grad, x.is_neg()
            elif x is None or kind in _CONSTANTS:
                found += kind, x or str(x)  # -0.0 equals 0.0
            else:
                return None
    except RuntimeError:  # it has no memory of its own
        return None
    return found


def learn(key: Hashable, arguments: Sequence[ArrayLike], call: Callable[[], Tensor]) -> Tensor:
    """Make a call, and note whether and how it can be repeated."""
    outer, steps = observed.steps, list[Step]()
    observed.steps = steps
    try:
        result = call()
    finally:
        observed.steps = outer
    if len(known) >= PLANS_KEPT:
        known.clear()
    is_one_task = len(steps) == 1 and steps[0].result is result
    known[key] = _repeat_of(steps[0], arguments) if is_one_task else None
    return result


def _repeat_of(step: Step, arguments: Sequence[ArrayLike]) -> "Repeat | None":
    backend, task, arrays, _ = step
    key = describe(arrays) if task.op.has_kernel and task.op.native is None else None
    kernel = key and find_kernel(task, key, tensors.needs_backward(arrays))
    if not (isinstance(kernel, Kernel) and kernel.trusted):
        return None
    given, sources = [(i, x) for i, x in enumerate(arguments) if isinstance(x, _Tensor)], []
    for place, array in enumerate(arrays):
        if isinstance(array, _Tensor):
            found = [(place, i, x is not array) for i, x in given if _stands_for(array, x)]
            if len(found) != 1:  # it is a copy, or one tensor was passed twice
                return None
            sources += found
    if {i for _, i, _ in sources} != {i for i, _ in given}:  # its values were read instead
        return None
    return Repeat(backend, kernel, [None if isinstance(x, _Tensor) else x for x in arrays], sources)


def _stands_for(array: Tensor, given: Tensor) -> bool:
    """Whether it is that tensor, or those labels with an axis for the classes."""
    if array is given or given.is_floating_point():
        return array is given
    alike = array.dtype == given.dtype and array.device == given.device
    return bool(alike and array.is_set_to(given.unsqueeze(-1)))


class Repeat:
    """A forward kernel, where its arrays come from, and the backward kernels that have followed it.

    `constants` are its arrays, with None for the tensors. Each source gives a tensor's place among
    those, its place among the call's arguments, and whether it gains a last axis.
    """

    def __init__(
        self,
        backend: Backend,
        kernel: Kernel,
        constants: list[ArrayLike],
        sources: list[tuple[int, int, bool]],
    ) -> None:
        self.backend, self.kernel = backend, kernel
        self._constants, self._sources = constants, sources
        self.places = [source[0] for source in sources]
        self.has_numbers = any(x is not None for x in constants)
        self.pulls: dict[Hashable, Kernel] = {}

    def arrays(self, given: Sequence[Tensor]) -> list[ArrayLike]:
        arrays = self._constants.copy()
        for place, x in zip(self.places, given, strict=True):
            arrays[place] = x
        return arrays

    def run(self, arguments: Sequence[ArrayLike]) -> Tensor:
        """The result, or None if the call has to go the long way."""
        kernel, given = self.kernel, []
        for _, i, gains_axis in self._sources:
            given.append(arguments[i].unsqueeze(-1) if gains_axis else arguments[i])
        outputs = kernel(self.arrays(given) if self.has_numbers else given)
        if type(outputs) is not list:
            return None
        try:
            result = _attach((self, outputs), *given) if kernel.work.keep else outputs[0]
        except RuntimeError:  # a tensor from `inference_mode` cannot be saved
            return None
        if is_recording():
            note(kernel.work.task.op.name, "forward", kernel.name, "", kernel.launches)
        return result


class _Again(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, made: tuple[Repeat, list[Tensor]], *given: Tensor) -> Tensor:
        repeat, outputs = made
        ctx.made = repeat, outputs[1:] if repeat.kernel.plan.kept else []
        ctx.save_for_backward(*given)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        (repeat, workspace), given = ctx.made, ctx.saved_tensors
        key = signature(None, (*given, incoming))
        if kernel := repeat.pulls.get(key):
            inputs = repeat.arrays(given) if repeat.has_numbers else given
            found = kernel((*inputs, incoming, *(workspace if kernel.work.kept_by else ())))
            if type(found) is list:
                if is_recording():
                    note(kernel.work.task.op.name, "backward", kernel.name, "", kernel.launches)
                if len(found) == len(given) == len(kernel.work.wanted):
                    return None, *found
                return tuple([found.pop(0) if needs else None for needs in ctx.needs_input_grad])
        arrays = repeat.arrays(given)
        needs = dict(zip(repeat.places, ctx.needs_input_grad[1:], strict=True))
        call = kernels.Fused(repeat.backend, repeat.kernel, workspace)
        wanted = tuple(needs.get(place, False) for place in range(len(arrays)))
        gradients = routed.pulled_back(call, arrays, wanted, incoming)
        if key is not None and call.pulled_by is not None:
            repeat.pulls[key] = call.pulled_by
        return None, *(gradients[place] for place in needs)


_attach = internals.bare_apply(_Again)
