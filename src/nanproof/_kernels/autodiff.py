"""Reverse-mode differentiation of a graph, by the rules that the frameworks use."""

from collections.abc import Callable, Sequence

from nanproof._core import graph
from nanproof._core.graph import Level, Node, lift, walk, where

Rule = Callable[..., Sequence[Node | None]]

# From the gradient `g` of a node `y`, and its arguments, to the gradients of those.
_RULES: dict[str, Rule] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * (y / b)),
    "abs": lambda g, y, a: (where(a < 0.0, -g, where(a > 0.0, g, 0.0)),),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * graph.exp(a),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (1.0 + a),),
    "sqrt": lambda g, y, a: (g / (2.0 * y),),
    "where": lambda g, y, test, a, b: (None, where(test, g, 0.0), where(test, 0.0, g)),
    "pick": lambda g, y, a, index: (where(graph.is_at(index), g, 0.0), None),
    "custom": lambda g, y, *_: (None, *y.data(g)),
    **dict.fromkeys(("change", "spread", "sum", "sum_all"), lambda g, y, a: (g,)),
}


def with_gradients(value: Node, operands: Sequence[object], rule: Rule) -> Node:
    """`value`, whose gradient goes to `operands` by `rule`. Only the nodes get one."""

    def of_nodes(incoming: Node) -> list[Node | None]:
        pairs = zip(operands, rule(incoming), strict=False)
        return [gradient for operand, gradient in pairs if isinstance(operand, Node)]

    nodes = [operand for operand in operands if isinstance(operand, Node)]
    return Node("custom", "float", value.level, (value, *nodes), of_nodes)


def gradients(value: Node, incoming: Node, inputs: Sequence[Node]) -> dict[Node, Node]:
    """The gradient of each of `inputs`, given that of `value`."""
    order, moving = list(walk([value])), set(inputs)
    for node in order:
        differentiable = node.kind == "float" and node.op != "stop_gradient"
        if differentiable and not moving.isdisjoint(node.args):
            moving.add(node)
    found = {value: incoming}
    for node in reversed(order):
        if node not in found or node not in moving or not node.args:
            continue
        parts = _RULES[node.op](found[node], node, *node.args)
        for arg, part in zip(node.args, parts, strict=False):
            if part is not None and arg in moving:
                summed = _summed(part, part.level if node.op == "custom" else node.level, arg.level)
                found[arg] = found[arg] + summed if arg in found else summed
    return {node: found.get(node, lift(0.0)) for node in inputs}


def _summed(gradient: Node, level: Level, own: Level) -> Node:
    """A value that was broadcast gets the sum of its copies' gradients."""
    if own < level == Level.ENTRY:
        gradient = graph.row_sum(gradient)
    return graph.reduce("sum_all", gradient) if own == Level.ARRAY < level else gradient
