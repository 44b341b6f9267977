"""Check a user's own function for agreement between backends and modes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from . import _backends
from ._attempt import attempt
from ._calls import Call, Outcome
from ._dtypes import FLOAT_TYPES, Array
from ._inputs import Source
from ._matrix import FRAMEWORKS, Mode

_FIRST_ORDER = ("value", "reverse")
#: The default tolerance, in units of the result's eps.
_EPS_ALLOWED = 64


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
) -> None:
    """Assert that a function gives the same values and gradients on every backend and mode.

    `fn` runs on the CPU, in this process. Each result is compared with the first: NumPy's for
    values, and for gradients that of the first framework that has them.

    Parameters
    ----------
    fn : callable
        Takes one array for each input and returns one array. Write it on nanproof's functions
        and `nanproof.array_namespace`.
    *inputs : array_like
        NumPy arrays, lists or numbers. Floats are rounded to `dtype` and differentiated by.
        Integers and booleans are passed as they are.
    backends : sequence of str, optional
        Of "numpy", "torch", "jax", "tensorflow", "array-api-strict" and "dask". By default,
        those of the first four that are installed.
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

    Raises
    ------
    AssertionError
        Naming each backend and mode that raised, gave a NaN or differed, and the first entry.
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
    outcomes: dict[str, Outcome] = {}
    result: Array | None = None
    for name, mode in _targets(backends, modes):
        backend = _backends.load(name)(mode.name, "cpu")
        call = Call("fn", dtype, arrays, {}, tuple(arrays), ("value",), np.zeros(()), {})
        if result is None:
            # The weights of the gradient need the shape of the result.
            outcome = attempt(backend, call, fn)
            result = outcome.arrays["value"][0] if outcome.arrays else None
        if result is not None:
            if varied and result.dtype.kind == "f" and "reverse" in mode.quantities:
                weights = Source(np.random.default_rng(0), FLOAT_TYPES[dtype]).directions(
                    result.shape
                )
                call = Call("fn", dtype, arrays, {}, tuple(arrays), _FIRST_ORDER, weights, varied)
            outcome = attempt(backend, call, fn)
        if not outcome.not_run:
            outcomes[f"{name}/{mode.name}"] = outcome
    if not outcomes:
        raise ValueError(f"no installed backend runs {backends=}, {modes=} and {dtype=}")
    if complaints := list(_complaints(outcomes, list(varied), allow_nan, rtol, atol)):
        title = f"{getattr(fn, '__name__', 'fn')} is not conformant:"
        raise AssertionError("\n  ".join([title, *complaints]))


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
) -> Iterator[tuple[str, Mode]]:
    # The other modes need a process, or devices, of their own.
    usable = {
        name: [mode for mode in framework.modes if not (mode.environment or mode.splits)]
        for name, framework in FRAMEWORKS.items()
    }
    _check_names("backends", backends or (), list(usable))
    _check_names("modes", modes or (), list({m.name: 0 for own in usable.values() for m in own}))
    for name, framework in FRAMEWORKS.items():
        if backends is not None and name in backends and not framework.is_installed:
            raise ValueError(f"`backends` names {name!r}, which is not installed")
        if framework.is_installed and (
            framework.has_natives if backends is None else name in backends
        ):
            yield from ((name, m) for m in usable[name] if modes is None or m.name in modes)


def _first(marked: Array) -> tuple[tuple[int, ...], str]:
    index = tuple(int(i) for i in np.argwhere(marked)[0])
    count = int(marked.sum())
    place = f" at {list(index)}" if index else ""
    return index, place + (f" and {count - 1} more" if count > 1 else "")


def _complaints(
    outcomes: dict[str, Outcome],
    varied: list[str],
    allow_nan: bool,
    rtol: float | None,
    atol: float | None,
) -> Iterator[str]:
    references: dict[str, tuple[str, Array, str]] = {}
    for target, outcome in outcomes.items():
        if outcome.fault:
            yield f"{target}: {outcome.fault}"
            continue
        labels = {"value": ["the value"], "reverse": [f"the gradient by {x}" for x in varied]}
        for quantity, parts in outcome.arrays.items():
            for label, got, dtype in zip(
                labels[quantity], parts, outcome.dtypes[quantity], strict=True
            ):
                # The default integer differs by framework.
                kind = "integer" if got.dtype.kind in "iu" else dtype
                other, want, other_kind = references.setdefault(label, (target, got, kind))
                if not allow_nan and np.isnan(got).any():
                    yield f"{target}: {label} is NaN{_first(np.isnan(got))[1]}"
                elif (got.shape, kind) != (want.shape, other_kind):
                    forms = f"{kind} {got.shape}, but {other_kind} {want.shape}"
                    yield f"{target}: {label} is {forms} on {other}"
                elif (differs := _differs(got, want, dtype, rtol, atol)).any():
                    index, place = _first(differs)
                    values = f"{got[index]!s}, but {want[index]!s}"
                    yield f"{target}: {label} differs{place}: {values} on {other}"


def _differs(got: Array, want: Array, dtype: str, rtol: float | None, atol: float | None) -> Array:
    if dtype not in FLOAT_TYPES:
        return np.asarray(got != want)
    got, want = got.astype(np.float64), want.astype(np.float64)
    rtol = _EPS_ALLOWED * FLOAT_TYPES[dtype].eps if rtol is None else rtol
    if atol is None:
        atol = max(rtol * np.abs(want[np.isfinite(want)]).max(initial=0), FLOAT_TYPES[dtype].tiny)
    with np.errstate(all="ignore"):
        return np.asarray(~np.isclose(got, want, rtol, atol, equal_nan=True))
