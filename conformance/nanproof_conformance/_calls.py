"""What passes between the runner and a worker: a call of a public function, and its outcome."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ._dtypes import Array

#: The modes of `nanproof.checks` that the suite uses.
Checks: TypeAlias = Literal["eager", "off"]

#: The result itself; the gradient of `sum(cotangent * result)`; the derivative of the result
#: along the tangents; and the derivative of that gradient along the tangents.
QUANTITIES = ("value", "reverse", "forward", "second")


def is_result(quantity: str) -> bool:
    """Say whether a quantity is shaped like the result. The others have a part for each input."""
    return quantity in ("value", "forward")


def chosen_result(result: Any, options: Mapping[str, Any]) -> Any:
    """Of the pair that some options make a function return, give the part that is checked."""
    if options.get("return_sign"):
        return result[0]
    return result[1] if options.get("return_weights") or options.get("return_entropy") else result


@dataclass(frozen=True)
class Call:
    """A call, in NumPy arrays. Floats are held in float64, and are exact in their dtypes."""

    function: str
    dtype: str
    arrays: Mapping[str, Array]
    options: Mapping[str, Any]
    #: The names of the arrays that are passed by position.
    positional: tuple[str, ...]
    quantities: tuple[str, ...]
    cotangent: Array
    #: One for each array to differentiate by.
    tangents: Mapping[str, Array]
    checks: Checks = "eager"
    #: The axis to split the arrays on, for the modes that use several devices.
    split: int | None = None
    #: The float arrays whose dtype is not `dtype`.
    other_dtypes: Mapping[str, str] = field(default_factory=dict)
    #: Whether a mode that traces with unknown sizes is to be told them.
    static_shapes: bool = False

    @property
    def signature(self) -> str:
        """Say what a compiled function depends on, so that calls which agree can share one."""
        kinds = [(name, array.shape, array.dtype.kind) for name, array in self.arrays.items()]
        settings = (self.options, self.quantities, list(self.tangents), self.checks, self.split)
        dtypes = (self.dtype, self.other_dtypes)
        return repr((self.function, dtypes, kinds, settings, self.static_shapes))

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` as a function of the arrays alone, in their order."""
        names, positional, options = tuple(self.arrays), self.positional, dict(self.options)

        def bound(*arrays: Any) -> Any:
            named = dict(zip(names, arrays, strict=True))
            keywords = {name: named[name] for name in names if name not in positional}
            result = function(*[named[name] for name in positional], **keywords, **options)
            return chosen_result(result, options)

        return bound


@dataclass
class Outcome:
    """What a call gave: for each quantity its arrays, in float64 or int64, and their dtypes."""

    arrays: dict[str, list[Array]] = field(default_factory=dict)
    dtypes: dict[str, list[str]] = field(default_factory=dict)
    #: The dtype that this backend's draws should have.
    index_dtype: str = "int64"
    #: An exception, a crash, or a broken promise such as a changed input.
    fault: str = ""
    #: Why the call was not made.
    not_run: str = ""
