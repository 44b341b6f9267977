"""Find the user's own line in a stack."""

import functools
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Literal

Frame = tuple[str, int, str]  # file, line, function
Owner = Literal["tracer", "nanproof", "framework", "library", "user"]

_HERE = Path(__file__).parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_FRAMEWORKS = {"jax", "jaxlib", "keras", "numpy", "tensorflow", "torch"}
_FRAMEWORKS |= {"array_api_compat", "optree"}
# Every operation of a patched model is called from these, whether or not nanproof serves it.
_PASS_THROUGH = {"_coverage.py", "_inference.py", "_mode.py", "_patch.py"}
# Keras counts as a framework, but these parts of it hold formulas, as a library does.
_KERAS_PARTS = re.compile(
    r"keras.src.(activations|constraints|layers(?!.layer\.py)|losses|optimizers|regularizers)\b"
)
_SYNONYMS = {
    "add_v2": "add",
    "arccos": "acos",
    "arcsin": "asin",
    "arctanh": "atanh",
    "convert_element_type": "cast",
    "divide": "div",
    "mat_mul": "matmul",
    "multiply": "mul",
    "power": "pow",
    "real_div": "div",
    "safe_softmax": "softmax",
    "subtract": "sub",
    "to_copy": "cast",
    "true_divide": "div",
}


@dataclass(frozen=True)
class Site:
    """Where an operation was asked for."""

    filename: str
    lineno: int
    function: str | None = None  # the nanproof function that the line called
    inside: Frame | None = None  # the innermost line of another library that the line called
    layer: str | None = None  # the path of the innermost torch module, Keras layer or JAX scope
    is_patchable: bool = False  # whether a torch module that the user did not write asked for it
    is_alarm: bool = field(default=False, compare=False)  # see `_formulas/overflow.py`


NOWHERE = Site("<unknown>", 0)


def operation_name(name: str) -> str:
    """Spell a framework's name for an operation as the other frameworks' are spelled."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
    return _SYNONYMS.get(name, name)


@functools.cache
def owner_of(filename: str) -> Owner:
    """Tell whose code a file holds."""
    path = Path(filename)
    if path.is_relative_to(_HERE) or (path.is_relative_to(_HERE.parent) and path.stem == "_watch"):
        return "tracer"
    if path.parent == _HERE.parent / "torch" and path.name in _PASS_THROUGH:
        return "framework"
    if path == _HERE.parent / "_calls" / "repeats.py":  # it only hands a call on
        return "framework"
    if path.is_relative_to(_HERE.parent):
        return "nanproof"
    for folder, package in zip(path.parts, path.parts[1:], strict=False):
        if folder in ("site-packages", "dist-packages"):
            return "framework" if package in _FRAMEWORKS else "library"
    is_generated = filename.startswith(("<frozen ", "<__array_function__"))
    return "framework" if is_generated or path.is_relative_to(_STANDARD_LIBRARY) else "user"


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the live frames, from `frame` or the caller's outwards."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def describe(frames: Iterable[FrameType]) -> Iterator[Frame]:
    return ((f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames)


def keras_layer(frames: Iterable[FrameType]) -> str | None:
    """Return the path of the innermost Keras layer that is being called."""
    keras = sys.modules.get("keras")
    for frame in frames if keras else ():
        layer = frame.f_locals.get("self") if frame.f_code.co_name == "__call__" else None
        if keras and isinstance(layer, keras.Layer):
            return str(layer.path or layer.name)
    return None


def find_site(frames: Iterable[Frame], layer: str | None = None) -> Site:
    """Return the innermost line of the user's own.

    If the explained function is all library code, that is the library's line; if it is all
    framework code, the line that called `explain`.
    """
    function = inside = in_keras = None
    is_alarm = False
    outermost: Frame = ("<unknown>", 0, "")
    for outermost in frames:
        filename, lineno, name = outermost
        owner = owner_of(filename)
        if owner == "user":
            return Site(filename, lineno, function, inside or in_keras, layer, is_alarm=is_alarm)
        if owner == "library" and inside is None:
            inside = outermost
        elif owner == "framework" and in_keras is None and _KERAS_PARTS.search(filename):
            in_keras = outermost
        elif owner == "nanproof" and inside is None:
            is_alarm, name = is_alarm or name == "_alarm", name.removeprefix("_strict_")
            if function is None or name in getattr(sys.modules["nanproof"], "__all__", ()):
                function = name
        elif owner == "tracer" and name == "_investigate" and inside is not None:
            break
    filename, lineno, _ = inside or outermost
    return Site(filename, lineno, function, None, layer, is_alarm=is_alarm)
