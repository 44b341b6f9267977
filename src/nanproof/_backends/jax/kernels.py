"""A JAX primitive that is a CPU kernel where it can be, and the formula everywhere else.

The choice is made last, when the program is lowered: only then is it known to run on one CPU device
in this process. Every transform that the kernels have no answer for works on the formula.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nanproof import _kernels
from nanproof._core.typing import Array
from nanproof._kernels.request import contiguous, make_request

if TYPE_CHECKING:
    from nanproof._core.backend import Backend
    from nanproof._core.op import Task

_TARGET = "nanproof_kernel"
# A traced array smaller than this is better left for XLA to fuse with its neighbours.
_FEWEST_ENTRIES = 2**14


class _Use(NamedTuple):
    """One use of the primitive, on the arrays that are present and then any linear operands."""

    backend: Backend
    task: Task
    layouts: tuple[_kernels.Layout | None, ...]
    result: _kernels.Layout
    kind: Literal["value", "tangent", "gradient"] = "value"
    wanted: tuple[int, ...] = ()  # which of `layouts` the derivative is by

    def __str__(self) -> str:
        return f"{self.task.name}.{self.kind}"

    @property
    def present(self) -> list[int]:
        return [i for i, layout in enumerate(self.layouts) if layout is not None]

    def formula(self, *operands: Array) -> list[Array]:
        count = len(self.present)
        given, linear = dict(zip(self.present, operands[:count], strict=True)), operands[count:]

        def value(*moving: Array) -> Array:
            arrays = {**given, **dict(zip(self.wanted, moving, strict=True))}
            return self.task.evaluate(self.backend, *map(arrays.get, range(len(self.layouts))))

        primals = tuple(given[i] for i in self.wanted)
        if self.kind == "tangent":
            return [jax.jvp(value, primals, tuple(linear))[1]]
        return [value()] if self.kind == "value" else list(jax.vjp(value, *primals)[1](*linear))


_primitive = Primitive("nanproof")
_primitive.multiple_results = True


def may_serve(task: Task, lead: Array) -> bool:
    """The checks that are cheap enough for every eager call."""
    return (
        task.axis is not None
        and task.name in _kernels.PROGRAMS
        and all(type(size) is int for size in lead.shape)
        and (not isinstance(lead, jax.core.Tracer) or math.prod(lead.shape) >= _FEWEST_ENTRIES)
        and not _kernels.state.suspended
        and _kernels.setting() != "off"
    )


def trace(b: Backend, task: Task, arrays: Sequence[Array | None]) -> Array:
    given = [array for array in arrays if array is not None]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in given)]
    known = all(b.dtype_of(a) in _kernels.ITEM_SIZES for a in given)
    request = None
    if (
        known
        and os.name == "posix"
        and jax.default_backend() == "cpu"
        and all(m.empty for m in meshes)
    ):
        layouts = tuple(None if a is None else contiguous(b.dtype_of(a), a.shape) for a in arrays)
        request = make_request(task, layouts, None)
    if request is None:
        return task.evaluate(b, *arrays)
    return _primitive.bind(*given, use=_Use(b, task, layouts, request.results[0]))[0]


def _result_types(*operands: Any, use: _Use) -> list[Any]:
    layouts: list[Any] = (
        [use.layouts[i] for i in use.wanted] if use.kind == "gradient" else [use.result]
    )
    return [jax.core.ShapedArray(layout.shape, jnp.dtype(layout.dtype)) for layout in layouts]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, use: _Use) -> tuple[Any, Any]:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    directions = [tangents[i] for i in moving]
    if use.kind == "value":
        linear = use._replace(kind="tangent", wanted=tuple(use.present[i] for i in moving))
        return _primitive.bind(*primals, use=use), _primitive.bind(
            *primals, *directions, use=linear
        )

    def formula(*moved: Array) -> list[Array]:
        operands = dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))
        return use.formula(*operands.values())

    return jax.jvp(formula, [primals[i] for i in moving], directions)  # type: ignore[no-any-return]


def _transpose(cotangents: Sequence[Any], *operands: Any, use: _Use) -> list[Any]:
    count = len(use.present)
    other = use._replace(kind="gradient" if use.kind == "tangent" else "tangent")
    found = _primitive.bind(*operands[:count], *map(ad.instantiate_zeros, cotangents), use=other)
    linear = zip(operands[count:], found, strict=True)
    return [None] * count + [value if ad.is_undefined_primal(x) else None for x, value in linear]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, use: _Use) -> tuple[Any, Any]:
    results = jax.vmap(use.formula, in_axes=tuple(axes))(*operands)
    return results, [0] * len(results)


_lower_formula: Callable[..., Any] = mlir.lower_fun(
    lambda *operands, use: use.formula(*operands), multiple_results=True
)


def _lower_for_cpu(ctx: Any, *operands: Any, use: _Use) -> Any:
    module = ctx.module_context
    exported = getattr(getattr(module, "lowering_parameters", None), "for_export", True)
    alone = getattr(module.axis_context, "num_devices", None) == 1
    call = _kernel_call(use) if alone and not exported and use.kind != "tangent" else None
    if call is None:
        return _lower_formula(ctx, *operands, use=use)
    return jax.ffi.ffi_lowering(_TARGET)(ctx, *operands, call=call)


def _kernel_call(use: _Use) -> Array | None:
    layouts = (*use.layouts, use.result) if use.wanted else use.layouts
    plan = _kernels.make_plan(_kernels.cpu_kernels(), use.task, layouts, use.wanted or None)
    if plan is None or not _register():
        return None
    from nanproof._kernels.cpu import allowed_threads, xla

    launch: Any = plan.launch
    return xla.call_attribute(launch, allowed_threads(None))


@functools.cache
def _register() -> bool:
    from nanproof._kernels.cpu import xla

    try:
        jax.ffi.register_ffi_target(
            _TARGET, jax.ffi.pycapsule(xla.handler().ctypes), platform="cpu"
        )
    except jax.errors.JaxRuntimeError:  # this XLA speaks another version of the interface
        return False
    return True


_primitive.def_impl(lambda *operands, use: use.formula(*operands))
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower_formula)
mlir.register_lowering(_primitive, _lower_for_cpu, platform="cpu")
