"""Every private name of torch's that tracing relies on. `MISSING` lists those that are gone."""

from typing import Any

import torch

from nanproof._core.private_names import PrivateNames

_private = PrivateNames()

DispatchMode = _private("torch.utils._python_dispatch:TorchDispatchMode")
tree_flatten = _private("torch.utils._pytree:tree_flatten")
tree_leaves = _private("torch.utils._pytree:tree_leaves")
tree_unflatten = _private("torch.utils._pytree:tree_unflatten")
without_function_modes = _private("torch:_C.DisableTorchFunction")
current_node = _private("torch:_C._current_autograd_node")
next_node_number = _private("torch:_C._autograd._get_sequence_nr")
is_zero_tensor = _private("torch:Tensor._is_zerotensor")
MODULE_CALL = _private("torch.nn:Module._call_impl.__code__")
BACKWARD_PASS = _private("torch.autograd.graph:_engine_run_backward.__code__")
_private("torch:ops.aten.add.Tensor._schema")
_private("torch.autograd.graph:Node._sequence_nr")
_private("torch:Generator._cdata")

MISSING = _private.missing()


def schema_of(operator: Any) -> Any:
    return operator._schema


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def identity_of(generator: Any) -> int:
    """The dispatcher makes a new Python object for the same generator."""
    return int(generator._cdata)


def wait_for_collective(operator: Any, outputs: list[Any]) -> None:
    """An ordinary collective returns a handle. A functional one is known by its tensors."""
    for output in outputs:
        if isinstance(output, torch.ScriptObject):
            torch.distributed.Work.unbox(output).wait()
        elif "functional" in operator.namespace and torch.is_tensor(output):
            torch.ops._c10d_functional.wait_tensor(output)


def tables_of(owner: Any) -> list[Any]:
    """Return the dicts in which a module keeps its tensors, or a loss scaler its optimizers."""
    return [vars(owner).get(key) for key in ("_buffers", "_parameters", "_per_optimizer_states")]
