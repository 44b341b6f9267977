"""Torch's operations, as the formulas need them. `torch.compile` traces everything here."""

import math
import sys
from typing import Any

import array_api_compat.torch
import numpy as np
import torch

from nanproof._backends.torch import internals
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS, LARGEST
from nanproof._core.host import refuse
from nanproof._core.typing import ArrayLike, Shape, Tensor

_NAMES = {d: str(d).rpartition(".")[2] for d in vars(torch).values() if isinstance(d, torch.dtype)}
_FLOATS = {dtype: name for dtype, name in _NAMES.items() if name in FLOATS}


def is_distributed(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _beside(tensor: Tensor, like: Tensor) -> Tensor:
    """A local tensor, replicated over the mesh of `like` if that has one."""
    if not is_distributed(like):
        return tensor
    return type(like).from_local(tensor, like.device_mesh, run_check=False)


def _summed_over_ranks(tensor: Tensor) -> Tensor:
    whole = sys.modules["torch.distributed.tensor"].Replicate()
    return tensor.redistribute(
        placements=[whole if p.is_partial() else p for p in tensor.placements]
    )


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured, during which nothing may wait for the device."""
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def has_autocast(tensor: Tensor) -> bool:
    # Torch 2.11 cannot trace the question.
    asks = tensor.is_meta or not torch.compiler.is_compiling()
    return not asks or bool(torch.amp.is_autocast_available(tensor.device.type))


def _value_of(scalar: Tensor) -> Any:
    """A 0-d tensor as a Python number; None if that is not known yet."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    if is_capturing(scalar):
        return None
    is_whole = type(scalar) is torch.Tensor or not is_distributed(scalar)
    try:
        value = (scalar if is_whole else scalar.full_tensor()).item()
    except RuntimeError:  # under vmap, or a meta or fake tensor
        return None
    return value if type(value) in (bool, float) else None  # a tracer may give a symbol


class TorchOperations(Backend):
    name = "torch"
    xp = array_api_compat.torch
    word_dtype = "int64"  # torch has no uint32 arithmetic

    def dense(self, name: str, array: Tensor) -> Tensor:
        if array.is_nested:
            refuse(name, "a ragged (nested) tensor", "pad it, and pass a mask as `where`")
        if array.layout != torch.strided:
            refuse(name, "a sparse tensor")
        return array

    def plain_float(self, value: ArrayLike) -> str | None:
        dense = value.layout is torch.strided and not value.is_nested
        return _FLOATS.get(value.dtype) if dense and value.ndim else None

    def is_plain(self, value: ArrayLike, dtype: str, shape: Shape) -> bool:
        dense = (
            type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
        )
        # A 0-d tensor may be on the host.
        return dense and _NAMES[value.dtype] == dtype and value.ndim > 0 and value.shape == shape

    def from_host(self, name: str, value: ArrayLike, dtype: str | None, like: Tensor) -> Tensor:
        if dtype not in (None, "mask") and type(value) in (float, int):
            wanted = getattr(torch, dtype or "")
            if torch.compiler.is_compiling():
                # Arithmetic keeps a symbolic number symbolic, where a factory would fix its value.
                return _beside(torch.ones((), dtype=wanted, device=like.device) * value, like)
            if abs(value) > LARGEST.get(dtype or "", math.inf):  # torch raises for an overflow
                with np.errstate(over="ignore"):
                    value = np.array(float(value), dtype).item()
            return _beside(torch.full((), value, dtype=wanted, device=like.device), like)
        if not torch.compiler.is_dynamo_compiling():
            return super().from_host(name, value, dtype, like)
        wanted = None if dtype in (None, "mask") else getattr(torch, dtype or "")
        return _beside(torch.as_tensor(value, dtype=wanted, device=like.device), like)

    def nearest_integer(self, value: float, like: Tensor) -> ArrayLike:
        if not torch.compiler.is_compiling():
            return round(value)
        # `round` would fix a symbolic number, and not every device has float64.
        exact = torch.ones((), dtype=torch.float64, device="cpu") * value
        return _beside(exact.round().long().to(like.device), like)

    def from_numpy(self, array: Any, like: Tensor) -> Tensor:
        if array.dtype.name == "bfloat16":
            array = array.astype("float32")
        # The copy also frees torch from read-only memory and negative strides.
        return _beside(torch.from_numpy(np.array(array, order="C")).to(like.device), like)

    def is_tracing_host_data(self) -> bool:
        return bool(torch.compiler.is_dynamo_compiling())

    def beside(self, array: Tensor, like: Tensor) -> Tensor:
        if array.ndim or not array.is_cpu or like.is_cpu:
            return array
        return array.to(like.device, non_blocking=True)

    def dtype_of(self, array: Tensor) -> str:
        return _NAMES[array.dtype]

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array if _NAMES[array.dtype] == dtype else array.to(getattr(torch, dtype))

    def default_float(self) -> str:
        return _NAMES[torch.get_default_dtype()]

    def product_dtype(self, dtype: str, like: Tensor) -> str:
        device = like.device.type
        if dtype == "float64" or not (has_autocast(like) and torch.is_autocast_enabled(device)):
            return dtype
        return _NAMES[torch.get_autocast_dtype(device)]

    def move_axis(self, array: Tensor, source: int, destination: int) -> Tensor:
        return array.movedim(source, destination)  # vmap has no rule for its alias, `moveaxis`

    def flatten(self, array: Tensor) -> Tensor:
        return array.reshape(-1)

    def reshape_like(self, array: Tensor, like: Tensor) -> Tensor:
        return array.reshape(like.shape)

    def with_axis(self, array: Tensor, axis: int) -> Tensor:
        return array.unsqueeze(axis)

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def arange(self, count: Any, like: Tensor) -> Tensor:
        return _beside(torch.arange(count, device=like.device), like)

    def stop_gradient(self, array: Tensor) -> Tensor:
        return array.detach()

    def may_move(self, array: Tensor) -> bool:
        is_seen = bool(internals.MISSING) or torch.compiler.is_compiling() or internals.is_traced()
        return is_seen or bool(array.requires_grad)

    def expm1(self, array: Tensor) -> Tensor:
        # Inductor computes expm1 as exp(x) - 1, and an eager trace may be compiled later.
        half = torch.tanh(array * 0.5)
        return 2 * half / (1 - half)

    # array-api-compat's own versions of these two do not trace cleanly.

    def sign(self, array: Tensor) -> Tensor:
        return torch.sign(array)

    def running_sum(self, array: Tensor) -> Tensor:
        if array.is_cpu or not torch.are_deterministic_algorithms_enabled():
            return torch.cumsum(array, array.ndim - 1)
        # A card's own running sum of floats is refused in that mode. This one doubles its reach.
        for reach in (2**n for n in range(max(array.shape[-1] - 1, 0).bit_length())):
            array = array + torch.nn.functional.pad(array[..., :-reach], (reach, 0))
        return array

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if not has_autocast(a):
            return a @ b
        with torch.autocast(a.device.type, enabled=False):
            return a @ b

    def sum(self, array: Tensor) -> Tensor:
        total: Tensor = super().sum(array)
        if not is_distributed(total):
            return total
        # Left partial, the gradient would be expanded to whole rows on every rank, then reduced.
        if total.requires_grad and not torch.compiler.is_compiling():
            total.register_hook(_summed_over_ranks)
        return _summed_over_ranks(total)

    def any(self, array: Tensor) -> Tensor:
        if not is_distributed(array) or array.shape[-1] == 0:
            return super().any(array)
        return self.max(array.to(torch.uint8)) > 0  # torch 2.14 gathers the rows for its `any`

    def pick(self, array: Tensor, index: Tensor) -> Tensor:
        if is_distributed(array) or array.shape[-1] == 0:
            return super().pick(array, index)
        return torch.gather(array, -1, index)

    def gather(self, array: Tensor, index: Tensor) -> Tensor:
        return array.index_select(-1, index)

    def scatter_sum(self, array: Tensor, index: Tensor, count: int) -> Tensor:
        room = array.new_zeros((*array.shape[:-1], count))
        return room.scatter_add(-1, index.expand_as(array), array)

    def scatter_max(self, array: Tensor, index: Tensor, count: int) -> Tensor:
        room = array.new_zeros((*array.shape[:-1], count))
        return room.scatter_reduce(-1, index.expand_as(array), array, "amax", include_self=False)

    def truth(self, flag: Tensor) -> bool | None:
        value = _value_of(flag)
        return None if value is None else bool(value)

    def has_nan(self, array: Tensor) -> bool | None:
        if array.ndim:
            return super().has_nan(array)
        value = _value_of(array)
        return None if value is None else math.isnan(value)

    def assert_in_graph(self, result: Tensor, flag: Tensor, message: str) -> Tensor:
        internals.assert_async(flag, message)
        return result

    def fresh_key(self, like: Tensor, generator: Any) -> Tensor:
        if generator is None:
            return _beside(torch.randint(2**32, (2,), device=like.device), like)
        words = torch.randint(2**32, (2,), generator=generator, device=generator.device)
        return _beside(words.to(like.device), like)
