"""Any library that follows the array API standard."""

from functools import cached_property
from types import ModuleType
from typing import Any

import array_api_compat
import numpy as np

from .._dtypes import Array
from .base import Backend, NotRunError


class Library(Backend):
    array_type: Any = ()

    def __init__(self, mode: str, device: str, module: ModuleType) -> None:
        super().__init__(mode, device)
        self._module = module

    @cached_property
    def xp(self) -> Any:
        name = self._module.__name__
        if not hasattr(self._module, "asarray"):
            raise TypeError(f"{name} has no `asarray`, so it is not an array API library")
        sample = self._module.asarray([0.0])
        if not array_api_compat.is_array_api_obj(sample):
            raise TypeError(f"the arrays of {name} have no `__array_namespace__`")
        self.array_type = type(sample)
        return array_api_compat.array_namespace(sample)

    def array(self, values: Array, dtype: str) -> Any:
        if not hasattr(self.xp, dtype):
            raise NotRunError(f"the library has no {dtype}")
        return self.xp.asarray(values.astype(dtype))

    def to_numpy(self, array: Any) -> Array:
        return np.from_dlpack(array, device="cpu")

    def dtype_name(self, array: Any) -> str:
        return str(self.to_numpy(array).dtype)

    def place_of(self, array: Any) -> object:
        return array_api_compat.device(array)
