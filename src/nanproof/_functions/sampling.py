"""Draws from categorical distributions, by the algorithms of `docs/sampling.md`."""

import math
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

from nanproof._calls import late_shapes
from nanproof._calls.arguments import Arguments, check_axis, check_flag, check_integer
from nanproof._calls.checks import Fault, checked
from nanproof._calls.dispatch import public
from nanproof._calls.filter_options import checked_options
from nanproof._calls.seeds import Rows, row_counters, seed_key, stepped
from nanproof._core.backend import Backend, is_python_number
from nanproof._core.draws import EXHAUSTED, HAS_NAN, MAX_DRAWS, NEGATIVE, NO_CLASS
from nanproof._core.dtypes import SMALLEST_NORMAL
from nanproof._core.op import Task, op
from nanproof._core.typing import Array, ArrayLike, ArrayT, Input, Tensor
from nanproof._formulas.categorical import Categorical
from nanproof._formulas.guards import masked, stop_where
from nanproof._formulas.stream import descend, gumbel, race
from nanproof._functions.filters import constant, filtered, is_spoilt, survivors
from nanproof._functions.softmax import _log_softmax
from nanproof._kernels.cpu.sampling_plan import plan_draws

_CAUSES = {
    HAS_NAN: "it holds a NaN",
    NEGATIVE: "it holds a negative probability",
    NO_CLASS: "there is no class left, since every one has probability 0",
    EXHAUSTED: "there is no class left to draw without replacement",
}
# The options that may differ by row, in the order in which the op takes them.
_HIGHEST = {"temperature": math.inf, "top_k": math.inf, "top_p": 1, "min_p": 1}


class _SampleOptions(TypedDict, total=False):
    seed: ArrayLike
    step: ArrayLike
    num_samples: int | None
    replacement: bool
    where: ArrayLike
    temperature: ArrayLike
    top_k: ArrayLike
    top_p: ArrayLike
    min_p: ArrayLike
    on_invalid: Literal["raise"] | int


@overload
def sample(
    logits: Input[ArrayT],
    axis: int = ...,
    *,
    return_log_probs: Literal[False] = ...,
    **options: Unpack[_SampleOptions],
) -> ArrayT: ...
@overload
def sample(
    logits: Input[ArrayT],
    axis: int = ...,
    *,
    return_log_probs: Literal[True],
    **options: Unpack[_SampleOptions],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def sample(
    logits: Input[ArrayT],
    axis: int = ...,
    *,
    return_log_probs: bool,
    **options: Unpack[_SampleOptions],
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
@public
def sample(
    logits: Input[ArrayT],
    axis: int = -1,
    *,
    seed: ArrayLike = None,
    step: ArrayLike = 0,
    num_samples: int | None = None,
    replacement: bool = True,
    where: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = None,
    top_p: ArrayLike = None,
    min_p: ArrayLike = None,
    on_invalid: Literal["raise"] | int = "raise",
    return_log_probs: bool = False,
) -> Tensor:
    """Draw class indices from ``softmax(logits)``. A class of probability 0 is never drawn.

    `seed`, `step`, `temperature` and the filters may differ by row. An array of them has the rank
    of `logits`, and size 1 along `axis`. A row with its own seed draws what it would draw alone.

    Parameters
    ----------
    logits : array_like
    axis : int
    seed : int, array_like, key or generator, optional
        An integer in [0, 2**31) gives the same draws on every backend. JAX's keys, TensorFlow's
        two-word seeds and each framework's generators serve their own arrays. None uses the
        framework's global generator, which JAX does not have.
    step : int or array_like
        In [0, 2**31). Each step of a seed has noise of its own.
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
    return_log_probs : bool
        Return the pair (draws, log_probs).

    Returns
    -------
    draws : array of int
        Of the shape of `logits` less `axis`, then `num_samples`. It is int64, or int32 on JAX
        without x64.
    log_probs : array
        With `return_log_probs` only: that of each draw, after the temperature and the filters. It
        is differentiable, and float32 for halves. An invalid draw has `-inf`, or NaN in a NaN row.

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
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    given = Arguments(
        {"logits": logits}, where=where, temperature=temperature, seed=seed, step=step, **filters
    )
    x, wants_log_probs = given.floats("logits"), check_flag("return_log_probs", return_log_probs)
    axis = check_axis(axis, given.shape(x))
    x = given.checked_when_run(x, late_shapes.of_rows, (axis,))
    options = checked_options(given, x, axis, filters)
    request = _Request(seed, step, num_samples, replacement, on_invalid)
    draws = _draw(given, "logits", _Scored(x, *options), axis, request)
    if not wants_log_probs:
        return request.filled(given.backend, draws)
    log_probs = _log_probs(given, x, axis, options, draws)
    return request.filled(given.backend, draws), request.shaped(given.backend, log_probs)


@public
def sample_probs(
    probs: Input[ArrayT],
    axis: int = -1,
    *,
    seed: ArrayLike = None,
    step: ArrayLike = 0,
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
    axis, seed, step, num_samples, replacement, on_invalid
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
    given = Arguments({"probs": probs}, seed=seed, step=step)
    p, request = given.floats("probs"), _Request(seed, step, num_samples, replacement, on_invalid)
    axis = check_axis(axis, given.shape(p))
    p = given.checked_when_run(p, late_shapes.of_rows, (axis,))
    draws = _draw(given, "probs", _Scored(p), axis, request)
    result: ArrayT = request.filled(given.backend, draws)
    return result


class _Scored(NamedTuple):
    """Logits or probabilities, and the options that act on them."""

    scores: Tensor
    mask: ArrayLike = None
    temperature: ArrayLike = None
    top_k: ArrayLike = None
    tail: ArrayLike = None  # the share that `top_p` may drop
    min_p: ArrayLike = None


class _Request(NamedTuple):
    """The arguments that both samplers take."""

    seed: ArrayLike
    step: ArrayLike
    num_samples: int | None
    replacement: bool
    on_invalid: str | int

    def shaped(self, backend: Backend, result: Array) -> Tensor:
        is_single = self.num_samples is None
        return backend.finish(backend.xp.squeeze(result, axis=-1) if is_single else result)

    def filled(self, backend: Backend, draws: Array) -> Tensor:
        fill = -1 if isinstance(self.on_invalid, str) else int(self.on_invalid)
        return self.shaped(backend, backend.xp.where(draws < 0, fill, draws))


def _draw(given: Arguments, name: str, scored: _Scored, axis: int, request: _Request) -> Array:
    """The draws along a last axis, with a negative code for each that is invalid."""
    backend, xp, are_probs = given.backend, given.backend.xp, name == "probs"
    seed, step, num_samples, replacement, on_invalid = request
    count = 1 if num_samples is None else check_integer("num_samples", num_samples, 0, MAX_DRAWS)
    if not isinstance(on_invalid, str):
        check_integer("on_invalid", on_invalid, -(2**31), 2**31 - 1)
    elif on_invalid != "raise":
        raise ValueError(f'`on_invalid` must be "raise" or an integer, got {on_invalid!r}.')
    options = count, check_flag("replacement", replacement), are_probs
    x, rows = backend.with_leading_axes(scored.scores, 1), Rows(given.shape(scored.scores), axis)
    key_0, key_1 = seed_key(given, seed, x, rows)
    arrays = [*scored._replace(scores=x), stepped(given, key_0, step, x, rows), key_1]
    arrays = [
        a if a is None or is_python_number(a) else backend.to_last(constant(backend, a), axis)
        for a in arrays
    ]
    task = Task(
        _sample, given.working, -1, options=options, width=count, index_dtype=backend.index_dtype()
    )
    draws: Array = backend.run(task, [*arrays, row_counters(backend, arrays[0], arrays[-1])])

    def faults() -> list[Fault]:
        code, last = xp.min(draws, axis=-1), _Scored(*arrays[:-2])
        if are_probs:
            code = xp.where(xp.any(last.scores < 0, axis=-1), NEGATIVE, code)
        # Only the first bad row's cause is true, so that the error names that row.
        flat = backend.flatten(code)
        first = backend.reshape_like(backend.one_at(backend.first(flat < 0), flat), code)
        found = [Fault(name, text, first & xp.equal(code, key)) for key, text in _CAUSES.items()]
        return [*_option_faults(backend, last, first), *found]

    if isinstance(on_invalid, str) and count:
        return checked(backend, draws, lambda: backend.truth(xp.any(draws < 0)), faults)
    return draws


def _option_faults(backend: Backend, scored: _Scored, among: Array) -> list[Fault]:
    """The bad entries of the options that are arrays, in the rows where `among` is true."""
    found, options = [], (scored.temperature, scored.top_k, scored.tail, scored.min_p)
    for (name, highest), values in zip(_HIGHEST.items(), options, strict=True):
        if values is not None and not is_python_number(values):
            sound = (values >= 0) & (values <= 1 if highest == 1 else ~backend.xp.isinf(values))
            cause = "it must be in [0, 1]" if highest == 1 else "it must be finite and at least 0"
            found.append(Fault(name, cause, (among[..., None] & ~sound)[..., 0]))
    return found


def _log_probs(
    given: Arguments, x: Array, axis: int, options: list[ArrayLike], draws: Array
) -> Array:
    backend, xp, (mask, temperature, *filters) = given.backend, given.backend.xp, options
    x = backend.with_leading_axes(x, 1)
    if any(option is not None for option in filters):
        x, mask = filtered(backend, x, axis, options, given.dtype), None
    # A sampler takes `+inf` for a class that is forced, and so its row for a constant.
    forced = xp.any(xp.equal(masked(backend, x, mask), math.inf), axis=axis, keepdims=True)
    x = stop_where(backend, forced, x)
    if temperature is not None and not is_python_number(temperature):
        temperature = stop_where(backend, forced, temperature)
    log_probs = backend.run(Task(_log_softmax, given.working, axis), [x, mask, temperature])
    log_probs = backend.to_last(log_probs, axis)
    if backend.may_be_empty(log_probs):
        log_probs = xp.concat([log_probs, xp.zeros_like(backend.sum(log_probs))], axis=-1)
    drawn = backend.take(log_probs, xp.where(draws < 0, 0, draws))
    return xp.where(xp.equal(draws, HAS_NAN), math.nan, xp.where(draws < 0, -math.inf, drawn))


@op("reduction", planner=plan_draws, sized=True)
def _sample(backend: Backend, *arguments: Any) -> Array:
    """From the fields of `_Scored`, a key and a row counter, to `count` draws a row.

    An invalid draw is a negative code.
    """
    *fields, key_0, key_1, row, count, replacement, are_probs = arguments
    scores, mask, temperature, top_k, tail, min_p = _Scored(*fields)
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

    if row is None:
        flat = xp.reshape(rows.peak, (-1,))
        row = backend.reshape_like(backend.arange(backend.length(flat), flat), rows.peak)
    row = backend.broadcast_pair(row, rows.top_index)[0]
    draw = backend.arange(count, x)
    if replacement:
        draws = descend(backend, xp.where(live, weights, 0.0), key, row, draw)
        if cold is not None:
            draws = xp.where(cold, rows.top_index, draws)
    else:
        noise = gumbel(backend, key, row, x)
        scores = xp.where(xp.isinf(x), 0.0, x)
        if temperature is not None and cold is not None:
            # Scaling down whichever is the smaller part cannot overflow.
            scores = scores / xp.where(temperature > 1, temperature, 1.0)
            noise = noise * xp.where(cold, 0.0, xp.where(temperature > 1, 1.0, temperature))
        draws = race(backend, scores, noise, live, draw)
    spoilt = is_spoilt(rows, top_k, tail, min_p)
    return xp.where(spoilt, HAS_NAN, xp.where(rows.empty, NO_CLASS, draws))
