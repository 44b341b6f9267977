"""Build dataclasses from parsed JSON, holding each value to its annotation."""

import inspect
import math
import reprlib
import sys
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

_Record = TypeVar("_Record")

#: For each plain annotation, the types that JSON may give for it, and how to name them.
_PLAIN: dict[Any, tuple[tuple[type, ...], str]] = {
    str: ((str,), "a string"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    list: ((list,), "a list"),
}
_OBJECT = ((dict,), "an object")

_signature = cache(inspect.signature)


def typed(kind: type[_Record], data: object) -> _Record:
    """Return `data` as a `kind`, less any unknown keys. A TypeError names what does not fit."""
    return cast(_Record, _read(kind, data, ""))


def _read(kind: Any, value: Any, path: str) -> Any:
    origin, parameters = get_origin(kind) or kind, get_args(kind)
    if origin is UnionType:
        (other,) = set(parameters) - {NoneType}
        return None if value is None else _read(other, value, path)
    types, wanted = _PLAIN.get(origin, _OBJECT)
    if type(value) not in types:
        raise TypeError(f"{path or 'the file'} is {reprlib.repr(value)}, not {wanted}")
    if type(value) is float and not math.isfinite(value):
        raise TypeError(f"{path} is {value}, which JSON cannot hold")
    if type(value) is int and origin is float and abs(value) > sys.float_info.max:
        raise TypeError(f"{path} is {reprlib.repr(value)}, which is too large")
    if origin is str:  # a lone surrogate cannot be written or printed
        return value.encode(errors="backslashreplace").decode()
    if origin is list:
        return [_read(parameters[0], item, f"{path}[{n}]") for n, item in enumerate(value)]
    if origin is dict:
        return {
            _read(str, key, path): _read(parameters[1], item, f"{path}[{key!r}]")
            for key, item in value.items()
        }
    return value if origin in _PLAIN else _read_record(kind, value, path)


def _read_record(kind: Any, data: dict[str, Any], path: str) -> Any:
    fields = {}
    for name, field in _signature(kind).parameters.items():
        if name in data:
            fields[name] = _read(field.annotation, data[name], f"{path}.{name}".lstrip("."))
        elif field.default is field.empty:
            raise TypeError(f"{path or 'the file'} has no {name!r}")
    return kind(**fields)
