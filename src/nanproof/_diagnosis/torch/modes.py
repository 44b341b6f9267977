"""Modes that watch torch below autograd, where forward and backward operations look alike."""

import bisect
import functools
import inspect
from dataclasses import replace
from types import CodeType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from nanproof._diagnosis.reading.arrays import is_shard
from nanproof._diagnosis.reading.trees import leaves
from nanproof._diagnosis.sites import (
    Site,
    describe,
    find_site,
    keras_layer,
    operation_name,
    owner_of,
    stack,
)
from nanproof._diagnosis.torch import internals
from nanproof._diagnosis.torch.internals import schema_of, tree_flatten, tree_leaves, tree_unflatten
from nanproof._diagnosis.torch.state import Journal, is_plain
from nanproof._diagnosis.tracking.operations import Operation
from nanproof._diagnosis.tracking.provenance import Provenance
from nanproof._diagnosis.tracking.shadow import UNTRACKED

_SELECTIONS = {"where", "masked_fill", "fill"}  # tagged pointwise, but they ignore some operands
_SHAPE_ONLY = ("_like", "new_empty", "new_empty_strided", "new_full")


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the tensors that an operation writes to."""
    # Batch norm updates its running statistics without declaring it.
    is_batch_norm = "batch_norm" in func.__name__ and "backward" not in func.__name__
    if not (schema_of(func).is_mutable or is_batch_norm):
        return []
    written = [
        args[i] if i < len(args) else kwargs.get(parameter.name)
        for i, parameter in enumerate(schema_of(func).arguments)
        if (parameter.alias_info and parameter.alias_info.is_write)
        or parameter.name.startswith("running_")
    ]
    return [x for x in tree_leaves(written) if is_plain(x)]


def _received_into(exchange: Any, args: tuple[Any, ...]) -> list[Any]:
    """Return the buffers that an exchange between ranks fills. Its schema does not mark them."""
    fills_first = "output" in schema_of(exchange).arguments[0].name or "recv" in exchange.__name__
    return [x for x in tree_leaves(args[0]) if is_plain(x)] if fills_first else []


def _replay(func: Any, flat: list[Any], spec: Any, probes: dict[int, NDArray[Any]]) -> list[Any]:
    flat = [x.clone() if schema_of(func).is_mutable and is_plain(x) else x for x in flat]
    for position, probe in probes.items():
        old = flat[position]
        flat[position] = torch.from_numpy(probe).to(old) if is_plain(old) else probe.item()
    args, kwargs = tree_unflatten(flat, spec)
    return list(tree_leaves(func(*args, **kwargs)))


class Operations(internals.DispatchMode):  # type: ignore[misc]
    def __init__(self, provenance: Provenance, journal: Journal) -> None:
        super().__init__()
        self.provenance = provenance
        self.journal = journal
        # Autograd numbers its nodes as it makes them, just before their operation runs.
        self.node_numbers = [_last_node_number()]
        self.node_origins: list[tuple[str, Site] | None] = [None]  # for nodes older than the run
        self.layers: dict[int, str] = {}
        self.models: list[Any] = []
        self.was_used = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(map(is_shard, types)):
            return NotImplemented  # a DTensor then shows what it does to its shard
        with internals.without_function_modes():
            return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.was_used = True
        flat, spec = tree_flatten((args, kwargs))
        for x in flat:
            if isinstance(x, torch.Generator):
                self.journal.will_draw(x)
            elif isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf:
                if id(x) not in self.journal.leaves and is_plain(x.grad):
                    self.name_stale_gradient(x)
                self.journal.uses_leaf(x)
        primitive = operation_name(func.overloadpacket.__name__)
        name, site, backward = self.origin(primitive)
        if primitive == "lift_fresh":  # a literal, as in torch.tensor([0.0, nan])
            self.journal.allocated(args[0])
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)

        written = _written(func, args, kwargs)
        operation = Operation(name, primitive, site, backward=backward)
        operation.is_differentiated = torch.is_grad_enabled() and any(
            isinstance(x, torch.Tensor) and x.requires_grad for x in flat
        )
        operation.is_exchange = "c10d" in func.namespace
        unread = [] if "out" not in kwargs else tree_leaves(kwargs["out"])
        for buffer in _received_into(func, args) if operation.is_exchange else ():
            self.provenance.shadow.write(buffer, np.array(UNTRACKED, np.int32))
            unread.append(buffer)
        if not primitive.endswith(_SHAPE_ONLY) or "full" in primitive:
            operation.operands = [
                x if isinstance(x, float | int) or (is_plain(x) and not _among(x, unread)) else None
                for x in flat
            ]
        for tensor in written if written and _is_gathering_shards() else ():
            self.journal.allocated(tensor)
        before = {id(tensor): self.journal.will_write(tensor) for tensor in written}
        for position, x in enumerate(flat):
            if id(x) in before:
                flat[position] = operation.overwritten[position] = before[id(x)]
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.provenance.record_failure(operation)
            raise

        outputs = tree_leaves(result)
        if operation.is_exchange:  # another thread is still writing its results
            if "send" in primitive or "recv" in primitive:
                return result  # to wait could deadlock, if the other rank sends in another order
            internals.wait_for_collective(func, outputs)
        for output in outputs:
            if is_plain(output) and not _shares_storage(output, operation.operands):
                self.journal.allocated(output)
        operation.results = [x if is_plain(x) else None for x in outputs]
        operation.results += [x for x in written if not _among(x, outputs)]
        is_pointwise = torch.Tag.pointwise in func.tags or primitive == "cast"
        operation.elementwise = is_pointwise and primitive not in _SELECTIONS
        # The other ranks would not join a collective that runs again.
        if torch.Tag.nondeterministic_seeded not in func.tags and not operation.is_exchange:
            operation.replay = functools.partial(_replay, func, flat, spec)
        self.provenance.record(operation)
        return result

    def name_stale_gradient(self, leaf: Any) -> None:
        self.site(list(stack()))  # which names the weights of the module that is running
        named = self.provenance.shadow.named(leaf) if is_plain(leaf) else None
        name = f"a stale .grad of {named.name if named else 'a tensor'}, from before this call,"
        self.provenance.name_inputs([(name, leaf.grad)], role="state")

    def origin(self, primitive: str) -> tuple[str, Site, bool]:
        """Return the forward operation's name and site, and whether this is its backward."""
        node = internals.current_node()
        backward = node is not None and not _is_recomputing()
        origin = applied = self.origin_of(node) if backward else None
        if origin is None:
            frames = list(stack())
            origin = primitive, self.site(frames)
            applied = _custom_function(frames, origin[1])
        number = _last_node_number()
        if number > self.node_numbers[-1]:
            self.node_numbers.append(number)
            self.node_origins.append(applied or origin)
        return *origin, backward

    def origin_of(self, node: Any) -> tuple[str, Site] | None:
        number = internals.number_of(node)
        position = bisect.bisect_left(self.node_numbers, number)
        is_exact = self.node_numbers[position : position + 1] == [number]
        if not is_exact and "CopySlices" in node.name():  # the one node made after its operation
            position -= 1
        return self.node_origins[position] if 0 <= position < len(self.node_origins) else None

    def site(self, frames: list[Any]) -> Site:
        """Return the site, with the innermost module on the stack, and name its model's weights."""
        modules = [f.f_locals.get("self") for f in frames if f.f_code is internals.MODULE_CALL]
        for module in reversed(modules):
            if id(module) not in self.layers:
                self.models.append(module)  # keeps the ids in use
                self.journal.will_run(module)
                self.layers |= {id(child): path for path, child in module.named_modules()}
                weights = [(path.lstrip("."), x) for path, x in leaves(module)]
                self.provenance.name_inputs(weights, role="constant")
        if layer := keras_layer(frames):
            return find_site(describe(frames), layer)
        site = find_site(describe(frames), self.layers[id(modules[0])] if modules else None)
        in_library = site.inside is not None or owner_of(site.filename) == "library"
        if modules and (in_library or type(modules[0]) in _ATTENTION_LAYERS):
            return replace(site, is_patchable=True)
        return site


_ATTENTION_LAYERS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)


def _last_node_number() -> int:
    return int(internals.next_node_number()) - 1


def _among(x: Any, tensors: list[Any]) -> bool:
    return any(x is tensor for tensor in tensors)


def _shares_storage(tensor: Any, operands: Any) -> bool:
    storage = tensor.untyped_storage()
    return any(is_plain(x) and x.untyped_storage() is storage for x in operands)


def _is_recomputing() -> bool:
    """Tell whether checkpointing is running forward code again inside the backward pass."""
    if not torch.is_grad_enabled():
        return False
    for frame in stack():
        filename = frame.f_code.co_filename
        if frame.f_code is internals.BACKWARD_PASS:
            break
        if filename.endswith("checkpoint.py") and owner_of(filename) == "framework":
            return True
    return False


def _is_gathering_shards() -> bool:
    """FSDP owns the memory of its whole weights, and must find it as it left it."""
    return any(
        "fsdp" in filename and name.strip("_").endswith(("unshard", "reshard"))
        for filename, _, name in describe(stack())
    )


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


class Assignments(TorchFunctionMode):  # type: ignore[misc]
    """Sees what never reaches the dispatcher: `x.grad = ...`, `x.data = ...` and `backward()`."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self.journal = journal
        self.stored: dict[int, tuple[Any, Any]] = {}
        self.losses: list[Any] = []  # on which the function called `backward()`

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") == "__set__":
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in ("grad", "data") and args[0].is_leaf and not _is_gathering_shards():
                self.journal.will_set(args[0], attribute)
        result = func(*args, **(kwargs or {}))
        if func in (torch.Tensor.backward, torch.autograd.backward):
            self.losses += [x for _, x in leaves(args[0]) if is_plain(x)]
            for key, leaf in self.journal.leaves.items():
                if leaf.grad is not None:
                    self.stored[key] = leaf, leaf.grad
        return result
