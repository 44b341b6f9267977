"""The output layer on JAX: a scan over chunks of rows, each made again for its derivatives.

It holds only JAX's own transforms, so it has derivatives of every order, and XLA can split it.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran, Refusal
from nanproof._core.typing import Tensor
from nanproof._formulas.projection import (
    EMPTY,
    SCALAR_FIELDS,
    Layer,
    LayerOp,
    counted_hidden,
    live_weight,
)


def run(backend: Backend, task: Task, arrays: Sequence[Tensor | None]) -> Outcome:
    layer = Layer(*arrays)._replace(shares=None)
    sizes = (*layer.hidden.shape, *layer.weight.shape)
    if any(type(size) is not int for size in sizes):
        return Refusal("a size is symbolic")
    if 0 in sizes:
        return Refusal(EMPTY)
    scan = functools.partial(_scan, backend, task)
    rows, classes = (jax.typeof(x).sharding for x in (layer.hidden, layer.weight))
    mesh = classes.mesh if rows.mesh.empty else rows.mesh
    if not mesh.explicit_axes:
        return Ran(scan(layer), "chunked")
    # Cutting split rows into chunks has no explicit sharding, so that is left to the compiler.
    result = PartitionSpec(*rows.spec[: layer.hidden.ndim - 1])
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(scan, axes=mesh.explicit_axes, out_sharding=result)
        return Ran(automatic(layer), "chunked")


def _scan(backend: Backend, task: Task, layer: Layer) -> Tensor:
    assert isinstance(task.op, LayerOp)
    (settings,), score = task.options, task.op.score
    shape, precision = layer.hidden.shape[:-1], layer.hidden.dtype
    rows = math.prod(shape)
    steps = -(-rows // settings.rows_in_a_chunk(*layer.weight.shape))
    size = -(-rows // steps)

    def dealt(x: Tensor) -> Tensor:
        """Rows go to the chunks in turn, so that each chunk has some on every device."""
        padded = jnp.pad(x.reshape(rows, -1), ((0, size * steps - rows), (0, 0)))
        return padded.reshape(size, steps, -1).swapaxes(0, 1)

    # The chunks' gradients add up in the dtype that an array has outside the scan.
    wide = Layer(layer.hidden, *(backend.operand(task, x, layer.hidden) for x in layer[1:]))
    weight = live_weight(backend, wide)
    shared = {name: getattr(wide, name) for name in ("bias", *SCALAR_FIELDS)}

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(chunk: Layer) -> Tensor:
        chunk = chunk._replace(**shared)
        products = _product(
            counted_hidden(backend, chunk), jnp.astype(weight, precision), task.dtype
        )
        with jax.numpy_rank_promotion("allow"):
            return score(backend, products, chunk, settings)

    chunks = wide.with_rows(dealt)._replace(weight=None, **dict.fromkeys(shared))
    scores = jax.lax.map(step, chunks).swapaxes(0, 1)
    return scores.reshape(size * steps, -1)[:rows].reshape(*shape, -1)


def _product(hidden: Tensor, weight: Tensor, dtype: str) -> Tensor:
    precision = jax.lax.Precision.HIGHEST if hidden.dtype == dtype else None
    return jnp.einsum(
        "rf,cf->rc", hidden, weight, precision=precision, preferred_element_type=dtype
    )
