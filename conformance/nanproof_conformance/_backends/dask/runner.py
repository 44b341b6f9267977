"""Dask, which has to stay lazy and keep its chunks apart."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.callbacks import Callback

from ..._calls import Call
from ..._dtypes import Array
from ..base import Backend, BrokenPromiseError, Function, NotRunError, Program, split_axis


def _refuse_to_compute(*_: Any, **__: Any) -> None:
    raise BrokenPromiseError("the call computed a Dask array")


def _halved(array: Any, axis: int | None) -> Any:
    return array if axis is None else array.rechunk({axis: array.shape[axis] // 2})


def _labelled(array: Any) -> Any:
    if find_spec("xarray") is None:
        raise NotRunError("xarray is not installed")
    return import_module("xarray").DataArray(array)


def _refuse_whole_arrays(result: Any, whole: int) -> None:
    def watch(_: Any, value: Any, *__: Any) -> None:
        if getattr(value, "size", 0) >= whole:
            raise BrokenPromiseError(f"one task gathered all {whole} entries")

    # Fused tasks would hide what passes between their steps.
    with Callback(posttask=watch):
        dask.compute(*result.to_delayed(optimize_graph=False).ravel(), scheduler="synchronous")


class Dask(Backend):
    array_type = da.Array

    def array(self, values: Array, dtype: str) -> Any:
        if dtype == "bfloat16":
            raise NotRunError("Dask has no bfloat16")
        return da.from_array(values.astype(dtype))

    def to_numpy(self, array: Any) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(array.compute(scheduler="synchronous"))

    def program(self, function: Function, call: Call) -> Program:
        def lazily(arrays: Sequence[Any], *_: Any) -> dict[str, list[Any]]:
            first, *others = (_halved(x, split_axis(x, call)) for x in arrays)
            with dask.config.set(scheduler=_refuse_to_compute):
                result = function(_labelled(first) if self.mode == "xarray" else first, *others)
            if call.split is not None:
                with np.errstate(all="ignore"):
                    _refuse_whole_arrays(result, arrays[0].size)
            return {"value": [result]}

        return lazily


BACKEND = Dask
