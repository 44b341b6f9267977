"""Every private name of JAX's that tracing relies on. `MISSING` lists those that are gone."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from nanproof._core.private_names import PrivateNames

_private = PrivateNames()

EvalTrace = _private("jax._src.core:EvalTrace")
eval_jaxpr = _private("jax._src.core:eval_jaxpr")
eval_trace = _private("jax._src.core:eval_trace")

MISSING = _private.missing()


@contextmanager
def flax_at_one_level() -> Iterator[None]:
    """Flax refuses to change a variable under another trace than that which it was made in."""
    tracers = sys.modules.get("flax.nnx.tracers")
    if tracers is None or not hasattr(tracers, "current_jax_trace"):
        yield
        return
    own = tracers.current_jax_trace
    level = own()
    vars(tracers)["current_jax_trace"] = lambda: level
    try:
        yield
    finally:
        vars(tracers)["current_jax_trace"] = own
