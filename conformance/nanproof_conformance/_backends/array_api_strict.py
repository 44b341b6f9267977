"""array-api-strict, which allows nothing beyond the array API standard."""

from typing import Any

import array_api_strict as xp
import numpy as np

from .._dtypes import Array
from .base import NotRunError
from .numpy import NumPy


class Strict(NumPy):
    array_type = type(xp.asarray(0))

    def array(self, values: Array, dtype: str) -> Any:
        if not hasattr(xp, dtype):
            raise NotRunError(f"the array API standard has no {dtype}")
        # Its second device refuses to mix with the default one, as a GPU would.
        return xp.asarray(values.astype(dtype), device=xp.Device("device1"))

    def to_numpy(self, array: Any) -> Array:
        return np.from_dlpack(array.to_device(xp.Device("CPU_DEVICE")))

    def dtype_name(self, array: Any) -> str:
        return str(self.to_numpy(array).dtype)

    def place_of(self, array: Any) -> object:
        return array.device


BACKEND = Strict
