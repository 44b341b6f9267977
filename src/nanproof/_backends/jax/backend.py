"""JAX. Every task is jitted, so an eager call is one dispatch."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanproof._backends.jax import kernels, output_layer
from nanproof._core import routes
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran
from nanproof._core.typing import ArrayLike, Tensor


class JaxBackend(Backend):
    name = "jax"
    xp: Any = jnp
    in_chunks = staticmethod(output_layer.run)

    @staticmethod
    def plain_select(backend: Backend, task: Task, arrays: Sequence[ArrayLike]) -> Outcome:
        """XLA fuses a selection into the function beside it, which a kernel would prevent."""
        return Ran(backend.evaluate(task, arrays), "native")

    def plain_float(self, value: ArrayLike) -> str | None:
        dtype = self.dtype_of(value)
        return dtype if dtype in FLOATS and value.ndim else None

    def from_numpy(self, array: Any, like: Tensor) -> Tensor:
        if array.dtype.kind in "iu" and array.dtype.itemsize == 8 and not jax.config.jax_enable_x64:
            # JAX would wrap these, and a wrapped label might pass for a good one.
            limits = np.iinfo(np.int32)
            array = np.clip(array, limits.min, limits.max).astype(np.int32)
        return jnp.asarray(array)

    def run(self, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
        # What `_run` has traced once it does not trace again, and so would not record.
        run = jax.jit(partial(_run), static_argnums=(0, 1)) if routes.is_recording() else _jitted
        return run(task, routes.switched_off() or kernels.left_to_xla(task, arrays[0]), *arrays)

    def evaluate(self, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
        # The formulas broadcast on purpose, whatever the user's own code is held to.
        with jax.numpy_rank_promotion("allow"):
            return super().evaluate(task, arrays)

    def dtype_of(self, array: Tensor) -> str:
        return _dtype_name(array.dtype)

    def default_float(self) -> str:
        return "float64" if jax.config.jax_enable_x64 else "float32"

    def index_dtype(self) -> str:
        return "int64" if jax.config.jax_enable_x64 else "int32"

    def is_number(self, array: Tensor) -> bool:
        return bool(array.weak_type) and self.dtype_of(array) == self.default_float()

    def arange(self, count: Any, like: Tensor) -> Tensor:
        return jnp.arange(count)

    def stop_gradient(self, array: Tensor) -> Tensor:
        return jax.lax.stop_gradient(array)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)

    def scatter_sum(self, array: Tensor, index: Tensor, count: int) -> Tensor:
        return jnp.zeros((*array.shape[:-1], count), array.dtype).at[..., index].add(array)

    def scatter_max(self, array: Tensor, index: Tensor, count: int) -> Tensor:
        return jnp.moveaxis(jax.ops.segment_max(jnp.moveaxis(array, -1, 0), index, count), 0, -1)

    def truth(self, flag: Tensor) -> bool | None:
        try:
            return bool(flag)
        except jax.errors.ConcretizationTypeError:
            return None

    def assert_in_graph(self, result: Tensor, flag: Tensor, message: str) -> Tensor:
        from jax.experimental import checkify

        # `checkify.check` would break a plain `jit`. The message is a format string.
        checkify.debug_check(flag, message.replace("{", "{{").replace("}", "}}"))
        return result

    def fresh_key(self, like: Tensor, generator: Any) -> Tensor:
        raise ValueError(
            "`seed` is None, but JAX has no global generator; pass an integer or a jax.random key."
        )

    def key_words(self, seed: ArrayLike) -> Tensor | None:
        if not isinstance(seed, jax.Array):
            return None
        if not jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            is_key = seed.dtype == jnp.uint32 and seed.shape[-2:] in ((2,), (1, 2))
            return seed if is_key else None
        words = jax.random.key_data(seed)
        if words.shape[-1] == 2:
            return words
        # Under vmap, some kinds of key draw from the first of the batch alone.
        words = jax.lax.map(lambda key: jax.random.bits(key, (2,), jnp.uint32), seed.reshape(-1))
        return words.reshape(*seed.shape, 2)


JAX = JaxBackend()

_dtype_name = cache(str)


def _run(task: Task, objection: str, *arrays: Tensor | None) -> Tensor:
    """`objection` is why no kernel may run, where that is known before tracing."""
    route = (lambda *_: routes.Refusal(objection)) if objection else kernels.run
    return routes.choose("forward", (routes.native, route), JaxBackend.evaluate, JAX, task, arrays)


_jitted = jax.jit(_run, static_argnums=(0, 1))
