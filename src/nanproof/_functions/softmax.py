"""Softmax, its logarithm and its normaliser."""

from collections.abc import Callable

from nanproof._backends.numpy.backend import NUMPY
from nanproof._calls.arguments import Call, check_axes, check_flag
from nanproof._calls.dispatch import backend_of, public
from nanproof._core.backend import Backend
from nanproof._core.dtypes import working
from nanproof._core.op import Task, map_rows
from nanproof._core.typing import Array, ArrayLike, Axis
from nanproof._formulas.categorical import Categorical


@public
def softmax(
    x: ArrayLike, axis: Axis = -1, *, where: ArrayLike = None, temperature: ArrayLike = 1.0
) -> Array:
    """Compute ``exp(x / temperature)``, normalised to sum to 1 along `axis`.

    An entry that is `-inf` or excluded gets 0, and so does all of a row with nothing else.
    Entries that are `+inf` share the mass.

    Parameters
    ----------
    x : array_like
    axis : int, tuple of int or None
        The axes to normalise over; None means all.
    where : array_like of bool, optional
        Broadcasts to `x`. An entry where it is false is excluded, and may hold anything.
    temperature : number or array_like
        At least 0. An array has the rank of `x`, and size 1 along `axis`. At 0 the largest
        entries share the mass.
    """
    return over_logits(_softmax, "x", x, axis, where, temperature)


@public
def log_softmax(
    x: ArrayLike, axis: Axis = -1, *, where: ArrayLike = None, temperature: ArrayLike = 1.0
) -> Array:
    """Compute the logarithm of `softmax`, accurately even where that is nearly 0 or 1.

    An entry that is `-inf` or excluded gets `-inf`, and passes no gradient back.

    Parameters
    ----------
    x, axis, where, temperature
        As in `softmax`.
    """
    return over_logits(_log_softmax, "x", x, axis, where, temperature)


@public
def logsumexp(
    x: ArrayLike, axis: Axis = -1, *, where: ArrayLike = None, keepdims: bool = False
) -> Array:
    """Compute ``log(sum(exp(x)))`` along `axis`; `-inf`, with gradient 0, for an empty row.

    Parameters
    ----------
    x, axis, where
        As in `softmax`.
    keepdims : bool
        Keep the reduced axes, with size 1.
    """
    return over_logits(_logsumexp, "x", x, axis, where, 1.0, check_flag("keepdims", keepdims))


def over_logits(
    formula: Callable[..., Array],
    name: str,
    x: ArrayLike,
    axis: Axis,
    where: ArrayLike,
    temperature: ArrayLike,
    keepdims: bool | None = None,
    widen: bool = False,
) -> Array:
    """Check the arguments of a function of one array of logits, and run its formula."""
    # The commonest call needs few checks, and on small arrays they are most of its cost.
    if (
        where is None
        and type(temperature) is float
        and temperature == 1
        and type(axis) is int
        and axis == -1
    ):
        b = backend_of(x) or NUMPY
        dtype = b.plain_float(x)
        if dtype is not None:
            task = Task(formula, working(dtype) if widen else dtype, -1, keepdims is False)
            return b.finish(b.run(task, (x, None, None)))

    call = Call({name: x}, where=where, temperature=temperature)
    logits = call.floats(name)
    shape = call.backend.shape(logits)
    axes = check_axes(axis, shape)
    arrays = [logits, call.mask(shape), call.temperature(shape, axes)]
    dtype = call.working if widen else call.dtype
    return map_rows(call.backend, formula, dtype, arrays, axes, keepdims)


def _softmax(b: Backend, x: Array, mask: Array | None, temperature: Array | None) -> Array:
    return Categorical(b, x, mask, temperature).probs()


def _log_softmax(b: Backend, x: Array, mask: Array | None, temperature: Array | None) -> Array:
    return Categorical(b, x, mask, temperature).log_probs()


def _logsumexp(b: Backend, x: Array, mask: Array | None, temperature: None) -> Array:
    rows = Categorical(b, x, mask)
    return rows.peak + rows.totals.log_total
