"""Draws from categorical distributions, by the algorithms of `docs/sampling.md`."""

import math
from typing import Literal

from nanproof._calls.arguments import Arguments, check_axis, check_flag, check_integer, check_static
from nanproof._calls.checks import Fault, checked
from nanproof._calls.dispatch import public
from nanproof._core.backend import Backend, is_python_number
from nanproof._core.draws import EXHAUSTED, HAS_NAN, MAX_DRAWS, NEGATIVE, NO_CLASS
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.op import Task, op
from nanproof._core.typing import Array, ArrayLike, ArrayT, Input
from nanproof._formulas.categorical import Categorical
from nanproof._formulas.stream import descend, gumbel, race
from nanproof._functions.filters import checked_filters, survivors
from nanproof._functions.seeds import seed_key
from nanproof._kernels.cpu.sampling import plan_draws

_CAUSES = {
    HAS_NAN: "it holds a NaN",
    NEGATIVE: "it holds a negative probability",
    NO_CLASS: "there is no class left, since every one has probability 0",
    EXHAUSTED: "there is no class left to draw without replacement",
}


@public
def sample(
    logits: Input[ArrayT],
    axis: int = -1,
    *,
    seed: ArrayLike = None,
    num_samples: int | None = None,
    replacement: bool = True,
    where: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    on_invalid: Literal["raise"] | int = "raise",
) -> ArrayT:
    """Draw class indices from ``softmax(logits)``. A class of probability 0 is never drawn.

    Parameters
    ----------
    logits : array_like
    axis : int
    seed : int, 0-d integer array or JAX key, optional
        An integer in [0, 2**31) gives the same draws on every backend. None uses the
        framework's global generator, which JAX does not have.
    num_samples : int, optional
        Draws a row, along a new last axis. None gives one draw, and no such axis.
    replacement : bool
        Whether a row may draw a class more than once.
    where : array_like of bool, optional
        Broadcasts to `logits`. A class where it is false is never drawn, and may hold anything.
    temperature : number or array_like
        At least 0, and divides the logits. At 0 the draw is the first largest logit.
    top_k, top_p, min_p
        As in `filter_logits`; they apply after `where` and `temperature`.
    on_invalid : "raise" or int
        What to do with a draw from a row that holds a NaN or has no class left: raise, or
        give this integer. Compiled code cannot raise and gives -1; see `checks`.

    Returns
    -------
    array of int
        Of the shape of `logits` less `axis`, then `num_samples`. It is int64, or int32 on JAX
        without x64.

    References
    ----------
    Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011, for the
    generator. Kool, van Hoof and Welling, "Stochastic beams and where to find them", 2019, for the
    draws without replacement.

    Examples
    --------
    >>> nf.sample([[0.0, -np.inf, 1.0], [np.inf, 5.0, 9.0]], seed=0, num_samples=4)
    array([[2, 2, 2, 2],
           [0, 0, 0, 0]])
    """
    given = Arguments({"logits": logits}, where=where, temperature=temperature, seed=seed)
    x = given.floats("logits")
    shape = given.shape(x)
    axis = check_axis(axis, shape)
    rows = [x, given.mask(shape), given.temperature(shape, (axis,))]
    arrays = [*_along_last(given.backend, rows, axis), *checked_filters(top_k, top_p, min_p)]
    draws: ArrayT = _draw(given, "logits", arrays, seed, num_samples, replacement, on_invalid)
    return draws


@public
def sample_probs(
    probs: Input[ArrayT],
    axis: int = -1,
    *,
    seed: ArrayLike = None,
    num_samples: int | None = None,
    replacement: bool = True,
    on_invalid: Literal["raise"] | int = "raise",
) -> ArrayT:
    """Draw class indices in proportion to `probs`. A class of weight 0 is never drawn.

    Parameters
    ----------
    probs : array_like
        Weights of any total. Those that are `+inf` share the mass; a negative one makes its row
        invalid.
    axis, seed, num_samples, replacement, on_invalid
        As in `sample`.

    Returns
    -------
    array of int
        Of the shape of `probs` less `axis`, then `num_samples`. It is int64, or int32 on JAX
        without x64.

    Examples
    --------
    >>> nf.sample_probs([0.0, 1e-300, 0.0], seed=0, num_samples=2, replacement=False, on_invalid=-1)
    array([ 1, -1])
    """
    given = Arguments({"probs": probs}, seed=seed)
    p = given.floats("probs")
    arrays = [*_along_last(given.backend, [p], check_axis(axis, given.shape(p))), *[None] * 5]
    draws: ArrayT = _draw(given, "probs", arrays, seed, num_samples, replacement, on_invalid)
    return draws


def _along_last(backend: Backend, arrays: list[ArrayLike], axis: int) -> list[ArrayLike]:
    """Constants, with the axis of classes last, which is where the draws go."""
    arrays = [backend.with_leading_axes(arrays[0], 1), *arrays[1:]]
    return [
        a if a is None or is_python_number(a) else backend.to_last(backend.stop_gradient(a), axis)
        for a in arrays
    ]


def _draw(
    given: Arguments,
    name: str,
    arrays: list[ArrayLike],
    seed: ArrayLike,
    num_samples: int | None,
    replacement: bool,
    on_invalid: str | int,
) -> Array:
    backend, xp, are_probs = given.backend, given.backend.xp, name == "probs"
    key = seed_key(given, seed, arrays[0])
    count = 1 if num_samples is None else check_static("num_samples", num_samples, 0, MAX_DRAWS)
    if isinstance(on_invalid, str) and on_invalid != "raise":
        raise ValueError(f'`on_invalid` must be "raise" or an integer, got {on_invalid!r}.')
    raises = isinstance(on_invalid, str)
    fill = -1 if raises else check_integer("on_invalid", on_invalid, -(2**31), 2**31 - 1)
    options = count, check_flag("replacement", replacement), are_probs
    task = Task(
        _sample, given.working, -1, options=options, width=count, index_dtype=backend.index_dtype()
    )
    draws = backend.run(task, [*arrays, *key])
    invalid = draws < 0

    def faults() -> list[Fault]:
        code = xp.min(draws, axis=-1)
        if are_probs:
            code = xp.where(xp.any(arrays[0] < 0, axis=-1), NEGATIVE, code)
        # Only the first bad row's cause is true, so that the error names that row.
        flat = backend.flatten(code)
        first = backend.reshape_like(backend.one_at(backend.first(flat < 0), flat), code)
        return [Fault(name, text, first & xp.equal(code, key)) for key, text in _CAUSES.items()]

    if raises and count:
        draws = checked(backend, draws, lambda: backend.truth(xp.any(invalid)), faults)
    result = xp.where(invalid, fill, draws)
    return backend.finish(xp.squeeze(result, axis=-1) if num_samples is None else result)


@op("reduction", planner=plan_draws)
def _sample(
    backend: Backend,
    scores: Array,
    mask: Array | None,
    temperature: Array | None,
    top_k: Array | None,
    tail: Array | None,
    min_p: Array | None,
    key_0: Array,
    key_1: Array,
    count: int,
    replacement: bool,
    are_probs: bool,
) -> Array:
    """`count` draws a row, with a negative code for each that is invalid."""
    xp, key = backend.xp, (key_0, key_1)
    x = xp.log(scores) if are_probs else scores
    if mask is not None:
        x = xp.where(mask, x, -math.inf)
    if backend.may_be_empty(x):
        x = xp.concat([x, xp.full_like(backend.sum(x), -math.inf)], axis=-1)
    rows = Categorical(backend, x, None, temperature)
    weights = rows.weights()
    live = ~rows.dead & survivors(backend, x, weights, top_k, tail, min_p)
    cold = None if temperature is None else temperature < SMALLEST_NORMAL[backend.dtype_of(x)]

    flat = xp.reshape(rows.peak, (-1,))
    row = backend.reshape_like(backend.arange(backend.length(flat), flat), rows.peak)
    draw = backend.arange(count, x)
    if replacement:
        draws = descend(backend, xp.where(live, weights, 0.0), key, row, draw)
        if cold is not None:
            draws = xp.where(cold, rows.top_index, draws)
    else:
        noise = gumbel(backend, key, row, x)
        scores = xp.where(xp.isinf(x), 0.0, x)
        if temperature is not None:
            # Scaling down whichever is the smaller part cannot overflow.
            scores = scores / xp.where(temperature > 1, temperature, 1.0)
            noise = noise * xp.where(cold, 0.0, xp.where(temperature > 1, 1.0, temperature))
        draws = race(backend, scores, noise, live, draw)
    return xp.where(rows.has_nan(), HAS_NAN, xp.where(rows.empty, NO_CLASS, draws))
