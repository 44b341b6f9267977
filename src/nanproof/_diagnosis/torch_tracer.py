"""Trace torch below autograd, where forward and backward operations look alike."""

import bisect
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from numpy.typing import NDArray
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .operations import Operation
from .provenance import Provenance
from .sites import Site, describe, find_site, operation_name, owner_of, stack
from .torch_state import Journal
from .tracer import Call, Gradients, Tracer
from .trees import leaves

_SELECTIONS = {"where", "masked_fill", "fill"}  # tagged pointwise, but they ignore some operands
_SHAPE_ONLY = ("_like", "new_empty", "new_empty_strided", "new_full")
_OBSTACLES = ("requires grad", "requires_grad", "not differentiable", "require grad")


def _is_plain(x: Any) -> bool:
    """Tell whether `x` is a tensor with ordinary memory."""
    return (
        isinstance(x, torch.Tensor)
        and x.layout == torch.strided
        and not (x.is_nested or x.is_meta or x._is_zerotensor())
        and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the tensors that an operation writes to."""
    # Batch norm updates its running statistics without declaring it.
    is_batch_norm = "batch_norm" in func.__name__ and "backward" not in func.__name__
    if not (func._schema.is_mutable or is_batch_norm):
        return []
    written = [
        args[i] if i < len(args) else kwargs.get(parameter.name)
        for i, parameter in enumerate(func._schema.arguments)
        if (parameter.alias_info and parameter.alias_info.is_write)
        or parameter.name.startswith("running_")
    ]
    return [x for x in tree_leaves(written) if _is_plain(x)]


def _replay(func: Any, flat: list[Any], spec: Any, probes: dict[int, NDArray[Any]]) -> list[Any]:
    flat = [x.clone() if func._schema.is_mutable and _is_plain(x) else x for x in flat]
    for position, probe in probes.items():
        old = flat[position]
        flat[position] = torch.from_numpy(probe).to(old) if _is_plain(old) else probe.item()
    args, kwargs = tree_unflatten(flat, spec)
    return list(tree_leaves(func(*args, **kwargs)))


class _Operations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, provenance: Provenance, journal: Journal) -> None:
        super().__init__()
        self.provenance = provenance
        self.journal = journal
        # Autograd numbers its nodes as it makes them, just before their operation runs.
        self.node_numbers = [_last_node_number()]
        self.node_origins: list[tuple[str, Site] | None] = [None]  # for nodes older than the run
        self.layers: dict[int, str] = {}
        self.models: list[Any] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        flat, spec = tree_flatten((args, kwargs))
        for x in flat:
            if isinstance(x, torch.Generator):
                self.journal.will_draw(x)
            elif isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf:
                self.journal.uses_leaf(x)
        primitive = operation_name(func.overloadpacket.__name__)
        name, site, backward = self.origin(primitive)
        if primitive == "lift_fresh":  # a literal, as in torch.tensor([0.0, nan])
            self.journal.allocated(args[0])
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)

        written = _written(func, args, kwargs)
        operation = Operation(name, primitive, site, backward=backward)
        unread = [] if "out" not in kwargs else tree_leaves(kwargs["out"])
        if not primitive.endswith(_SHAPE_ONLY) or "full" in primitive:
            operation.operands = [
                x
                if isinstance(x, float | int) or (_is_plain(x) and not _among(x, unread))
                else None
                for x in flat
            ]
        for tensor in written:
            self.journal.will_write(tensor)
        for position, x in enumerate(flat):
            if _among(x, written):
                flat[position] = operation.overwritten[position] = x.clone()
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.provenance.record_failure(operation)
            raise

        outputs = tree_leaves(result)
        for output in outputs:
            if _is_plain(output) and not _shares_storage(output, operation.operands):
                self.journal.allocated(output)
        operation.results = [x if _is_plain(x) else None for x in outputs]
        operation.results += [x for x in written if not _among(x, outputs)]
        is_pointwise = torch.Tag.pointwise in func.tags or primitive == "cast"
        operation.elementwise = is_pointwise and primitive not in _SELECTIONS
        if torch.Tag.nondeterministic_seeded not in func.tags:
            operation.replay = functools.partial(_replay, func, flat, spec)
        self.provenance.record(operation)
        return result

    def origin(self, primitive: str) -> tuple[str, Site, bool]:
        """Return the forward operation's name and site, and whether this is its backward."""
        node = torch._C._current_autograd_node()
        backward = node is not None and not _is_recomputing()
        origin = applied = self.origin_of(node) if backward else None
        if origin is None:
            frames = list(stack())
            origin = primitive, find_site(describe(frames), self.layer(frames))
            applied = _custom_function(frames, origin[1])
        number = _last_node_number()
        if number > self.node_numbers[-1]:
            self.node_numbers.append(number)
            self.node_origins.append(applied or origin)
        return *origin, backward

    def origin_of(self, node: Any) -> tuple[str, Site] | None:
        number = node._sequence_nr()
        position = bisect.bisect_left(self.node_numbers, number)
        is_exact = self.node_numbers[position : position + 1] == [number]
        if not is_exact and "CopySlices" in node.name():  # the one node made after its operation
            position -= 1
        return self.node_origins[position] if 0 <= position < len(self.node_origins) else None

    def layer(self, frames: list[Any]) -> str | None:
        """Return the path of the innermost module on the stack, and name its model's weights."""
        modules = [f.f_locals.get("self") for f in frames if f.f_code is _MODULE_CALL]
        for module in reversed(modules):
            if id(module) not in self.layers:
                self.models.append(module)  # keeps the ids in use
                self.journal.will_run(module)
                self.layers |= {id(child): path for path, child in module.named_modules()}
                weights = [(path.lstrip("."), x) for path, x in leaves(module)]
                self.provenance.name_inputs(weights, are_data=False)
        return self.layers[id(modules[0])] if modules else None


_MODULE_CALL = torch.nn.Module._call_impl.__code__


def _last_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr()) - 1


def _among(x: Any, tensors: list[Any]) -> bool:
    return any(x is tensor for tensor in tensors)


def _shares_storage(tensor: Any, operands: Any) -> bool:
    storage = tensor.untyped_storage()
    return any(_is_plain(x) and x.untyped_storage() is storage for x in operands)


def _is_recomputing() -> bool:
    """Tell whether checkpointing is running forward code again inside the backward pass."""
    if not torch.is_grad_enabled():
        return False
    for filename, _, name in describe(stack()):
        if name == "_engine_run_backward":
            break
        if filename.endswith("checkpoint.py") and owner_of(filename) == "framework":
            return True
    return False


def _custom_function(frames: list[Any], site: Site) -> tuple[str, Site] | None:
    """Return the name and call site of the autograd.Function whose forward is running."""
    for depth, frame in enumerate(frames if not torch.is_grad_enabled() else ()):
        if frame.f_code.co_name == "forward" and (name := _function_named_by(frame.f_code)):
            return name, find_site(describe(frames[depth + 1 :]), site.layer)
    return None


@functools.lru_cache
def _function_named_by(forward: CodeType) -> str | None:
    """Search the classes, since `apply` has no Python frame from torch 2.14 on."""
    pending = torch.autograd.Function.__subclasses__()
    while pending:
        cls = pending.pop()
        if getattr(inspect.unwrap(cls.forward), "__code__", None) == forward:
            return str(cls.__name__)
        pending += cls.__subclasses__()
    return None


class _Assignments(TorchFunctionMode):  # type: ignore[misc]
    """Sees what never reaches the dispatcher: `x.grad = ...`, `x.data = ...` and `backward()`."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self.journal = journal
        self.stored: dict[int, tuple[Any, Any]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") == "__set__":
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in ("grad", "data") and args[0].is_leaf:
                self.journal.will_set(args[0], attribute)
        result = func(*args, **(kwargs or {}))
        if func in (torch.Tensor.backward, torch.autograd.backward):
            for key, leaf in self.journal.leaves.items():
                if leaf.grad is not None:
                    self.stored[key] = leaf, leaf.grad
        return result


class TorchTracer(Tracer):
    def __init__(self, provenance: Provenance, differentiate_arguments: bool) -> None:
        super().__init__(provenance, differentiate_arguments)
        self.journal = Journal()
        self.assignments = _Assignments(self.journal)
        self.sources: dict[int, str] = {}  # the names of the leaves behind the arguments

    def prepare(self, call: Call) -> Call:
        copies: dict[int, Any] = {}

        def differentiable(path: str, x: Any) -> Any:
            if not (_is_plain(x) and x.is_floating_point()) or (x.is_leaf and x.requires_grad):
                return x
            if id(x) not in copies:
                leaf = x.detach().clone().requires_grad_(self.differentiate_arguments)
                self.sources[id(leaf)] = path
                self.journal.uses_leaf(leaf)
                copies[id(x)] = leaf.clone()  # not a leaf, so the function may write to it
                if self.differentiate_arguments:
                    copies[id(x)].retain_grad()
            return copies[id(x)]

        with torch.inference_mode(False), torch.enable_grad():
            return call.map(differentiable)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            torch.compiler.set_stance("force_eager"),
            torch.autograd.set_detect_anomaly(False),
            torch.inference_mode(False),
            torch.enable_grad(),
            register_optimizer_step_pre_hook(self.journal.will_step),
            self.assignments,
            _Operations(self.provenance, self.journal),
        ):
            yield

    def gradients(self, call: Call, result: Any) -> Gradients:
        if self.assignments.stored or not result.requires_grad:
            return self.own_gradients()
        nodes = _graph(result)
        if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
            # Reentrant checkpointing allows only backward(); the journal undoes its effects.
            for leaf in self.journal.leaves.values():
                leaf.grad = None
            result.backward()
            return self.own_gradients()
        used = {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}
        inputs = [used[key] for key in {**self.journal.leaves, **used} if key in used] or [result]
        # The graph is kept, since part of it may be older than this call.
        found = torch.autograd.grad(result, inputs, allow_unused=True, retain_graph=True)
        return [(self._name(x), g) for x, g in zip(inputs, found, strict=True) if g is not None]

    def own_gradients(self) -> Gradients:
        return [(self._name(leaf), gradient) for leaf, gradient in self.assignments.stored.values()]

    def _name(self, leaf: Any) -> str:
        unnamed = f"a tensor of shape {tuple(leaf.shape)}"
        return self.sources.get(id(leaf)) or self.name_of(leaf, unnamed)

    def is_obstacle(self, error: Exception) -> bool:
        is_about_gradients = any(words in str(error) for words in _OBSTACLES)
        return bool(self.sources) and isinstance(error, RuntimeError) and is_about_gradients

    def restore(self) -> None:
        self.journal.undo()


def _graph(result: Any) -> set[Any]:
    """Return the autograd nodes behind a tensor."""
    nodes, pending = set(), [result.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [child for child, _ in node.next_functions]
    return nodes


TRACER = TorchTracer
