"""Type aliases shared by the whole package."""

from typing import Any, TypeAlias

# No static type covers the arrays of four frameworks.
Array: TypeAlias = Any
ArrayLike: TypeAlias = Any
Namespace: TypeAlias = Any

Axis: TypeAlias = int | tuple[int, ...] | None

# A size is None where a TensorFlow graph does not know it yet.
Shape: TypeAlias = tuple[int | None, ...]
