"""Trace TensorFlow with a callback that it makes after every eager operation."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager import backprop, context, execute, imperative_grad, record
from tensorflow.python.framework import op_callbacks, op_def_registry
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from .arrays import framework_of, is_inexact, unwrap
from .operations import Operation
from .provenance import Provenance
from .sites import Site, describe, find_site, operation_name, stack
from .tracer import Call, Gradients, NeedsPlainArguments, Tracer

_ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan2 Atanh Cast Cos Cosh Digamma Div Erfinv Exp
    Expm1 Identity Lgamma Log Log1p Maximum Minimum Mul Neg Pow RealDiv Reciprocal ReciprocalGrad
    Relu Rsqrt RsqrtGrad Sigmoid SigmoidGrad Sin Sinh Sqrt SqrtGrad Square SquaredDifference Sub
    Tan Tanh TanhGrad Xdivy Xlog1py Xlogy""".split()  # noqa: SIM905
)
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
_GRADIENT_RULE = backprop._gradient_function.__code__
_BACKWARD_PASS = imperative_grad.imperative_grad.__code__


def _live_variables() -> list[Any]:
    """Return every variable. The callback comes too late to save one that is being assigned."""
    classes = [BaseResourceVariable]
    for cls in classes:
        classes += cls.__subclasses__()
    found = (x for x in gc.get_referrers(*classes) if type(x) in classes)
    return [x for x in found if isinstance(vars(x).get("_handle"), tf.__internal__.EagerTensor)]


def _replay(
    op_type: str, inputs: list[Any], attrs: Any, count: int, probes: dict[int, NDArray[Any]]
) -> Any:
    inputs = [
        tf.constant(probes[i].astype(x.dtype.as_numpy_dtype)) if i in probes else x
        for i, x in enumerate(inputs)
    ]
    return execute.quick_execute(op_type, count, inputs, attrs, context.context())


class TensorFlowTracer(Tracer):
    def __init__(self, provenance: Provenance, differentiate_arguments: bool) -> None:
        super().__init__(provenance, differentiate_arguments)
        self.tape = tf.GradientTape()
        self.arguments: list[tuple[str, Any]] = []
        self.is_busy = False
        # A gradient rule gets the very tuple of attributes that its operation had.
        self.origins: dict[int, tuple[Any, str, Site]] = {}
        self.variables: dict[int, Any] = {}  # all by the id of the handle
        self.saved: dict[int, tuple[Any, Any]] = {}  # the handle, and its first value
        self.contents: dict[int, Any] = {}  # the tensor last assigned, which bears the labels
        self.changed: set[int] = set()

    def prepare(self, call: Call) -> Call:
        if not tf.executing_eagerly():
            return call
        self.arguments = [
            (name, x)
            for name, leaf in call.leaves()
            if framework_of(x := unwrap(leaf)) == "tensorflow" and is_inexact(x)
        ]
        with record.stop_recording():
            for variable in _live_variables():
                self.variables[id(variable.handle)] = variable
                try:  # This shares the buffer, which TensorFlow copies only if it is written.
                    value = tf.raw_ops.ReadVariableOp(
                        resource=variable.handle, dtype=variable.dtype
                    )
                except tf.errors.OpError:  # not initialised
                    continue
                self.saved[id(variable.handle)] = variable.handle, value
        return call

    @contextmanager
    def tracing(self) -> Iterator[None]:
        ran_eagerly, own_execute = tf.config.functions_run_eagerly(), execute.execute
        tf.config.run_functions_eagerly(True)
        op_callbacks.add_op_callback(self._callback)
        try:
            with self.tape:
                self.tape.watch([x for _, x in self.arguments])
                yield
        finally:
            op_callbacks.remove_op_callback(self._callback)
            execute.execute = own_execute
            tf.config.run_functions_eagerly(ran_eagerly)

    def _callback(
        self,
        op_type: Any,
        inputs: Any,
        attrs: Any,
        outputs: Any,
        op_name: Any = None,
        graph: Any = None,
    ) -> Any:
        if graph is None and not self.is_busy:
            self.is_busy = True
            try:
                with record.stop_recording():
                    name = op_type.decode() if isinstance(op_type, bytes) else op_type
                    self._record(name, list(inputs), attrs, list(outputs or ()))
            finally:
                self.is_busy = False
        return None if graph is None else outputs

    def _record(self, op_type: str, inputs: list[Any], attrs: Any, outputs: list[Any]) -> None:
        primitive = operation_name(op_type)
        name, site, backward = self._origin(primitive, attrs)
        handles = [id(x) for x in inputs if getattr(x, "dtype", None) == tf.resource]
        if op_type not in _READS:
            self.changed.update(handles)
        operation = Operation(name, primitive, site, inputs, outputs, backward)
        if handles:
            self._access_variable(op_type, handles[0], operation)
            return
        operation.elementwise = op_type in _ELEMENTWISE
        definition = op_def_registry.get(op_type)
        if definition is not None and not definition.is_stateful:
            operation.replay = functools.partial(_replay, op_type, inputs, attrs, len(outputs))
        self.provenance.record(operation)

    def _access_variable(self, op_type: str, handle: int, operation: Operation) -> None:
        if op_type not in _READS:
            if op_type == "AssignVariableOp":  # a new variable goes back to its initial value
                self.saved.setdefault(handle, (operation.operands[0], operation.operands[1]))
            if written := [x for x in operation.operands if is_inexact(x)]:
                self.contents[handle] = written[-1]
            return
        variable = self.variables.get(handle)
        if handle in self.contents:
            operation.operands = [self.contents[handle]]
        elif variable is not None and is_inexact(variable):
            name = self._name(variable)
            if op_type == "ReadVariableOp":  # no use of it yet, so no operation to report
                self.provenance.name_inputs([(name, operation.results[0])], are_data=True)
                return
            operation.operands = [self.saved[handle][1]]
            self.provenance.name_inputs([(name, operation.operands[0])], are_data=True)
        self.provenance.record(operation)

    def _origin(self, primitive: str, attrs: Any) -> tuple[str, Site, bool]:
        """Return the forward operation's name and site, and whether this is its backward."""
        backward = False
        for frame in stack():
            if frame.f_code is _GRADIENT_RULE:
                if origin := self.origins.get(id(frame.f_locals["attr_tuple"])):
                    return *origin[1:], True
            elif frame.f_code is _BACKWARD_PASS:
                backward = True
                break
        site = find_site(describe(stack()))
        self.origins[id(attrs)] = attrs, primitive, site
        return primitive, site, backward

    def gradients(self, call: Call, result: Any) -> Gradients:
        if not (self.arguments or self.tape.watched_variables()) and self.differentiate_arguments:
            result = self._run_on_tensors(call, result)
        sources = {id(x): (name, x) for name, x in self.arguments}
        for x in self.tape.watched_variables():
            if is_inexact(x):
                sources.setdefault(id(x), (self._name(x), x))
        if not sources:
            return []
        names, inputs = zip(*sources.values(), strict=True)
        found = self.tape.gradient(result, list(inputs))
        return [(name, g) for name, g in zip(names, found, strict=True) if g is not None]

    def own_gradients(self) -> Gradients:
        # A tape stores none, but the updates that were made of them are at hand.
        return [
            (self._name(variable), update)
            for handle, update in self.contents.items()
            if (variable := self.variables.get(handle)) is not None and variable.trainable
        ]

    def _name(self, variable: Any) -> str:
        return self.name_of(variable, variable.name.removesuffix(":0"))

    def _run_on_tensors(self, call: Call, result: Any) -> Any:
        """Run again, since the result shows that NumPy arrays or numbers stood for tensors."""
        tensors = {name: tf.convert_to_tensor(x) for name, x in call.float_arguments()}
        self.arguments = list(tensors.items())
        self.tape.watch(list(tensors.values()))
        try:
            return call.map(tensors.get)() if tensors else result
        except Exception as error:
            raise NeedsPlainArguments(error) from error

    def restore(self) -> None:
        for key in self.changed & self.saved.keys():
            handle, value = self.saved[key]
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


TRACER = TensorFlowTracer
