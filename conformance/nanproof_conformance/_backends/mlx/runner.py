"""Make calls on MLX."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx
import numpy as np

from ..._calls import Call
from ..._dtypes import Array
from ..base import Backend, Function, NotRunError, Program, Quantities, restrict, varied


def _differentiated(function: Function, call: Call) -> Program:
    positions = varied(call)

    def program(arrays: Sequence[Any], cotangent: Any, tangents: Sequence[Any]) -> Quantities:
        partial, inputs = restrict(function, arrays, positions), [arrays[n] for n in positions]

        def along(weights: Sequence[Any], parts: Sequence[Any]) -> Any:
            pairs = zip(weights, parts, strict=True)
            return sum((weight.astype(part.dtype) * part).sum() for weight, part in pairs)

        gradients = mx.grad(lambda primals: along([cotangent], [partial(*primals)]))
        found = {"value": [function(*arrays)]}
        if "reverse" in call.quantities:
            found["reverse"] = gradients(inputs)
        if "forward" in call.quantities:
            found["forward"] = mx.jvp(partial, inputs, list(tangents))[1]
        if "second" in call.quantities:
            found["second"] = mx.grad(lambda primals: along(tangents, gradients(primals)))(inputs)
        return found

    return program


class Mlx(Backend):
    array_type = mx.array

    def array(self, values: Array, dtype: str) -> Any:
        return mx.array(values, dtype=mx.bool_ if dtype == "bool" else getattr(mx, dtype))

    def to_numpy(self, array: Any) -> Array:
        return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)

    def dtype_name(self, array: Any) -> str:
        return str(array.dtype).rpartition(".")[2]

    def scope(self, call: Call) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = mx.stream(mx.cpu)
        return scope

    def program(self, function: Function, call: Call) -> Program:
        if (
            call.dtype == "float64"
            and max(next(iter(call.arrays.values())).shape, default=0) > 4096
        ):
            raise NotRunError("MLX's own sums lose digits of a float64 gradient in so long a row")
        program = _differentiated(function, call)
        return mx.compile(program) if self.mode == "compile" else program

    @staticmethod
    def natives() -> Mapping[str, Function]:
        return {
            "nan_to_num": lambda x: mx.nan_to_num(x),
            "logaddexp": lambda x, y: mx.logaddexp(x, y),
            "softmax": lambda x, axis=-1: mx.softmax(x, axis),
            "logsumexp": lambda x, axis=-1: mx.logsumexp(x, axis),
            "sqrt": lambda x: mx.sqrt(x),
            "norm": lambda x, axis=-1: mx.linalg.norm(x, axis=axis),
            "std": lambda x, axis=-1, correction=0: mx.std(x, axis, ddof=correction),
        }


BACKEND = Mlx
