"""Make calls on PyTorch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from ..._calls import Call
from ..._dtypes import Array
from ..._modes import KERNELS
from ..base import (
    Backend,
    BrokenPromiseError,
    Function,
    NotRunError,
    Program,
    Quantities,
    refuse_gather,
    restrict,
    split_axis,
    varied,
)
from . import audits


def _gradients(
    results: Sequence[Any], inputs: Sequence[Any], weights: Sequence[Any], *, again: bool = False
) -> list[Any]:
    """Differentiate, with zeros for whatever is constant."""
    pairs = [(y, w.to(y.dtype)) for y, w in zip(results, weights, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in inputs]
    outputs, seeds = zip(*pairs, strict=True)
    options = {"create_graph": again, "allow_unused": True, "materialize_grads": True}
    return list(torch.autograd.grad(outputs, inputs, seeds, **options))


def _in_second_lane(function: Function) -> Function:
    """Map `function` over two lanes, with other, constant rows in the first."""
    return lambda *arrays: torch.vmap(function)(
        *(torch.stack([(x.flip(0) if x.ndim else x).detach(), x]) for x in arrays)
    )[1]


def _exported(function: Function, arrays: Sequence[Any]) -> Any:
    module = type("Wrapper", (torch.nn.Module,), {"forward": lambda _, *xs: function(*xs)})()
    return torch.export.export(module, tuple(arrays))


class Torch(Backend):
    array_type = torch.Tensor

    def __init__(self, mode: str, device: str) -> None:
        super().__init__(mode, device)
        if mode == "dtensor":
            self._mesh = _join_ranks()
        if os.getenv(KERNELS) == "emulated":
            from . import card

            card.install()

    @staticmethod
    def devices() -> list[str]:
        cuda = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        return ["cpu", *cuda, *(["mps"] if torch.backends.mps.is_available() else [])]

    def array(self, values: Array, dtype: str) -> Any:
        if dtype == "float64" and self.device == "mps":
            raise NotRunError("MPS has no float64")
        return torch.tensor(values).to(getattr(torch, dtype)).to(self.device)

    def to_numpy(self, array: Any) -> Array:
        array = array.detach().cpu()
        values: Array = (array.float() if array.dtype == torch.bfloat16 else array).numpy()
        return values

    def dtype_name(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def place_of(self, array: Any) -> object:
        return array.device

    @contextmanager
    def scope(self, call: Call) -> Iterator[None]:
        interpreted = (os.getenv("TRITON_INTERPRET"), os.getenv(KERNELS)) == ("1", "triton")
        emulated = interpreted or os.getenv(KERNELS) == "emulated"
        on_triton = emulated or (self.device.startswith("cuda") and find_spec("triton") is not None)
        route = {"portable": "portable", "eager": "triton" * on_triton}.get(self.mode, "")
        promised = bool(route) and audits.has_route(route, call)
        if emulated and not promised:
            raise NotRunError("no Triton kernel serves this function, dtype or shape")
        with (
            audits.taking(route) if promised else nullcontext(),
            audits.guarded_buffers() if interpreted else nullcontext(),
        ):
            yield

    def _transformed(self, function: Function, call: Call) -> Function:
        if self.mode == "compile":
            torch.compiler.reset()
            compiled: Function = torch.compile(function, fullgraph=True, dynamic=False)
            return compiled
        if self.mode == "export":
            module: Function = _exported(function, self.convert(call.arrays, call)).module()
            return module
        return _in_second_lane(function) if self.mode == "vmap" else function

    def save(self, function: Function, call: Call, path: Path) -> None:
        with path.open("wb") as file:
            torch.export.save(_exported(function, self.convert(call.arrays, call)), file)

    def load(self, path: Path) -> Function:
        with path.open("rb") as file:
            module: Function = torch.export.load(file).module()
        return module

    def program(self, function: Function, call: Call) -> Program:
        if self.mode == "dtensor":
            return lambda arrays, cotangent, _: self._distributed(function, call, arrays, cotangent)
        eager, function, positions = function, self._transformed(function, call), varied(call)
        is_fused = self.mode == "compile" or self.device != "cpu"

        def program(arrays: Sequence[Any], cotangent: Any, tangents: Sequence[Any]) -> Quantities:
            if call.quantities == ("value",):
                return {"value": [function(*arrays)]}
            partial = restrict(function, arrays, positions)
            inputs = [arrays[n].detach().requires_grad_() for n in positions]
            result = partial(*inputs)
            # Eager code may take another route when no gradient is wanted, so it runs both.
            found = {"value": [result if self.mode == "compile" else function(*arrays)]}
            found["reverse"] = _gradients([result], inputs, [cotangent])
            if is_fused and audits.may_doubt_its_gradients(call):
                # The rules allow a NaN here. Every other entry still has to be right.
                own = [x.detach().cpu().requires_grad_() for x in inputs]
                value = restrict(eager, [x.cpu() for x in arrays], positions)(*own)
                pairs = zip(
                    found["reverse"], _gradients([value], own, [cotangent.cpu()]), strict=True
                )
                found["reverse"] = [g.where(~g.isnan(), sound.to(g.device)) for g, sound in pairs]
            if "forward" in call.quantities:
                primals = tuple(x.detach() for x in inputs)
                found["forward"] = [torch.func.jvp(partial, primals, tuple(tangents))[1]]
            if "second" in call.quantities:
                first = _gradients([partial(*inputs)], inputs, [cotangent], again=True)
                found["second"] = _gradients(first, inputs, tangents)
            return found

        def audited(arrays: Sequence[Any], cotangent: Any, tangents: Sequence[Any]) -> Quantities:
            found = program(arrays, cotangent, tangents)
            audits.audit_without_data(call, program, arrays, cotangent, found)
            return found

        return audited if self.mode == "no-data" else program

    def _distributed(
        self, function: Function, call: Call, arrays: Sequence[Any], cotangent: Any
    ) -> Quantities:
        from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

        def spread(array: Any) -> Any:
            axis = split_axis(array, call)
            placement = Replicate() if axis is None else Shard(axis)
            return distribute_tensor(array, self._mesh, [placement])

        shards, cotangent = [spread(array) for array in arrays], spread(cotangent)
        inputs = [shards[n].requires_grad_() for n in varied(call)]
        moved: list[int] = []
        with _watch_collectives(moved):
            result = function(*shards)
            gradients = _gradients([result], inputs, [cotangent])
        refuse_gather(call, moved)
        if not isinstance(result, DTensor):
            raise BrokenPromiseError("the result is not a DTensor")
        if result.shape == shards[0].shape and result.placements != shards[0].placements:
            raise BrokenPromiseError(f"the result's placements are {result.placements}")
        return {"value": [result.full_tensor()], "reverse": [x.full_tensor() for x in gradients]}

    @staticmethod
    def natives() -> Mapping[str, Function]:
        def categorical(logits: Any) -> Any:
            return torch.distributions.Categorical(logits=logits, validate_args=False)

        def labels(logits: Any, target: Any) -> Any:
            return target if target.shape == logits.shape else target.long()

        def nll_loss(log_probs: Any, target: Any, axis: int = -1, reduction: str = "mean") -> Any:
            if target.shape == log_probs.shape:
                raise NotRunError("it takes no probabilities")
            return functional.nll_loss(log_probs, target, reduction=reduction)

        return {
            "nan_to_num": lambda x: torch.nan_to_num(x),
            "xlogx": lambda x: torch.xlogy(x, x),
            "xlogy": lambda x, y: torch.xlogy(x, y),
            "softplus": lambda x: functional.softplus(x),
            "log_sigmoid": lambda x: functional.logsigmoid(x),
            "logaddexp": lambda x, y: torch.logaddexp(x, y),
            "softmax": lambda x, axis=-1: torch.softmax(x, axis),
            "log_softmax": lambda x, axis=-1: torch.log_softmax(x, axis),
            "logsumexp": lambda x, axis=-1: torch.logsumexp(x, axis),
            "entropy": lambda probs, axis=-1: torch.special.entr(probs).sum(axis),
            "entropy_from_logits": lambda logits, axis=-1: categorical(logits).entropy(),
            "kl_divergence_from_logits": lambda p, q, axis=-1: torch.distributions.kl_divergence(
                categorical(p), categorical(q)
            ),
            "cross_entropy": lambda x, target, axis=-1, label_smoothing=0.0, reduction="mean": (
                functional.cross_entropy(
                    x, labels(x, target), label_smoothing=label_smoothing, reduction=reduction
                )
            ),
            "nll_loss": nll_loss,
            "sigmoid_cross_entropy": lambda logits, target, reduction: (
                functional.binary_cross_entropy_with_logits(logits, target, reduction=reduction)
            ),
            "attention": lambda query, key, value, where=None: (
                functional.scaled_dot_product_attention(query, key, value, where)
            ),
            "sqrt": lambda x: torch.sqrt(x),
            "norm": lambda x, axis=-1: torch.linalg.vector_norm(x, dim=axis),
            "normalize": lambda x, axis=-1: functional.normalize(x, dim=axis),
            "std": lambda x, axis=-1, correction=0: torch.std(x, axis, correction=correction),
            "cosine_similarity": lambda a, b, axis=-1: functional.cosine_similarity(a, b, axis),
        }


def _join_ranks() -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    size = int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group(
        "gloo",
        store=torch.distributed.FileStore(os.environ["NANPROOF_RENDEZVOUS"], size),
        rank=int(os.environ["RANK"]),
        world_size=size,
        timeout=timedelta(minutes=2),
    )
    return init_device_mesh("cpu", (size,))


def _watch_collectives(moved: list[int]) -> Any:
    """Return a context that notes the size of every tensor that is sent to another rank."""
    from torch.distributed.tensor import DTensor
    from torch.utils._python_dispatch import TorchDispatchMode

    def watch(_: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor then calls the plain operators, which come back here
        if "c10d" in operator.namespace or operator.namespace == "_dtensor":
            moved.extend(x.numel() for x in args if isinstance(x, torch.Tensor))
        return operator(*args, **(kwargs or {}))

    return type("Watch", (TorchDispatchMode,), {"__torch_dispatch__": watch})()


BACKEND = Torch
