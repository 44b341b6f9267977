"""Write a program as the source of a Triton kernel.

One Triton program takes one stretch of a tile of rows. A stretch that fits in one block is read
once and stays in registers. A longer one is read again in each pass, and the passes go back and
forth, so that each starts on what the cache has kept of the last.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nanproof._core.graph import NO_POSITION, Node, Program, row_values_in, walk
from nanproof._core.series import EXP_REMAINDER
from nanproof._kernels.cuda.tiling import Tiling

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


class Slot(NamedTuple):
    """How a kernel is given an operand."""

    dtype: str
    by_value: bool
    in_workspace: bool  # at an offset in a buffer of bytes


class Variant(NamedTuple):
    """What a kernel fixes beside its program."""

    tiling: Tiling
    outer_axes: int
    slots: tuple[Slot, ...]


def write_source(program: Program, variant: Variant) -> str:
    """The kernel takes each operand, then the sizes, then each operand's offset and strides."""
    return _Writer(program, variant).source()


class _Writer:
    def __init__(self, program: Program, variant: Variant) -> None:
        self._program, self._variant, self._tiling = program, variant, variant.tiling
        self._inputs = {node: i for i, node in enumerate(program.inputs)}
        self._lines: list[str] = []
        self._names: dict[Node, str] = {}
        self._indent, self._eviction, self._passes = "    ", "", 0
        self._inside: str | None = "inside"  # None where every entry is

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def _assign(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._line(f"{name} = {expression}")
        return name

    def source(self) -> str:
        program, outer = self._program, range(self._variant.outer_axes)
        counts = ["line_rows", "line_tiles", "stretches", *(f"size{axis}" for axis in outer)]
        parameters = [
            *(f"data{i}" for i in range(len(self._variant.slots))),
            "length",
            "stretch",
            *counts,
        ]
        for i, slot in enumerate(self._variant.slots):
            if not slot.by_value:
                parameters += [f"offset{i}"] * slot.in_workspace
                parameters += [
                    f"entry_stride{i}",
                    f"row_stride{i}",
                    *(f"stride{i}_{a}" for a in outer),
                ]
        self._locate()
        rounds, outputs = program.rounds(), list(enumerate(program.outputs, len(program.inputs)))
        entries = [(i, node) for i, node in outputs if node.varies]
        for reductions in rounds:
            self._reduce(reductions, last=reductions is rounds[-1] and not entries)
        self._store([(i, node) for i, node in outputs if not node.varies])
        if entries:
            self._pass([node for _, node in entries], lambda: self._store(entries), last=True)
        header = [
            f"@triton.jit(do_not_specialize={counts})",
            f"def kernel({', '.join(parameters)}):",
        ]
        return _PREAMBLE + "\n".join([*header, *self._lines, ""])

    def _locate(self) -> None:
        rows, outer = self._tiling.rows, range(self._variant.outer_axes)
        # Offsets are 64-bit: an array may hold more than 2**31 entries.
        self._line("part = (tl.program_id(0) % stretches).to(tl.int64)")
        self._line("tile = tl.program_id(0) // stretches")
        self._line("start = part * stretch")
        self._line("count = tl.minimum(length - start, stretch).to(tl.int32)")
        self._line(
            f"row = (tile % line_tiles).to(tl.int64) * {rows} + tl.arange(0, {rows})[:, None]"
        )
        self._line("row_inside = row < line_rows")
        self._line("rest = tile // line_tiles")
        for axis in outer:
            self._line(f"index{axis} = (rest % size{axis}).to(tl.int64)")
            self._line(f"rest = rest // size{axis}")
        for i, slot in enumerate(self._variant.slots):
            if slot.by_value:
                continue
            data = f"data{i}"
            if slot.in_workspace:
                stored = "int8" if slot.dtype == "bool" else slot.dtype
                data = f"(data{i} + offset{i}).to(tl.pointer_type(tl.{stored}))"
            steps = [*(f"index{axis} * stride{i}_{axis}" for axis in outer), f"row * row_stride{i}"]
            self._line(f"base{i} = {' + '.join([data, *steps])}")
        if self._tiling.resident:
            self._block_at("0")

    def _block_at(self, first: str, *, whole: bool = False) -> None:
        self._line(f"entry = {first} + tl.arange(0, {self._tiling.block})[None, :]")
        self._inside = None if whole and self._tiling.rows == 1 else "inside"
        if self._inside:
            self._line("inside = row_inside & (entry < count)")

    def _place(self, operand: int, node: Node) -> tuple[str, str | None]:
        """Its addresses and their mask."""
        if node.varies:
            return f"base{operand} + (start + entry) * entry_stride{operand}", self._inside
        return f"base{operand} + part * entry_stride{operand}", "row_inside"

    def _value(self, root: Node) -> str:
        for node in walk([root], {*self._names, *self._inputs}):
            if node not in self._names:
                self._names[node] = self._assign(self._expression(node))
        return self._names[root]

    def _expression(self, node: Node) -> str:
        if node in self._inputs:
            return self._load(node, self._inputs[node], *self._place(self._inputs[node], node))
        args, kind = [self._names[arg] for arg in node.args], _TYPES[node.kind]
        if node.op == "take":
            i = self._inputs[node.data]
            place = f"base{i} + {args[0]}.to(tl.int64) * entry_stride{i}"
            return self._load(node, i, place, "row_inside")
        if node.op == "constant":
            number = f'float("{node.data}")' if node.kind == "float" else node.data
            return f"tl.full((1, 1), {number}, {kind})"
        if node.op == "div" and not node.varies:  # `/` may be 2 ULP off, and these are few
            return f"tl.div_rn({args[0]}, {args[1]})"
        others = {
            "position": "start.to(tl.int32) + entry",
            "length": "tl.zeros((1, 1), tl.int64) + length",
            "convert": f"{{}}.to({kind})",
        }
        return (_EXPRESSIONS.get(node.op) or others[node.op]).format(*args)

    def _load(self, node: Node, operand: int, place: str, mask: str | None) -> str:
        if self._variant.slots[operand].by_value:
            return f"tl.full((1, 1), data{operand}, {_TYPES[node.kind]})"
        options = "" if mask is None else f", mask={mask}, other=0"
        load = (
            f'tl.load({place}{options}, eviction_policy="{self._eviction if node.varies else ""}")'
        )
        return f"{load} != 0" if node.kind == "bool" else f"{load}.to({_TYPES[node.kind]})"

    def _store(self, outputs: Sequence[tuple[int, Node]]) -> None:
        for i, node in outputs:
            value, (place, mask) = self._value(node), self._place(i, node)
            # What is written is not read again, and should not push out of the cache what is.
            options = f'mask={mask}, eviction_policy="{self._eviction if node.varies else ""}"'
            self._line(f"tl.store({place}, {value}.to(base{i}.dtype.element_ty), {options})")

    def _pass(self, nodes: Sequence[Node], body: Callable[[], None], *, last: bool) -> None:
        """Write `body` for every block of the stretch."""
        if self._tiling.resident:
            body()
            return
        for node in row_values_in(nodes, self._inputs):
            self._value(node)
        outside, block = dict(self._names), self._tiling.block
        self._eviction = "evict_first" if last else "evict_last"
        self._line(f"whole = count // {block} * {block}")
        self._line("if whole < count:")
        self._indent += "    "
        self._block_at("whole")
        body()
        self._names, self._indent = dict(outside), "    "
        self._line(f"for first in range(0, whole, {block}):")
        self._indent += "    "
        self._block_at(f"whole - {block} - first" if self._passes % 2 else "first", whole=True)
        body()
        self._names, self._indent, self._passes = outside, "    ", self._passes + 1

    def _reduce(self, reductions: Sequence[Node], last: bool) -> None:
        shape = self._tiling.rows, self._tiling.block
        totals = [
            self._assign(f"tl.full({shape}, {_NOTHING[n.op]}, {_TYPES[n.kind]})")
            for n in reductions
        ]

        def add() -> None:
            for node, total in zip(reductions, totals, strict=True):
                term = self._value(node.args[0])
                if self._inside:
                    term = self._assign(f"tl.where(inside, {term}, {_NOTHING[node.op]})")
                self._line(f"{total} = {_COMBINED[node.op].format(total, term)}")

        self._pass([node.args[0] for node in reductions], add, last=last)
        for node, total in zip(reductions, totals, strict=True):
            self._names[node] = self._assign(f"tl.{node.op}({total}, axis=1, keep_dims=True)")
