"""Write a program as the source of a Triton kernel.

One Triton program takes one stretch of a tile of rows. A stretch that fits in one block is read
once and stays in registers. A longer one is read again in each pass, and the passes go back and
forth, so that each starts on what the cache has kept of the last. A row that has its tile to itself
keeps what belongs to the row in scalars, which need no moving between threads.
"""

import math
from collections.abc import Callable, Sequence

from nanproof._core.graph import NO_POSITION, Node, Program, row_values_in, walk
from nanproof._core.series import EXP_REMAINDER
from nanproof._kernels.cuda import places
from nanproof._kernels.cuda.variants import VECTOR, Variant

_EXP_REMAINDER = " + x * (".join(map(repr, EXP_REMAINDER["float32"])) + ")" * (
    len(EXP_REMAINDER["float32"]) - 1
)

# Triton's own log1p and expm1 are the vendor's, which its interpreter cannot run.
_PREAMBLE = f"""\
import triton
import triton.language as tl


@triton.jit
def log1p(x):
    rounded = 1.0 + x
    logarithm = tl.log(rounded)
    correction = (x - (rounded - 1.0)) / rounded
    correction = tl.where(correction == correction, correction, 0.0)
    return tl.where(rounded == 1.0, x, logarithm + correction)


@triton.jit
def expm1(x):
    return tl.where(tl.abs(x) <= 1.0, x + x * x * ({_EXP_REMAINDER}), tl.exp(x) - 1.0)


"""

_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "fma": "tl.fma({}, {}, {})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "~{}",
    "where": "tl.where({}, {}, {})",
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "exp": "tl.exp({})",
    "exp_of_gap": "tl.exp({})",
    "expm1": "expm1({})",
    "log": "tl.log({})",
    "log1p": "log1p({})",
    "sqrt": "tl.sqrt_rn({})",
    "spread": "{}",
}
_TYPES = {"float": "tl.float32", "int": "tl.int32", "long": "tl.int64", "bool": "tl.int1"}
_NOTHING = {"sum": "0.0", "max": 'float("-inf")', "min": str(NO_POSITION)}
# A maximum passes over NaN.
_COMBINED = {
    "sum": "{0} + {1}",
    "max": "tl.where({1} > {0}, {1}, {0})",
    "min": "tl.minimum({0}, {1})",
}


def write_source(program: Program, variant: Variant) -> str:
    lines = _Writer(program, variant).lines()
    return _PREAMBLE + "\n".join([*places.header(variant), *lines, ""])


def _is_online(maxima: Sequence[Node], sums: Sequence[Node], known: Sequence[Node]) -> bool:
    """Whether a round of reductions can share the pass of the round before it."""
    both = {*maxima, *sums}
    for total in sums:
        if total.carried is None:
            return False
        said = {node.data for node in walk([total.carried], both) if node.op == "earlier"}
        used = {node for node in walk(total.args, {*maxima, *known}) if node in maxima}
        if not used <= said <= both:
            return False
    return True


class _Writer:
    def __init__(self, program: Program, variant: Variant) -> None:
        self._program, self._variant, self._tiling = program, variant, variant.tiling
        self._inputs = {node: i for i, node in enumerate(program.inputs)}
        self._lines: list[str] = []
        self._names: dict[Node, str] = {}
        self._earlier: dict[Node, str] = {}
        self._indent, self._eviction, self._passes = "    ", "", 0
        self._is_lone = self._tiling.rows == 1
        self._row_shape = "()" if self._is_lone else "(1, 1)"
        self._row_mask = None if self._is_lone else "row_inside"
        self._inside: str | None = None  # None where every entry is
        self._in_body = True

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def _assign(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._line(f"{name} = {expression}")
        return name

    def lines(self) -> list[str]:
        program = self._program
        for line in places.locate(self._variant):
            self._line(line)
        if self._tiling.resident:
            self._block_at("0", whole=self._variant.is_full)
        rounds, outputs = program.rounds(), list(enumerate(program.outputs, len(program.inputs)))
        entries = [(i, node) for i, node in outputs if node.varies]
        while rounds:
            reductions = rounds.pop(0)
            loops = self._is_lone and not self._tiling.resident
            if loops and rounds and _is_online(reductions, rounds[0], program.inputs):
                reductions += rounds.pop(0)
            self._reduce(reductions, last=not rounds and not entries)
        self._store([(i, node) for i, node in outputs if not node.varies])
        if entries:
            self._pass([node for _, node in entries], lambda: self._store(entries), last=True)
        return self._lines

    def _block_at(self, first: str, *, whole: bool = False) -> None:
        lanes = f"tl.arange(0, {self._tiling.block})"
        self._line(f"entry = {first} + {lanes if self._is_lone else lanes + '[None, :]'}")
        self._inside, self._in_body = None if whole and self._is_lone else "inside", True
        if self._inside:
            self._line(f"inside = {'' if self._is_lone else 'row_inside & '}(entry < body)")

    def _block_at_the_ends(self) -> None:
        """The entries before and after the body."""
        self._line(f"lane = tl.arange(0, {2 * VECTOR}) - head")
        self._line("entry = tl.where(lane < 0, lane, body + lane)")
        self._line("inside = head + entry < count")
        self._inside, self._in_body = "inside", False

    def _place(self, operand: int, node: Node) -> tuple[str, str | None]:
        """Its addresses and their mask."""
        if node.varies:
            return places.entry_address(self._variant, operand, in_body=self._in_body), self._inside
        return f"base{operand} + part * entry_stride{operand}", self._row_mask

    def _value(self, root: Node) -> str:
        for node in walk([root], {*self._names, *self._inputs}):
            if node not in self._names:
                self._names[node] = self._assign(self._expression(node))
        return self._names[root]

    def _expression(self, node: Node) -> str:
        if node in self._inputs:
            return self._load(node, self._inputs[node], *self._place(self._inputs[node], node))
        args, kind = [self._names[arg] for arg in node.args], _TYPES[node.kind]
        if node.op == "earlier":
            return self._earlier[node.data]
        if node.op == "take":
            i = self._inputs[node.data]
            place = f"base{i} + {args[0]}.to(tl.int64) * entry_stride{i}"
            return self._load(node, i, place, self._row_mask)
        if node.op == "constant":
            number = f'float("{node.data}")' if node.kind == "float" else node.data
            return f"tl.full({self._row_shape}, {number}, {kind})"
        if node.kind == "bool" and node.varies and self._is_lone:
            # Triton's interpreter spreads a comparison of two scalars in their dtype.
            for i, arg in enumerate(node.args):
                if arg.kind == "bool" and not arg.varies:
                    args[i] = f"(tl.broadcast_to({args[i]}.to(tl.int32), entry.shape) != 0)"
        if node.op == "exp_of_gap" and self._is_lone:  # `exp` spends three steps on subnormals
            return f"tl.exp2({args[0]} * {math.log2(math.e)})"
        if node.op == "div" and not node.varies:  # `/` may be 2 ULP off, and these are few
            return f"tl.div_rn({args[0]}, {args[1]})"
        others = {
            "position": "tl.cast(start, tl.int32) + head + entry",
            "length": f"tl.zeros({self._row_shape}, tl.int64) + length",
            "convert": f"{{}}.to({kind})",
        }
        return (_EXPRESSIONS.get(node.op) or others[node.op]).format(*args)

    def _load(self, node: Node, operand: int, place: str, mask: str | None) -> str:
        if self._variant.slots[operand].by_value:
            return f"tl.full({self._row_shape}, data{operand}, {_TYPES[node.kind]})"
        options = "" if mask is None else f", mask={mask}, other=0"
        eviction = self._eviction if node.varies else ""
        load = f'tl.load({place}{options}, eviction_policy="{eviction}")'
        return f"{load} != 0" if node.kind == "bool" else f"{load}.to({_TYPES[node.kind]})"

    def _store(self, outputs: Sequence[tuple[int, Node]]) -> None:
        for i, node in outputs:
            value, (place, mask) = self._value(node), self._place(i, node)
            # What is written is not read again, and should not push out of the cache what is.
            options = f'mask={mask}, eviction_policy="{self._eviction if node.varies else ""}"'
            self._line(f"tl.store({place}, {value}.to(base{i}.dtype.element_ty), {options})")

    def _pass(
        self,
        nodes: Sequence[Node],
        body: Callable[[], None],
        *,
        last: bool,
        unfinished: Sequence[Node] = (),
    ) -> None:
        """Write `body` for every block of the stretch."""
        if self._tiling.resident:
            body()
            return
        known = {*self._inputs, *self._names}
        for node in row_values_in(nodes, known):
            if not any(step in unfinished for step in walk([node], known)):
                self._value(node)
        outside, block = dict(self._names), self._tiling.block
        self._eviction = "evict_first" if last else "evict_last"

        def under(heading: str, place: Callable[[], None]) -> None:
            self._line(heading)
            self._indent += "    "
            place()
            body()
            self._names, self._indent = dict(outside), "    "

        self._line(f"whole = body // {block} * {block}")
        if self._variant.pace is not None:
            under("if body < count:", self._block_at_the_ends)
        if not self._variant.is_full:
            under("if whole < body:", lambda: self._block_at("whole"))
        first = f"whole - {block} - first" if self._passes % 2 else "first"
        under(f"for first in range(0, whole, {block}):", lambda: self._block_at(first, whole=True))
        self._passes += 1

    def _reduce(self, reductions: Sequence[Node], last: bool) -> None:
        for node in reductions:
            if (
                node.op == "sum"
                and node.args[0].op == "spread"
                and node.args[0] not in self._inputs
            ):
                term = self._value(node.args[0])
                self._names[node] = self._assign(f"{term} * count.to({_TYPES[node.kind]})")
        reductions = [node for node in reductions if node not in self._names]
        # Rows that share a tile are reduced at the end, and a lone row after each block.
        shape = () if self._is_lone else (self._tiling.rows, self._tiling.block)
        totals = {
            node: self._assign(f"tl.full({shape}, {_NOTHING[node.op]}, {_TYPES[node.kind]})")
            for node in reductions
        }

        def add() -> None:
            self._earlier = {node: self._assign(total) for node, total in totals.items()}
            for node, total in totals.items():
                so_far = self._value(carried[node]) if node in carried else total
                self._line(f"{total} = {_COMBINED[node.op].format(so_far, self._terms(node))}")
                self._names[node] = total

        known = {*self._inputs, *self._names}
        carried = {
            node: node.carried
            for node in totals
            if node.carried is not None and not totals.keys().isdisjoint(walk(node.args, known))
        }
        if totals:
            self._pass([node.args[0] for node in totals], add, last=last, unfinished=reductions)
        for node, total in totals.items():
            reduced = f"tl.{node.op}({total}, axis=1, keep_dims=True)"
            self._names[node] = total if self._is_lone else self._assign(reduced)

    def _terms(self, reduction: Node) -> str:
        """What the present block gives to a reduction."""
        terms = self._value(reduction.args[0])
        if self._inside:
            terms = self._assign(f"tl.where(inside, {terms}, {_NOTHING[reduction.op]})")
        if self._is_lone:
            terms = self._assign(
                f"tl.{reduction.op}(tl.broadcast_to({terms}, entry.shape), axis=0)"
            )
        return terms
