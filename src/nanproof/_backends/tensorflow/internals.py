"""Every private name of TensorFlow's that the routes rely on, looked up once.

If a release drops one, `MISSING` says which, and only the formulas run.
"""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from nanproof._core.private_names import PrivateNames
from nanproof._core.typing import Tensor

_private = PrivateNames()

could_record = _private("tensorflow.python.eager.record:could_possibly_record")
is_on_a_tape = _private("tensorflow.python.eager.record:should_record_backprop")
record_operation = _private("tensorflow.python.eager.record:record_operation_backprop_only")
# A tensor's own memory, where `numpy()` would copy it.
view = _private("tensorflow.python.framework.ops:EagerTensor._numpy")
is_saving = _private("tensorflow.python.saved_model.save_context:in_save_context")
_xla_context = _private("tensorflow.python.ops.control_flow_ops:get_enclosing_xla_context")
_pack_tangents = _private("tensorflow.python.eager.forwardprop_util:pack_tangents")
_context = _private("tensorflow.python.eager.context:context")
_attribute_scope = _private("tensorflow.python.framework.ops:Graph._attr_scope")
xla_svd = _private("tensorflow.compiler.tf2xla.ops.gen_xla_ops:xla_svd")

MISSING = _private.missing()


def has_tangents(tensors: Sequence[Tensor]) -> bool:
    """Whether forward mode may be following these. It can ignore a custom gradient."""
    return bool(MISSING or (could_record() and _pack_tangents(tensors)[1]))


def is_under_xla() -> bool:
    return not MISSING and _xla_context() is not None


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """Keep Grappler from regrouping the sums and products made here, which might then overflow.

    It does so where sizes are known, but passes over an operation that has its own mark.
    """
    if MISSING or tf.executing_eagerly():
        yield
        return
    mark = {"_grappler_ArithmeticOptimizer_AddOpsRewriteStage": tf.compat.v1.AttrValue(b=True)}
    with _attribute_scope(tf.compat.v1.get_default_graph(), mark):
        yield


def has_op_callbacks() -> bool:
    """Whether a debugger is told of each operation that this thread makes."""
    return not MISSING and bool(_context().op_callbacks)


@contextlib.contextmanager
def without_op_callbacks() -> Iterator[None]:
    callbacks = _context().op_callbacks
    held, callbacks[:] = callbacks[:], []
    try:
        yield
    finally:
        callbacks[:] = held
