"""The output layer on JAX: a scan over chunks of rows.

A mean or a sum makes its gradient in the same scan, and anything else makes each chunk again. It
holds only JAX's own transforms, so it has derivatives of every order, and XLA can split it.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.routes import Outcome, Ran, Refusal
from nanproof._core.typing import Tensor
from nanproof._formulas.projection import (
    EMPTY,
    ROW_FIELDS,
    Layer,
    LayerOp,
    counted_hidden,
    factor_weights,
    live_weight,
    seeds_with_headroom,
)


def run(backend: Backend, task: Task, arrays: Sequence[Tensor | None]) -> Outcome:
    layer = Layer(*arrays)
    if layer.hidden.dtype == jnp.float16:  # gradients would underflow without a scaler's factor
        layer = layer._replace(shares=None)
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
    (settings,), shape = task.options, layer.hidden.shape[:-1]
    rows = math.prod(shape)
    steps = -(-rows // settings.rows_in_a_chunk(*layer.weight.shape))
    size = -(-rows // steps)

    def dealt(x: Tensor) -> Tensor:
        """Rows go to the chunks in turn, so that each chunk has some on every device."""
        padded = jnp.pad(x.reshape(rows, -1), ((0, size * steps - rows), (0, 0)))
        return padded.reshape(size, steps, -1).swapaxes(0, 1)

    # The chunks' gradients add up in the dtype that an array has outside the scan.
    wide = Layer(layer.hidden, *(backend.operand(task, x, layer.hidden) for x in layer[1:]))
    chunks = wide._replace(weight=live_weight(backend, wide)).with_rows(dealt)
    scores = (_scores if layer.shares is None else _summed_scores)(backend, task, chunks)
    scores = scores.swapaxes(0, 1)
    return scores.reshape(size * steps, -1)[:rows].reshape(*shape, -1)


def _operands(backend: Backend, chunk: Layer) -> tuple[Tensor, Tensor]:
    return counted_hidden(backend, chunk), chunk.weight.astype(chunk.hidden.dtype)


def _score(backend: Backend, task: Task, products: Tensor, chunk: Layer) -> Tensor:
    assert isinstance(task.op, LayerOp)
    with jax.numpy_rank_promotion("allow"):
        return task.op.score(backend, products, chunk, *task.options)


def _by_row(chunks: Layer) -> dict[str, Tensor]:
    return {name: getattr(chunks, name) for name in ROW_FIELDS}


def _scores(backend: Backend, task: Task, chunks: Layer) -> Tensor:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(rows: dict[str, Tensor]) -> Tensor:
        chunk = chunks._replace(**rows)
        products = _product("rf,cf->rc", *_operands(backend, chunk), task.dtype)
        return _score(backend, task, products, chunk)

    return jax.lax.map(step, _by_row(chunks))


_summed_scores = jax.custom_jvp(_scores, nondiff_argnums=(0, 1))


def _with_gradients(
    backend: Backend, task: Task, primals: tuple[Layer], tangents: tuple[Layer]
) -> tuple[Tensor, Tensor]:
    """One score gets the tangent of their whole sum, which is all that is used of them."""
    (chunks,), given = primals, tangents[0]._replace(shares=None)._asdict()
    moves = {n: t for n, t in given.items() if t is not None and not isinstance(t, SymbolicZero)}
    moves = {name: t for name, t in moves.items() if t.dtype != jax.dtypes.float0}
    seeds = seeds_with_headroom(backend, chunks)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(sums: dict[str, Tensor], rows: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        chunk = chunks._replace(**rows)
        hidden, weight = _operands(backend, chunk)
        scores, pull = jax.vjp(
            lambda products, own: _score(backend, task, products, chunk._replace(**own)),
            _product("rf,cf->rc", hidden, weight, task.dtype),
            {name: getattr(chunk, name) for name in moves if name not in ("hidden", "weight")},
        )
        slopes, found = pull(chunk.shares)
        # JAX would round these to a half, which is too coarse for a float32 tangent.
        if "hidden" in moves:
            of_hidden = _product("rc,cf->rf", slopes, weight, task.dtype)
            found["hidden"] = jnp.where(chunk.counts, of_hidden, 0)
        if "weight" in moves:
            found["weight"] = _product("rc,rf->cf", slopes, hidden, task.dtype)
        return {name: total + found.pop(name) for name, total in sums.items()}, (scores, found)

    zeros = {
        name: jnp.zeros_like(getattr(chunks, name)) for name in moves if name not in ROW_FIELDS
    }
    sums, (scores, by_row) = jax.lax.scan(step, zeros, _by_row(chunks._replace(shares=seeds)))
    if "hidden" in moves:  # the factor may overflow
        moves["hidden"] = jnp.where(chunks.counts, moves["hidden"], 0)
    change = sum(jnp.sum(g.astype(task.dtype) * moves[name]) for name, g in (sums | by_row).items())
    return scores, factor_weights(backend, seeds, scores) * change


_summed_scores.defjvp(_with_gradients, symbolic_zeros=True)


def _product(axes: str, a: Tensor, b: Tensor, dtype: str) -> Tensor:
    precision = jax.lax.Precision.HIGHEST if b.dtype == dtype else None
    return jnp.einsum(axes, a, b.astype(a.dtype), precision=precision, preferred_element_type=dtype)
