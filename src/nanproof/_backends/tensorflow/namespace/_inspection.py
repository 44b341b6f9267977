"""What the namespace can do, and with which dtypes and devices."""

from typing import Any

import tensorflow as tf

from nanproof._backends.tensorflow.namespace._conversion import Device
from nanproof._backends.tensorflow.namespace._dtypes import (
    DEFAULTS,
    HALVES,
    INDEX,
    KINDS,
    DType,
    Kind,
    isdtype,
)


class Info:
    def capabilities(self) -> dict[str, Any]:
        # A tensor takes some masks as an index, but neither a 0-d one nor an assignment.
        return {"boolean indexing": False, "data-dependent shapes": True, "max dimensions": 254}

    def default_device(self) -> Device:
        """None: TensorFlow places each operation by its kernels and the scope that it is in."""
        return None

    def devices(self) -> tuple[str, ...]:
        """Full names, as an eager tensor's `device` has."""
        host = tf.DeviceSpec(job="localhost", replica=0, task=0)
        specs = (tf.DeviceSpec.from_string(one.name) for one in tf.config.list_logical_devices())
        return tuple(host.make_merged_spec(spec).to_string() for spec in specs)

    def default_dtypes(self, *, device: Device = None) -> dict[str, DType]:
        return {
            "real floating": DEFAULTS[float],
            "complex floating": DEFAULTS[complex],
            "integral": DEFAULTS[int],
            "indexing": INDEX,
        }

    def dtypes(self, *, device: Device = None, kind: Kind = None) -> dict[str, DType]:
        """The standard's dtypes, which leave out the halves."""
        standard = [dtype for dtype in KINDS["bool"] + KINDS["numeric"] if dtype not in HALVES]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:
    return Info()
