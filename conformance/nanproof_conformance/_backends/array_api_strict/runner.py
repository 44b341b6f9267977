"""Its second device refuses to mix with the default one, as a GPU would."""

from typing import Any

import array_api_strict as xp
import numpy as np

from ..._dtypes import Array
from ..library import Library


class Strict(Library):
    array_type = type(xp.asarray(0))

    def __init__(self, mode: str, device: str) -> None:
        super().__init__(mode, device, xp)

    def array(self, values: Array, dtype: str) -> Any:
        return super().array(values, dtype).to_device(xp.Device("device1"))

    def to_numpy(self, array: Any) -> Array:
        return np.from_dlpack(array.to_device(xp.Device("CPU_DEVICE")))


BACKEND = Strict
