"""What a torch call must do beside being right: take its route, and spare the device."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._calls import Call
from ..._records import RECORDS
from ..base import BrokenPromiseError, Program, Quantities

_GUARD_BYTES = 256
# Read as a float of any width this is NaN, so a stray load shows too.
_GUARD = 0xFF
_LARGEST_FUSED_SCORE = 2.0**12
_SYNCS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")


def _has_float64(call: Call) -> bool:
    return "float64" in (call.dtype, *call.other_dtypes.values())


def has_route(route: str, call: Call) -> bool:
    """Say whether the docs promise a call the route `triton` or `portable`."""
    record, first = RECORDS.get(call.function), next(iter(call.arrays.values()))
    if record is None or not first.size:
        return False
    if record.form == "draw" and route == "triton":
        draws = call.options.get("replacement", True) and call.options.get("num_samples") != 0
        return bool(draws) and not _has_float64(call)
    if not record.has_triton_kernels:
        return False
    if route == "triton":
        return not _has_float64(call)
    return bool(record.form != "entry")


@contextmanager
def taking(route: str) -> Iterator[None]:
    """Fail unless a route is taken, so that the formula cannot pass for it."""
    import nanproof  # not at the top: the process that reloads a saved function runs without it

    with nanproof.record_routes() as taken, warnings.catch_warnings():
        warnings.filterwarnings("error", "nanproof takes a slower route")
        yield
    if all(step.name != route for step in taken):
        reasons = "".join(dict.fromkeys(f"; {step.reason}" for step in taken))
        raise BrokenPromiseError(f"the {route} route was not taken{reasons}")


def may_doubt_its_gradients(call: Call) -> bool:
    """Say whether a score may be so large that fused attention has to give NaN gradients."""
    if call.function != "attention":
        return False
    query, key = (np.nan_to_num(call.arrays[name], posinf=0, neginf=0) for name in ("query", "key"))
    scale = call.arrays.get("scale", call.options.get("scale", query.shape[-1] ** -0.5))
    with np.errstate(over="ignore"):
        lengths = [np.linalg.norm(x, axis=-1).max(initial=0) for x in (query, key)]
        return bool(lengths[0] * lengths[1] * abs(scale) > _LARGEST_FUSED_SCORE)


@contextmanager
def guarded_buffers() -> Iterator[None]:
    """Give each kernel in Triton's interpreter copies of its buffers, between guard bytes."""
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__

    def guarded(executor: Any, *arguments: Any, **options: Any) -> None:
        copies: dict[int, tuple[Any, Any]] = {}

        def moved(tensor: Any) -> Any:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in copies:
                own = torch.empty(0, dtype=torch.uint8).set_(storage)
                copy = torch.nn.functional.pad(own, (_GUARD_BYTES, _GUARD_BYTES), value=_GUARD)
                copies[storage.data_ptr()] = own, copy
            memory = copies[storage.data_ptr()][1].untyped_storage()
            offset = tensor.storage_offset() + _GUARD_BYTES // tensor.itemsize
            return tensor.new_empty(0).set_(memory, offset, tensor.shape, tensor.stride())

        launch(executor, *(moved(a) if torch.is_tensor(a) else a for a in arguments), **options)
        for own, copy in copies.values():
            if (copy[:_GUARD_BYTES] != _GUARD).any() or (copy[-_GUARD_BYTES:] != _GUARD).any():
                raise BrokenPromiseError("a Triton kernel wrote outside its buffer")
            own.copy_(copy[_GUARD_BYTES:-_GUARD_BYTES])

    with mock.patch.object(GridExecutor, "__call__", guarded):
        yield


class _Audit(TorchDispatchMode):  # type: ignore[misc]
    """Notes what would fail on a device, or stall it, in a run on one that holds no data."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.faults: list[str] = []
        self._has_float64 = _has_float64(call)
        # An option that is given as a list has to be uploaded, in both calls that a program makes.
        self._uploads = 2 * sum(isinstance(option, list) for option in call.options.values())
        first = next(iter(call.arrays.values()))
        # A sort gives an index for each entry, as does the top of each prefix, and a draw is one.
        ranks = call.function in ("filter_logits", "logcumsumexp", "sample", "sample_probs")
        is_wide = first.ndim > 1 and min(first.shape) > 1 and RECORDS[call.function].form != "head"
        self._widest_index = first.size if is_wide and not ranks else None

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if name in _SYNCS and args[0].is_meta:
            self.faults.append(f"{name} waits for the device")
        result = operator(*args, **(kwargs or {}))
        if not torch.is_tensor(result) or not result.is_meta:
            return result
        if result.dtype == torch.float64 and not self._has_float64:
            self.faults.append(f"{name} makes float64, which the work does not need")
        is_stored = result.ndim > 1 and all(result.stride())  # unlike a broadcast view
        if result.dtype == torch.int64 and is_stored and result.numel() == self._widest_index:
            self.faults.append(f"{name} makes an int64 for each entry")
        if name in ("_to_copy", "copy_") and any(torch.is_tensor(a) and a.is_cpu for a in args):
            self._uploads -= 1
            if self._uploads < 0:
                self.faults.append("a constant is uploaded on each call")
        return result


def audit_without_data(
    call: Call, program: Program, arrays: Sequence[Any], cotangent: Any, expected: Quantities
) -> None:
    """Run a program again on torch's `meta` device. It should give the same, less the numbers."""
    import nanproof

    *shadows, seed = (torch.empty_like(x, device="meta") for x in (*arrays, cotangent))
    # Value checks are the one wait that the docs name.
    with nanproof.checks("off"), _Audit(call) as audit:
        found = program(shadows, seed, ())
    for quantity, parts in expected.items():
        for got, wanted in zip(found[quantity], parts, strict=True):
            if (got.shape, got.dtype, got.is_meta) != (wanted.shape, wanted.dtype, True):
                audit.faults.append(f"the {quantity} is {got.dtype} {got.shape} on {got.device}")
    if audit.faults:
        raise BrokenPromiseError(f"on a device that holds no data, {audit.faults[0]}")
