"""The worked edge cases of `cases.toml`, as problems."""

import tomllib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from ._dtypes import FLOAT32, Array
from ._layouts import Layout
from ._oracle.evaluate import Exact
from ._problems import Problem, Samples
from ._records import LIMITS, Record

_RELATIVE = 5e-5
_OF_LARGEST_GRADIENT = 1e-6


@cache
def load() -> list[dict[str, Any]]:
    text = files(__package__).joinpath("cases.toml").read_text(encoding="utf-8")
    return list(tomllib.loads(text)["case"])


def _array(values: Any) -> Array:
    array = np.array(values)
    return FLOAT32.round(array) if array.dtype.kind == "f" else array


def _given(case: dict[str, Any]) -> dict[str, list[Exact]]:
    slack = case.get("atol", 0.0)
    value = np.array(case["value"])
    exact = (value == 0) | ~np.isfinite(value)
    allowed = np.where(exact, 0, _RELATIVE * np.abs(value) + slack)
    gradients = []
    for gradient in map(np.array, case["gradients"]):
        size = np.abs(gradient)
        allowed_here = _RELATIVE * size + slack + _OF_LARGEST_GRADIENT * size.max()
        if not np.isnan(value).any():
            allowed_here = np.nan_to_num(allowed_here)
        gradients.append(Exact.of(gradient, allowed_here / LIMITS["reverse"]))
    return {"value": [Exact.of(value, allowed / LIMITS["value"])], "reverse": gradients}


def _form(case: dict[str, Any]) -> str:
    return repr((case.get("options"), [(a.shape, a.dtype) for a in map(np.array, case["args"])]))


def cases(record: Record) -> Iterator[Problem]:
    """Yield each case of a function as a call of its own, shaped just as it is written."""
    # Cases that can share a compiled function come one after the other.
    for case in sorted((case for case in load() if case["call"] == record.name), key=_form):
        options = dict(case.get("options", {}))
        arguments = dict(zip(record.parameters, case["args"], strict=False))
        arguments |= {k: options.pop(k) for k, v in list(options.items()) if isinstance(v, list)}
        arrays = {name: _array(values) for name, values in arguments.items()}
        cotangent = _array(case["cotangent"])
        if record.form == "entry" and cotangent.ndim and "reduction" not in options:
            # The oracle takes these entry by entry.
            layout = Layout(np.arange(len(cotangent)))
        else:
            arrays = {name: array[None] for name, array in arrays.items()}
            cotangent, layout = cotangent[None], Layout(np.array(0))
        by = list(arrays)[: len(case["gradients"])]
        tangents = {name: np.ones_like(arrays[name]) for name in by}
        samples = Samples(record, FLOAT32, arrays, options, cotangent, tangents)
        yield Problem("cases", case["name"], samples, layout, given=_given(case))
