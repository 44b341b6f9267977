"""Type aliases shared by the whole package."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from nanproof._core.arrays import Array as Array
from nanproof._core.arrays import Namespace as Namespace

# One framework's own array, in the code that is written for it.
Tensor: TypeAlias = Any
# Whatever a user may pass.
ArrayLike: TypeAlias = Any


class Shaped(Protocol):
    @property
    def shape(self) -> Any: ...


# A public function returns its input's type, or a NumPy array for numbers and lists.
if TYPE_CHECKING:
    import typing_extensions

    ArrayT = typing_extensions.TypeVar("ArrayT", bound=Shaped, default=NDArray[Any])
else:
    ArrayT = TypeVar("ArrayT", bound=Shaped)

Input: TypeAlias = ArrayT | float | Sequence[Any]
# One of several inputs, where a NumPy array gives way to a framework's.
MixedInput: TypeAlias = ArrayT | float | Sequence[Any] | NDArray[Any] | np.generic

Axis: TypeAlias = int | tuple[int, ...] | None

# A size is None where a TensorFlow graph does not know it yet.
Shape: TypeAlias = tuple[int | None, ...]
