"""Make calls on TensorFlow."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from sys import maxsize
from typing import Any

import numpy as np
import tensorflow as tf

from ..._calls import Call
from ..._dtypes import Array
from ..base import (
    Backend,
    BrokenPromiseError,
    Function,
    NotRunError,
    Program,
    Quantities,
    by_target_kind,
    varied,
)

_KINDS = {"GPU": "cuda", "TPU": "tpu"}


def _devices_by_name() -> dict[str, str]:
    accelerators = {
        f"{kind}:{index}": device.name
        for device_type, kind in _KINDS.items()
        for index, device in enumerate(tf.config.list_logical_devices(device_type))
    }
    return {"cpu": "/CPU:0", **accelerators}


def _gradients(tape: Any, results: Any, inputs: Sequence[Any], weights: Any) -> list[Any]:
    found = tape.gradient(results, inputs, weights, unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in found]


def _differentiated(function: Function, call: Call) -> Program:
    positions = varied(call)

    def program(arrays: Sequence[Any], cotangent: Any, tangents: Sequence[Any]) -> Quantities:
        inputs = [arrays[n] for n in positions]

        def gradients() -> list[Any]:
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                result = function(*arrays)
            return _gradients(tape, result, inputs, tf.cast(cotangent, result.dtype))

        found = {"value": [function(*arrays)]}
        if "reverse" in call.quantities:
            found["reverse"] = gradients()
        if "forward" in call.quantities:
            with tf.autodiff.ForwardAccumulator(inputs, list(tangents)) as accumulator:
                result = function(*arrays)
            found["forward"] = [accumulator.jvp(result, unconnected_gradients="zero")]
        if "second" in call.quantities:
            with tf.GradientTape() as outer:
                outer.watch(inputs)
                first = gradients()
            found["second"] = _gradients(outer, first, inputs, list(tangents))
        return found

    return program


def _of_unknown_shape(array: Any) -> Any:
    return tf.TensorSpec([None] * array.shape.rank, array.dtype)


def _with_unknown_shapes(program: Program) -> Program:
    traces: list[Any] = []

    def traced(*arguments: Any) -> Quantities:
        if not traces:
            specs = tf.nest.map_structure(_of_unknown_shape, arguments)
            traces.append(tf.function(program, input_signature=specs, autograph=False))
        found: Quantities = traces[0](*arguments)
        return found

    return traced


def _with_late_sizes(program: Program, call: Call) -> Program:
    """Pass labels as a column. Cut each size to 1, at which it would broadcast with no error."""
    import nanproof  # which the process that loads a saved function cannot

    graph = _with_unknown_shapes(program)

    def refuses(run: Program, *arguments: Any) -> bool:
        try:
            with nanproof.checks("off"):
                run(*arguments)
        except (ValueError, tf.errors.InvalidArgumentError):
            return True
        return False

    def run(given: Sequence[Any], *others: Any) -> Quantities:
        arrays = [
            x[..., None] if name in ("target", "index") and x.dtype.is_integer else x
            for name, x in zip(call.arrays, given, strict=True)
        ]
        found = graph(arrays, *others)
        for n, (name, array) in enumerate(zip(call.arrays, arrays, strict=True)):
            for axis in np.flatnonzero(np.greater(array.shape, 1)):
                cut = [*arrays[:n], tf.gather(array, [0], axis=int(axis)), *arrays[n + 1 :]]
                if refuses(graph, cut, *others) != refuses(program, cut, *others):
                    shape = tuple(cut[n].shape)
                    raise BrokenPromiseError(f"only one of graph and eager takes `{name}` {shape}")
        return found

    return run


def _with_constants(program: Program, *, closed_over: bool) -> Program:
    """Trace with the first array as the only argument, so that the others' values are known."""

    def run(arrays: Sequence[Any], cotangent: Any, tangents: Sequence[Any]) -> Quantities:
        def traced(first: Any) -> Quantities:
            others = [x if closed_over else tf.constant(x.numpy()) for x in arrays[1:]]
            return program([first, *others], cotangent, tangents)

        found: Quantities = tf.function(traced, autograph=False)(arrays[0])
        return found

    return run


@contextmanager
def _refusing_gradient_warnings() -> Iterator[None]:
    """Fail if TensorFlow logs that a saved function lacks its custom gradients."""
    heard, loggers = BufferingHandler(maxsize), (tf.get_logger(), logging.getLogger("absl"))
    for logger in loggers:
        logger.addHandler(heard)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(heard)
    for record in heard.buffer:
        if "custom gradient" in record.getMessage():
            raise BrokenPromiseError(f"TensorFlow warned: {record.getMessage()}")


def _in_session(program: Program, device: str) -> Program:
    def run(*arguments: Any) -> Quantities:
        values = [x.numpy() for x in tf.nest.flatten(arguments)]
        with tf.Graph().as_default(), tf.device(device), tf.compat.v1.Session() as session:
            holders = tf.nest.map_structure(
                lambda x: tf.compat.v1.placeholder(x.dtype, x.shape), arguments
            )
            feed = dict(zip(tf.nest.flatten(holders), values, strict=True))
            fetched = session.run(program(*holders), feed)
        found: Quantities = tf.nest.map_structure(tf.constant, fetched)
        return found

    return run


def _mirrored(program: Program, strategy: Any) -> Program:
    def run(arrays: Sequence[Any], cotangent: Any, _: Sequence[Any]) -> Quantities:
        def share(context: Any) -> Any:
            replica = context.replica_id_in_sync_group
            return tf.nest.map_structure(lambda x: tf.split(x, 2)[replica], (arrays, cotangent, []))

        shares = strategy.experimental_distribute_values_from_function(share)
        by_replica = tf.function(lambda: strategy.run(program, shares), autograph=False)()
        found: Quantities = tf.nest.map_structure(lambda x: strategy.gather(x, 0), by_replica)
        return found

    return run


class TensorFlow(Backend):
    array_type = tf.Tensor

    def __init__(self, mode: str, device: str) -> None:
        super().__init__(mode, device)
        if mode == "distribute":
            halves = [tf.config.LogicalDeviceConfiguration()] * 2
            (cpu, *_) = tf.config.list_physical_devices("CPU")
            tf.config.set_logical_device_configuration(cpu, halves)
            self._strategy = tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"])

    @staticmethod
    def devices() -> list[str]:
        return list(_devices_by_name())

    def array(self, values: Array, dtype: str) -> Any:
        return tf.identity(values.astype(tf.as_dtype(dtype).as_numpy_dtype))

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array.numpy(), np.float32 if array.dtype == tf.bfloat16 else None)

    def place_of(self, array: Any) -> object:
        return array.device

    def scope(self, call: Call) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = tf.device(_devices_by_name()[self.device])
        return scope

    def save(self, function: Function, call: Call, path: Path) -> None:
        specs = [_of_unknown_shape(x) for x in self.convert(call.arrays, call)]
        model = tf.Module()
        model.function = tf.function(function, specs, autograph=False)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=self.mode == "reloaded")
        with _refusing_gradient_warnings():
            tf.saved_model.save(model, path, options=options)

    def load(self, path: Path) -> Function:
        with _refusing_gradient_warnings():
            model = tf.saved_model.load(path)
            if self.mode == "reloaded":
                again = path.with_name("saved again")
                tf.saved_model.save(model, again)
                model = tf.saved_model.load(again)
        return lambda *arrays: model.function(*arrays)  # which keeps the model alive

    def program(self, function: Function, call: Call) -> Program:
        program = _differentiated(function, call)
        if self.mode == "function" and not call.static_shapes:
            return _with_unknown_shapes(program)
        if self.mode == "late-sizes":
            return _with_late_sizes(program, call)
        if self.mode in ("function", "xla"):
            jit_compile = self.mode == "xla"
            compiled: Program = tf.function(program, jit_compile=jit_compile, autograph=False)
            return compiled
        if self.mode in ("constants", "closure"):
            return _with_constants(program, closed_over=self.mode == "closure")
        if self.mode == "session":
            return _in_session(program, _devices_by_name()[self.device])
        if self.mode == "distribute":
            if call.split != 0:
                raise NotRunError("tf.distribute splits the batch only")
            return _mirrored(program, self._strategy)
        return program

    @staticmethod
    def natives() -> Mapping[str, Function]:
        return {
            "multiply_no_nan": lambda x, y: tf.math.multiply_no_nan(x, y),
            "divide_no_nan": lambda x, y: tf.math.divide_no_nan(x, y),
            "xlogx": lambda x: tf.math.xlogy(x, x),
            "xlogy": lambda x, y: tf.math.xlogy(x, y),
            "softplus": lambda x: tf.math.softplus(x),
            "log_sigmoid": lambda x: tf.math.log_sigmoid(x),
            "softmax": lambda x, axis=-1: tf.nn.softmax(x, axis),
            "log_softmax": lambda x, axis=-1: tf.nn.log_softmax(x, axis),
            "logsumexp": lambda x, axis=-1: tf.reduce_logsumexp(x, axis),
            "cross_entropy": by_target_kind(
                lambda x, target: tf.nn.sparse_softmax_cross_entropy_with_logits(target, x),
                lambda x, target: tf.nn.softmax_cross_entropy_with_logits(target, x),
                tf.experimental.numpy,
            ),
            "sigmoid_cross_entropy": lambda logits, target, reduction: (
                tf.nn.sigmoid_cross_entropy_with_logits(target, logits)
            ),
            "sqrt": lambda x: tf.sqrt(x),
            "norm": lambda x, axis=-1: tf.norm(x, axis=axis),
            "normalize": lambda x, axis=-1: tf.math.l2_normalize(x, axis),
            "std": lambda x, axis=-1: tf.math.reduce_std(x, axis),
        }


BACKEND = TensorFlow
