"""Check a user's own function for agreement between backends and modes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from . import _backends
from ._attempt import attempt
from ._backends.base import Function
from ._calls import Call, Outcome
from ._dtypes import FLOAT_TYPES, Array
from ._inputs import Source
from ._matrix import BACKEND_ALIASES, FRAMEWORKS, Target
from ._standard import Standard

_FIRST_ORDER = ("value", "reverse")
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
) -> None:
    """Assert that a function gives the same values and gradients on every backend and mode.

    `fn` runs on the CPU, in this process. Each result is compared with the first: NumPy's for
    values, and for gradients that of the first framework that has them.

    Parameters
    ----------
    fn : callable
        Takes one array for each input and returns an array, or a tuple or list of arrays, of
        which each is checked on its own. Write it on nanproof's functions and
        `nanproof.array_namespace`.
    *inputs : array_like
        NumPy arrays, lists or numbers. Floats are rounded to `dtype` and differentiated by.
        Integers and booleans are passed as they are.
    backends : sequence of str, optional
        Of "numpy", "torch", "jax", "tensorflow" (or "tf"), "array-api-strict" and "dask". By
        default, those of the first four that are installed.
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
        The tolerance of finite entries. By default `rtol` is 64 eps, and `atol` is `rtol` times
        the largest finite entry of the array. Infinities have to match exactly.
    static_shapes : bool
        Whether the mode "function" traces with the inputs' sizes. By default they are unknown,
        as in a model that takes any batch.
    allow_infinite_gradients : bool
        Whether to accept an infinite gradient on which all backends agree.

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
    _check_names("dtype", [dtype], list(FLOAT_TYPES))
    if not inputs:
        raise TypeError("assert_conformant needs at least one input for `fn`")
    arrays = {f"inputs[{n}]": _as_array(given, dtype, n) for n, given in enumerate(inputs)}
    varied = {name: x for name, x in arrays.items() if gradients and x.dtype.kind == "f"}
    call = Call("fn", dtype, arrays, {}, tuple(arrays), ("value",), np.zeros(()), varied)
    call = replace(call, static_shapes=static_shapes)
    targets, results = dict(_targets(backends, modes)), _Results(fn)
    standard = Standard(list(varied), allow_nan, allow_infinite_gradients, rtol, atol)
    complaints: list[str] = []
    for index, function in enumerate(results):
        outcomes = _outcomes(function, call, targets)
        if not outcomes:
            raise ValueError(f"no installed backend runs {backends=}, {modes=} and {dtype=}")
        found = list(standard.complaints(outcomes))
        if not static_shapes and _TRACES_UNKNOWN_SIZES in dict(found):
            traced = {_TRACES_UNKNOWN_SIZES: targets[_TRACES_UNKNOWN_SIZES]}
            outcomes |= _outcomes(function, replace(call, static_shapes=True), traced)
            if _TRACES_UNKNOWN_SIZES not in dict(standard.complaints(outcomes)):
                found.append((_TRACES_UNKNOWN_SIZES, _SIZES_ADVICE))
        complaints += [f"{target}{results.label(index)}: {words}" for target, words in found]
    if complaints:
        title = f"{getattr(fn, '__name__', 'fn')} is not conformant:"
        raise AssertionError("\n  ".join([title, *complaints]))


class _Results:
    """Takes apart a function that may return several arrays. Its first run shows how many."""

    def __init__(self, fn: Function) -> None:
        self._fn = fn
        self._count: int | None = None

    def __iter__(self) -> Iterator[Function]:
        yield self._only(0)
        yield from map(self._only, range(1, self._count or 1))

    def label(self, index: int) -> str:
        return f", result[{index}]" if (self._count or 1) > 1 else ""

    def _only(self, index: int) -> Function:
        def only(*arrays: Any) -> Any:
            returned = self._fn(*arrays)
            results = returned if isinstance(returned, tuple | list) and returned else [returned]
            if self._count is None:
                self._count = len(results)
            if len(results) != self._count:
                raise ValueError(f"`fn` gave {len(results)} results, but {self._count} before")
            return results[index]

        return only


def _outcomes(function: Function, call: Call, targets: dict[str, Target]) -> dict[str, Outcome]:
    """Make the call on each target that can, with its gradients where there are any."""
    outcomes = {}
    result: Array | None = None
    for name, target in targets.items():
        backend, own = _backends.load(target.framework.name)(target.mode.name, "cpu"), call
        if result is None:
            # The weights of the gradient need the shape of the result.
            outcome = attempt(backend, call, function)
            result = outcome.arrays["value"][0] if outcome.arrays else None
        if result is not None:
            if call.tangents and result.dtype.kind == "f" and "reverse" in target.mode.quantities:
                source = Source(np.random.default_rng(0), FLOAT_TYPES[call.dtype])
                weights = source.directions(result.shape)
                own = replace(call, quantities=_FIRST_ORDER, cotangent=weights)
            outcome = attempt(backend, own, function)
        if not outcome.not_run:
            outcomes[name] = outcome
    return outcomes


def _check_names(argument: str, given: Sequence[str], choices: Sequence[str]) -> None:
    if isinstance(given, str):
        raise TypeError(f"`{argument}` takes a sequence of names, such as [{given!r}]")
    for name in given:
        if name not in choices:
            raise ValueError(f"`{argument}` has the unknown name {name!r}; choose from {choices}")


def _as_array(given: Any, dtype: str, position: int) -> Array:
    array = np.asarray(given)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"input {position} has dtype {array.dtype}; pass real numbers or booleans")
    return FLOAT_TYPES[dtype].round(array) if array.dtype.kind == "f" else array


def _targets(
    backends: Sequence[str] | None, modes: Sequence[str] | None
) -> Iterator[tuple[str, Target]]:
    usable = {
        name: [mode for mode in framework.modes if mode.takes_any_function]
        for name, framework in FRAMEWORKS.items()
    }
    _check_names("backends", backends or (), [*usable, *BACKEND_ALIASES])
    if backends is not None:
        backends = [BACKEND_ALIASES.get(name, name) for name in backends]
    _check_names("modes", modes or (), list({m.name: 0 for own in usable.values() for m in own}))
    for name, framework in FRAMEWORKS.items():
        if backends is not None and name in backends and not framework.is_installed:
            raise ValueError(f"`backends` names {name!r}, which is not installed")
        if framework.is_installed and (
            framework.has_natives if backends is None else name in backends
        ):
            chosen = [mode for mode in usable[name] if modes is None or mode.name in modes]
            yield from ((f"{name}/{mode.name}", Target(framework, mode)) for mode in chosen)
