"""What the formulas need of a framework, beyond the array API standard."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nanproof._core.dtypes import FLOATS, HALF_OVERFLOW, working
from nanproof._core.host import host_array, refuse
from nanproof._core.op import Op, Task
from nanproof._core.routes import FastRoute, choose
from nanproof._core.typing import Array, ArrayLike, Namespace, Shape, Tensor


def is_python_number(value: object) -> bool:
    return type(value) is float or type(value) is int


class Backend:
    """A framework. The defaults suit any library that follows the array API standard.

    Row operations work along the last axis and keep it.
    """

    name: str
    xp: Namespace
    # Holds 32 random bits.
    word_dtype = "uint32"
    # Whether a graph may learn a size only when it runs.
    has_late_sizes = False
    # Whether a formula has to carry the terms that only a second derivative needs.
    has_second_derivatives = True
    # The fastest first.
    routes: Sequence[FastRoute] = ()
    # Routes to the framework's own operations.
    fused_attention: FastRoute | None = None
    plain_select: FastRoute | None = None
    # The route that runs an output layer a chunk of rows at a time.
    in_chunks: FastRoute | None = None
    # The route that runs a formula without those terms, until a second derivative is taken.
    to_first_order: FastRoute | None = None

    def namespace(self) -> Namespace:
        """`xp` as the user gets it."""
        return self.xp

    # Arrays in and out

    def dense(self, name: str, array: Array) -> Array:
        """One of the framework's own arrays, ready for `xp`; raises if it is sparse or ragged."""
        return array

    def plain_float(self, value: ArrayLike) -> str | None:
        """The dtype of a dense float array of rank 1 or more. None is right for any value."""
        return None

    def is_plain(self, value: ArrayLike, dtype: str, shape: Shape) -> bool:
        """Whether this is a dense array of a dtype and shape. False is right for any value."""
        return False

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

    def is_tracing_host_data(self) -> bool:
        """Whether a compiler is tracing NumPy too, so that host data cannot be looked at."""
        return False

    def from_numpy(self, array: Any, like: Array) -> Array:
        return self.xp.asarray(array, device=like.device)

    def beside(self, array: Array, like: Array) -> Array:
        """One of the framework's own arrays, fit to combine with `like`."""
        return array

    def finish(self, result: Array) -> Tensor:
        """A result as the user gets it."""
        return result

    # Running a task

    def run(self, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
        """Run a task by the fastest route that obeys the rules."""
        return choose("forward", self.routes, type(self).evaluate, self, task, arrays)

    def evaluate(self, task: Task, arrays: Sequence[ArrayLike]) -> Tensor:
        """Run a task's formula as plain array operations."""
        operands = [self.operand(task, array, arrays[0]) for array in arrays]
        result: Tensor = self.apply(task.op, *operands, *task.options)
        if isinstance(result, tuple):
            return tuple(self.narrow(part, task.dtype) for part in result)
        if task.squeeze:
            result = self.xp.squeeze(result, axis=-1)
        elif task.axis not in (None, -1) and not task.scalar:
            result = self.contiguous(self.move_axis(result, -1, task.axis or -1))
        return self.narrow(result, task.dtype)

    def operand(self, task: Task, array: ArrayLike, first: Array) -> Tensor:
        """One of a task's arrays as its formula takes it."""
        if array is None:
            return None
        if is_python_number(array):
            return self.number(array, task, first)
        if self.dtype_of(array) in FLOATS:
            array = self.widen(array, working(task.dtype), first)
        return array if task.axis is None else self.to_last(array, task.axis)

    def widen(self, array: Array, dtype: str, first: Array) -> Array:
        return self.cast(array, dtype)

    def number(self, value: float, task: Task, like: Array) -> Array:
        """A Python number of a task as a 0-d array, so that a new value compiles nothing anew."""
        dtype = working(task.dtype) if isinstance(value, float) else self.index_dtype()
        return self.from_host("", value, dtype, like)

    def nearest_integer(self, value: float, like: Array) -> ArrayLike:
        """A Python number rounded, with ties to even, as a number or a 0-d array of a task."""
        return round(value)

    def apply(self, op: Op, *arguments: Any) -> Array:
        """An op as one step of a formula. A backend may use one of the op's other forms."""
        result: Array = op.formula(self, *arguments)
        return result

    def narrow(self, result: Tensor, dtype: str) -> Tensor:
        """A result in its own dtype. What overflows in the cast passes no gradient back."""
        if dtype not in HALF_OVERFLOW or self.dtype_of(result) not in FLOATS:
            return result
        xp, value = self.xp, self.stop_gradient(result)
        overflows = (xp.abs(value) >= HALF_OVERFLOW[dtype]) & xp.isfinite(value)
        return self.cast(xp.where(overflows, value, result), dtype)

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

    def product_dtype(self, dtype: str, like: Array) -> str:
        """The dtype in which the framework's own linear layer would multiply such operands."""
        return dtype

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

    def late_shape(self, array: Array) -> tuple[Sequence[Any], Any]:
        """The sizes and the rank. If that is unknown, they start with 1s for axes that may lack."""
        return self.sizes(array), len(self.sizes(array))

    def assert_shape(
        self, flag: Any, message: str, shown: Array, arrays: list[Array]
    ) -> list[Array]:
        """`arrays`, in a graph that fails before it uses any where `flag` is false."""
        raise NotImplementedError

    def length(self, array: Array) -> Any:
        """The size of the last axis."""
        return array.shape[-1]

    def may_be_empty(self, array: Array) -> bool:
        """Whether the last axis could have size 0."""
        shape = self.shape(array)
        return shape is None or shape[-1] is None or shape[-1] == 0

    def same_shape(self, a: Array, b: Array) -> bool:
        """Whether two arrays are known to have one shape."""
        return bool(a.shape == b.shape)

    def reshape_like(self, array: Array, like: Array) -> Array:
        return self.xp.reshape(array, like.shape)

    def flatten(self, array: Array) -> Array:
        return self.xp.reshape(array, (-1,))

    def broadcast_pair(self, a: Array, b: Array) -> tuple[Array, Array]:
        if self.same_shape(a, b):
            return a, b
        a, b = self.xp.broadcast_arrays(a, b)
        return a, b

    def move_axis(self, array: Array, source: int, destination: int) -> Array:
        return self.xp.moveaxis(array, source, destination)

    def to_last(self, array: Array, axis: int) -> Array:
        """A view of `array` with `axis`, counted from the end, moved there."""
        if axis == -1 or self.shape(array) == ():
            return array
        return self.move_axis(self.with_leading_axes(array, -axis), axis, -1)

    def with_axis(self, array: Array, axis: int) -> Array:
        """`array` with a new axis of size 1."""
        return self.xp.expand_dims(array, axis=axis)

    def with_leading_axes(self, array: Array, rank: int) -> Array:
        """`array` with leading axes of size 1, as broadcasting would give it, up to `rank`."""
        shape = self.shape(array)
        for _ in range(0 if shape is None else rank - len(shape)):
            array = self.xp.expand_dims(array, axis=0)
        return array

    def contiguous(self, array: Array) -> Array:
        return array

    def arange(self, count: Any, like: Array) -> Array:
        """The indices below `count`, fit to combine with `like`."""
        return self.xp.arange(count, device=like.device)

    # Arithmetic

    def stop_gradient(self, array: Array) -> Array:
        """The same values, with no derivative."""
        return array

    def may_move(self, array: Array) -> bool:
        """Whether a derivative may be taken through `array`. True is right for any."""
        return type(self).stop_gradient is not Backend.stop_gradient

    def change(self, array: Array) -> Array:
        """0, with the derivatives of `array`. It may be NaN where that is not finite."""
        return array - self.stop_gradient(array)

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

    def sum_all(self, array: Array) -> Array:
        return self.xp.sum(array)

    def max_all(self, array: Array) -> Array:
        """The largest of numbers that are at least 0, and 0 if there are none."""
        return self.xp.reshape(self.max(self.flatten(array)), ())

    def sum_to(self, gradient: Array, shape: Sequence[int], dtype: str) -> Array:
        """The gradient of an operand, from that of a broadcast copy of it."""
        own = tuple(gradient.shape)
        if own != tuple(shape):
            padded = (1,) * (len(own) - len(shape)) + tuple(shape)
            axes = tuple(i for i, n in enumerate(padded) if n != own[i])
            gradient = self.xp.reshape(self.xp.sum(gradient, axis=axes), tuple(shape))
        return self.cast(gradient, dtype)

    def any(self, array: Array) -> Array:
        return self.xp.any(array, axis=-1, keepdims=True)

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

    def first(self, flags: Array) -> Array:
        """The index of each row's first true entry, and 0 if it has none."""
        return self.argmax(self.cast(flags, "float32"))

    def one_at(self, index: Array, like: Array) -> Array:
        """True at `index` in each row of `like`."""
        return self.xp.equal(self.arange(self.length(like), like), index)

    def up_to(self, index: Array, like: Array) -> Array:
        """True at `index` and before it, in each row of `like`."""
        return self.arange(self.length(like), like) <= index

    def is_index(self, index: Array, like: Array) -> Array:
        """True where `index` is in range for the rows of `like`."""
        length: int = self.length(like)
        return (index >= 0) & (index < length)

    def look_up(self, table: Array, index: Array) -> Array:
        """The entries of one row that all rows share, at indices in range or else 0."""
        xp, flat = self.xp, self.flatten(table)
        if self.may_be_empty(flat):
            flat = xp.concat([flat, self.sum(flat)], axis=0)
        return self.reshape_like(xp.take(flat, self.flatten(index), axis=0), index)

    def take(self, array: Array, indices: Array) -> Array:
        """Each row's entries at its `indices`, which are in range."""
        return self.xp.take_along_axis(array, indices, axis=-1)

    def pick(self, array: Array, index: Array) -> Array:
        """Each row's entry at `index`, which is in range unless the rows are empty."""
        # A gather would collect the whole of a row that is split between machines.
        return self.sum(self.xp.where(self.one_at(index, array), array, 0.0))

    # Decompositions, of constant and finite matrices

    def eigh(self, a: Array) -> tuple[Array, Array]:
        values, vectors = self.xp.linalg.eigh(a)
        return values, vectors

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        left, values, right = self.xp.linalg.svd(a, full_matrices=False)
        return left, values, right

    def determinant(self, a: Array) -> Array:
        volume: Array = self.xp.linalg.det(a)
        return volume

    # Segments. One `index`, which is in range, serves every row.

    def gather(self, array: Array, index: Array) -> Array:
        return self.xp.take(array, index, axis=-1)

    def scatter_sum(self, array: Array, index: Array, count: Any) -> Array:
        """Rows of `count` sums, each of the entries with that index, added in any order."""
        raise NotImplementedError

    def scatter_max(self, array: Array, index: Array, count: Any) -> Array:
        """As `scatter_sum`, of constants that are not NaN. It is unspecified where none go."""
        raise NotImplementedError

    # Value checks and randomness

    def truth(self, flag: Array) -> bool | None:
        """The value of a 0-d bool array; None if it is not known yet."""
        return bool(flag)

    def is_known_false(self, flags: Array) -> bool:
        """Whether no flag is set, if that can be told with no wait. False is right for any."""
        return False

    def has_nan(self, array: Array) -> bool | None:
        """Whether any entry is NaN; None if that is not known yet."""
        return self.truth(self.xp.any(self.xp.isnan(array)))

    def assert_in_graph(self, result: Array, flag: Array, message: str) -> Array:
        """`result`, in compiled code that fails where `flag` is false, if the framework can."""
        return result

    def fresh_key(self, like: Array, generator: Any) -> Array:
        """Two random words from one of the framework's generators; None is its global one."""
        source = np.random if generator is None else generator
        draw = source.integers if isinstance(source, np.random.Generator) else source.randint
        return self.from_numpy(draw(2**32, size=2, dtype=np.uint32), like)

    def key_words(self, seed: ArrayLike) -> Array | None:
        """The framework's own random keys, each as two words on a last axis; else None."""
        return None
