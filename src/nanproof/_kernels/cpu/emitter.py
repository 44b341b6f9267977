"""Turn a program into LLVM loops.

Work comes in tiles of up to `LANES` rows, and a value that is one a row is a vector with a lane for
each. A vector of entries lies either *along* one row, or, when the rows interleave in memory,
*across* the tile's rows. Both ways entry `i` joins partial sum `i % LANES`, and the partial sums
meet in the same order, so a row's result depends on nothing but the row.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from nanproof._core.graph import Node, Program, row_values_in, walk
from nanproof._kernels.cpu import job
from nanproof._kernels.cpu.memory import Memory
from nanproof._kernels.cpu.stage import Stage
from nanproof._kernels.cpu.tiling import LANES
from nanproof._kernels.cpu.totals import Total
from nanproof._kernels.cpu.variant import Spacing, Variant
from nanproof._kernels.cpu.vectors import I1, I32, I64, IR, Vectors, filled, lane_numbers

# Plain additions before a sum's rounding error is set aside, in each lane.
_BLOCK = 16
_EXPONENTIALS = ("exp", "exp_of_gap")


class _Step(NamedTuple):
    """Where one vector of entries lies."""

    row: IR  # within the tile; 0 across
    entry: IR
    lanes: IR | None  # those inside the row; None if all are
    row_value: Callable[[Node], IR]


class _Tail(NamedTuple):
    """A strand's last step, past the whole vectors."""

    present: IR
    step: _Step


class Emitter:
    """Emits the body of `void kernel(int64 *job)`, which any number of threads may run at once."""

    def __init__(self, builder: IR, program: Program, variant: Variant, job_address: IR) -> None:
        self._builder, self._program, self._variant = builder, program, variant
        self._vectors = Vectors(builder, variant.working)
        self._memory = Memory(self._vectors)
        self._job = builder.inttoptr(job_address, I64.as_pointer())
        # Read once, since LLVM cannot know that no store changes them.
        size = job.operand_field(len(variant.dtypes), 0)
        self._fields = [builder.load(builder.gep(self._job, [I64(i)])) for i in range(1, size)]
        self._fields.insert(job.NEXT_CLAIM, None)
        self._inputs = {node: i for i, node in enumerate(program.inputs)}
        self._operands = range(len(variant.dtypes))
        self._rounds = program.rounds()
        self._row_strides = [self._operand_field(i, job.ROW_STRIDE) for i in self._operands]
        # Set anew for each tile.
        self._start: IR = None  # of the stretch, in its row
        self._length: IR = None  # of the stretch
        self._row_starts: list[IR] = []
        self._bases: list[IR] = []
        self._entry_strides: list[IR] = []
        self._row_values: dict[Node, IR] = {}
        self._parked: dict[Node, int] = {}
        self._rows: IR = None
        self._tile_lanes: IR = None

    def _field(self, index: int) -> IR:
        return self._fields[index]

    def _operand_field(self, operand: int, offset: int) -> IR:
        return self._field(job.operand_field(operand, offset))

    def _min(self, a: IR, b: IR) -> IR:
        return self._builder.select(self._builder.icmp_signed("<", a, b), a, b)

    def emit(self) -> None:
        """Claim chunks of tiles until none is left.

        Claims go round the regions, so that threads do not fault in the same huge page.
        """
        b = self._builder
        tiles, chunk, regions = map(self._field, (job.TILES, job.CHUNK, job.REGIONS))
        rounds = b.add(b.udiv(b.sub(tiles, I64(1)), b.mul(chunk, regions)), I64(1))
        claim, work, done = (b.append_basic_block(name) for name in ("claim", "work", "done"))
        stage = self._open_stage()
        b.branch(claim)
        b.position_at_end(claim)
        number = b.atomic_rmw("add", b.gep(self._job, [I64(job.NEXT_CLAIM)]), I64(1), "monotonic")
        turn, region = b.udiv(number, regions), b.urem(number, regions)
        b.cbranch(b.icmp_signed("<", turn, rounds), work, done)
        b.position_at_end(work)
        first = b.mul(b.add(b.mul(region, rounds), turn), chunk)
        with cgutils.for_range(b, self._min(b.add(first, chunk), tiles), start=first) as loop:
            self._locate(loop.index)
            stage.fill(self._bases, self._entry_strides, self._length)
            self._tile()
        b.branch(claim)
        b.position_at_end(done)
        stage.close()

    def _open_stage(self) -> Stage:
        variant = self._variant
        staged = {
            i: variant.dtypes[i]
            for node, i in self._inputs.items()
            if variant.across and node.varies and variant.spacings[i] == "adjacent"
        }
        return Stage(self._builder, staged if self._rounds else {}, self._field(job.STRETCH))

    def _locate(self, tile: IR) -> None:
        b = self._builder
        per_line, line_rows = self._field(job.LINE_TILES), self._field(job.LINE_ROWS)
        height, stretches = self._field(job.TILE_ROWS), self._field(job.STRETCHES)
        stretch, tile = b.urem(tile, stretches), b.udiv(tile, stretches)
        first, rest = b.mul(b.urem(tile, per_line), height), b.udiv(tile, per_line)
        if self._variant.across:
            # A line's last tile overlaps the one before it, so that no load needs a mask.
            first = self._min(first, b.sub(line_rows, height))
        self._rows = self._min(height, b.sub(line_rows, first))
        self._tile_lanes = self._lanes_below(self._rows)
        starts = [
            b.add(self._operand_field(i, job.ADDRESS), b.mul(first, self._row_strides[i]))
            for i in self._operands
        ]
        for axis in range(job.OUTER_AXES):
            size = self._field(job.OUTER_SIZES + axis)
            index, rest = b.urem(rest, size), b.udiv(rest, size)
            for i in self._operands:
                stride = self._operand_field(i, job.OUTER_STRIDES + axis)
                starts[i] = b.add(starts[i], b.mul(index, stride))
        self._row_starts = starts
        self._enter_stretch(stretch)

    def _enter_stretch(self, number: IR) -> None:
        b, nodes = self._builder, (*self._program.inputs, *self._program.outputs)
        self._start = b.mul(number, self._field(job.STRETCH))
        length = self._min(self._field(job.STRETCH), b.sub(self._field(job.LENGTH), self._start))
        possible, certain = map(I64, self._variant.length_bits)
        self._length = b.or_(b.and_(length, possible), certain)
        self._entry_strides = [self._operand_field(i, job.ENTRY_STRIDE) for i in self._operands]
        self._bases = [
            b.add(start, b.mul(self._start if node.varies else number, stride))
            for node, start, stride in zip(
                nodes, self._row_starts, self._entry_strides, strict=True
            )
        ]

    def _lanes_below(self, count: IR) -> IR:
        b = self._builder
        return b.icmp_signed("<", lane_numbers(I32), self._vectors.splat(b.trunc(count, I32)))

    def _offsets(self, stride: IR) -> IR:
        return self._builder.mul(lane_numbers(I64), self._vectors.splat(stride))

    def _tile(self) -> None:
        self._row_values, self._parked = {}, {}
        for reductions in self._rounds:
            last = reductions is self._rounds[-1]
            self._reduce(reductions, prefetch=last and not self._variant.across)
        entries = []
        for i, node in enumerate(self._program.outputs, len(self._inputs)):
            if node.varies:
                entries.append((i, node))
            else:
                self._memory.store(self._row_value(node), *self._row_place(i), self._tile_lanes)
        if entries:
            self._write(entries)

    def _parking(self, terms: Sequence[Node]) -> dict[Node, int]:
        """Outputs in which this pass can leave its exponentials, so that none is computed twice."""
        variant, (inputs, outputs) = self._variant, self._program
        if variant.across:  # tiles overlap, so another thread may be writing there
            return {}
        known = {*inputs, *self._parked}
        entries = [node for node in outputs if node.varies]
        later = set(walk(entries, {*known, *row_values_in(entries, known)})) - known
        now = walk(terms, {*known, *row_values_in(terms, known)})
        nodes = [n for n in now if n.op in _EXPONENTIALS and n.varies and n in later]
        free = [
            i
            for i, node in enumerate(outputs, len(inputs))
            if node.varies
            and (variant.dtypes[i], variant.spacings[i]) == (variant.working, "adjacent")
        ]
        return dict(zip(nodes, free[len(self._parked) :], strict=False))

    # Values

    def _row_value(self, root: Node) -> IR:
        values, v = self._row_values, self._vectors
        for node in walk([root], {*values, *self._inputs}):
            if node in values:
                continue
            if node in self._inputs:
                loaded = self._memory.load(*self._row_place(self._inputs[node]), self._tile_lanes)
                values[node] = v.resized(loaded, node.kind)
            elif node.op == "take":
                values[node] = self._take(self._inputs[node.data], values[node.args[0]])
            elif node.op == "length":
                values[node] = v.splat(self._field(job.LENGTH))
            else:
                values[node] = v.operation(node, [values[arg] for arg in node.args])
        return values[root]

    def _take(self, operand: int, index: IR) -> IR:
        b, offsets = self._builder, self._row_place(operand)[3]
        stride = self._vectors.splat(self._operand_field(operand, job.ENTRY_STRIDE))
        offsets = b.add(offsets, b.mul(b.sext(index, offsets.type), stride))
        # Lanes past the tile read its first entry, since a masked gather may branch on each.
        offsets = b.select(self._tile_lanes, offsets, filled(I64, 0))
        dtype = self._variant.dtypes[operand]
        return self._memory.load(dtype, "apart", self._row_starts[operand], offsets, None)

    def _row_place(self, i: int) -> tuple[str, Spacing, IR, IR]:
        offsets = self._offsets(self._row_strides[i])
        return self._variant.dtypes[i], self._variant.spacings[i], self._bases[i], offsets

    def _place(self, i: int, step: _Step) -> tuple[str, Spacing, IR, IR]:
        b = self._builder
        address = b.add(self._bases[i], b.mul(step.row, self._row_strides[i]))
        address = b.add(address, b.mul(step.entry, self._entry_strides[i]))
        strides = self._row_strides if self._variant.across else self._entry_strides
        return (
            self._variant.dtypes[i],
            self._variant.spacings[i],
            address,
            self._offsets(strides[i]),
        )

    def _entry_values(self, nodes: Sequence[Node], step: _Step) -> list[IR]:
        b, v, stored = self._builder, self._vectors, self._inputs | self._parked
        values: dict[Node, IR] = {}
        for node in walk(nodes, {*stored, *self._row_values}):
            if not node.varies:
                values[node] = step.row_value(node)
            elif node in stored:
                loaded = self._memory.load(*self._place(stored[node], step), step.lanes)
                values[node] = v.resized(loaded, node.kind)
            elif node.op == "position":
                first = v.splat(b.trunc(b.add(self._start, step.entry), I32))
                values[node] = first if self._variant.across else b.add(first, lane_numbers(I32))
            else:
                values[node] = v.operation(node, [values[arg] for arg in node.args])
        return [values[node] for node in nodes]

    # Passes

    def _strands(
        self, nodes: Sequence[Node], body: Callable[[IR, Callable[[IR], _Step], _Tail], None]
    ) -> None:
        """Run `body` for each strand: a row, along; the entries that share a partial sum, across.

        It gets the strand's number, its whole steps by number, and its last, partial step.
        """
        b, v = self._builder, self._vectors
        # Row values are computed before the loops, where every later pass can use them.
        needed = row_values_in(nodes, {*self._inputs, *self._parked})
        values = {node: self._row_value(node) for node in needed}
        whole = b.and_(self._length, I64(-LANES))
        remainder = b.sub(self._length, whole)
        if self._variant.across:
            with cgutils.for_range(b, I64(LANES)) as loop:

                def step(entry: IR) -> _Step:
                    return _Step(I64(0), b.add(entry, loop.index), None, values.__getitem__)

                body(
                    loop.index, step, _Tail(b.icmp_signed("<", loop.index, remainder), step(whole))
                )
            return

        spills = {n: self._spill(x) for n, x in values.items() if not isinstance(x, ir.Constant)}
        inside = self._lanes_below(remainder)
        with cgutils.for_range(b, self._rows) as loop:
            own = dict(values)
            for node, spill in spills.items():
                scalar = b.load(b.gep(spill, [loop.index]))
                own[node] = v.splat(b.trunc(scalar, I1) if node.kind == "bool" else scalar)
            tail = _Step(loop.index, whole, inside, own.__getitem__)
            body(
                loop.index,
                lambda entry: tail._replace(entry=entry, lanes=None),
                _Tail(b.icmp_signed(">", remainder, I64(0)), tail),
            )

    def _spill(self, value: IR) -> IR:
        """The lanes of `value` as an array, from which one can be loaded."""
        b = self._builder
        if value.type.element == I1:
            value = b.zext(value, lane_numbers(I32).type)
        return b.bitcast(cgutils.alloca_once_value(b, value), value.type.element.as_pointer())

    def _write(self, outputs: Sequence[tuple[int, Node]]) -> None:
        b, nodes = self._builder, [node for _, node in outputs]

        def store(step: _Step) -> None:
            for (i, _), value in zip(outputs, self._entry_values(nodes, step), strict=True):
                self._memory.store(value, *self._place(i, step), step.lanes)

        def body(strand: IR, step: Callable[[IR], _Step], tail: _Tail) -> None:
            whole = b.and_(self._length, I64(-LANES))
            with cgutils.for_range_slice(b, I64(0), whole, I64(LANES)) as (entry, _):
                store(step(entry))
            with b.if_then(tail.present):
                store(tail.step)

        self._strands(nodes, body)

    def _reduce(self, reductions: Sequence[Node], prefetch: bool) -> None:
        b = self._builder
        terms = [node.args[0] for node in reductions]
        totals = [Total(self._vectors, node.op) for node in reductions]
        parking = self._parking(terms)

        def add(step: _Step) -> None:
            values = self._entry_values([*terms, *parking], step)
            for total, term in zip(totals, values, strict=False):
                total.add(term, step.lanes)
            for i, value in zip(parking.values(), values[len(terms) :], strict=True):
                self._memory.store(value, *self._place(i, step), step.lanes)

        def body(strand: IR, step: Callable[[IR], _Step], tail: _Tail) -> None:
            whole = b.and_(self._length, I64(-LANES))
            long = b.icmp_signed(">", whole, I64(_BLOCK * LANES))
            for total in totals:
                total.reset()
            with cgutils.for_range_slice(b, I64(0), whole, I64(_BLOCK * LANES)) as (start, _):
                stop = self._min(b.add(start, I64(_BLOCK * LANES)), whole)
                with cgutils.for_range_slice(b, start, stop, I64(LANES)) as (entry, _):
                    if prefetch:
                        self._prefetch(step(entry))
                    add(step(entry))
                with b.if_then(long):
                    for total in totals:
                        total.end_block()
            with b.if_then(long):
                for total in totals:
                    total.restore()
            with b.if_then(tail.present):
                add(tail.step)
            for total in totals:
                total.keep(strand)

        self._strands(terms, body)
        self._parked |= parking
        for node, total in zip(reductions, totals, strict=True):
            self._row_values[node] = total.combined(self._variant.across)

    def _prefetch(self, step: _Step) -> None:
        """While a pass computes from the cache, fetch this tile's outputs and the next's inputs."""
        b, nodes = self._builder, (*self._program.inputs, *self._program.outputs)
        for i, node in enumerate(nodes):
            if node.varies and self._variant.spacings[i] == "adjacent":
                address, is_output = self._place(i, step)[2], i >= len(self._inputs)
                if not is_output:
                    ahead = b.mul(self._rows, self._row_strides[i])
                    is_cut = b.icmp_signed(">", self._field(job.STRETCHES), I64(1))
                    ahead = b.select(is_cut, b.mul(self._length, self._entry_strides[i]), ahead)
                    address = b.add(address, ahead)
                self._memory.prefetch(address, is_output)
