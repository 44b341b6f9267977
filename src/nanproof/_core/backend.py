"""What the formulas need of a framework, beyond the array API standard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nanproof._core.dtypes import FLOATS
from nanproof._core.host import host_array, refuse
from nanproof._core.typing import Array, ArrayLike, Namespace, Shape

if TYPE_CHECKING:
    from nanproof._core.op import Task


class Backend:
    """A framework. The defaults suit any library that follows the array API standard.

    Row operations work along the last axis and keep it.
    """

    name: str
    xp: Namespace
    # Holds 32 random bits.
    word_dtype = "uint32"

    # Arrays in and out

    def dense(self, name: str, array: Array) -> Array:
        """One of the framework's own arrays, ready for `xp`; raises if it is sparse or ragged."""
        return array

    def plain_float(self, value: ArrayLike) -> str | None:
        """The dtype of a dense float array of rank 1 or more. None is right for any value."""
        return None

    def from_host(self, name: str, value: ArrayLike, dtype: str | None, like: Array) -> Array:
        """Numbers, lists or a NumPy array on the device of `like`.

        `dtype` is a dtype's name, None to keep the data's own, or "mask" to make integers bool.
        """
        array = host_array(name, value)
        own = array.dtype.name
        if array.dtype.kind not in "biu" and own not in FLOATS:
            refuse(name, f"of dtype {own}", f"pass real numbers: {', '.join(FLOATS)} or integers")
        if dtype == "mask":
            dtype = own if own in FLOATS and array.size else "bool"
        with np.errstate(all="ignore"):
            return self.from_numpy(array.astype(dtype or own, copy=False), like)

    def from_numpy(self, array: Any, like: Array) -> Array:
        return self.xp.asarray(array, device=like.device)

    def finish(self, result: Array) -> Array:
        """A result as the user gets it."""
        return result

    def run(self, task: Task, arrays: Sequence[Array | None]) -> Array:
        """Run a task by the fastest route that obeys the rules."""
        with np.errstate(all="ignore"):
            return task.evaluate(self, *arrays)

    # Dtypes

    def dtype_of(self, array: Array) -> str:
        return str(array.dtype).rpartition(".")[2]

    def cast(self, array: Array, dtype: str) -> Array:
        if self.dtype_of(array) == dtype:
            return array
        return self.xp.astype(array, getattr(self.xp, dtype))

    def default_float(self) -> str:
        return "float64"

    def index_dtype(self) -> str:
        return "int64"

    def is_number(self, array: Array) -> bool:
        """Whether this array stands for a Python number, and so does not promote."""
        return False

    # Shapes

    def shape(self, array: Array) -> Shape | None:
        """The shape as far as it is known before running; None if the rank is not."""
        return tuple(array.shape)

    def sizes(self, array: Array) -> Sequence[Any]:
        """The shape, with a scalar array for each size that is not known before running."""
        return tuple(array.shape)

    def length(self, array: Array) -> Any:
        """The size of the last axis."""
        return array.shape[-1]

    def may_be_empty(self, array: Array) -> bool:
        """Whether the last axis could have size 0."""
        shape = self.shape(array)
        return shape is None or shape[-1] is None or shape[-1] == 0

    def reshape_like(self, array: Array, like: Array) -> Array:
        return self.xp.reshape(array, like.shape)

    def broadcast_pair(self, a: Array, b: Array) -> tuple[Array, Array]:
        if a.shape == b.shape:
            return a, b
        a, b = self.xp.broadcast_arrays(a, b)
        return a, b

    def move_axis(self, array: Array, source: int, destination: int) -> Array:
        return self.xp.moveaxis(array, source, destination)

    def contiguous(self, array: Array) -> Array:
        return array

    def arange(self, count: Any, like: Array) -> Array:
        """The indices below `count`, fit to combine with `like`."""
        return self.xp.arange(count, device=like.device)

    # Arithmetic

    def constant(self, array: Array) -> Array:
        """The same values, with no derivative."""
        return array

    def divide(self, array: Array, divisor: Array) -> Array:
        """The quotient by a divisor that is a constant, and not 0."""
        return array / divisor

    def expm1(self, array: Array) -> Array:
        return self.xp.expm1(array)

    def sign(self, array: Array) -> Array:
        """Unspecified at NaN."""
        return self.xp.sign(array)

    def matmul(self, a: Array, b: Array) -> Array:
        """The product at the full precision of the operands' dtype."""
        return self.xp.matmul(a, b)

    def sum(self, array: Array) -> Array:
        """Row sums that stay accurate for long rows."""
        return self.xp.sum(array, axis=-1, keepdims=True)

    def running_sum(self, array: Array) -> Array:
        return self.xp.cumulative_sum(array, axis=-1)

    def max(self, array: Array) -> Array:
        """Row maxima, 0 for rows of length 0. NaN may or may not be passed over."""
        if array.shape[-1] == 0:
            return self.sum(array)
        return self.xp.max(array, axis=-1, keepdims=True)

    def argmax(self, array: Array) -> Array:
        """The index of each row's first maximum, 0 for rows of length 0."""
        if array.shape[-1] == 0:
            return self.cast(self.sum(array), self.index_dtype())
        return self.xp.argmax(array, axis=-1, keepdims=True)

    def one_at(self, index: Array, like: Array) -> Array:
        """True at `index` in each row of `like`."""
        return self.xp.equal(self.arange(self.length(like), like), index)

    def take(self, array: Array, indices: Array) -> Array:
        """Each row's entries at its `indices`, which are in range."""
        return self.xp.take_along_axis(array, indices, axis=-1)

    def pick(self, array: Array, index: Array) -> Array:
        """Each row's entry at `index`, which is in range unless the rows are empty."""
        # A gather would collect the whole of a row that is split between machines.
        return self.sum(self.xp.where(self.one_at(index, array), array, 0.0))

    # Value checks and randomness

    def truth(self, flag: Array) -> bool | None:
        """The value of a 0-d bool array; None if it is not known yet."""
        return bool(flag)

    def assert_in_graph(self, result: Array, flag: Array, message: str) -> Array:
        """`result`, in compiled code that fails where `flag` is false, if the framework can."""
        return result

    def fresh_key(self, like: Array) -> Array:
        """Two random words from the framework's global generator."""
        return self.from_numpy(np.random.randint(2**32, size=2, dtype=np.uint32), like)  # noqa: NPY002

    def key_words(self, seed: Array) -> Array | None:
        """The two words of one of the framework's own random keys; None for any other array."""
        return None
