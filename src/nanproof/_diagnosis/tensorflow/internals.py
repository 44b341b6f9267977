"""The private names of TensorFlow's that tracing relies on. `MISSING` lists any that are gone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nanproof._core.private_names import PrivateNames

_private = PrivateNames()

stop_recording = _private("tensorflow.python.eager.record:stop_recording")
definition_of = _private("tensorflow.python.framework.op_def_registry:get")
ResourceVariable = _private("tensorflow.python.ops.resource_variable_ops:BaseResourceVariable")
GRADIENT_RULE = _private("tensorflow.python.eager.backprop:_gradient_function.__code__")
BACKWARD_PASS = _private("tensorflow.python.eager.imperative_grad:imperative_grad.__code__")
_EagerTensor = _private("tensorflow.python.framework.ops:EagerTensor")
_context = _private("tensorflow.python.eager.context:context")
_execute = _private("tensorflow.python.eager.execute")
_quick_execute = _private("tensorflow.python.eager.execute:quick_execute")
_add_callback = _private("tensorflow.python.framework.op_callbacks:add_op_callback")
_remove_callback = _private("tensorflow.python.framework.op_callbacks:remove_op_callback")

MISSING = _private.missing()


def execute(op_type: str, count: int, inputs: list[Any], attrs: Any) -> Any:
    return _quick_execute(op_type, count, inputs, attrs, _context())


def has_eager_handle(variable: Any) -> bool:
    return isinstance(vars(variable).get("_handle"), _EagerTensor)


@contextmanager
def after_each_operation(callback: Any) -> Iterator[None]:
    own_execute = _execute.execute  # which adding a callback replaces for good
    _add_callback(callback)
    try:
        yield
    finally:
        _remove_callback(callback)
        _execute.execute = own_execute
