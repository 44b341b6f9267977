"""Trace JAX from beneath its transformations, where every primitive gets concrete arrays."""

import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import set_current_trace
from jax.tree_util import keystr
from numpy.typing import NDArray

from nanproof._diagnosis.jax.internals import EvalTrace, eval_jaxpr, eval_trace, flax_at_one_level
from nanproof._diagnosis.jax.state import (
    FlaxState,
    KerasState,
    flax_variables,
    is_flax_object,
    model_in_a_loop,
)
from nanproof._diagnosis.reading.arrays import framework_of, unwrap
from nanproof._diagnosis.reading.trees import Pairs
from nanproof._diagnosis.running.call import Call, Outcome
from nanproof._diagnosis.running.tracer import NeedsPlainArguments, Tracer
from nanproof._diagnosis.sites import Frame, describe, find_site, operation_name, owner_of, stack
from nanproof._diagnosis.tracking.operations import Operation, Replay
from nanproof._diagnosis.tracking.provenance import Provenance

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any asin asinh atan atan2 atanh cbrt convert_element_type cos cosh
    digamma div erf_inv exp exp2 expm1 integer_pow lgamma log log1p logistic max min mul neg pow
    rem rsqrt sin sinh sqrt square sub tan tanh""".split()  # noqa: SIM905
)
_CALLS = ("checkpoint", "remat2", "jit")
_PUBLIC_FOLDERS = tuple(f"/jax/_src/{name}/" for name in ("lax", "nn", "numpy", "ops", "scipy"))
_NO_LAYERS = ("", "checkpoint", "rematted_computation")
_FORWARDERS = ("array_methods.py", "ufunc_api.py", "vectorize.py")


def _forward_frames(traceback: Any) -> list[Frame]:
    """Return an operation's frames, less those of a custom rule, which newer JAX puts first."""
    frames = [(f.file_name, f.line_num, f.function_name) for f in traceback.frames]
    starts = [n for n, frame in enumerate(frames) if frame[0].endswith("source_info_util.py")]
    return frames[max(starts, default=0) :]


def _called_function(frames: list[Frame]) -> str | None:
    """Return the JAX function that the caller's line used, such as "softmax" for its exp."""
    name = None
    for filename, _, function in frames:
        path = filename.replace("\\", "/")
        if owner_of(filename) not in ("framework", "tracer") or "/control_flow/" in path:
            break
        is_public = any(folder in path for folder in _PUBLIC_FOLDERS)
        function = function.rpartition(".")[2]
        if is_public and not path.endswith(_FORWARDERS) and function[0] not in "_<":
            name = function
    return name


def _scope(names: Any) -> str | None:
    """Return the path of named scopes, as Keras and Flax open one for each layer."""
    scopes = re.sub(r"\w+\(|\)", "", str(names)).split("/")
    return "/".join(scope for scope in scopes if scope not in _NO_LAYERS) or None


def _replay(
    primitive: Any, args: list[Any], params: dict[str, Any], probes: dict[int, NDArray[Any]]
) -> Any:
    args = [probes[i].astype(jax.typeof(x).dtype) if i in probes else x for i, x in enumerate(args)]
    results = primitive.bind(*args, **params)
    return results if primitive.multiple_results else [results]


def _evaluate(jaxpr: Any, *args: Any) -> list[Any]:
    return list(eval_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()), *args))


class _Primitives(EvalTrace):  # type: ignore[misc]
    def __init__(self, provenance: Provenance, enters_loop: Callable[[Any], None]) -> None:
        super().__init__()
        self.provenance, self.enters_loop = provenance, enters_loop
        self.was_used = False

    def process_primitive(self, primitive: Any, args: Any, params: dict[str, Any], /) -> Any:
        if (model := model_in_a_loop(stack())) is not None:
            with set_current_trace(eval_trace):
                self.enters_loop(model)
        with set_current_trace(self):
            if (results := self.step_into(primitive.name, list(args), params)) is not None:
                return results
        # Some transformations call this with their parent still current, which would trace twice.
        with set_current_trace(eval_trace):
            # `super()` would make this trace current again, from JAX 0.11 on.
            result = eval_trace.process_primitive(primitive, args, params)
            replay = functools.partial(_replay, primitive, list(args), params)
            results = result if primitive.multiple_results else [result]
            self.record(
                primitive, args, params, results, None if "callback" in primitive.name else replay
            )
        return result

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, **params: Any) -> Any:
        results = super().process_shard_map(primitive, fun, args, **params)
        self.record(primitive, args, params, list(results), None)
        return results

    def record(
        self, primitive: Any, args: Any, params: Any, results: Any, replay: Replay | None
    ) -> None:
        self.was_used = True
        exponent = [params["y"]] if primitive.name == "integer_pow" else []
        # While transposing, JAX sets this to the traceback of the forward operation.
        source = source_info_util.current()
        frames = _forward_frames(source.traceback)
        name = operation_name(primitive.name)
        self.provenance.record(
            Operation(
                operation_name(_called_function(frames) or name),
                name,
                find_site(itertools.chain(frames, describe(stack())), _scope(source.name_stack)),
                [*args, *exponent],
                results,
                backward="transpose" in str(source.name_stack),
                elementwise=primitive.name in _ELEMENTWISE,
                replay=replay,
            )
        )

    def step_into(self, name: str, args: list[Any], params: dict[str, Any]) -> list[Any] | None:
        """Run a primitive that holds a program, which `disable_jit` leaves in checkpoints."""
        if name in _CALLS and "jaxpr" in params:
            return _evaluate(params["jaxpr"], *args)
        if name == "cond":
            return _evaluate(params["branches"][int(args[0])], *args[1:])
        return None

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        return self.call(fun, args)

    def process_custom_jvp_call(self, primitive: Any, fun: Any, *rest: Any, **_: Any) -> Any:
        return self.call(fun, rest[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def call(self, fun: Any, args: Any) -> Any:
        with set_current_trace(self):
            return fun.call_wrapped(*args)


class _KeepingArguments(EvalTrace):  # type: ignore[misc]
    """Runs compiled functions as they are, but lets none take over its arguments' memory."""

    def process_primitive(self, primitive: Any, args: Any, params: dict[str, Any], /) -> Any:
        if any(params.get("donated_invars", ())):
            params = params | {"donated_invars": (False,) * len(params["donated_invars"])}
        with set_current_trace(eval_trace):
            return eval_trace.process_primitive(primitive, args, params)

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        with set_current_trace(self):
            return fun.call_wrapped(*args)


def _keras_variables(call: Call) -> Pairs:
    """Return those in sight that hold JAX arrays."""
    found = {
        id(x): (name, x)
        for name, x in call.captured() + call.leaves()
        if unwrap(x) is not x and framework_of(unwrap(x)) == "jax"
    }
    return list(found.values())


def _variables(call: Call) -> Pairs:
    return [(name, x) for name, x in _keras_variables(call) if x.trainable]


def _run_in_keras_scope(call: Call, values: list[tuple[Any, Any]]) -> Outcome:
    """Run with Keras variables given these values, and keep what is assigned from lasting."""
    keras = sys.modules.get("keras")
    if keras is None or keras.backend.backend() != "jax":
        return call.run()
    names = {id(x): name for name, x in call.captured() + call.leaves()}
    with keras.StatelessScope(values) as scope:
        before = dict(scope.state_mapping)
        outcome = call.run()
    outcome.updates += [
        (names.get(key, "a Keras variable"), x)
        for key, x in scope.state_mapping.items()
        if x is not before.get(key)
    ]
    return outcome


def _map_arguments(call: Call, change: Callable[[str, Any], Any]) -> Call:
    """Change every leaf of the arguments, in registered pytrees too."""

    def in_pytree(path: str, tree: Any) -> Any:
        if is_flax_object(tree):  # its variables are given their values in place
            return tree
        return jax.tree.map_with_path(lambda keys, x: change(path + keystr(keys), x), tree)

    return call.map(in_pytree)


@contextmanager
def _running_on(trace: Any) -> Iterator[None]:
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        flax_at_one_level(),
        set_current_trace(trace),
    ):
        yield


class JaxTracer(Tracer):
    def __init__(self, provenance: Provenance, differentiate_arguments: bool) -> None:
        super().__init__(provenance, differentiate_arguments)
        self.pullback: Any = None
        self.names: list[str] = []
        self.flax, self.keras = FlaxState([]), KerasState()
        self._models: dict[int, Any] = {}

    def prepare(self, call: Call) -> Call:
        self.flax = FlaxState(flax_variables(call.objects))
        self.provenance.name_inputs(list(self.flax.first_values.items()), role="state")
        if not self.differentiate_arguments:
            self.keras.save(x for _, x in _keras_variables(call))
        return call

    def _enters_loop(self, model: Any) -> None:
        """Keras reads its data before it takes the values out of the variables."""
        if self.differentiate_arguments:
            raise NeedsPlainArguments("Keras's own loop is running.")
        if id(model) not in self._models:
            self._models[id(model)] = model
            others = getattr(getattr(model, "optimizer", None), "variables", ())
            self.provenance.name_inputs(self.keras.save([*model.variables, *others]), role="state")

    def _run_plainly(self, call: Call) -> Outcome:
        return _run_in_keras_scope(call, []) if self.differentiate_arguments else call.run()

    def updates(self) -> Pairs:
        return self.flax.updates() + self.keras.updates()

    def restore(self) -> None:
        self.flax.restore()
        self.keras.restore()

    def unchecked(self, call: Call) -> list[str]:
        own = {id(x) for x in self.flax.first_values.values()}
        arrays = ((name, x) for name, x in call.captured() if framework_of(x) == "jax")
        held = [name for name, x in arrays if id(x) not in own]
        if not held:
            return []
        others = " and the other arrays" if len(held) > 1 else ""
        return [f"No gradient was taken for {held[0]}{others} that the function closes over."]

    @contextmanager
    def tracing(self) -> Iterator[None]:
        trace = _Primitives(self.provenance, self._enters_loop)
        with jax.disable_jit(), _running_on(trace):
            yield
        self.may_differ_untraced = trace.was_used

    def untraced(self, call: Call) -> AbstractContextManager[None]:
        return _running_on(_KeepingArguments())

    def run(self, call: Call) -> Outcome:
        is_given = any(framework_of(x) == "jax" for _, x in call.leaves())
        has_weights = _variables(call) or self.flax.parameters()
        if (is_given or has_weights) and self.differentiate_arguments:
            return self._linearize(call)
        return self._run_plainly(call)

    def run_untraced(self, call: Call, *, differentiate_arguments: bool) -> Outcome:
        if not differentiate_arguments:
            return self._run_plainly(call)
        outcome = self._linearize(call)
        if framework_of(outcome.loss) == "jax":
            outcome.gradients = self.gradients(call, outcome.loss)
        return outcome

    def gradients(self, call: Call, loss: Any) -> Pairs:
        if self.pullback is None:
            if not (self.differentiate_arguments and call.float_arguments()):
                return []
            # Only the result showed that NumPy arrays or numbers were meant for JAX.
            loss = self._linearize(call).loss
        (found,) = self.pullback(np.ones(loss.shape, loss.dtype))
        return list(zip(self.names, found, strict=True))

    def _linearize(self, call: Call) -> Outcome:
        """Run the function under `jax.vjp`, and keep the pullback of its loss."""
        in_flax = {id(x) for x in self.flax.first_values.values()}
        wanted = {id(x) for _, x in call.float_arguments()} - in_flax
        primals: dict[str, Any] = {}

        def collect(path: str, x: Any) -> Any:
            if id(x) in wanted:
                with set_current_trace(eval_trace):  # the copy is not the input's first use
                    primals[path] = x if framework_of(x) == "jax" else jax.device_put(np.array(x))
                self.provenance.name_inputs([(path, primals[path])], role="data")
            return x

        _map_arguments(call, collect)
        variables = _variables(call)
        primals |= {name: variable.value for name, variable in variables}
        primals |= (parameters := self.flax.parameters())
        self.names = list(primals)
        outcomes: list[Outcome] = []

        def function(values: list[Any]) -> tuple[Any, list[Any]]:
            given = dict(zip(self.names, values, strict=True))
            in_keras = [(variable, given.pop(name)) for name, variable in variables]
            with self.flax.holding({name: given.pop(name) for name in parameters}) as changed:
                outcome = _run_in_keras_scope(_map_arguments(call, given.get), in_keras)
                outcome.updates += changed()
            outcomes.append(outcome)
            arrays = [x for _, x in outcome.result + outcome.updates if framework_of(x) == "jax"]
            return outcome.loss if framework_of(outcome.loss) == "jax" else None, arrays

        loss, self.pullback, arrays = jax.vjp(function, list(primals.values()), has_aux=True)
        concrete = iter(arrays)
        result, updates = (
            [(name, next(concrete) if framework_of(x) == "jax" else x) for name, x in named]
            for named in (outcomes[0].result, outcomes[0].updates)
        )
        return Outcome(result, outcomes[0].loss if loss is None else loss, updates=updates)

    def is_obstacle(self, error: Exception) -> bool:
        words = ("JVP", "ifferentiation")
        is_about_tracing = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        return bool(self.names) and (is_about_tracing or any(w in str(error) for w in words))


TRACER = JaxTracer
