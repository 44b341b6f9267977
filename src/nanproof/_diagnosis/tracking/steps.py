"""The forward computation as a graph of names, with no values, for matching patterns in."""

import math
import re
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nanproof._diagnosis.reading.arrays import framework_of, is_inexact, is_whole_number, to_numpy
from nanproof._diagnosis.sites import Site
from nanproof._diagnosis.tracking.operations import Operation
from nanproof._diagnosis.tracking.shadow import storage_of

_SPELLINGS = {
    "add": "add_any add_n",
    "atan2": "arctan2",
    "attention": "native_multi_head_attention transformer_encoder_layer_fwd",
    "clamp": "clamp_min clip clip_by_value max maximum min minimum",
    "cross_entropy": "softmax_cross_entropy_with_logits sparse_softmax_cross_entropy_with_logits",
    "diag": "diag_embed matrix_diag_v3",
    "eigh": "linalg_eigh self_adjoint_eig_v2",
    "lgamma": "gammaln",
    "matmul": "batch_mat_mul_v2 bmm dot dot_general mm mv",
    "move": "broadcast_in_dim broadcast_to cast clone copy expand_dims identity reshape squeeze "
    "stage stop_gradient transpose unsafe_view",
    "ndtr": "erf erfc special_ndtr",
    "neg": "negative",
    "nll_loss": "nll_loss2d_forward nll_loss_forward",
    "norm": "euclidean_norm linalg_vector_norm vector_norm",
    "not": "bitwise_not invert logical_not",
    "pick": "dynamic_slice gather gather_v2 getitem index slice strided_slice take_along_axis",
    "pow": "integer_pow",
    "prod": "cumprod reduce_prod",
    "reciprocal": "inv",
    "sigmoid": "expit logistic",
    "softmax": "masked_softmax",
    "sub": "rsub",
    "sum": "reduce_sum",
    "svd": "linalg_svd",
    "where": "masked_fill select select_n select_v2",
}
_COMMON_NAMES = {own: name for name, spellings in _SPELLINGS.items() for own in spellings.split()}
# The operands that stand in another order than in ``a - b`` and ``where(condition, a, b)``.
_ORDERS = {"masked_fill": (1, 2, 0), "rsub": (1, 0), "select_n": (0, 2, 1)}
_POWERS = {2.0: "square", 0.5: "sqrt", -0.5: "rsqrt", -1.0: "reciprocal"}
# JAX runs each of these as several primitives, where the others have one operation.
_COMPOSITES = frozenset(
    """entr log_softmax logaddexp logsumexp mean ndtr norm softmax softplus std take_along_axis var
    xlogy""".split()  # noqa: SIM905
)
_LARGEST_EPSILON = 1e-3
_FACTORIES = re.compile(r"(new_)?(zeros|ones|full|fill)(_like)?|scalar_tensor")


def common_name(name: str) -> str:
    """Return one name for the operations that play the same part in a formula."""
    return "attention" if "scaled_dot_product" in name else _COMMON_NAMES.get(name, name)


@dataclass(eq=False)
class Step:
    """One forward operation, or an "input": an array or a constant that none made.

    A path is names with spaces between. `|` separates choices, and `?` marks an optional step.
    The name "eps" stands for adding a small constant, or clamping to one.
    """

    name: str
    inputs: "list[Step]" = field(default_factory=list, repr=False)
    users: "list[Step]" = field(default_factory=list, repr=False)
    constant: float | None = None  # the value of a scalar input
    fill: float | None = None  # that, or the one value of an array such as `ones_like` makes
    is_scaling: bool = False  # a product or a quotient with one factor for each row
    is_elementwise: bool = False

    def is_a(self, choices: str) -> bool:
        if choices == "eps" and self.name in ("add", "clamp"):
            constants = [step.constant for step in self.inputs if step.constant is not None]
            return any(0 <= constant <= _LARGEST_EPSILON for constant in constants)
        return self.name in choices.split("|")

    def takes(self, constant: float) -> bool:
        return any(step.constant == constant for step in self.inputs)

    def after(self, path: str) -> "list[Step]":
        """Return the ends of the matching paths onwards, such as "eps? sqrt|rsqrt"."""
        return list(self._follow(path.split(), "users"))

    def before(self, path: str) -> "list[Step]":
        """Return the ends of the matching paths back, whose nearest step is named first."""
        return list(self._follow(path.split(), "inputs"))

    def made_as(self, path: str) -> "list[Step]":
        """Return the ends of the matching paths back that start with this step itself."""
        return Step("", [self]).before(path)

    def _follow(self, path: list[str], direction: str) -> "Iterator[Step]":
        if not path:
            yield self
            return
        if path[0].endswith("?"):
            yield from self._follow(path[1:], direction)
        for step in dict.fromkeys(getattr(self, direction)):
            if step.is_a(path[0].removesuffix("?")):
                yield from step._follow(path[1:], direction)

    def leads_to(self, choices: str, through: str) -> "list[Step]":
        """Return the steps of a kind that follow this one, with only others of a kind between."""
        return self._nearest(choices, through, "users")

    def comes_from(self, choices: str, through: str) -> "list[Step]":
        return self._nearest(choices, through, "inputs")

    def _nearest(self, choices: str, through: str, direction: str) -> "list[Step]":
        found, seen, pending = [], {self}, [self]
        while pending:
            for step in getattr(pending.pop(), direction):
                if step not in seen:
                    seen.add(step)
                    found += [step] * step.is_a(choices)
                    pending += [step] * (step.is_a(through) and not step.is_a(choices))
        return found

    def is_related_to(self, other: "Step") -> bool:
        """Tell whether the two were computed from something in common."""
        return not self._ancestors().isdisjoint(other._ancestors())

    def _ancestors(self) -> "set[Step]":
        found, layer = {self}, {self}
        while layer := {earlier for step in layer for earlier in step.inputs} - found:
            found |= layer
        return found


class Graph:
    """Builds the steps. It keeps no array alive."""

    def __init__(self) -> None:
        self._makers: dict[int, tuple[object, Step]] = {}  # by the id of the result's storage
        self._composite: tuple[tuple[Site, str], Step] | None = None

    def add(self, operation: Operation) -> Step:
        is_composite = operation.name in _COMPOSITES and operation.name != operation.primitive
        name = common_name(operation.name if is_composite else operation.primitive)
        if operation.site.function is not None:
            is_composite, name = True, operation.site.function
        takes_numbers = operation.elementwise or name == "where"
        operands = [
            x
            for x in operation.operands
            if framework_of(x) or (takes_numbers and isinstance(x, int | float))
        ]
        inputs = [self._step_of(x) for x in operands]
        if is_composite and self._composite and self._composite[0] == (operation.site, name):
            step = self._composite[1]
            inputs = [earlier for earlier in inputs if earlier is not step]
        elif name == "move" and inputs:  # a cast or a new shape changes no formula
            step, inputs = inputs[-1 if operation.primitive == "copy" else 0], []
        elif name == "div" and inputs[0].is_a("sum") and _is_count(operation):
            step, inputs = inputs[0], []
            step.name = "mean"
        else:
            step = Step(_refined(name, operands, inputs))
            factors = {"mul": operands, "div": operands[1:]}.get(step.name, [])
            step.is_scaling = any(map(_is_per_row, factors))
            step.is_elementwise = operation.elementwise and not is_composite
        if _FACTORIES.fullmatch(name) and operation.results and is_inexact(operation.results[0]):
            step.fill = _shortest(operation.results[0])
        if step.is_a("norm|other_norm") and name == "norm":
            step.name = "norm" if _is_euclidean(operation, step) else "other_norm"
        self._composite = ((operation.site, name), step) if is_composite else None
        if len(order := _ORDERS.get(operation.primitive, ())) == len(inputs):
            inputs = [inputs[i] for i in order]
        for earlier in inputs:
            step.inputs.append(earlier)
            earlier.users.append(step)
        if is_composite:
            step.inputs.sort(key=lambda earlier: earlier.constant is not None)
        for result in filter(framework_of, operation.results):
            self._remember(result, step)
        return step

    def is_made(self, x: Any) -> bool:
        """Tell whether a traced operation made `x`."""
        return self._step_of(x).name != "input"

    def _step_of(self, x: Any) -> Step:
        if known := self._makers.get(id(storage_of(x))):
            return known[1]
        step = Step("input")
        if is_whole_number(x) or (is_inexact(x) and math.prod(getattr(x, "shape", ())) == 1):
            step.constant = to_numpy(x).item().real
            step.fill = _shortest(x)
        self._remember(x, step)
        return step

    def _remember(self, x: Any, step: Step) -> None:
        storage, makers = storage_of(x), self._makers
        key = id(storage)
        with suppress(TypeError):  # a number
            makers[key] = weakref.ref(storage, lambda _: makers.pop(key, None)), step

    def clear(self) -> None:
        self._makers.clear()


def _shortest(x: Any) -> float | None:
    """Return the first entry, with the fewest digits that give it in its dtype."""
    first = to_numpy(x).flat[:1]
    return float(str(first[0].real)) if first.size and first.dtype != bool else None


def _is_per_row(x: Any) -> bool:
    return tuple(getattr(x, "shape", ()))[-1:] in ((), (1,))


def _is_euclidean(operation: Operation, norm: Step) -> bool:
    if common_name(operation.primitive) != "norm":  # one of JAX's primitives
        return operation.primitive == "sqrt" or (norm.is_a("norm") and bool(norm.inputs))
    return framework_of(operation.operands[0]) != "torch" or operation.operands[1:2] in ([], [2])


def _is_count(division: Operation) -> bool:
    """Tell whether this is the division in place with which NumPy's own methods end a mean."""
    return bool(division.overwritten) and isinstance(division.operands[1], np.integer)


def _refined(name: str, operands: list[Any], inputs: list[Step]) -> str:
    if name == "mul" and len(inputs) == 2 and inputs[0] is inputs[1] and _is_same(*operands):
        return "square"
    if name == "pow" and len(inputs) == 2 and inputs[1].constant is not None:
        return _POWERS.get(inputs[1].constant, name)
    return name


def _is_same(x: Any, y: Any) -> bool:
    """Tell whether two arrays of one step are the same entries, and not two of its views."""
    if framework_of(x) == framework_of(y) == "numpy":
        return bool(x.__array_interface__ == y.__array_interface__)
    return x is y or (framework_of(x) == "jax" and x.shape == y.shape)  # JAX casts each anew
