"""Functions that remove a NaN, or keep one from being made."""

import math
from collections.abc import Callable

import numpy as np

from nanproof._calls.arguments import Call, broadcast_shape, check_broadcasts_to
from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS, LARGEST
from nanproof._core.op import Task
from nanproof._core.typing import Array, ArrayLike
from nanproof._formulas.guards import elementwise, gated_product, growth, hold_infinite, is_zero


@public
def replace_nan(x: ArrayLike, value: ArrayLike = 0.0) -> Array:
    """Replace NaN with `value`, and leave infinities as they are.

    This repairs a value. It cannot repair the gradient of the operation that made the NaN: use
    `apply_where`, or the nanproof function for that operation.

    Parameters
    ----------
    x : array_like
    value : number or array_like
        Broadcasts against `x`, and gets the gradient of the entries that it fills.
    """
    return elementwise(_replace_nan, x=x, value=value)


@public
def nan_to_num(
    x: ArrayLike,
    *,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Array:
    """Replace NaN and both infinities. Replaced entries get gradient 0.

    Parameters
    ----------
    x : array_like
    nan, posinf, neginf : number or array_like
        What each becomes. None stands for the finite extreme of the result's dtype.
    """
    call = Call({"x": x}, nan=nan, posinf=posinf, neginf=neginf)
    b, largest = call.backend, LARGEST[call.dtype]
    array = call.floats("x")
    fills = [
        call.floats("nan"),
        call.number(largest) if posinf is None else call.floats("posinf"),
        call.number(-largest) if neginf is None else call.floats("neginf"),
    ]
    for name, fill in zip(("nan", "posinf", "neginf"), fills, strict=True):
        check_broadcasts_to(name, b.shape(fill), b.shape(array))
    return b.finish(b.run(Task(_nan_to_num, call.dtype), [array, *fills]))


@public
def apply_where(
    condition: ArrayLike, fn: Callable[..., Array], *args: ArrayLike, fill: ArrayLike = 0.0
) -> Array:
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
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be callable, got {type(fn).__name__}.")
    if not args:
        raise TypeError("apply_where got no `args`; pass the arrays that `fn` takes.")
    named = {f"args[{i}]": arg for i, arg in enumerate(args)}
    call = Call(named, condition=condition, fill=fill)
    b = call.backend
    keep, filler = call.condition("condition"), call.floats("fill")
    arrays = [call.floats(name) for name in named]
    shapes = [b.shape(a) for a in (keep, *arrays, filler)]
    broadcast_shape(dict(zip(("condition", *named, "fill"), shapes, strict=True)))

    safe = b.run(Task(_with_stand_ins, call.working), [keep, *arrays])
    if b.name == "numpy":
        with np.errstate(all="ignore"):
            applied = np.asanyarray(fn(*safe))
    else:
        applied = fn(*safe)
    if b.dtype_of(applied) not in FLOATS:
        applied = b.cast(applied, call.working)
    return b.finish(b.run(Task(_select, call.dtype), [keep, applied, filler]))


@public
def multiply_no_nan(x: ArrayLike, y: ArrayLike) -> Array:
    """Compute ``x * y``, and 0 where `y` is 0, even if `x` is NaN or infinite.

    Where `y` is 0 and `x` is finite, `y` keeps its gradient, so a closed gate can still open.
    """
    return elementwise(gated_product, x=x, y=y)


@public
def divide_no_nan(x: ArrayLike, y: ArrayLike) -> Array:
    """Compute ``x / y``, and 0, with gradient 0, where `y` is 0."""
    return elementwise(_divide_no_nan, x=x, y=y)


def _replace_nan(b: Backend, x: Array, value: Array) -> Array:
    return hold_infinite(b, b.xp.where(b.xp.isnan(x), value, x))


def _nan_to_num(b: Backend, x: Array, nan: Array, posinf: Array, neginf: Array) -> Array:
    xp = b.xp
    finite = xp.where(xp.equal(x, math.inf), posinf, xp.where(xp.equal(x, -math.inf), neginf, x))
    return hold_infinite(b, xp.where(xp.isnan(x), nan, finite))


def _with_stand_ins(b: Backend, keep: Array, *arrays: Array) -> tuple[Array, ...]:
    xp = b.xp
    for array in arrays:
        keep, _ = b.broadcast_pair(keep, array)
    flat = xp.reshape(keep, (-1,))
    first = flat & b.one_at(b.argmax(b.cast(flat, "float32")), flat)
    first, any_kept = b.reshape_like(first, keep), xp.any(keep)
    safe = []
    for i, array in enumerate(arrays):
        # With nothing kept, distinct numbers in (0, 1) suit most functions.
        stand_in = xp.where(any_kept, xp.sum(xp.where(first, array, 0.0)), 1 / (i + 2))
        safe.append(xp.where(keep, array, b.constant(stand_in)))
    return tuple(safe)


def _select(b: Backend, keep: Array, applied: Array, fill: Array) -> Array:
    return b.xp.where(keep, applied, hold_infinite(b, fill))


def _divide_no_nan(b: Backend, x: Array, y: Array) -> Array:
    xp = b.xp
    zero = is_zero(b, y)
    value = xp.where(zero, 0.0, b.constant(x)) / xp.where(zero, 1.0, b.constant(y))
    fixed = zero | xp.isinf(y) | xp.isinf(value)
    y = xp.where(fixed, 1.0, y)
    # The `where` between the divisions also keeps XLA from merging them.
    ratio = xp.where(fixed, 0.0, b.divide(x, b.constant(y)))
    return xp.where(fixed, value, ratio / (1.0 + growth(b, y)))
