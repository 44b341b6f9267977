"""A JAX primitive that is a CPU kernel where it can be, and the formula everywhere else.

The choice is made last, when the program is lowered: only then is it known to run on one CPU device
in this process. Every transform that the kernels have no answer for works on the formula.
"""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nanproof._backends.jax import ffi
from nanproof._core.backend import Backend
from nanproof._core.op import Task
from nanproof._core.routes import Direction, Outcome, Ran, Refusal, choose
from nanproof._core.typing import Tensor
from nanproof._kernels.cpu import tiling
from nanproof._kernels.plan import Plan, backward_plan, forward_plan
from nanproof._kernels.request import Layout, dense

# A traced array smaller than this is better left for XLA to fuse with its neighbours.
_FEWEST_ENTRIES = 2**14


class _Use(NamedTuple):
    """One use of the primitive.

    Its operands are the arrays that are present. A value that is to be differentiated also gives
    its *notes*: the kernel's workspace, and whether a kernel did fill it. A derivative takes those,
    and then its linear operands.
    """

    backend: Backend
    task: Task
    layouts: tuple[Layout | None, ...]
    kind: Literal["value", "tangent", "gradient"] = "value"
    wanted: tuple[int, ...] = ()  # which of `layouts` the derivative is by
    workspace: int = 0  # in bytes; 0 if there are no notes

    def __str__(self) -> str:
        return f"{self.task.op.name}.{self.kind}"

    @property
    def present(self) -> list[int]:
        return [i for i, layout in enumerate(self.layouts) if layout is not None]

    @property
    def result(self) -> Layout:
        shape = np.broadcast_shapes(*(layout.shape for layout in self.layouts if layout))
        return dense(self.task.index_dtype or self.task.dtype, self.task.result_shape(shape))

    @property
    def notes(self) -> list[Layout]:
        return [dense("uint8", (self.workspace,)), dense("bool", ())] if self.workspace else []

    def outputs(self) -> list[Any]:
        if self.kind == "gradient":
            return [self.layouts[i] for i in self.wanted]
        return [self.result, *self.notes] if self.kind == "value" else [self.result]

    def split(self, operands: Sequence[Tensor]) -> tuple[Sequence[Tensor], ...]:
        """The arrays, the notes and the linear operands."""
        count = len(self.present)
        return (
            operands[:count],
            operands[count:][: len(self.notes)],
            operands[count + len(self.notes) :],
        )

    def formula(self, operands: Sequence[Tensor]) -> list[Tensor]:
        arrays, _, linear = self.split(operands)
        given = dict(zip(self.present, arrays, strict=True))

        def value(*moving: Tensor) -> Tensor:
            own = {**given, **dict(zip(self.wanted, moving, strict=True))}
            return self.backend.evaluate(self.task, list(map(own.get, range(len(self.layouts)))))

        primals = tuple(given[i] for i in self.wanted)
        if self.kind == "value":
            return [value(), *(jnp.zeros(note.shape, note.dtype) for note in self.notes)]
        if self.kind == "tangent":
            return [jax.jvp(value, primals, tuple(linear))[1]]
        return list(jax.vjp(value, *primals)[1](*linear))

    def run(self, operands: Sequence[Tensor], objection: str = "") -> list[Tensor]:
        """By a kernel, unless there is an `objection`."""
        route = (lambda *_: Refusal(objection)) if objection else _call_kernel
        direction: Direction = "backward" if self.kind == "gradient" else "forward"
        results: list[Tensor] = choose(
            direction, (route,), lambda *_: self.formula(operands), self, self.task, operands
        )
        return results


_primitive = Primitive("nanproof")
_primitive.multiple_results = True


def left_to_xla(task: Task, first: Tensor) -> str:
    """Why a call should not be given a kernel, by what only the caller sees of it."""
    if not isinstance(first, jax.core.Tracer):
        return ""
    if task.op.planner is not None or any(type(size) is not int for size in first.shape):
        return ""  # XLA cannot fuse a sort, and `run` sees symbolic sizes itself
    return "XLA fuses so small an array itself" if math.prod(first.shape) < _FEWEST_ENTRIES else ""


def run(backend: Backend, task: Task, arrays: Sequence[Tensor | None]) -> Outcome:
    if not task.op.has_kernel:
        return None
    # Without jit, Python numbers arrive as they are.
    arrays = [array if array is None else jnp.asarray(array) for array in arrays]
    given = [array for array in arrays if array is not None]
    if os.name != "posix" or jax.default_backend() != "cpu":
        return Refusal("kernels run on a POSIX system's CPU alone")
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in given)]
    if not all(mesh.empty for mesh in meshes):
        return Refusal("the arrays are on a mesh")
    if any(type(size) is not int for array in given for size in array.shape):
        return Refusal("a size is symbolic")
    layouts = tuple(None if a is None else dense(backend.dtype_of(a), a.shape) for a in arrays)
    return Ran(_primitive.bind(*given, use=_Use(backend, task, layouts))[0], "")


def _result_types(*operands: Any, use: _Use) -> list[Any]:
    return [jax.core.ShapedArray(out.shape, jnp.dtype(out.dtype)) for out in use.outputs()]


def _jvp(primals: Sequence[Tensor], tangents: Sequence[Any], *, use: _Use) -> tuple[Any, Any]:
    moving = [
        i
        for i, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero
        and jnp.issubdtype(jax.typeof(primals[i]).dtype, jnp.floating)
    ]
    directions = [tangents[i] for i in moving]
    if use.kind == "value":
        plan = forward_plan(use.task, use.layouts, tiling.stretch, keep=True)
        noting = use._replace(
            workspace=0 if isinstance(plan, Refusal) or not plan.kept else plan.workspace
        )
        value, *notes = _primitive.bind(*primals, use=noting)
        linear = noting._replace(kind="tangent", wanted=tuple(use.present[i] for i in moving))
        (tangent,) = _primitive.bind(*primals, *notes, *directions, use=linear)
        notes = notes[: len(use.notes)]
        return [value, *notes], [
            tangent,
            *(ad.Zero(jax.typeof(n).to_tangent_aval()) for n in notes),
        ]

    def formula(*moved: Tensor) -> list[Tensor]:
        operands = dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))
        return use.run(list(operands.values()), "the gradient is to be differentiated again")

    return jax.jvp(formula, [primals[i] for i in moving], directions)  # type: ignore[no-any-return]


def _transpose(cotangents: Sequence[Any], *operands: Any, use: _Use) -> list[Any]:
    count = len(use.present) + len(use.notes)
    other = use._replace(kind="gradient" if use.kind == "tangent" else "tangent")
    found = _primitive.bind(*operands[:count], *map(ad.instantiate_zeros, cotangents), use=other)
    linear = zip(operands[count:], found, strict=True)
    return [None] * count + [value if ad.is_undefined_primal(x) else None for x, value in linear]


def _batch(operands: Sequence[Tensor], axes: Sequence[int | None], *, use: _Use) -> tuple[Any, Any]:
    mapped = jax.vmap(lambda *own: use.run(own, "it is under vmap"), in_axes=tuple(axes))
    results = mapped(*operands)
    return results, [0] * len(results)


def _lower(ctx: Any, *operands: Any, use: _Use, objection: str) -> Any:
    lower = mlir.lower_fun(lambda *own: use.run(own, objection), multiple_results=True)
    return lower(ctx, *operands)


def _lower_for_cpu(ctx: Any, *operands: Any, use: _Use) -> Any:
    module, objection = ctx.module_context, ""
    if use.kind == "tangent":
        objection = "forward mode has to see the operations"
    elif getattr(getattr(module, "lowering_parameters", None), "for_export", True):
        objection = "an exported program holds only JAX's operations"
    elif getattr(module.axis_context, "num_devices", None) != 1:
        objection = "the program runs on several devices"
    return _lower(ctx, *operands, use=use, objection=objection)


def _call_kernel(use: _Use, task: Task, operands: Sequence[Tensor]) -> Outcome:
    plan = forward_plan(task, use.layouts, tiling.stretch, keep=bool(use.workspace))
    if isinstance(plan, Refusal):
        return plan
    if use.kind == "gradient":
        return _call_backward(use, plan, *use.split(operands))
    call = ffi.caller(plan)
    if isinstance(call, Refusal):
        return call
    outputs = call(*operands)
    return Ran(
        [*outputs, jnp.array(True)] if use.workspace else outputs[:1],
        "kernel",
        len(plan.requests),
    )


def _call_backward(
    use: _Use,
    forward: Plan,
    arrays: Sequence[Tensor],
    notes: Sequence[Tensor],
    incoming: Sequence[Tensor],
) -> Outcome:
    kept_by = forward if notes else None
    plan = backward_plan(
        use.task,
        use.layouts,
        tiling.stretch,
        incoming=use.result,
        wanted=use.wanted,
        forward=kept_by,
    )
    if isinstance(plan, Refusal):
        return plan
    inputs = [*arrays, *incoming]
    if notes:
        again, (workspace, is_filled) = ffi.caller(forward), notes
        if isinstance(again, Refusal):
            return again
        # The value may have come from another program, which ran the formula.
        inputs.append(jax.lax.cond(is_filled, lambda: workspace, lambda: again(*arrays)[1]))
    call = ffi.caller(plan)
    if isinstance(call, Refusal):
        return call
    found = zip(call(*inputs), use.outputs(), strict=False)
    return Ran(
        [use.backend.sum_to(g, out.shape, out.dtype) for g, out in found],
        "kernel",
        len(plan.requests),
    )


_primitive.def_impl(lambda *operands, use: use.run(operands, "jit is disabled"))
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, functools.partial(_lower, objection="it is not on the CPU"))
mlir.register_lowering(_primitive, _lower_for_cpu, platform="cpu")
