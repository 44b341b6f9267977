"""Trace JAX from beneath its transformations, where every primitive gets concrete arrays."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
from jax._src.core import EvalTrace, eval_jaxpr, eval_trace
from jax.extend import source_info_util
from jax.extend.core import set_current_trace
from jax.tree_util import keystr
from numpy.typing import NDArray

from .arrays import framework_of, is_scalar, unwrap
from .operations import Operation, Replay
from .provenance import Provenance
from .sites import Frame, describe, find_site, operation_name, owner_of, stack
from .tracer import Call, Gradients, Tracer
from .trees import leaves

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any asin asinh atan atan2 atanh cbrt convert_element_type cos cosh
    digamma div erf_inv exp exp2 expm1 integer_pow lgamma log log1p logistic max min mul neg pow
    rem rsqrt sin sinh sqrt square sub tan tanh""".split()  # noqa: SIM905
)
_CALLS = ("checkpoint", "remat2", "jit")
_PUBLIC_FOLDERS = tuple(f"/jax/_src/{name}/" for name in ("lax", "nn", "numpy", "ops", "scipy"))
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


def _replay(
    primitive: Any, args: list[Any], params: dict[str, Any], probes: dict[int, NDArray[Any]]
) -> Any:
    args = [probes[i].astype(jax.typeof(x).dtype) if i in probes else x for i, x in enumerate(args)]
    results = primitive.bind(*args, **params)
    return results if primitive.multiple_results else [results]


def _evaluate(jaxpr: Any, *args: Any) -> list[Any]:
    return list(eval_jaxpr(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()), *args))


class _Primitives(EvalTrace):  # type: ignore[misc]
    def __init__(self, provenance: Provenance) -> None:
        super().__init__()
        self.provenance = provenance

    def process_primitive(self, primitive: Any, args: Any, params: dict[str, Any], /) -> Any:
        with set_current_trace(self):
            if (results := self.step_into(primitive.name, list(args), params)) is not None:
                return results
        # Some transformations call this with their parent still current, which would trace twice.
        with set_current_trace(eval_trace):
            # `super()` would make this trace current again, from JAX 0.11 on.
            result = eval_trace.process_primitive(primitive, args, params)
            replay = functools.partial(_replay, primitive, list(args), params)
            results = result if primitive.multiple_results else [result]
            self.record(primitive, args, results, None if "callback" in primitive.name else replay)
        return result

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, **params: Any) -> Any:
        results = super().process_shard_map(primitive, fun, args, **params)
        self.record(primitive, args, list(results), None)
        return results

    def record(self, primitive: Any, args: Any, results: Any, replay: Replay | None) -> None:
        # While transposing, JAX sets this to the traceback of the forward operation.
        source = source_info_util.current()
        frames = _forward_frames(source.traceback)
        name = operation_name(primitive.name)
        self.provenance.record(
            Operation(
                operation_name(_called_function(frames) or name),
                name,
                find_site(itertools.chain(frames, describe(stack()))),
                list(args),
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


def _variables(call: Call) -> list[tuple[str, Any]]:
    """Return the trainable Keras variables in sight that hold JAX arrays."""
    found = {
        id(x): (name, x)
        for name, x in call.captured() + call.leaves()
        if unwrap(x) is not x and framework_of(unwrap(x)) == "jax" and x.trainable
    }
    return list(found.values())


def _keras_scope(values: list[tuple[Any, Any]]) -> AbstractContextManager[Any]:
    """Give Keras variables these values, and keep what is assigned to any from lasting."""
    keras = sys.modules.get("keras")
    if keras is None or keras.backend.backend() != "jax":
        return nullcontext()
    scope: AbstractContextManager[Any] = keras.StatelessScope(values)
    return scope


def _map_arguments(call: Call, change: Callable[[str, Any], Any]) -> Call:
    """Change every leaf of the arguments, in registered pytrees too."""

    def in_pytree(path: str, tree: Any) -> Any:
        return jax.tree.map_with_path(lambda keys, x: change(path + keystr(keys), x), tree)

    return call.map(in_pytree)


class JaxTracer(Tracer):
    def __init__(self, provenance: Provenance, differentiate_arguments: bool) -> None:
        super().__init__(provenance, differentiate_arguments)
        self.pullback: Any = None
        self.names: list[str] = []

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            jax.disable_jit(),
            jax.debug_nans(False),
            jax.debug_infs(False),
            set_current_trace(_Primitives(self.provenance)),
        ):
            yield

    def run(self, call: Call) -> Any:
        is_jax = any(framework_of(x) == "jax" for _, x in call.leaves()) or _variables(call)
        if is_jax and self.differentiate_arguments:
            return self._linearize(call)
        with _keras_scope([]):
            return call()

    def gradients(self, call: Call, result: Any) -> Gradients:
        if self.pullback is None:
            if not (self.differentiate_arguments and call.float_arguments()):
                return []
            # Only the result showed that NumPy arrays or numbers were meant for JAX.
            result = self._linearize(call)
        (found,) = self.pullback(np.ones(result.shape, result.dtype))
        return list(zip(self.names, found, strict=True))

    def _linearize(self, call: Call) -> Any:
        """Run the function under `jax.vjp`. Return its result, or its leaves if not a scalar."""
        wanted = {id(x) for _, x in call.float_arguments()}
        primals: dict[str, Any] = {}

        def collect(path: str, x: Any) -> Any:
            if id(x) in wanted:
                with set_current_trace(eval_trace):  # the copy is not the input's first use
                    primals[path] = x if framework_of(x) == "jax" else jax.device_put(np.array(x))
                self.provenance.name_inputs([(path, primals[path])], are_data=True)
            return x

        _map_arguments(call, collect)
        variables = _variables(call)
        primals |= {name: variable.value for name, variable in variables}
        self.names = list(primals)
        others: list[Any] = []

        def function(values: list[Any]) -> tuple[Any, list[Any] | None]:
            given = dict(zip(self.names, values, strict=True))
            with _keras_scope([(variable, given.pop(name)) for name, variable in variables]):
                result = _map_arguments(call, given.get)()
            if framework_of(result) == "jax" and is_scalar(result):
                return result, None
            found = [x for _, x in leaves(result)]
            others.extend(x for x in found if framework_of(x) != "jax")
            return (), [x for x in found if framework_of(x) == "jax"]

        scalar, self.pullback, arrays = jax.vjp(function, list(primals.values()), has_aux=True)
        return scalar if arrays is None else [*arrays, *others]

    def is_obstacle(self, error: Exception) -> bool:
        words = ("JVP", "ifferentiation")
        is_about_tracing = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        return bool(self.names) and (is_about_tracing or any(w in str(error) for w in words))


TRACER = JaxTracer
