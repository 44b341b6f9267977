"""Trace TensorFlow with a callback that it makes after every eager operation."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from warnings import catch_warnings, filterwarnings

import tensorflow as tf
from numpy.typing import NDArray

from nanproof._diagnosis.reading.arrays import framework_of, is_inexact, unwrap
from nanproof._diagnosis.reading.trees import Pairs
from nanproof._diagnosis.running.call import Call, Outcome
from nanproof._diagnosis.running.tracer import NeedsPlainArguments, Tracer
from nanproof._diagnosis.sites import (
    NOWHERE,
    Site,
    describe,
    find_site,
    keras_layer,
    operation_name,
    stack,
)
from nanproof._diagnosis.tensorflow import internals
from nanproof._diagnosis.tensorflow.state import Variables
from nanproof._diagnosis.tracking.operations import Operation
from nanproof._diagnosis.tracking.provenance import Provenance

_ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan2 Atanh Cast Cos Cosh Digamma Div Erfinv Exp
    Expm1 Identity Lgamma Log Log1p Maximum Minimum Mul Neg Pow RealDiv Reciprocal ReciprocalGrad
    Relu Rsqrt RsqrtGrad Sigmoid SigmoidGrad Sin Sinh Sqrt SqrtGrad Square SquaredDifference Sub
    Tan Tanh TanhGrad Xdivy Xlog1py Xlogy""".split()  # noqa: SIM905
)
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")


def _replay(
    op_type: str, inputs: list[Any], attrs: Any, count: int, probes: dict[int, NDArray[Any]]
) -> Any:
    inputs = [
        tf.constant(probes[i].astype(x.dtype.as_numpy_dtype)) if i in probes else x
        for i, x in enumerate(inputs)
    ]
    return internals.execute(op_type, count, inputs, attrs)


def _float_tensors(call: Call) -> Pairs:
    found = [(name, unwrap(leaf)) for name, leaf in call.leaves()]
    return [(name, x) for name, x in found if framework_of(x) == "tensorflow" and is_inexact(x)]


class TensorFlowTracer(Tracer):
    def __init__(self, provenance: Provenance, differentiate_arguments: bool) -> None:
        super().__init__(provenance, differentiate_arguments)
        self.tape = tf.GradientTape()
        self.arguments: list[tuple[str, Any]] = []
        self.is_busy = False
        # A gradient rule gets the very tuple of attributes that its operation had.
        self.origins: dict[int, tuple[Any, str, Site]] = {}
        self.variables = Variables()
        # By the id of the handle: the value after the last write, which bears the labels.
        self.contents: dict[int, Any] = {}

    def prepare(self, call: Call) -> Call:
        if tf.executing_eagerly():
            self.arguments = _float_tensors(call)
            self.variables.save()
        return call

    @contextmanager
    def tracing(self) -> Iterator[None]:
        ran_eagerly = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            with internals.after_each_operation(self._callback), self.tape, catch_warnings():
                filterwarnings("ignore", ".*does not apply to tf.data functions")
                self.tape.watch([x for _, x in self.arguments])
                yield
        finally:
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
            self.is_busy = self.may_differ_untraced = True
            try:
                with internals.stop_recording():
                    name = op_type.decode() if isinstance(op_type, bytes) else op_type
                    self._record(name, list(inputs), attrs, list(outputs or ()))
            finally:
                self.is_busy = False
        return None if graph is None else outputs

    def _record(self, op_type: str, inputs: list[Any], attrs: Any, outputs: list[Any]) -> None:
        if op_type.startswith("Optional"):  # how an iterator's items, which are inputs, arrive
            return
        primitive = operation_name(op_type)
        name, site, backward = self._origin(primitive, attrs)
        handles = [id(x) for x in inputs if getattr(x, "dtype", None) == tf.resource]
        operation = Operation(name, primitive, site, inputs, outputs, backward)
        if handles and op_type in _READS:
            self._read_variable(op_type, handles[0], operation)
            return
        if handles:
            self._write_variables(op_type, handles, operation)
            return
        operation.elementwise = op_type in _ELEMENTWISE
        definition = internals.definition_of(op_type)
        if definition is not None and not definition.is_stateful:
            operation.replay = functools.partial(_replay, op_type, inputs, attrs, len(outputs))
        self.provenance.record(operation)

    def _read_variable(self, op_type: str, handle: int, operation: Operation) -> None:
        if op_type == "ReadVariableOp" and handle not in self.contents:
            # No use of it yet, so no operation to report.
            self.provenance.name_inputs([(self._name(handle), operation.results[0])], role="state")
        else:
            self.provenance.record(replace(operation, operands=self._held([handle])))

    def _write_variables(self, op_type: str, handles: list[int], operation: Operation) -> None:
        self.variables.changed.update(handles)
        given = [x for x in operation.operands if is_inexact(x)]
        if op_type == "AssignVariableOp":
            if handles[0] not in self.variables.saved:  # a new one goes back to its initial value
                self.variables.saved[handles[0]] = operation.operands[0], operation.operands[1]
                self.variables.changed.discard(handles[0])
            self.contents[handles[0]] = operation.operands[1]
            return
        values = {key: self.variables.value(key) for key in handles if key in self.variables.saved}
        if not values:  # another resource, such as an iterator, whose items are inputs
            return
        operation.operands = [*self._held(handles), *given]
        operation.results = [*operation.results, *values.values()]
        operation.elementwise = op_type in ("AssignAddVariableOp", "AssignSubVariableOp")
        if op_type.endswith("Call"):  # a concrete function, which may only have read them
            values = {
                key: new for key, new in values.items() if not self.variables.is_as_saved(key, new)
            }
        self.provenance.record(operation)
        self.contents |= values

    def _held(self, handles: list[int]) -> list[Any]:
        """Return the values that the variables had before this operation."""
        held = []
        for key in handles:
            if key in self.contents:
                held.append(self.contents[key])
            elif key in self.variables.saved:
                held.append(self.variables.saved[key][1])
                self.provenance.name_inputs([(self._name(key), held[-1])], role="state")
        return held

    def _origin(self, primitive: str, attrs: Any) -> tuple[str, Site, bool]:
        """Return the forward operation's name and site, and whether this is its backward."""
        backward = False
        for frame in stack():
            if frame.f_code is internals.GRADIENT_RULE:
                if origin := self.origins.get(id(frame.f_locals["attr_tuple"])):
                    return *origin[1:], True
            elif frame.f_code is internals.BACKWARD_PASS:
                backward = True
                break
        site = find_site(describe(stack()), keras_layer(stack()))
        self.origins[id(attrs)] = attrs, primitive, site
        return primitive, site, backward

    def gradients(self, call: Call, loss: Any) -> Pairs:
        if not (self.arguments or self.tape.watched_variables()) and self.differentiate_arguments:
            loss = self._run_on_tensors(call, loss)
        return self._differentiate(self.tape, loss, self.arguments)

    def _differentiate(self, tape: Any, loss: Any, arguments: Pairs) -> Pairs:
        sources = {id(x): (name, x) for name, x in arguments}
        for x in filter(is_inexact, tape.watched_variables()):
            sources.setdefault(id(x), (self._name_variable(x), x))
        if not sources:
            return []
        names, inputs = zip(*sources.values(), strict=True)
        found = tape.gradient(loss, list(inputs))
        return [(name, g) for name, g in zip(names, found, strict=True) if g is not None]

    def own_gradients(self) -> Pairs:
        # A tape stores none, but a weight that one of them spoiled is at hand.
        return [
            (self._name(key), value)
            for key, value in self.contents.items()
            if getattr(self.variables.live.get(key), "trainable", False)
            and any(cause.passed_backward for cause in self.provenance.causes_in(value, NOWHERE))
        ]

    def value_of(self, x: Any) -> Any:
        keys = (key for key, variable in self.variables.live.items() if variable is x)
        return self.contents.get(next(keys, 0), x)

    def updates(self) -> Pairs:
        changed = self.variables.changed
        return [(self._name(key), value) for key, value in self.contents.items() if key in changed]

    def run_untraced(self, call: Call, *, differentiate_arguments: bool) -> Outcome:
        try:
            return self._run_on_a_tape(call) if differentiate_arguments else call.run()
        finally:
            self.contents = self.variables.find_changes()

    def _run_on_a_tape(self, call: Call) -> Outcome:
        tensors = {name: x for name, x in self.arguments if isinstance(x, tf.Tensor)}
        with tf.GradientTape() as tape:
            tape.watch([x for _, x in self.arguments])
            outcome = call.map(tensors.get).run()
        if framework_of(outcome.loss) == "tensorflow":
            outcome.gradients = self._differentiate(tape, outcome.loss, self.arguments)
        return outcome

    def _name(self, key: int) -> str:
        variable = self.variables.live.get(key)
        return "a new variable" if variable is None else self._name_variable(variable)

    def _name_variable(self, variable: Any) -> str:
        return self.name_of(variable, variable.name.removesuffix(":0"))

    def _run_on_tensors(self, call: Call, loss: Any) -> Any:
        """Run again, since the result shows that NumPy arrays or numbers stood for tensors."""
        tensors = {name: tf.convert_to_tensor(x) for name, x in call.float_arguments()}
        self.arguments = list(tensors.items())
        self.tape.watch(list(tensors.values()))
        try:
            return call.map(tensors.get).run().loss if tensors else loss
        except Exception as error:
            raise NeedsPlainArguments(error) from error

    def restore(self) -> None:
        self.variables.restore()


TRACER = TensorFlowTracer
