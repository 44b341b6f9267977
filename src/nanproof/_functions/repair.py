"""Functions that remove a NaN, or keep one from being made."""

import math
from collections.abc import Callable

import numpy as np

from nanproof._calls import late_shapes
from nanproof._calls.arguments import (
    Arguments,
    broadcast_shape,
    check_broadcasts_to,
    plain_operands,
)
from nanproof._calls.dispatch import public
from nanproof._calls.repeats import repeatable
from nanproof._calls.rows import elementwise
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS, LARGEST, working
from nanproof._core.op import Task, op
from nanproof._core.typing import Array, ArrayLike, ArrayT, Input, MixedInput, Tensor
from nanproof._formulas.guards import gated_product, is_zero, relative_change, stop_at_infinity


@repeatable
def replace_nan(x: MixedInput[ArrayT], value: MixedInput[ArrayT] = 0.0) -> ArrayT:
    """Compute ``where(isnan(x), value, x)``, which leaves infinities as they are.

    This repairs a value. It cannot repair the gradient of the operation that made the NaN: use
    `apply_where`, or the nanproof function for that operation.

    Parameters
    ----------
    x : array_like
    value : number or array_like
        Broadcasts against `x`, and gets the gradient of the entries that it fills.

    Returns
    -------
    array
        Of the shape that `x` and `value` broadcast to, and their wider dtype.

    Examples
    --------
    >>> nf.replace_nan([np.nan, np.inf, 2.0], -1.0)
    array([-1., inf,  2.])
    """
    return elementwise(_replace_nan, x=x, value=value)


@op("elementwise", plain_form="elementwise.replace_nan")
def _replace_nan(backend: Backend, x: Array, value: Array) -> Array:
    return stop_at_infinity(backend, backend.xp.where(backend.xp.isnan(x), value, x))


@repeatable
def nan_to_num(
    x: Input[ArrayT],
    *,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> ArrayT:
    """Replace NaN and both infinities. Replaced entries get gradient 0.

    Parameters
    ----------
    x : array_like
    nan, posinf, neginf : number or array_like
        What each becomes. None stands for the finite extreme of the result's dtype.

    Returns
    -------
    array
        Of the shape and dtype of `x`.

    Examples
    --------
    >>> nf.nan_to_num(np.float16([np.nan, np.inf, -np.inf]), neginf=-1.0).tolist()
    [0.0, 65504.0, -1.0]
    """
    fills = {"nan": nan, "posinf": posinf, "neginf": neginf}
    given = Arguments({"x": x}, **fills)
    backend, dtype = given.backend, given.dtype
    array = given.checked_when_run(given.floats("x"), late_shapes.of_rows, ())
    for name, fill in fills.items():
        if fill is not None or name == "nan":
            fills[name] = given.number_or_floats(name)
            check_broadcasts_to(name, given.shape(fills[name]), given.shape(array))
    nan, posinf, neginf = fills.values()
    posinf = LARGEST[dtype] if posinf is None else posinf
    neginf = -LARGEST[dtype] if neginf is None else neginf
    result: ArrayT = backend.finish(
        backend.run(Task(_nan_to_num, dtype), [array, nan, posinf, neginf])
    )
    return result


@op("elementwise", plain_form="elementwise.nan_to_num")
def _nan_to_num(backend: Backend, x: Array, nan: Array, posinf: Array, neginf: Array) -> Array:
    xp = backend.xp
    finite = xp.where(xp.equal(x, math.inf), posinf, xp.where(xp.equal(x, -math.inf), neginf, x))
    return stop_at_infinity(backend, xp.where(xp.isnan(x), nan, finite))


@public
def apply_where(
    condition: ArrayLike, fn: Callable[..., Array], *args: MixedInput[ArrayT], fill: ArrayLike = 0.0
) -> ArrayT:
    """Compute ``fn(*args)`` where `condition` is true, and `fill` elsewhere.

    Unlike ``where(condition, fn(x), fill)``, it never shows `fn` the other entries, so they
    cannot make a NaN gradient. In their place `fn` sees a copy of the first entry that is kept.

    Parameters
    ----------
    condition : array_like of bool
    fn : callable
        An elementwise function. It may use parameters of its own.
    *args : array_like
        Broadcast against `condition`, and passed to `fn` in one float dtype.
    fill : number or array_like

    Returns
    -------
    array
        Of the shape that all of these broadcast to, and the widest dtype of `args`.

    Examples
    --------
    >>> x = np.array([-1.0, 0.0, 4.0])
    >>> nf.apply_where(x > 0, np.log2, x, fill=-9.0)
    array([-9., -9.,  2.])
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be callable, got {type(fn).__name__}.")
    if not args:
        raise TypeError("apply_where got no `args`; pass the arrays that `fn` takes.")
    plain = type(fill) is float and plain_operands(args)
    arrays: list[Tensor] = list(args)
    if plain and plain[0].is_plain(condition, "bool", arrays[0].shape):
        (backend, dtype), keep = plain, condition
    else:
        named = {f"args[{i}]": arg for i, arg in enumerate(args)}
        given = Arguments(named, condition=condition, fill=fill)
        backend, dtype = given.backend, given.dtype
        keep, fill = given.condition("condition"), given.number_or_floats("fill")
        arrays = [given.floats(name) for name in named]
        shapes = map(given.shape, (keep, *arrays, fill))
        broadcast_shape(dict(zip(("condition", *named, "fill"), shapes, strict=True)))
        for array in arrays:
            keep, _ = backend.broadcast_pair(keep, array)

    safe = _with_stand_ins(backend, working(dtype), keep, arrays)
    if backend.name == "numpy":
        with np.errstate(all="ignore"):
            applied: Tensor = np.asanyarray(fn(*safe))
    else:
        applied = fn(*safe)
    if backend.dtype_of(applied) not in FLOATS:
        applied = backend.cast(applied, working(dtype))
    result: ArrayT = backend.finish(backend.run(Task(_select, dtype), [applied, keep, fill]))
    return result


def _with_stand_ins(backend: Backend, dtype: str, keep: Array, arrays: list[Array]) -> list[Array]:
    first_kept, flat, safe = Task(_first_kept, dtype, -1, squeeze=True), backend.flatten(keep), []
    for i, array in enumerate(arrays):
        row = backend.flatten(backend.broadcast_pair(backend.stop_gradient(array), keep)[0])
        # With nothing kept, distinct numbers in (0, 1) suit most functions.
        stand_in = backend.run(first_kept, [row, flat, 1 / (i + 2)])
        safe.append(backend.run(Task(_select, dtype), [array, keep, stand_in]))
    return safe


@op("reduction", plain_form="elementwise.first_kept")
def _first_kept(backend: Backend, x: Array, keep: Array, default: Array) -> Array:
    return backend.pick(backend.xp.where(keep, x, default), backend.first(keep))


@op("elementwise", native=lambda backend: backend.plain_select)
def _select(backend: Backend, applied: Array, keep: Array, fill: Array) -> Array:
    return backend.xp.where(keep, applied, stop_at_infinity(backend, fill))


@repeatable
def multiply_no_nan(x: MixedInput[ArrayT], y: MixedInput[ArrayT]) -> ArrayT:
    """Compute ``x * y``, and 0 where `y` is 0, even if `x` is NaN or infinite.

    Where `y` is 0 and `x` is finite, `y` keeps its gradient, so a closed gate can still open.

    Returns
    -------
    array
        Of the shape that `x` and `y` broadcast to, and their wider dtype.

    Examples
    --------
    >>> nf.multiply_no_nan([np.nan, np.inf, 3.0], [0.0, 0.0, 2.0])
    array([0., 0., 6.])
    """
    return elementwise(_multiply_no_nan, x=x, y=y)


@op("elementwise", plain_form="elementwise.multiply_no_nan")
def _multiply_no_nan(backend: Backend, x: Array, y: Array) -> Array:
    return gated_product(backend, x, y)


@repeatable
def divide_no_nan(x: MixedInput[ArrayT], y: MixedInput[ArrayT]) -> ArrayT:
    """Compute ``x / y``, and 0, with gradient 0, where `y` is 0.

    Returns
    -------
    array
        Of the shape that `x` and `y` broadcast to, and their wider dtype.

    Examples
    --------
    >>> nf.divide_no_nan([0.0, 1.0, 3.0], [0.0, 0.0, 2.0])
    array([0. , 0. , 1.5])
    """
    return elementwise(_divide_no_nan, x=x, y=y)


@op("elementwise", plain_form="elementwise.divide_no_nan")
def _divide_no_nan(backend: Backend, x: Array, y: Array) -> Array:
    xp, stop = backend.xp, backend.stop_gradient
    zero = is_zero(backend, y)
    value = xp.where(zero, 0.0, stop(x)) / xp.where(zero, 1.0, stop(y))
    fixed = zero | xp.isinf(y) | xp.isinf(value)
    y = xp.where(fixed, 1.0, y)
    # The `where` between the divisions also keeps XLA from merging them.
    ratio = xp.where(fixed, 0.0, backend.divide(x, stop(y)))
    return xp.where(fixed, value, ratio / (1.0 + relative_change(backend, y)))
