"""A backend whose arrays are graph nodes, so that running a formula records it."""

# A node stands in for an array in the formulas, but has no shape and cannot be indexed.
# mypy: disable-error-code="override"

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from nanproof._core import graph
from nanproof._core.backend import Backend
from nanproof._core.dtypes import FLOATS, working
from nanproof._core.graph import Kind, Level, Node, apply, lift, where
from nanproof._core.op import Op
from nanproof._core.series import atan_near_zero
from nanproof._kernels.autodiff import gradients, with_gradients
from nanproof._kernels.simplify import Simplifier


def kind_of(dtype: str) -> Kind:
    """Integers are read in 64 bits, so that no bad label can wrap around to a good one."""
    return "float" if dtype in FLOATS else "bool" if dtype == "bool" else "long"


def _atan(x: Node, dtype: str) -> Node:
    """For `0 <= x <= 1`."""
    wide = x > math.tan(math.pi / 8)
    angle = atan_near_zero(where(wide, (x - 1.0) / (x + 1.0), x), dtype)
    value = where(wide, angle + math.pi / 4, angle)
    return with_gradients(value, [x], lambda g: [g / (1.0 + x * x)])


def _pow(x: Node, p: Node) -> Node:
    """For constants, and a finite `x > 0`. It restores what rounding the logarithm loses."""
    log = graph.log(x)
    exponent = p * log
    lost = apply("fma", "float", p, log, -exponent)
    lost = lost + where((abs(log) > 1.0) & (abs(log) < 80.0), p * (x * graph.exp(-log) - 1.0), 0.0)
    return graph.exp(exponent) * (1.0 + where(abs(exponent) < 1000.0, lost, 0.0))


class Recorder(Backend):
    """Has the operations that formulas use. A new one needs a rule in `autodiff` and the emitters,
    unless it is made of others, as `atan` is."""

    name = "graph"

    def __init__(self, dtype: str) -> None:
        self._dtypes = {"float": dtype, "bool": "bool", "int": "int32", "long": "int64"}
        self.xp = SimpleNamespace(
            abs=abs,
            atan=functools.partial(_atan, dtype=dtype),
            equal=Node.equals,
            exp=graph.exp,
            expand_dims=lambda x, axis: x,
            expm1=graph.expm1,
            floor=graph.floor,
            isfinite=lambda x: abs(x) < math.inf,
            isinf=graph.isinf,
            isnan=graph.isnan,
            log=graph.log,
            log1p=graph.log1p,
            ones_like=lambda x: lift(1, x.kind),
            pow=_pow,
            sign=lambda x: where(x > 0.0, 1.0, where(x < 0.0, -1.0, 0.0)),
            sqrt=graph.sqrt,
            where=where,
            zeros_like=lambda x: lift(0, x.kind),
        )

    def apply(self, op: Op, *arguments: Any) -> Node:
        if op.closed_form is None:
            return op.formula(self, *arguments)  # type: ignore[no-any-return]
        value, rule = op.closed_form(self._dtypes["float"], *arguments)
        return with_gradients(value, arguments, rule)

    def dtype_of(self, array: Node) -> str:
        return self._dtypes[array.kind]

    def cast(self, array: Node, dtype: str) -> Node:
        return graph.convert(array, kind_of(dtype))

    def may_be_empty(self, array: Node) -> bool:
        return False

    def broadcast_pair(self, a: Node, b: Node) -> tuple[Node, Node]:
        return a, b

    def stop_gradient(self, array: Node) -> Node:
        return apply("stop_gradient", array.kind, array)

    def change(self, array: Node) -> Node:
        return apply("change", array.kind, array)

    def sum(self, array: Node) -> Node:
        return graph.row_sum(array)

    def max(self, array: Node) -> Node:
        return graph.row_max(array)

    def any(self, array: Node) -> Node:
        return graph.row_max(graph.convert(array, "float")) > 0.0

    def sum_all(self, array: Node) -> Node:
        return graph.reduce("sum_all", self.sum(array) if array.varies else array)

    def max_all(self, array: Node) -> Node:
        return graph.reduce("max_all", self.max(array) if array.varies else array)

    def argmax(self, array: Node) -> Node:
        return self.first(array.equals(self.max(array)))

    def first(self, flags: Node) -> Node:
        first = graph.reduce("min", where(flags, graph.POSITION, graph.NO_POSITION))
        return where(first.equals(graph.NO_POSITION), 0, first)

    def one_at(self, index: Node, like: Node) -> Node:
        return graph.is_at(index)

    def up_to(self, index: Node, like: Node) -> Node:
        return graph.convert(index, "int") >= graph.POSITION

    def is_index(self, index: Node, like: Node) -> Node:
        return (index >= 0) & (index < graph.LENGTH)

    def pick(self, array: Node, index: Node) -> Node:
        return graph.pick(array, index)

    def look_up(self, table: Node, index: Node) -> Node:
        return graph.pick(table, index)


class Signature(NamedTuple):
    """What a graph depends on in an array."""

    kind: Kind
    level: Level


class Recording:
    """A formula's graph. Its value and its gradients share the nodes that they have in common."""

    def __init__(
        self, op: Op, dtype: str, options: tuple[Any, ...], signatures: Sequence[Signature | None]
    ) -> None:
        self.inputs = [None if s is None else Node("input", *s) for s in signatures]
        recorder, self._simplify = Recorder(working(dtype)), Simplifier()
        self._recorded: Node = recorder.narrow(recorder.apply(op, *self.inputs, *options), dtype)
        self.value = self._simplify(self._recorded)
        self._gradients: dict[Level, tuple[Node, dict[Node, Node]]] = {}

    def at(self, node: Node, level: Level) -> Node:
        return self._simplify.spread(node, level)

    def gradients(self, level: Level) -> tuple[Node, dict[Node, Node]]:
        """The input that stands for the value's gradient, and each float input's gradient."""
        if level not in self._gradients:
            incoming = Node("input", "float", level)
            floats = [node for node in self.inputs if node is not None and node.kind == "float"]
            found = gradients(graph.spread(self._recorded, level), incoming, floats)
            simplified = {x: self._simplify(graph.spread(g, x.level)) for x, g in found.items()}
            self._gradients[level] = incoming, simplified
        return self._gradients[level]


record = functools.cache(Recording)
