"""The masks that Keras attaches to tensors."""

from typing import Any

from keras import ops

# Keras has no public accessor, and keeps the masks of some tensors in a side table.
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

__all__ = ["get_keras_mask", "set_keras_mask", "with_trailing_axes"]


def with_trailing_axes(values: Any, rank: int) -> Any:
    """Append axes of size 1, so that `values` lines up with the leading axes of a tensor."""
    for _ in range(rank - len(values.shape)):
        values = ops.expand_dims(values, -1)
    return values
