"""TensorFlow's operations, eager and in graphs, where sizes and ranks may be unknown."""

import math
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from nanproof._backends.tensorflow import internals
from nanproof._backends.tensorflow import namespace as tensorflow_namespace
from nanproof._backends.tensorflow.namespace._indexing import take_from_rows
from nanproof._core.backend import Backend
from nanproof._core.dtypes import EPS, FLOATS, INTEGERS
from nanproof._core.host import host_array, refuse
from nanproof._core.op import Op, Task
from nanproof._core.typing import ArrayLike, Shape, Tensor

_MOST_AXES = 8  # that TensorFlow's operations commonly take
_MOST_SWEEPS = 100


def _stops_short(a: Tensor) -> bool:
    """Under XLA, TensorFlow's own decompositions stop at an error of 1e-6 in any dtype."""
    return bool(a.dtype == tf.float64 and internals.is_under_xla() and not internals.MISSING)


def opaque(tensor: Tensor) -> Tensor:
    """The same value, which Grappler does not take for a constant."""
    return tf.raw_ops.PlaceholderWithDefault(input=tensor, shape=tensor.shape)


class TensorFlowOperations(Backend):
    name = "tensorflow"
    xp: Any = tensorflow_namespace
    has_late_sizes = True

    def dense(self, name: str, array: Tensor) -> Tensor:
        if isinstance(array, tf.Tensor):
            return array
        if isinstance(array, tf.RaggedTensor):
            refuse(name, "a ragged tensor", "pad it, and pass a mask as `where`")
        if isinstance(array, tf.SparseTensor):
            refuse(name, "a sparse tensor")
        return tf.convert_to_tensor(array)

    def plain_float(self, value: ArrayLike) -> str | None:
        plain = isinstance(value, tf.Tensor) and value.dtype.name in FLOATS and value.shape.rank
        return self.dtype_of(value) if plain else None

    def from_numpy(self, array: Any, like: Tensor) -> Tensor:
        return tf.constant(array)

    def operand(self, task: Task, array: ArrayLike, first: Tensor) -> Tensor | None:
        tensor = super().operand(task, array, first)
        if tensor is None or tf.executing_eagerly() or not tensor.dtype.is_floating:
            return tensor
        if tf.get_static_value(tensor) is None:
            return tensor
        # Grappler would regroup the arithmetic on a constant, and divide by way of its reciprocal.
        return opaque(tensor)

    def apply(self, op: Op, *arguments: Any) -> Tensor:
        with internals.as_written():
            return super().apply(op, *arguments)

    def dtype_of(self, array: Tensor) -> str:
        return str(array.dtype.name)

    def default_float(self) -> str:
        return "float32"

    def shape(self, array: Tensor) -> Shape | None:
        shape = array.shape
        return None if shape.rank is None else tuple(shape.as_list())

    def sizes(self, array: Tensor) -> Sequence[Any]:
        shape = self.shape(array)
        if shape is None:
            raise ValueError(
                "This call needs the rank of its input, which is unknown here; give the tensor "
                "a rank, as in tf.TensorSpec([None, None])."
            )
        return [tf.shape(array)[i] if n is None else n for i, n in enumerate(shape)]

    def late_shape(self, array: Tensor) -> tuple[Sequence[Any], Any]:
        if array.shape.rank is not None:
            return super().late_shape(array)
        padded = tf.concat([[1] * _MOST_AXES, tf.shape(array)], 0)
        return tf.unstack(padded[-_MOST_AXES:], _MOST_AXES), tf.rank(array)

    def assert_shape(
        self, flag: Any, message: str, shown: Tensor, arrays: list[Tensor]
    ) -> list[Tensor]:
        data = [message, "Its shape is", tf.shape(shown)]
        asserted = [] if internals.is_under_xla() else [tf.debugging.Assert(flag, data, _MOST_AXES)]
        with tf.control_dependencies(asserted):
            # XLA drops assertions, even from a graph that was traced before. It knows the sizes,
            # and so refuses this. The placeholder keeps tracing from refusing it with no message.
            size = opaque(tf.stack([tf.cast(flag, tf.int32) - 1]))
            refusal = tf.fill(size, 0, name=re.sub(r"\W+", "_", message).strip("_"))
        with tf.control_dependencies([refusal]):
            return [tf.identity(array) for array in arrays]

    def length(self, array: Tensor) -> Any:
        shape = self.shape(array)
        return tf.shape(array)[-1] if shape is None or shape[-1] is None else shape[-1]

    def reshape_like(self, array: Tensor, like: Tensor) -> Tensor:
        return tf.reshape(array, tf.shape(like))

    def same_shape(self, a: Tensor, b: Tensor) -> bool:
        return bool(a.shape.is_fully_defined() and a.shape == b.shape)

    def is_index(self, index: Tensor, like: Tensor) -> Tensor:
        return (index >= 0) & (index < tf.cast(self.length(like), index.dtype))

    def arange(self, count: Any, like: Tensor) -> Tensor:
        return tf.range(tf.cast(count, tf.int64))

    def stop_gradient(self, array: Tensor) -> Tensor:
        return tf.stop_gradient(array)

    def divide(self, array: Tensor, divisor: Tensor) -> Tensor:
        if not internals.has_tangents([array]):
            return array / divisor
        # Forward mode multiplies the slope by the divisor with a tangent of 0, so that slope has to
        # be 0 too. `divide_no_nan` keeps XLA from turning `0 / y / y` into `0 / (y * y)`.
        value = tf.stop_gradient(array)
        change = tf.where(tf.math.is_finite(value), array - value, 0)
        return value / divisor + tf.math.divide_no_nan(change, divisor)

    def max(self, array: Tensor) -> Tensor:
        return tf.where(self.length(array) > 0, tf.reduce_max(array, -1, keepdims=True), 0)

    def eigh(self, a: Tensor) -> tuple[Tensor, Tensor]:
        if not _stops_short(a):
            return super().eigh(a)
        # XLA's `eigh` heeds no tolerance. With no eigenvalue below 0, an SVD has the same vectors.
        shift = tf.norm(a, axis=(-2, -1), keepdims=True) * tf.eye(self.length(a), dtype=a.dtype)
        vectors = tf.linalg.adjoint(self.svd(a + shift)[2])[..., ::-1]
        return tf.reduce_sum(vectors * (a @ vectors), -2), vectors

    def svd(self, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not _stops_short(a):  # a loaded function would ask for a gradient that may not exist
            left, values, right = map(tf.stop_gradient, super().svd(a))
            return left, values, right
        values, left, right = internals.xla_svd(a, _MOST_SWEEPS, EPS["float64"], "")
        columns = self.length(a)
        values, right = tf.reshape(values, tf.shape(a[..., 0, :])), tf.linalg.adjoint(right)
        square = tf.concat([tf.shape(values), [columns]], 0)
        return self.reshape_like(left[..., :columns], a), values, tf.reshape(right, square)

    def argmax(self, array: Tensor) -> Tensor:
        if self.may_be_empty(array):
            padding = tf.fill(tf.concat([tf.shape(array)[:-1], [1]], 0), -math.inf)
            array = tf.concat([array, tf.cast(padding, array.dtype)], -1)
        return self.xp.argmax(array, axis=-1, keepdims=True)

    def pick(self, array: Tensor, index: Tensor) -> Tensor:
        if self.may_be_empty(array):
            return super().pick(array, index)
        return self.take(array, index)

    def take(self, array: Tensor, indices: Tensor) -> Tensor:
        return take_from_rows(array, indices)

    def gather(self, array: Tensor, index: Tensor) -> Tensor:
        return tf.gather(array, index, axis=-1)

    def scatter_sum(self, array: Tensor, index: Tensor, count: Any) -> Tensor:
        sums = tf.math.unsorted_segment_sum(self.move_axis(array, -1, 0), index, count)
        return self.move_axis(sums, 0, -1)

    def scatter_max(self, array: Tensor, index: Tensor, count: Any) -> Tensor:
        largest = tf.math.unsorted_segment_max(self.move_axis(array, -1, 0), index, count)
        return self.move_axis(largest, 0, -1)

    def truth(self, flag: Tensor) -> bool | None:
        return None if tf.is_symbolic_tensor(flag) else bool(flag)

    def assert_in_graph(self, result: Tensor, flag: Tensor, message: str) -> Tensor:
        # A v1 graph runs only what a result depends on.
        with tf.control_dependencies([tf.debugging.Assert(flag, [message])]):
            return tf.identity(result)

    def fresh_key(self, like: Tensor, generator: Any) -> Tensor:
        source = tf.random if generator is None else generator
        return tf.cast(source.uniform((2,), 0, 2**32, tf.int64), tf.uint32)

    def key_words(self, seed: ArrayLike) -> Tensor | None:
        """The seed of a stateless operation. No array of seeds by row has its shape."""
        if isinstance(seed, list | tuple) and any(map(tf.is_tensor, seed)):
            seed = tf.stack([tf.cast(word, tf.int64) for word in seed])
        words = seed if tf.is_tensor(seed) else host_array("seed", seed)
        shape = self.shape(words) if tf.is_tensor(words) else words.shape
        if words.dtype.name not in INTEGERS or shape not in ((2,), (None,)):
            return None
        if words.shape[0] is None:  # it may turn out to be one integer, whose first word is 0
            words = tf.ensure_shape(tf.pad(words, [[1, 0]])[-2:], [2])
        return tf.cast(tf.bitwise.bitwise_and(tf.cast(words, tf.int64), 2**32 - 1), tf.uint32)


OPERATIONS = TensorFlowOperations()
