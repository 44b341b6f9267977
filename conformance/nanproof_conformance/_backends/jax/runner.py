"""Make calls on JAX."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ..._calls import Call
from ..._dtypes import Array
from ..base import (
    Backend,
    BrokenPromiseError,
    Function,
    NotRunError,
    Program,
    Quantities,
    by_target_kind,
    refuse_gather,
    restrict,
    split_axis,
    varied,
)

_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
)


def _devices_by_name() -> dict[str, Any]:
    kinds = {"gpu": "cuda", "METAL": "mps"}
    accelerators = {
        f"{kinds.get(device.platform, device.platform)}:{index}": device
        for index, device in enumerate(jax.local_devices())
        if device.platform != "cpu"
    }
    return {"cpu": jax.devices("cpu")[0], **accelerators}


def _needs_x64(call: Call) -> bool:
    return "float64" in (call.dtype, *call.other_dtypes.values())


def _in_second_lane(function: Function) -> Function:
    """Map `function` over two lanes, with other, constant rows in the first."""
    return lambda *arrays: jax.vmap(function)(
        *(jnp.stack([jax.lax.stop_gradient(x[::-1] if x.ndim else x), x]) for x in arrays)
    )[1]


def _differentiated(function: Function, call: Call) -> Program:
    positions = varied(call)

    def program(arrays: Sequence[Any], cotangent: Any, tangents: Sequence[Any]) -> Quantities:
        partial, inputs = restrict(function, arrays, positions), [arrays[n] for n in positions]

        def gradients(*primals: Any) -> list[Any]:
            result, pull_back = jax.vjp(partial, *primals)
            return list(pull_back(jnp.zeros_like(result) + cotangent.astype(result.dtype)))

        found = {"value": [function(*arrays)]}
        if "reverse" in call.quantities:
            found["reverse"] = gradients(*inputs)
        if "forward" in call.quantities:
            found["forward"] = [jax.jvp(partial, inputs, list(tangents))[1]]
        if "second" in call.quantities:
            found["second"] = jax.jvp(gradients, inputs, list(tangents))[1]
        return found

    return program


def _sizes_moved(program_text: str) -> list[int]:
    """Read from compiled HLO the size of each array that passes between devices."""
    return [
        prod(int(length) for length in shape.split(",") if length)
        for types in _COLLECTIVE.findall(program_text)
        for shape in re.findall(r"\[([\d,]*)\]", types)
    ]


class Jax(Backend):
    array_type = jax.Array
    _latest_function = ""

    @staticmethod
    def devices() -> list[str]:
        return list(_devices_by_name())

    def array(self, values: Array, dtype: str) -> Any:
        return jax.device_put(values.astype(jnp.dtype(dtype)), _devices_by_name()[self.device])

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array, np.float32 if array.dtype == jnp.bfloat16 else None)

    def index_dtype(self, call: Call) -> str:
        return "int64" if _needs_x64(call) else "int32"

    def place_of(self, array: Any) -> object:
        return array.devices()

    def scope(self, call: Call) -> AbstractContextManager[Any]:
        # Most programs run without x64, so everything but float64 is checked that way.
        scope: AbstractContextManager[Any] = jax.enable_x64(_needs_x64(call))
        return scope

    def _forget_other_functions(self, call: Call) -> None:
        if self._latest_function not in ("", call.function):
            jax.clear_caches()  # or a full run holds gigabytes of compiled code
        self._latest_function = call.function

    def save(self, function: Function, call: Call, path: Path) -> None:
        if find_spec("flatbuffers") is None:
            raise NotRunError("jax.export needs flatbuffers to save")
        self._forget_other_functions(call)
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.convert(call.arrays, call)]
        platforms = [self.device.partition(":")[0]]
        exported = jax.export.export(jax.jit(function), platforms=platforms)(*specs)
        path.write_bytes(exported.serialize(vjp_order=int("reverse" in call.quantities)))

    def load(self, path: Path) -> Function:
        loaded: Function = jax.export.deserialize(bytearray(path.read_bytes())).call
        return loaded

    def program(self, function: Function, call: Call) -> Program:
        self._forget_other_functions(call)
        if self.mode == "vmap":
            function = _in_second_lane(function)
        program = _differentiated(function, call)
        if call.split is not None:
            return lambda arrays, cotangent, _: self._sharded(program, call, arrays, cotangent)
        return jax.jit(program) if self.mode in ("jit", "vmap", "reloaded") else program

    def _sharded(
        self, program: Program, call: Call, arrays: Sequence[Any], cotangent: Any
    ) -> Quantities:
        kind = AxisType.Explicit if self.mode == "explicit-mesh" else AxisType.Auto
        mesh = jax.make_mesh((2,), ("d",), axis_types=(kind,), devices=jax.devices("cpu"))

        def spread(array: Any) -> Any:
            axes = ["d" if n == split_axis(array, call) else None for n in range(array.ndim)]
            return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))

        arguments = [spread(array) for array in arrays], spread(cotangent), ()
        with jax.set_mesh(mesh):
            compiled = jax.jit(program).lower(*arguments).compile()
            found: Quantities = compiled(*arguments)
        refuse_gather(call, _sizes_moved(compiled.as_text()))
        (result,), logits = found["value"], arguments[0][0]
        if result.shape == logits.shape and not result.sharding.is_equivalent_to(
            logits.sharding, result.ndim
        ):
            raise BrokenPromiseError(f"the result's sharding is {result.sharding}")
        return found

    @staticmethod
    def natives() -> Mapping[str, Function]:
        special = import_module("jax.scipy.special")
        own: dict[str, Function] = {
            "nan_to_num": lambda x: jnp.nan_to_num(x),
            "xlogx": lambda x: special.xlogy(x, x),
            "xlogy": lambda x, y: special.xlogy(x, y),
            "log1mexp": lambda x: jax.nn.log1mexp(-x),
            "softplus": lambda x: jax.nn.softplus(x),
            "log_sigmoid": lambda x: jax.nn.log_sigmoid(x),
            "logaddexp": lambda x, y: jnp.logaddexp(x, y),
            "softmax": lambda x, axis=-1, where=None: jax.nn.softmax(x, axis, where),
            "log_softmax": lambda x, axis=-1, where=None: jax.nn.log_softmax(x, axis, where),
            "logsumexp": lambda x, axis=-1, where=None: jax.nn.logsumexp(x, axis, where=where),
            "entropy": lambda probs, axis=-1: special.entr(probs).sum(axis),
            "kl_divergence": lambda p, q, axis=-1: special.rel_entr(p, q).sum(axis),
            "sqrt": lambda x: jnp.sqrt(x),
            "norm": lambda x, axis=-1: jnp.linalg.vector_norm(x, axis=axis),
            "std": lambda x, axis=-1, correction=0: jnp.std(x, axis, ddof=correction),
        }
        if find_spec("optax") is None:
            return own
        losses = import_module("optax").losses

        def cosine_similarity(a: Any, b: Any, axis: int = -1) -> Any:
            return losses.cosine_similarity(a, b, axis=axis)

        from_optax: dict[str, Function] = {
            "sigmoid_cross_entropy": lambda logits, target, reduction: (
                losses.sigmoid_binary_cross_entropy(logits, target)
            ),
            "cosine_similarity": cosine_similarity,
            "cross_entropy": by_target_kind(
                losses.softmax_cross_entropy_with_integer_labels,
                losses.safe_softmax_cross_entropy,
                jnp,
            ),
        }
        return own | from_optax


BACKEND = Jax
