"""Walk nested containers and models, with a path to each leaf."""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MappingView, MutableMapping
from contextlib import suppress
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from nanproof._diagnosis.reading.arrays import framework_of

Pairs = list[tuple[str, Any]]  # values with their names or paths

MAX_DEPTH = 200  # well within Python's limit on recursion
CYCLIC = "is a container that holds itself, so the tree is cyclic"
TOO_DEEP = f"is nested too deep, in more than {MAX_DEPTH} containers"

_ATOMS = (str, bytes, int, float, complex, type(None))


def leaves(tree: Any, path: str = "", _above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield every leaf with its path, such as ``['encoder'][0].weight``."""
    if id(tree) in _above or len(_above) > MAX_DEPTH:
        return
    children = children_of(tree)
    if children is None:
        yield path, tree
        return
    for step, child in children:
        yield from leaves(child, path + step, (*_above, id(tree)))


def children_of(node: Any) -> Iterator[tuple[str, Any]] | None:
    """Return the (step, child) pairs of a container or a model, and None for a leaf."""
    if isinstance(node, _ATOMS) or framework_of(node):
        return None
    if isinstance(node, Mapping):
        return ((f"[{key!r}]", value) for key, value in node.items())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return ((f".{name}", value) for name, value in zip(node._fields, node, strict=True))
    if isinstance(node, list | tuple | deque | MappingView):
        return ((f"[{i}]", value) for i, value in enumerate(node))  # type: ignore[arg-type]
    if isinstance(node, SimpleNamespace):
        return iter(attributes_of(node))
    if (weights := _weights_of(node)) is not None:
        return ((f".{name}", value) for name, value in weights)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = dataclasses.fields(node)
        return ((f".{field.name}", getattr(node, field.name, None)) for field in fields)
    if (jax := sys.modules.get("jax")) and not jax.tree_util.all_leaves([node]):
        pairs = jax.tree_util.tree_leaves_with_path(node)
        return ((jax.tree_util.keystr(keys), value) for keys, value in pairs)
    return None


def attributes_of(node: Any) -> Pairs:
    """Return what an object stores, with no property called."""
    found = dict(getattr(node, "__dict__", {}))
    for cls in type(node).__mro__:
        for name, slot in vars(cls).items():
            if isinstance(slot, MemberDescriptorType) and not name.endswith("__"):
                with suppress(AttributeError):  # an empty slot
                    found[name] = slot.__get__(node)
    return [(f".{name}", value) for name, value in found.items()]


def is_keras_layer(x: Any) -> bool:
    return (keras := sys.modules.get("keras")) is not None and isinstance(x, keras.Layer)


def _weights_of(model: Any) -> list[tuple[str, Any]] | None:
    if is_keras_layer(model):
        return [(variable.path, variable) for variable in model.variables]
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        named = [*model.named_parameters(), *model.named_buffers()]
        return [(name, x) for name, x in named if not torch.nn.parameter.is_lazy(x)]
    if (tf := sys.modules.get("tensorflow")) and isinstance(model, tf.Module):
        return [(variable.name.removesuffix(":0"), variable) for variable in model.variables]
    return None


def map_leaves(
    change: Callable[[str, Any], Any], tree: Any, path: str = "", _above: tuple[int, ...] = ()
) -> Any:
    """Return `tree` with ``change(path, leaf)`` for each leaf. Models count as leaves.

    A container is copied only if something in it changes.
    """
    is_record = dataclasses.is_dataclass(tree) and _weights_of(tree) is None
    is_record = is_record or isinstance(tree, SimpleNamespace)
    children = children_of(tree)
    is_container = is_record or isinstance(tree, MutableMapping | list | tuple | deque)
    if children is None or not is_container:
        return change(path, tree)
    if id(tree) in _above or len(_above) > MAX_DEPTH:
        raise TypeError(f"`{abridged(path)}` {CYCLIC if id(tree) in _above else TOO_DEEP}.")
    old = list(children)
    values = [map_leaves(change, child, path + step, (*_above, id(tree))) for step, child in old]
    if all(child is new for (_, child), new in zip(old, values, strict=True)):
        return tree
    if isinstance(tree, tuple):
        return tree._make(values) if hasattr(tree, "_make") else type(tree)(values)
    rebuilt = copy.copy(tree)
    if isinstance(tree, MutableMapping | list | deque):
        keys = tree if isinstance(tree, MutableMapping) else range(len(tree))
        for key, value in zip(keys, values, strict=True):
            rebuilt[key] = value
    else:
        for (step, _), value in zip(old, values, strict=True):
            object.__setattr__(rebuilt, step[1:], value)  # works on frozen ones too
    return rebuilt


def abridged(path: str) -> str:
    return path if len(path) <= 120 else f"{path[:60]}...{path[-30:]}"
