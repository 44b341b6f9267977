"""Let a step that JAX has compiled follow a variable that is not one of the model's weights.

Keras passes only the weights to the step, which would keep any other variable as a constant. So
the step reads a `jax.Ref` instead, and each assignment to the variable writes to that too.
"""

import functools
import weakref
from typing import Any

import jax
import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope

# By the variable's id, then by the sharding: a step can only read what lies on its own devices.
_mirrors: dict[int, dict[Any, Any]] = {}


def followed(variable: Any) -> Any:
    """The variable's value each time that the code being traced runs."""
    if id(variable) not in _mirrors:
        _mirrors[id(variable)] = {}
        weakref.finalize(variable, _mirrors.pop, id(variable))
        variable.assign = functools.partial(_assign, variable)
    mirrors, sharding = _mirrors[id(variable)], _replicated()
    if sharding not in mirrors:
        with jax.core.eval_context():
            mirrors[sharding] = jax.new_ref(jax.device_put(variable.numpy(), sharding))
    return jax.lax.stop_gradient(mirrors[sharding][...])


def _replicated() -> Any:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    return jax.NamedSharding(distribution.device_mesh.backend_mesh, jax.P())


def _assign(variable: Any, value: Any) -> Any:
    assigned = type(variable).assign(variable, value)
    if not in_stateless_scope():
        for mirror in _mirrors.get(id(variable), {}).values():
            mirror[...] = variable.numpy()
    return assigned
