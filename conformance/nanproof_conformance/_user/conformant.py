"""Check a user's own function for agreement between backends and modes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._attempt import attempt
from .._backends.base import Function
from .._calls import Call, Outcome
from .._dtypes import FLOAT_TYPES, Array
from .._inputs import Source
from .._modes import FIRST_ORDER
from .numerical import Numerical
from .standard import Standard, expectations
from .subject import Place, Results, call_of, floats_of, name_of, places, split_keywords

_TRACES_UNKNOWN_SIZES = "tensorflow/function"
_SIZES_ADVICE = (
    "this mode traces with unknown sizes, so `x.shape` holds None, and it passes once they are "
    "known. Do without the sizes, or pass static_shapes=True."
)


def assert_conformant(
    fn: Callable[..., Any],
    *inputs: Any,
    backends: Sequence[str] | None = None,
    modes: Sequence[str] | None = None,
    dtype: str = "float32",
    gradients: bool = True,
    allow_nan: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    static_shapes: bool = False,
    allow_infinite_gradients: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    numerical_gradients: bool = True,
) -> None:
    """Assert that a function gives the same values and gradients on every backend and mode.

    `fn` runs on the CPU, in this process. Each result is compared with the first, entry by entry:
    NumPy's for values, and for gradients that of the first framework that has them. A gradient is
    also compared with a numerical derivative. To try other inputs, use `assert_accurate`.

    Parameters
    ----------
    fn : callable
        Takes one array for each input and returns an array, or tuples, lists and dicts of them, of
        which each is checked on its own. Write it on nanproof's functions and
        `nanproof.array_namespace`.
    *inputs : array_like
        NumPy arrays, lists or numbers. Floats are rounded to `dtype` and differentiated by.
        Integers and booleans are passed as they are.
    backends : sequence of str, optional
        Of "numpy", "torch", "jax", "tensorflow" (or "tf"), "mlx", "dask", or any array API
        library. By default, those of the first four that are installed.
    modes : sequence of str, optional
        Of "eager", "compile", "export", "vmap", "jit", "function", "xla", "session" and "lazy".
        By default, all that each backend has. "compile" takes some seconds, and clears the
        caches of `torch.compile` in this process.
    dtype : {"float32", "float64", "float16", "bfloat16"}
        The dtype of the float inputs.
    gradients : bool
        Whether to compare the gradients of a fixed, weighted sum of the result.
    allow_nan : bool
        Whether to accept a NaN on which all backends agree.
    rtol, atol : float, optional
        The tolerance of finite entries. By default `rtol` is 64 eps. Without `atol`, it is a share
        of the entry's size plus what rounding the inputs would move it by. Infinities have to
        match exactly.
    static_shapes : bool
        Whether the mode "function" traces with the inputs' sizes. By default they are unknown,
        as in a model that takes any batch.
    allow_infinite_gradients : bool
        Whether to accept an infinite gradient on which all backends agree.
    kwargs : mapping, optional
        Keyword arguments for `fn`. Arrays among them count as inputs.
    numerical_gradients : bool
        Whether the gradients are to be the slopes of the values. They are not, on purpose, where
        `fn` stops a gradient.

    Raises
    ------
    AssertionError
        Naming each backend and mode that raised, differed, or gave a NaN or an infinite
        gradient, and the first such entry.
    ValueError
        If a name is unknown, or the selection runs nothing.

    Examples
    --------
    >>> import nanproof as nf
    >>> assert_conformant(nf.entropy_from_logits, [0.0, 1.0, float("-inf")], modes=["eager"])
    """
    keywords, options = split_keywords(kwargs)
    call = call_of("inputs", inputs, keywords, dtype)
    varied = floats_of(call.arrays) if gradients else {}
    call = replace(call, tangents=varied, static_shapes=static_shapes)
    chosen, results = places(backends, modes), Results(fn, options)
    standard = Standard(allow_nan, allow_infinite_gradients, numerical_gradients, rtol, atol)
    complaints: list[str] = []
    for index, function in enumerate(results):
        outcomes, weighted = _outcomes(function, call, chosen)
        if not outcomes:
            raise ValueError(f"no installed backend runs {backends=}, {modes=} and {dtype=}")
        able = [place for place in chosen if outcomes.get(place.name, Outcome()).arrays]
        evaluators = (Numerical.on_any(able, function, call, each) for each in ("float64", dtype))
        expected = expectations(next(filter(None, evaluators), None), weighted)
        found = list(standard.complaints(outcomes, weighted, expected))
        if not static_shapes and _TRACES_UNKNOWN_SIZES in dict(found):
            traced = [place for place in chosen if place.name == _TRACES_UNKNOWN_SIZES]
            outcomes |= _outcomes(function, replace(call, static_shapes=True), traced)[0]
            if _TRACES_UNKNOWN_SIZES not in dict(standard.complaints(outcomes, weighted, expected)):
                found.append((_TRACES_UNKNOWN_SIZES, _SIZES_ADVICE))
        complaints += [f"{place}{results.label(index)}: {words}" for place, words in found]
    if complaints:
        raise AssertionError("\n  ".join([f"{name_of(fn)} is not conformant:", *complaints]))


def _outcomes(
    function: Function, call: Call, chosen: list[Place]
) -> tuple[dict[str, Outcome], Call]:
    """Make the call in each place that can. Return it too, as it is made with gradients."""
    outcomes, weighted = {}, call
    result: Array | None = None
    for place in chosen:
        runner = place.runner()
        if result is None:
            # The weights of the gradient need the shape of the result.
            outcome = attempt(runner, call, function)
            result = outcome.arrays["value"][0] if outcome.arrays else None
            if result is not None and call.tangents and result.dtype.kind == "f":
                source = Source(np.random.default_rng(0), FLOAT_TYPES[call.dtype])
                weights = source.directions(result.shape)
                weighted = replace(call, quantities=FIRST_ORDER, cotangent=weights)
        if result is not None:
            outcome = attempt(runner, weighted if place.has_gradients else call, function)
        if not outcome.not_run:
            outcomes[place.name] = outcome
    return outcomes, weighted
