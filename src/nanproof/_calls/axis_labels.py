"""Refuse pandas and xarray arguments whose labels disagree with the pairing by position."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

# What the last two axes of attention's arguments count.
_ATTENTION = {
    "query": {-2: "queries", -1: "features"},
    "key": {-2: "keys", -1: "features"},
    "value": {-2: "keys", -1: "outputs"},
    "where": {-2: "queries", -1: "keys"},
    "bias": {-2: "queries", -1: "keys"},
}


class _Axis(NamedTuple):
    argument: str
    place: int  # counted from the end
    size: int
    name: object  # "index", "columns" or an xarray dimension
    is_dimension: bool
    labels: Any  # a pandas index; None for a dimension with no coordinate

    def __str__(self) -> str:
        kind = f"dimension {self.name!r}" if self.is_dimension else f"the {self.name}"
        return f"{kind} of `{self.argument}`"


def labelled_types() -> tuple[type, ...]:
    pandas, xarray = sys.modules.get("pandas"), sys.modules.get("xarray")
    of_pandas = () if pandas is None else (pandas.Series, pandas.DataFrame)
    return of_pandas if xarray is None else (*of_pandas, xarray.DataArray, xarray.Variable)


def check_labels(named: Mapping[str, object]) -> None:
    """Raise a ValueError if two arguments are labelled differently along axes that are paired."""
    if not (kinds := labelled_types()):
        return
    labelled = [name for name, value in named.items() if isinstance(value, kinds)]
    if len(labelled) < 2:
        return
    axes = [axis for name in labelled for axis in _axes(name, named[name])]
    conflicts = [next(_conflicts(axes, roles), None) for roles in _readings(named, axes)]
    if conflicts and all(conflicts):
        raise ValueError(
            f"{conflicts[0]}, but entries are paired by position. Put the arguments in one order "
            "with `align`, `reindex` or `transpose`, or pass `.to_numpy()` of one to ignore labels."
        )


def _axes(argument: str, array: Any) -> Iterator[_Axis]:
    is_xarray = hasattr(type(array), "dims")
    names = array.dims if is_xarray else ("index", "columns")[: array.ndim]
    indexes = getattr(array, "indexes", {}) if is_xarray else {n: getattr(array, n) for n in names}
    for place, name in enumerate(names, -array.ndim):
        yield _Axis(argument, place, array.shape[place], name, is_xarray, indexes.get(name))


def _readings(named: Mapping[str, Any], axes: list[_Axis]) -> Iterator[list[object]]:
    """Each way that the call may pair the axes: those that get the same role are paired."""
    if "query" in named:
        yield [_ATTENTION.get(a.argument, {}).get(a.place, a.place) for a in axes]
    elif "class_weight" in named:
        # Any axis of the scores may hold the classes, if the other arguments' sizes fit.
        shape = tuple(np.shape(next(iter(named.values()))))
        for classes in range(-1, -len(shape) - 1, -1):
            places = [_place_in_scores(a, named[a.argument].ndim, shape, classes) for a in axes]
            if all(_fits(a, place, shape) for a, place in zip(axes, places, strict=True)):
                yield [*places]
    else:
        yield [a.place for a in axes]


def _place_in_scores(axis: _Axis, rank: int, shape: tuple[int, ...], classes: int) -> int:
    if axis.argument == "class_weight":
        return classes
    lacks_classes = axis.argument in ("target", "sample_weight") and rank < len(shape)
    return axis.place - 1 if lacks_classes and axis.place <= classes else axis.place


def _fits(axis: _Axis, place: int, shape: tuple[int | None, ...]) -> bool:
    return -place <= len(shape) and (axis.size == 1 or shape[place] in (axis.size, None))


def _conflicts(axes: list[_Axis], roles: list[object]) -> Iterator[str]:
    by_role = defaultdict(list)
    for axis, role in zip(axes, roles, strict=True):
        by_role[role].append(axis)
    for paired in by_role.values():
        # An axis that is broadcast has no order to get wrong.
        longest = max(axis.size for axis in paired)
        for a, b in combinations([axis for axis in paired if axis.size == longest], 2):
            if a.is_dimension and b.is_dimension and a.name != b.name:
                yield f"The axes differ: {a} is in the place of {b}"
            elif a.labels is not None and b.labels is not None and not a.labels.equals(b.labels):
                yield f"The labels differ between {a} and {b}"
