"""Write a program as the source of a Triton kernel.

One Triton program takes a tile of `ROWS` rows, `BLOCK` entries at a time. Rows that fit in one
block are read once and stay in registers. Longer rows are read again, from the cache, in each pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nanproof._core.graph import Node, Program, row_values_in

OUTER_AXES = 3

_PREAMBLE = """\
import triton
import triton.language as tl


@triton.jit
def log1p(x):
    rounded = 1.0 + x
    return tl.log(rounded) + (x - (rounded - 1.0)) / rounded


@triton.jit
"""

_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "~{}",
    "where": "tl.where({}, {}, {})",
    "abs": "tl.abs({})",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "log1p": "log1p({})",
}
_WIDEN = {"float": "{}.to(tl.float32)", "int": "{}.to(tl.int32)", "bool": "{} != 0"}
_NOTHING = {"sum": "0.0", "max": 'float("-inf")'}


class Tiling(NamedTuple):
    rows: int
    block: int
    resident: bool  # a row fits in one block
    warps: int


def parameters(operands: int) -> list[str]:
    """The kernel's parameters, in order. Strides count entries."""
    outer = range(OUTER_AXES)
    names = [f"data{i}" for i in range(operands)]
    names += ["length", "line_rows", "line_tiles", *(f"size{axis}" for axis in outer)]
    for i in range(operands):
        names += [f"entry_stride{i}", f"row_stride{i}", *(f"stride{i}_{axis}" for axis in outer)]
    return names


def write_source(program: Program, tiling: Tiling) -> str:
    return _Writer(program, tiling).source()


class _Writer:
    def __init__(self, program: Program, tiling: Tiling) -> None:
        self._program, self._tiling = program, tiling
        self._inputs = {node: i for i, node in enumerate(program.inputs)}
        self._lines: list[str] = []
        self._names: dict[Node, str] = {}
        self._indent, self._eviction = "    ", ""

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def _assign(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._line(f"{name} = {expression}")
        return name

    def source(self) -> str:
        program, tiling = self._program, self._tiling
        operands = len(program.inputs) + len(program.outputs)
        self._locate(operands)
        if tiling.resident:
            self._block_at("0")
        passes = program.rounds()
        outputs = list(enumerate(program.outputs, len(program.inputs)))
        writes_entries = program.outputs[0].varies
        for reductions in passes:
            self._reduce(reductions, last=reductions is passes[-1] and not writes_entries)
        if writes_entries:
            self._begin_pass(program.outputs, last=True)
        for i, node in outputs:
            place, mask = self._place(i, node.varies)
            value = self._value(node)
            self._line(f"tl.store({place}, {value}.to(data{i}.dtype.element_ty), mask={mask})")
        if writes_entries:
            self._end_pass()
        header = f"def kernel({', '.join(parameters(operands))}):"
        return _PREAMBLE + "\n".join([header, *self._lines, ""])

    def _locate(self, operands: int) -> None:
        rows = self._tiling.rows
        # Offsets are 64-bit: an array may hold more than 2**31 entries.
        self._line("tile = tl.program_id(0)")
        self._line(
            f"row = (tile % line_tiles).to(tl.int64) * {rows} + tl.arange(0, {rows})[:, None]"
        )
        self._line("row_inside = row < line_rows")
        self._line("rest = tile // line_tiles")
        for axis in range(OUTER_AXES):
            self._line(f"index{axis} = (rest % size{axis}).to(tl.int64)")
            self._line(f"rest = rest // size{axis}")
        for i in range(operands):
            outer = " + ".join(f"index{axis} * stride{i}_{axis}" for axis in range(OUTER_AXES))
            self._line(f"base{i} = data{i} + ({outer}) + row * row_stride{i}")

    def _block_at(self, start: str) -> None:
        self._line(f"position = {start} + tl.arange(0, {self._tiling.block})[None, :]")
        self._line("inside = row_inside & (position < length)")

    def _place(self, operand: int, varies: bool) -> tuple[str, str]:
        if not varies:
            return f"base{operand}", "row_inside"
        return f"base{operand} + position.to(tl.int64) * entry_stride{operand}", "inside"

    def _value(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = self._assign(self._expression(node))
        return self._names[node]

    def _expression(self, node: Node) -> str:
        if node in self._inputs:
            place, mask = self._place(self._inputs[node], node.varies)
            return self._load(node, place, mask)
        args = [self._value(arg) for arg in node.args]
        if node.op == "take":
            i = self._inputs[node.data]
            return self._load(
                node, f"base{i} + {args[0]}.to(tl.int64) * entry_stride{i}", "row_inside"
            )
        if node.op == "constant":
            number = f'float("{node.data}")' if node.kind == "float" else node.data
            return f"tl.full((1, 1), {number}, tl.{node.kind}32)"
        return "position" if node.op == "position" else _EXPRESSIONS[node.op].format(*args)

    def _load(self, node: Node, place: str, mask: str) -> str:
        eviction = self._eviction if node.varies else ""
        load = f'tl.load({place}, mask={mask}, other=0, eviction_policy="{eviction}")'
        return _WIDEN[node.kind].format(load)

    def _begin_pass(self, nodes: Sequence[Node], last: bool) -> None:
        if self._tiling.resident:
            return
        for node in row_values_in(nodes):
            self._value(node)
        self._line("start = 0")
        self._line("while start < length:")
        self._indent, self._eviction = "        ", "evict_first" if last else "evict_last"
        self._block_at("start")

    def _end_pass(self) -> None:
        if self._tiling.resident:
            return
        self._line(f"start += {self._tiling.block}")
        self._indent = "    "
        self._names = {node: name for node, name in self._names.items() if not node.varies}

    def _reduce(self, reductions: Sequence[Node], last: bool) -> None:
        shape = self._tiling.rows, self._tiling.block
        totals = [
            self._assign(f"tl.full({shape}, {_NOTHING[n.op]}, tl.float32)") for n in reductions
        ]
        self._begin_pass([node.args[0] for node in reductions], last)
        for node, total in zip(reductions, totals, strict=True):
            term = self._value(node.args[0])
            if node.op == "sum":
                self._line(f"{total} += tl.where(inside, {term}, 0.0)")
            else:
                self._line(f"{total} = tl.where(inside & ({term} > {total}), {term}, {total})")
        self._end_pass()
        for node, total in zip(reductions, totals, strict=True):
            self._names[node] = self._assign(f"tl.{node.op}({total}, axis=1, keep_dims=True)")
