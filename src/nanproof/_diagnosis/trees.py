"""Walk nested containers and models, with a path to each leaf."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, MappingView, MutableMapping
from typing import Any

from .arrays import framework_of

_ATOMS = (str, bytes, int, float, complex, type(None))


def leaves(tree: Any, path: str = "", _above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield every leaf with its path, such as ``['encoder'][0].weight``."""
    if id(tree) in _above:  # a container that holds itself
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
    if isinstance(node, list | tuple | MappingView):
        return ((f"[{i}]", value) for i, value in enumerate(node))  # type: ignore[arg-type]
    if (weights := _weights_of(node)) is not None:
        return ((f".{name}", value) for name, value in weights)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = dataclasses.fields(node)
        return ((f".{field.name}", getattr(node, field.name, None)) for field in fields)
    if (jax := sys.modules.get("jax")) and not jax.tree_util.all_leaves([node]):
        pairs = jax.tree_util.tree_leaves_with_path(node)
        return ((jax.tree_util.keystr(keys), value) for keys, value in pairs)
    return None


def _weights_of(model: Any) -> list[tuple[str, Any]] | None:
    if (keras := sys.modules.get("keras")) and isinstance(model, keras.Layer):
        return [(variable.path, variable) for variable in model.variables]
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        named = [*model.named_parameters(), *model.named_buffers()]
        return [(name, x) for name, x in named if not torch.nn.parameter.is_lazy(x)]
    if (tf := sys.modules.get("tensorflow")) and isinstance(model, tf.Module):
        return [(variable.name.removesuffix(":0"), variable) for variable in model.variables]
    return None


def map_leaves(change: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """Return `tree` with ``change(path, leaf)`` for each leaf. Models count as leaves.

    A container is copied only if something in it changes.
    """
    is_record = dataclasses.is_dataclass(tree) and _weights_of(tree) is None
    children = children_of(tree)
    if children is None or not (is_record or isinstance(tree, MutableMapping | list | tuple)):
        return change(path, tree)
    pairs = [(child, map_leaves(change, child, path + step)) for step, child in children]
    if all(old is new for old, new in pairs):
        return tree
    values = [new for _, new in pairs]
    if isinstance(tree, tuple):
        return tree._make(values) if hasattr(tree, "_make") else type(tree)(values)
    rebuilt = copy.copy(tree)
    if isinstance(tree, list):
        rebuilt[:] = values
    elif isinstance(tree, MutableMapping):
        for key, value in zip(tree, values, strict=True):
            rebuilt[key] = value
    else:
        for field, value in zip(dataclasses.fields(tree), values, strict=True):
            object.__setattr__(rebuilt, field.name, value)  # works on frozen ones too
    return rebuilt
