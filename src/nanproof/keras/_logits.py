"""The logits behind a layer's probabilities, which a loss can use where those have saturated."""

from collections.abc import Callable
from typing import Any

# Keras has no public accessor, and keeps the attributes of some tensors in a side table.
from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr

_OURS = "_nanproof_logits"


def with_logits(output: Any, logits: Callable[[], Any]) -> Any:
    """`output`, noting how to make its logits if a loss asks."""
    set_tensor_attr(output, _OURS, logits)
    return output


def logits_behind(output: Any) -> Any:
    """What a softmax or a sigmoid made this tensor from, if that is known; or else None."""
    if (make := get_tensor_attr(output, _OURS)) is not None:
        return make()
    if (logits := getattr(output, "_keras_logits", None)) is not None:
        return logits
    operation = getattr(output, "op", None)  # in a TensorFlow graph
    is_activation = getattr(operation, "type", None) in ("Softmax", "Sigmoid")
    return output.op.inputs[0] if is_activation else None
