"""Check a user's own function against the truth, on hard inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._attempt import attempt
from .._calls import Call
from .._dtypes import FLOAT_TYPES
from .._inputs import Source
from .._judge import Miss
from .by_float64 import Float64Check
from .by_oracle import OracleCheck
from .numerical import Numerical
from .subject import Place, Results, call_of, floats_of, name_of, owner_of, places, split_keywords
from .trials import bounds_by_name


def assert_accurate(
    fn: Callable[..., Any],
    *examples: Any,
    like: Callable[..., Any] | None = None,
    backends: Sequence[str] | None = None,
    modes: Sequence[str] | None = None,
    dtype: str = "float32",
    gradients: bool = True,
    domain: tuple[float, float] | Sequence[tuple[float, float] | None] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    atol: float = 0.0,
    seed: int = 0,
) -> None:
    """Assert that a function's values and gradients are accurate on hard inputs.

    The inputs have the examples' shapes, and hold special values, ties, and numbers from across
    the exponent range. Each entry of each result and gradient is held to the error bound of
    nanproof's rules. `fn` runs on the CPU, in this process, and has to be deterministic.

    Parameters
    ----------
    fn : callable
        Takes an array for each example. It returns an array, or tuples, lists and dicts of them.
    *examples : array_like
        Harmless inputs; small ones are the quickest. Floats are varied and differentiated by.
        Integers and booleans are passed as they are.
    like : callable, optional
        A function of nanproof, or a ``functools.partial`` that fixes its keywords. Its exact
        definition is then the truth, and `fn` returns what it does. Otherwise the truth is `fn`
        itself in float64, and its numerical derivative there.
    backends, modes : sequence of str, optional
        As in `assert_conformant`. If an example is a framework's array, that framework is the
        default backend.
    dtype : {"float32", "float64", "float16", "bfloat16"}
        The dtype of the float inputs. Without `like`, float64 has nothing finer to be held to,
        and so only its NaNs and its gradients are checked.
    gradients : bool
        Whether to check the gradients of a fixed, weighted sum of each result.
    domain : (low, high), or a sequence with such a pair or None for each example, optional
        The closed interval in which the inputs lie. It never holds NaN.
    kwargs : mapping, optional
        Keyword arguments for `fn`. Without `like`, arrays among them count as examples.
    atol : float
        An error that any entry may have besides the bound, where tiny results do not matter.
    seed : int
        The seed of the random inputs.

    Raises
    ------
    AssertionError
        For each kind of fault, with the backends and modes that have it, the plainest input found,
        the actual and the exact result, and the error in units.
    ValueError
        If a name is unknown, the selection runs nothing, or `fn` has no float64 to be held to.

    Examples
    --------
    >>> import nanproof as nf
    >>> assert_accurate(nf.softplus, [0.5, 1.0], backends=["numpy"])
    >>> assert_accurate(lambda x: np.log(1 + np.exp(x)), 0.5, backends=["numpy"])
    Traceback (most recent call last):
    AssertionError: <lambda> is not accurate: ...
    """
    keywords, options = split_keywords(kwargs) if like is None else ({}, dict(kwargs or {}))
    call = call_of("examples", examples, keywords, dtype)
    if not floats_of(call.arrays):
        raise TypeError("no example holds floats, so there is nothing to vary; write 1.0, not 1")
    if not atol >= 0:
        raise ValueError(f"`atol` must be at least 0, not {atol}")
    owners = [owner.framework.name for owner in map(owner_of, examples) if owner]
    chosen = places((owners or None) if backends is None else backends, modes)
    bounds = bounds_by_name(domain, call.positional)
    source = Source(np.random.default_rng(seed), FLOAT_TYPES[dtype])

    results = Results(fn, options)
    chosen, complaints = _taking_the_example(chosen, next(iter(results)), call)
    if not chosen:
        checks: Iterator[Float64Check | OracleCheck] = iter(())
    elif like is not None:
        checks = iter([OracleCheck(like, partial(fn, **options), call, source, bounds, atol)])
    else:
        checks = (
            Float64Check(_in_float64(chosen, f, call), f, call, source, bounds, atol)
            for f in results
        )
    for index, check in enumerate(checks):
        for place in chosen:
            for miss in check.misses(place, gradients=gradients):
                complaints.setdefault((results.label(index), miss), []).append(place.name)
    if complaints:
        lines = [f"{name_of(fn)} is not accurate:"]
        for (result, miss), names in complaints.items():
            lines += [f"  {', '.join(names)}{result}: {miss.message}"]
            lines += [f"    for {miss.example}"] if miss.example else []
        if any(miss.quantity == "reverse" for _, miss in complaints):
            lines += ["A gradient is that of the result times fixed, random weights, summed."]
        raise AssertionError("\n".join(lines))


def _taking_the_example(
    chosen: list[Place], function: Callable[..., Any], call: Call
) -> tuple[list[Place], dict[tuple[str, Miss], list[str]]]:
    """Return the places whose framework takes the example, and the errors of the others."""
    able, complaints = [], {}
    for framework in {place.framework.name: place.framework for place in chosen}.values():
        outcome = attempt(Place(framework, framework.modes[0]).runner(), call, function)
        if outcome.fault:
            advice = "If `fn` is not meant for this backend, name its own in `backends`."
            complaints["", Miss("call", f"{outcome.fault}\n    {advice}")] = [framework.name]
        elif not outcome.not_run:
            able += [place for place in chosen if place.framework is framework]
    if not (able or complaints):
        raise ValueError(f"none of the backends has {call.dtype}")
    return able, complaints


def _in_float64(chosen: list[Place], function: Callable[..., Any], call: Call) -> Numerical:
    if (found := Numerical.on_any(chosen, function, call, "float64")) is None:
        raise ValueError(
            "`fn` refuses float64, or rounds it to a narrower dtype, so it cannot be its own "
            "truth. Have it keep its input's dtype, or pass `like`."
        )
    return found
