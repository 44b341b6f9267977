"""Every private name of JAX's that tracing relies on. `MISSING` lists those that are gone."""

from nanproof._core.private_names import PrivateNames

_private = PrivateNames()

EvalTrace = _private("jax._src.core:EvalTrace")
eval_jaxpr = _private("jax._src.core:eval_jaxpr")
eval_trace = _private("jax._src.core:eval_trace")

MISSING = _private.missing()
